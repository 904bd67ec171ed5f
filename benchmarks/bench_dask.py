"""Single-threaded Dask workers compared with as many local threads, and their memory use."""

import contextlib
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import text_corpora
from distributed import Client, LocalCluster
from harness import format_duration, print_header, print_row
from measurement import profile_run, read_memory_kilobytes, time_call

import costheta as ct

SPEED_ROW_COUNT = 480_000
MEMORY_ROW_COUNTS = (200_000, 2_000_000)
NAME_COUNT = 1_000_000
SHARD_ROW_COUNT = 50_000
NEIGHBOR_SHARD_COUNT = 6


def _write_shards(embeddings, row_count, output_directory):
    """Write random unit embeddings plus noise of norm about 0.5, and return the shards' paths."""
    rng = np.random.default_rng(0)
    unit_vectors = ct.normalize(embeddings)
    noise_scale = 0.5 / embeddings.shape[1] ** 0.5
    paths = []
    for start in range(0, row_count, SHARD_ROW_COUNT):
        shard_row_count = min(SHARD_ROW_COUNT, row_count - start)
        rows = unit_vectors[rng.integers(len(unit_vectors), size=shard_row_count)]
        rows += rng.standard_normal(rows.shape, np.float32) * noise_scale
        paths.append(Path(output_directory, f"part-{start}.npy"))
        np.save(paths[-1], rows)
    return paths


@contextlib.contextmanager
def _start_cluster(memory_limit):
    with (
        LocalCluster(
            n_workers=ct.thread_count(),
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            memory_limit=memory_limit,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _dedupe_names(names, **options):
    return ct.dedupe(names, scoring="cosine", **options)["group"].to_numpy()


def _report_job(client, name, run_job, local_input, cluster_input):
    run_job(local_input[:30_000])  # loads the kernels in this process
    run_job(local_input[:30_000], client=client)  # and in the workers
    local_result, local_seconds = time_call(run_job, local_input)
    cluster_result, cluster_seconds = time_call(run_job, cluster_input, client=client)
    assert np.all(local_result == cluster_result), f"{name}: local and cluster results differ"
    print_row(
        name,
        format_duration(local_seconds),
        format_duration(cluster_seconds),
        f"{local_seconds / cluster_seconds:.0%}",
    )


def report_dask_speed(embeddings, place_names):
    queries = embeddings[:110_000]
    jobs = {
        "pairs at 0.8": partial(ct.pairs, min_score=0.8),
        "groups at 0.9": ct.groups,
        f"search, {len(queries):,} queries": partial(ct.search, queries),
    }
    print_header("Workload", "Threads", "Workers", "Relative speed")
    with tempfile.TemporaryDirectory() as directory, _start_cluster("4GB") as client:
        shard_paths = _write_shards(embeddings, SPEED_ROW_COUNT, directory)
        rows = np.concatenate([np.load(path) for path in shard_paths])
        for name, run_job in jobs.items():
            _report_job(client, f"{len(rows):,} vectors: {name}", run_job, rows, directory)

        neighbor_rows = rows[: NEIGHBOR_SHARD_COUNT * SHARD_ROW_COUNT]
        name = f"{len(neighbor_rows):,} vectors: neighbors"
        _report_job(client, name, ct.neighbors, neighbor_rows, shard_paths[:NEIGHBOR_SHARD_COUNT])
        if place_names:
            names = text_corpora.generate_name_pairs(place_names, NAME_COUNT)
            _report_job(client, f"{len(names):,} names: dedupe", _dedupe_names, names, names)


def report_dask_memory(embeddings):
    print_header("Corpus", "Time", "Client memory growth", "Peak worker memory, of 1,000 MB")
    for row_count in MEMORY_ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory, _start_cluster("1GB") as client:
            _write_shards(embeddings, row_count, directory)
            ct.search(embeddings[:100], embeddings[:9000], client=client)  # loads the kernels
            process_ids = client.run(os.getpid)
            profile = profile_run(partial(ct.search, embeddings[:10_000], directory, client=client))
            assert client.run(os.getpid) == process_ids, "a worker was restarted"
            worker_peak_kilobytes = max(
                read_memory_kilobytes("VmHWM", process_id) for process_id in process_ids.values()
            )
        print_row(
            f"{row_count:,} vectors, {row_count * embeddings[0].nbytes / 1e6:,.0f} MB",
            format_duration(profile.seconds),
            f"{profile.peak_megabytes} MB",
            f"{worker_peak_kilobytes * 1024 / 1e6:.0f} MB",
        )

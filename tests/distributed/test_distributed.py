"""Blockwise searches over files and on a local Dask cluster, against the in-memory engine."""

import itertools
import os
import signal
import threading

import numpy as np
import polars as pl
import pytest
from pyarrow import parquet
from scipy import sparse

import costheta as ct
from costheta.distributed import jobs, opening, pair_writer
from costheta.io import formats
from tests.support import linkage_samples, record_oracle
from tests.support.command_runner import create_command_runner

SHARD_ROW_COUNTS = [0, 130, 1, 0, 57, 212, 0]
ROW_COUNT = sum(SHARD_ROW_COUNTS)
CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "threads_per_worker": 1,
    "silence_logs": 50,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(opening, "MIN_PARTITION_ROWS", 48)


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as cluster,
        distributed.Client(cluster, set_as_default=False) as cluster_client,
    ):
        yield cluster_client


@pytest.fixture
def run_command(monkeypatch, capsys):
    return create_command_runner(monkeypatch, capsys)


def make_vectors(seed, variant="dense"):
    """Return rows of small integers, which have many tied scores."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(-1, 2, (ROW_COUNT, 7)).astype(np.float32)
    rows[~rows.any(axis=1), 0] = 1
    if variant == "duplicates":
        rows[rng.random(ROW_COUNT) < 0.7] = rows[3]
    if variant == "sparse":
        return sparse.csr_array(np.pad(rows, ((0, 0), (0, 40))))
    return rows


def make_text_table(seed):
    """Return random short texts, of which 15% are empty, and 60 identical records."""
    rng = np.random.default_rng(seed)
    texts = []
    for _ in range(2 * ROW_COUNT):
        text = "".join(rng.choice(list("abc "), 6))
        texts.append(text if rng.random() > 0.15 else "")
    columns = {
        "name": ["Acme"] * 60 + texts[60:ROW_COUNT],
        "town": ["Leeds"] * 60 + texts[ROW_COUNT + 60 :],
        "zone": rng.integers(3, size=ROW_COUNT),
    }
    return pl.DataFrame(columns).sample(fraction=1, shuffle=True, seed=seed)


def write_shards(rows, directory):
    directory.mkdir(exist_ok=True)
    offsets = np.cumsum([0, *SHARD_ROW_COUNTS])
    for i, (start, stop) in enumerate(itertools.pairwise(offsets)):
        shard = rows[start:stop]
        path = directory / f"part-{3 * i}"  # part-9 before part-12 requires a natural sort
        if sparse.issparse(rows):
            sparse.save_npz(path, shard)
        elif isinstance(rows, pl.DataFrame):
            shard.write_parquet(f"{path}.parquet", row_group_size=500 if i % 2 else 20)
        else:
            np.save(path, shard)
    return directory


def read_sorted_pairs(directory):
    pairs = pl.from_arrow(parquet.read_table(directory))
    return pairs.sort("left", "score", "right", descending=[False, True, False])


def assert_searches_match_engine(rows, source, client):
    queries = rows[::3]
    where = np.random.default_rng(0).random(ROW_COUNT) < 0.6
    exclude = sparse.random_array((queries.shape[0], ROW_COUNT), density=0.3, rng=0)
    for options in [{"k": 5, "where": where, "exclude": exclude}, {"k": 3, "metric": "dot"}]:
        actual = ct.search(queries, source, client=client, **options)
        assert actual == ct.search(queries, rows, **options)
    assert ct.neighbors(source, k=4, client=client) == ct.neighbors(rows, k=4)
    assert ct.pairs(source, min_score=0.75, client=client) == ct.pairs(rows, min_score=0.75)
    for chain, min_score in [(False, 0.7), (True, 0.88)]:
        actual = ct.groups(source, min_score=min_score, chain=chain, client=client)
        assert np.array_equal(actual, ct.groups(rows, min_score=min_score, chain=chain))


@pytest.mark.parametrize("variant", ["dense", "sparse", "duplicates"])
@pytest.mark.parametrize("seed", range(3))
def test_searches_on_local_shards_match_engine(variant, seed, tmp_path):
    rows = make_vectors(seed, variant)
    assert_searches_match_engine(rows, write_shards(rows, tmp_path), client=None)
    options = {"k": None, "min_score": 0.8}
    assert ct.neighbors(tmp_path, **options) == ct.neighbors(rows, **options)
    assert ct.pairs(tmp_path, rows[:90], min_score=0.8) == ct.pairs(rows, rows[:90], min_score=0.8)


@pytest.mark.parametrize("source_type", ["dask", "npz", "parquet"])
def test_searches_on_cluster_match_engine(source_type, client, tmp_path):
    rows = make_vectors(7, "sparse" if source_type == "npz" else "dense")
    if source_type == "dask":
        dask_array = pytest.importorskip("dask.array")
        source = dask_array.from_array(rows, chunks=(tuple(SHARD_ROW_COUNTS), (3, 4)))
    elif source_type == "npz":
        source = write_shards(rows, tmp_path)
    else:
        source = write_shards(pl.DataFrame({"v": rows}), tmp_path)
    assert_searches_match_engine(rows, source, client)


def test_neighbors_matches_engine_with_large_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "MIN_PARTITION_ROWS", 1001)
    rows = np.random.default_rng(0).standard_normal((7000, 64), np.float32)
    rows[::9] = 0
    np.save(tmp_path / "rows.npy", rows)
    assert ct.neighbors(tmp_path, on_zero="skip") == ct.neighbors(rows, on_zero="skip")


def test_pairs_prepares_each_block_once_for_upper_triangle(tmp_path, monkeypatch):
    prepare_block, iter_cross_block_pairs = jobs.prepare_block, jobs.iter_cross_block_pairs
    prepared_ranges, tile_ranges = [], []

    def record_preparation(row_range, *arguments):
        prepared_ranges.append(row_range)
        return prepare_block(row_range, *arguments)

    def record_tile(block, query_range, *arguments):
        tile_ranges.append((query_range, block.chunk.row_range))
        return iter_cross_block_pairs(block, query_range, *arguments)

    monkeypatch.setattr(jobs, "prepare_block", record_preparation)
    monkeypatch.setattr(jobs, "iter_cross_block_pairs", record_tile)
    ct.pairs(write_shards(make_vectors(0), tmp_path))
    assert 0 < len(set(prepared_ranges)) == len(prepared_ranges) < len(tile_ranges)
    assert all(query_range.stop <= corpus_range.start for query_range, corpus_range in tile_ranges)


def test_invalid_vector_errors_report_global_row_index(client, tmp_path):
    rows = make_vectors(0)
    rows[[377, 390]] = 0
    with pytest.raises(ct.ZeroVectorError, match=r"vectors row 377 \(and 1 more\)"):
        ct.neighbors(write_shards(rows, tmp_path), client=client)
    rows[301, 2] = np.inf
    with pytest.raises(ValueError, match="corpus row 301 has a NaN"):
        ct.search(rows[:1], write_shards(rows, tmp_path), client=client)


@pytest.mark.parametrize("on_zero", ["skip", "zero"])
def test_groups_applies_on_zero_to_shards(tmp_path, on_zero):
    rows = make_vectors(0)
    rows[[377, 390]] = 0
    actual = ct.groups(write_shards(rows, tmp_path), min_score=0, on_zero=on_zero)
    assert np.array_equal(actual, ct.groups(rows, min_score=0, on_zero=on_zero))


def test_pairs_skips_missing_vectors_in_parquet(tmp_path):
    rows = make_vectors(0)
    missing_mask = (np.arange(ROW_COUNT) < 131) | (np.arange(ROW_COUNT) % 7 == 0)
    cells = [None if missing_mask[i] else row for i, row in enumerate(rows.tolist())]
    table = pl.DataFrame({"other": rows, "v": pl.Series(cells, dtype=pl.List(pl.Float32))})
    expected = ct.pairs(rows * ~missing_mask[:, None], on_zero="skip")
    assert ct.pairs(ct.Files(write_shards(table, tmp_path), "v")) == expected


def test_searches_accept_shards_with_no_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.empty((0, 3)))
    assert len(ct.neighbors(tmp_path)) == len(ct.groups(tmp_path)) == len(ct.pairs(tmp_path)) == 0
    assert ct.search([1, 2, 3], tmp_path).counts.tolist() == [0]


def test_pairs_rejects_shards_with_different_dimension_counts(tmp_path):
    np.save(tmp_path / "a.npy", np.empty((0, 3)))
    np.save(tmp_path / "b.npy", np.ones((2, 3)))
    np.save(tmp_path / "c.npy", np.ones((2, 4)))
    with pytest.raises(ValueError, match=r"3 in .*b\.npy, 4 in .*c\.npy"):
        ct.pairs(tmp_path)


def test_pairs_rejects_pattern_that_matches_no_files(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"\*\.parquet.*no shards"):
        ct.pairs(tmp_path / "*.parquet")


def test_pairs_rejects_address_as_client():
    with pytest.raises(TypeError, match=r"pass Client\(address\)"):
        ct.pairs([[1, 2]], client="tcp://127.0.0.1:8786")


def test_text_tasks_compute_idf_over_all_shards(client, tmp_path):
    left, right = make_text_table(0), make_text_table(1)[:150]
    write_shards(left, tmp_path)
    options = {"on": ["name", "town"], "keep": "max:zone", "block": "zone"}
    assert ct.dedupe(tmp_path, client=client, **options).equals(ct.dedupe(left, **options))
    options = {"on": "name", "one_to_one": True}
    expected = ct.match(left, right, **options)
    assert ct.match(tmp_path, right, client=client, **options).equals(expected)
    assert ct.dedupe(tmp_path, on="name").equals(ct.dedupe(left, on="name"))


def test_evidence_scoring_on_cluster_equals_local_result(client):
    rng = np.random.default_rng(0)
    people = linkage_samples.make_people(rng, 80)
    copies = linkage_samples.corrupt_rows(rng, people.head(30))
    table = pl.concat([people, copies])
    groups = ct.dedupe(table, client=client, explain=True)
    assert groups.equals(ct.dedupe(table, explain=True))
    assert groups["keep"].sum() == 80
    matches = ct.match(copies, people, client=client)
    assert matches.equals(ct.match(copies, people))
    assert len(matches) == 30


def test_dedupe_on_cluster_reads_only_dimension_probe_in_client(client, tmp_path, monkeypatch):
    table = record_oracle.make_table(0, ROW_COUNT)
    options = {"on": record_oracle.WEIGHTS, "chain": True, "min_score": 0.97}
    expected = ct.dedupe(table, **options).drop(list(record_oracle.WEIGHTS))
    write_shards(table, tmp_path)
    # Workers append to a pickled copy, so this list records only the client's reads.
    row_counts = []

    def read_row_range(*args, original=formats.read_row_range):
        frame = original(*args)
        row_counts.append(frame.height)
        return frame

    monkeypatch.setattr(formats, "read_row_range", read_row_range)
    assert ct.dedupe(tmp_path, client=client, **options).equals(expected)
    assert row_counts
    assert max(row_counts) <= 64
    assert sum(row_counts) < ROW_COUNT


def test_match_treats_vector_only_shards_as_array(client, tmp_path):
    rows = make_vectors(0)
    write_shards(pl.DataFrame({"v": rows}), tmp_path)
    assert ct.match(tmp_path, rows[:50], client=client).equals(ct.match(rows, rows[:50]))


def test_tasks_accept_shards_with_different_schemas(client, tmp_path):
    first_shard = pl.DataFrame({"name": [7.0, 8.0], "v": [None, None]})
    second_shard = pl.DataFrame({"town": ["a", "b"], "name": ["7", "8.0"], "v": [[1.0, 2], [2, 4]]})
    first_shard.write_parquet(tmp_path / "0.parquet")
    second_shard.write_parquet(tmp_path / "1.parquet")
    for on in ("name", ["name", "town"], "v"):
        expected = ct.dedupe(tmp_path, on=on).drop("v")
        assert ct.dedupe(tmp_path, on=on, client=client).equals(expected)
    assert ct.pairs(tmp_path).to_frame().rows() == [(2, 3, 1.0)]


def test_dedupe_accepts_empty_dask_array(client):
    dask_array = pytest.importorskip("dask.array")
    assert ct.dedupe(dask_array.zeros((0, 3)), client=client).shape == (0, 4)


def test_dedupe_accepts_dask_dataframe(client):
    dask_dataframe = pytest.importorskip("dask.dataframe")
    names = dask_dataframe.from_dict({"name": ["kettle", "boots", "kettle"]}, 2)
    assert ct.dedupe(names, client=client)["group"].to_list() == [0, 1, 0]


def test_write_pairs_resumes_after_interrupt(tmp_path, monkeypatch):
    rows = make_vectors(0)
    output_directory = tmp_path / "pairs"
    write_part = pair_writer._write_part
    write_count = 0

    def interrupt_stream(pair_stream):
        yield from pair_stream
        raise KeyboardInterrupt

    def interrupt_fourth_part(pair_stream, *arguments):
        nonlocal write_count
        write_count += 1
        if write_count == 4:
            pair_stream = interrupt_stream(pair_stream)
        return write_part(pair_stream, *arguments)

    monkeypatch.setattr(pair_writer, "_write_part", interrupt_fourth_part)
    with pytest.raises(KeyboardInterrupt):
        ct.write_pairs(output_directory, rows, min_score=0.7)
    assert len(list(output_directory.glob("*.parquet"))) == 3
    assert not (output_directory / "_SUCCESS").exists()

    result = ct.write_pairs(output_directory, rows, min_score=0.7)
    assert result.reused_parts == 3
    assert write_count == result.parts + 1
    pairs = read_sorted_pairs(output_directory)
    assert pairs.equals(ct.pairs(rows, min_score=0.7).to_frame())
    assert result.pairs == len(pairs)
    assert (output_directory / "_SUCCESS").exists()


def test_write_pairs_rejects_directory_of_different_job(tmp_path):
    rows = make_vectors(0)
    modified_rows = rows.copy()
    modified_rows[-1, -1] += 1
    ct.write_pairs(tmp_path, rows, min_score=0.7)
    original_paths = sorted(tmp_path.iterdir())
    for inputs, min_score, expected_message in [
        ((rows,), 0.8, "min_score 0.7, not 0.8"),
        ((rows, rows), 0.7, "input count 1, not 2"),
        ((modified_rows,), 0.7, "different rows"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            ct.write_pairs(tmp_path, *inputs, min_score=min_score)
    assert sorted(tmp_path.iterdir()) == original_paths


def test_write_pairs_rejects_directory_with_unrelated_contents(tmp_path):
    (tmp_path / "unrelated").mkdir()
    with pytest.raises(ValueError, match="new or empty directory"):
        ct.write_pairs(tmp_path, make_vectors(0))


def test_pairs_command_writes_inside_shard_directory(tmp_path, monkeypatch, run_command):
    rows = make_vectors(0)
    monkeypatch.chdir(write_shards(rows, tmp_path))
    status, _, _ = run_command("pairs", ".", "-o", "pairs")
    assert status == 0
    _, _, stderr = run_command("pairs", ".", "-o", "pairs")
    assert "from an earlier run" in stderr
    assert read_sorted_pairs(tmp_path / "pairs").equals(ct.pairs(rows).to_frame())


def test_pairs_command_rejects_file_as_output(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(write_shards(make_vectors(0), tmp_path))
    status, _, _ = run_command("pairs", ".", "-o", "pairs.csv")
    assert status == 2
    assert not (tmp_path / "pairs.csv").exists()


def test_pairs_command_resumes_cluster_job_locally(client, tmp_path, run_command):
    rows = make_vectors(1)
    table = pl.DataFrame({"id": np.arange(ROW_COUNT) * 2, "v": rows})
    output_directory = tmp_path / "pairs"
    arguments = "pairs", str(write_shards(table, tmp_path / "shards")), "-o", str(output_directory)
    status, _, _ = run_command(*arguments, "--scheduler", client.scheduler.address)
    assert status == 0
    min(output_directory.glob("*.parquet")).write_bytes(b"PAR1")  # a truncated part
    _, _, stderr = run_command(*arguments)
    part_count = len(list(output_directory.glob("*.parquet")))
    assert f"{part_count - 1} of them from an earlier run" in stderr
    assert read_sorted_pairs(output_directory).equals(ct.pairs(rows).to_frame())


@pytest.mark.parametrize(
    ("command", "options"), [("dedupe", []), ("search", ["1,0,1,0,1,0,1", "--where", "id>99"])]
)
def test_command_on_cluster_matches_local_output(client, tmp_path, run_command, command, options):
    table = pl.DataFrame({"id": np.arange(ROW_COUNT) * 2, "v": make_vectors(1)})
    arguments = command, str(write_shards(table, tmp_path)), *options
    status, stdout, stderr = run_command(*arguments)
    assert status == 0
    assert run_command(*arguments, "--scheduler", client.scheduler.address) == (0, stdout, stderr)


@pytest.mark.parametrize("run_job", [ct.neighbors, ct.groups])
def test_job_result_is_unchanged_when_worker_is_killed(run_job, client):
    rows = make_vectors(2)
    client.wait_for_workers(2)
    worker_pid = min(client.run(os.getpid).values())
    kill_event = threading.Event()

    def kill_worker_once(completed_fraction):
        if completed_fraction > 0.3 and not kill_event.is_set():
            kill_event.set()
            os.kill(worker_pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    actual = run_job(rows, min_score=0.7, client=client, progress=kill_worker_once)
    assert kill_event.is_set()
    assert np.all(actual == run_job(rows, min_score=0.7))


def test_job_raises_connection_error_when_scheduler_stops():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(n_workers=1, **CLUSTER_OPTIONS) as cluster,
        distributed.Client(cluster.scheduler_address, set_as_default=False, timeout=1) as client,
        pytest.raises(ConnectionError, match="Dask scheduler was lost"),
    ):
        ct.neighbors(make_vectors(2), client=client, progress=lambda _: cluster.close())

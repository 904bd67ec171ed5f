"""Saved collections, compared with an in-memory index, a new build and an unfiltered search."""

import itertools
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import text_corpora
import vector_corpora
from harness import format_duration, print_header, print_row
from measurement import time_call

import costheta as ct

ROW_COUNT = 1_000_000
BATCH_ROW_COUNT = 20_000
COMMIT_COUNT = 1000
STREAMED_ROW_COUNT = 5_000_000
STREAMED_BATCH_ROW_COUNT = 250_000
ROUND_COUNT = 5
SINGLE_QUERY_COUNT = 20

# Selectivity: a function from a counter to a filter, so that consecutive filters differ.
FILTER_FACTORIES = {
    "1%": lambda counter: {"category": str(counter % 100)},
    "50%": lambda counter: {"price": {"<": 50 + counter / 1e6}},
    "99%": lambda counter: {"category": {"!=": str(counter % 100)}},
}

# Prints the seconds to open and search, first without and then with the imports.
_OPEN_SCRIPT = """
import sys, time
start_time = time.perf_counter()
import numpy, costheta
open_collection, import_end_time = costheta.Collection.open, time.perf_counter()
open_collection(sys.argv[1]).search(eval(sys.argv[2]))
print(time.perf_counter() - import_end_time, time.perf_counter() - start_time)
"""

# Prints build seconds, search seconds, and peak anonymous memory (no page cache) in GB.
_STREAM_SCRIPT = """
import re, sys, threading, time, numpy, costheta
peak_kilobytes = 0
def sample_memory():
    global peak_kilobytes
    while True:
        time.sleep(0.01)
        status = open("/proc/self/status").read()
        peak_kilobytes = max(peak_kilobytes, int(re.findall(r"RssAnon:\\s*(\\d+)", status)[0]))
threading.Thread(target=sample_memory, daemon=True).start()
source_path, output_directory, query_path = sys.argv[1:]
start_time = time.perf_counter()
collection = costheta.Collection.create(output_directory, source_path, on="vector", id="id")
build_end_time = time.perf_counter()
collection.search(numpy.load(query_path))
print(build_end_time - start_time, time.perf_counter() - build_end_time, peak_kilobytes / 2**20)
"""


def _run_script(script, *arguments):
    """Run `script` in a new interpreter, and return the numbers that it prints."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return list(map(float, output.split()))


def _measure_interleaved(*runs):
    """Return the median duration of each run over interleaved rounds, after one warm-up round."""
    rounds = [[time_call(run)[1] for run in runs] for _ in range(1 + ROUND_COUNT)]
    return [statistics.median(durations) for durations in zip(*rounds[1:], strict=True)]


def _print_duration(name, seconds, baseline_name="", baseline_seconds=None):
    baseline_cell = ratio_cell = ""
    if baseline_seconds is not None:
        baseline_cell = f"{baseline_name} {format_duration(baseline_seconds)}"
        ratio_cell = f"{100 * seconds / baseline_seconds:.3g}%"
    print_row(name, format_duration(seconds), baseline_cell, ratio_cell)


def _build_table(first_id, column_name, values):
    ids = pl.Series(np.arange(first_id, first_id + len(values)))
    categories = pl.Series(np.random.default_rng(first_id).integers(100, size=len(values)))
    return pl.DataFrame(
        {
            "id": "row-" + ids.cast(pl.String),
            "category": categories.cast(pl.String),
            "price": categories,
            column_name: values,
        }
    )


def _generate_vector_table(vectors, first_id, row_count):
    """Return rows whose vector is `a + 0.5 * b`, for random rows `a` and `b` of `vectors`."""
    left, right = np.random.default_rng(first_id).integers(len(vectors), size=(2, row_count))
    return _build_table(first_id, "vector", vectors[left] + np.float32(0.5) * vectors[right])


def _generate_text_table(texts, first_id, row_count):
    """Return rows whose text concatenates two random elements of `texts`."""
    left, right = np.random.default_rng(first_id).integers(len(texts), size=(2, row_count))
    return _build_table(first_id, "text", texts[left] + " " + texts[right])


def _report_single_queries(name, queries, search, baseline_name, baseline_search):
    def search_one_at_a_time(search_function):
        return [search_function(queries[i : i + 1]) for i in range(SINGLE_QUERY_COUNT)]

    seconds, baseline_seconds = _measure_interleaved(
        partial(search_one_at_a_time, search), partial(search_one_at_a_time, baseline_search)
    )
    name = f"{name}, {SINGLE_QUERY_COUNT} queries, one at a time"
    _print_duration(name, seconds, baseline_name, baseline_seconds)


def _report_searches(name, queries, search, baseline_name, baseline_search):
    """Print one row for the batch of `queries` and one for single queries."""
    seconds, baseline_seconds = _measure_interleaved(
        partial(search, queries), partial(baseline_search, queries)
    )
    _print_duration(f"{name}, {len(queries):,} queries", seconds, baseline_name, baseline_seconds)
    _report_single_queries(name, queries, search, baseline_name, baseline_search)


def _report_filter(collection, queries, selectivity, create_filter):
    filters = map(create_filter, itertools.count())

    def search_with_new_filter(query_rows):
        return collection.search(query_rows, where=next(filters))

    baseline = "no filter", collection.search
    _report_searches(f"A new {selectivity} filter", queries, search_with_new_filter, *baseline)
    search_with_same_filter = partial(collection.search, where=create_filter(0))
    _report_single_queries("The same filter again", queries, search_with_same_filter, *baseline)


def _report_upserts(collection, generate_table, build_seconds):
    # Each commit inserts 50 rows and replaces 50 rows.
    batches = [
        pl.concat([generate_table(ROW_COUNT + 50 * i, 50), generate_table(997 * i, 50)])
        for i in range(COMMIT_COUNT)
    ]
    durations = [time_call(collection.upsert, batch)[1] for batch in batches]
    for statistic, seconds in (
        ("median", statistics.median(durations)),
        ("mean", statistics.mean(durations)),
    ):
        name = f"Upsert 100 rows: {statistic} of {COMMIT_COUNT:,} commits"
        _print_duration(name, seconds, "a build", build_seconds)


def _report_collection(directory, generate_table, column_name, queries, first_query):
    create_collection = partial(ct.Collection.create, on=column_name, id="id")
    first_ids = range(0, ROW_COUNT, BATCH_ROW_COUNT)
    table = pl.concat([generate_table(i, BATCH_ROW_COUNT) for i in first_ids], rechunk=True)
    create_collection(directory / "warm-up", table[:50_000]).search(queries)
    collection, build_seconds = time_call(create_collection, directory / "collection", table)
    _print_duration(f"Build and save {ROW_COUNT:,} rows of {column_name}", build_seconds)

    open_seconds, total_seconds = min(
        _run_script(_OPEN_SCRIPT, collection.path, repr(first_query)) for _ in range(3)
    )
    _print_duration("Open and run one query", open_seconds)
    _print_duration("Import, open and run one query", total_seconds)

    collection = ct.Collection.open(collection.path)
    if column_name == "vector":
        index = ct.Index(table[column_name], copy=False)
        _report_searches("Opened", queries, collection.search, "`Index`", index.search)
        del index
    for selectivity, create_filter in FILTER_FACTORIES.items():
        _report_filter(collection, queries, selectivity, create_filter)

    _report_upserts(collection, generate_table, build_seconds)
    rebuilt = create_collection(directory / "rebuilt", collection.to_frame())
    assert collection.search(queries).equals(rebuilt.search(queries)), "rebuilt results differ"
    _report_searches("After the commits", queries, collection.search, "a rebuild", rebuilt.search)


def report_saved_collections(embeddings, wordnet):
    print_header("Workload", "Time", "Baseline", "Relative time")
    queries, corpus = vector_corpora.split_queries(embeddings)
    with tempfile.TemporaryDirectory() as directory:
        generate_table = partial(_generate_vector_table, corpus)
        _report_collection(Path(directory), generate_table, "vector", queries, queries[0].tolist())

    definitions = pl.Series(text_corpora.read_definitions(wordnet))
    queries = text_corpora.read_usage_examples(wordnet)[::40][:1000]
    with tempfile.TemporaryDirectory() as directory:
        generate_table = partial(_generate_text_table, definitions)
        _report_collection(Path(directory), generate_table, "text", queries, queries[0])


def report_streamed_build(embeddings):
    from pyarrow import parquet

    queries, corpus = vector_corpora.split_queries(embeddings)
    generate_table = partial(_generate_vector_table, corpus)
    with tempfile.TemporaryDirectory() as directory:
        source_path, query_path = Path(directory, "rows.parquet"), Path(directory, "queries.npy")
        np.save(query_path, queries)
        with parquet.ParquetWriter(source_path, generate_table(0, 1).to_arrow().schema) as writer:
            for first_id in range(0, STREAMED_ROW_COUNT, STREAMED_BATCH_ROW_COUNT):
                writer.write_table(generate_table(first_id, STREAMED_BATCH_ROW_COUNT).to_arrow())
        build_seconds, search_seconds, peak_gigabytes = _run_script(
            _STREAM_SCRIPT, source_path, Path(directory, "collection"), query_path
        )
    print(
        f"{STREAMED_ROW_COUNT:,} x {corpus.shape[1]} from Parquet: "
        f"built in {format_duration(build_seconds)}; "
        f"{len(queries):,} queries in {format_duration(search_seconds)}; "
        f"peak memory {peak_gigabytes:.2f} GB, excluding the page cache."
    )

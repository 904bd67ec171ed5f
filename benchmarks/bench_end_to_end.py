"""End-to-end costs: index construction, command startup, whole tasks and `explain=True`."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import timeit
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import text_corpora
import vector_corpora
from harness import format_duration, format_shape, print_header, print_row
from measurement import time_call

import costheta as ct

TASK_ROW_COUNTS = (200, 20_000, 200_000)

# Command line: the equivalent Python call on the tables of `_build_task_tables`.
TASKS = {
    "search rows.csv --queries others.csv": lambda tables: ct.Collection(tables["rows"]).search(
        tables["others"]["text"]
    ),
    "match others.csv rows.csv": lambda tables: ct.match(tables["others"], tables["rows"]),
    "dedupe rows.csv": lambda tables: ct.dedupe(tables["rows"]),
    "cluster rows.csv": lambda tables: ct.cluster(tables["rows"]),
    "recommend ratings.csv": lambda tables: ct.Recommender(
        tables["ratings"], user="user", item="item", rating="rating"
    ).recommend(),
    "calibrate scores.csv": lambda tables: ct.calibrate(
        tables["scores"]["score"], tables["scores"]["label"]
    ),
}


def _time_command(arguments, environment, repeat_count):
    """Return the formatted median duration of `costheta *arguments` in a new process."""
    command = [sys.executable, "-m", "costheta", *arguments]
    run_command = partial(subprocess.run, command, env=environment, check=True, capture_output=True)
    durations = [time_call(run_command)[1] for _ in range(repeat_count)]
    return format_duration(statistics.median(durations))


def _report_index_build(rows):
    ct.Index(rows, copy=False)  # loads the kernels
    seconds = time_call(ct.Index, rows, copy=False)[1]
    tracemalloc.start()
    index = ct.Index(rows, copy=False)
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del index
    print_row(
        format_shape(rows),
        format_duration(seconds),
        f"{retained_bytes / rows.nbytes:.1%}; {peak_bytes / rows.nbytes:.1%} while building",
    )


def report_startup_costs(embeddings):
    print_header("Corpus", "Build time", "Memory added to the float32 corpus")
    _report_index_build(vector_corpora.remap_dimensions(embeddings, 64))
    _report_index_build(embeddings)
    _report_index_build(vector_corpora.remap_dimensions(embeddings, 1536))

    print()
    print_header("Command", "Time")
    with tempfile.TemporaryDirectory() as directory:
        corpus_path, query_path = Path(directory, "corpus.npy"), Path(directory, "queries.npy")
        search_arguments = ["search", corpus_path, "--queries", query_path]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(directory, "cache"))}
        print_row("`--help`", _time_command(["--help"], environment, 5))
        for row_count, query_count in ((1000, 1), (len(embeddings), 1000)):
            np.save(corpus_path, embeddings[:row_count])
            np.save(query_path, embeddings[-query_count:])
            environment["NUMBA_CACHE_DIR"] = str(Path(directory, f"cache-{row_count}"))
            name = f"`search`, {query_count:,} x {row_count:,} rows"
            print_row(f"{name}, cold kernel cache", _time_command(search_arguments, environment, 1))
            print_row(f"{name}, warm kernel cache", _time_command(search_arguments, environment, 5))


def _build_task_tables(passages, row_count):
    """Return five-word phrases, a misspelled copy of every tenth, word ratings and scores."""
    rng = np.random.default_rng(0)
    texts = [" ".join(passage.split()[:5]) for passage in passages[: 2 * row_count : 2]]
    rows = pl.DataFrame({"id": np.arange(row_count), "text": texts})
    words = rows.select(user="id", item=pl.col("text").str.split(" ")).explode("item")
    ratings = words.with_columns(pl.col("user") // 10, rating=rng.integers(1, 6, len(words)))
    scores = rng.random(row_count)
    return {
        "rows": rows,
        "others": rows[::10].with_columns(pl.col("text").str.replace("e", "a")),
        "ratings": ratings,
        "scores": pl.DataFrame({"score": scores, "label": rng.random(row_count) < scores}),
    }


def report_task_durations(gcide):
    """Time each task's function and command, on a corpus that no default was tuned on."""
    passages = text_corpora.read_gcide_passages(gcide)
    cells_by_command = {command_line: [] for command_line in TASKS}
    for row_count in TASK_ROW_COUNTS:
        tables = _build_task_tables(passages, row_count)
        with tempfile.TemporaryDirectory() as directory:
            for name, table in tables.items():
                table.write_csv(Path(directory, f"{name}.csv"))
            for command_line, run_task in TASKS.items():
                run_task(tables)  # loads the kernels
                function_time = format_duration(time_call(run_task, tables)[1])
                arguments = [
                    Path(directory, argument) if argument.endswith(".csv") else argument
                    for argument in [*command_line.split(), "-o", "result.csv"]
                ]
                command_time = _time_command(arguments, os.environ, 1)
                cells_by_command[command_line].append(f"{function_time}; {command_time}")
    print_header("Function; command", *(f"{row_count:,} rows" for row_count in TASK_ROW_COUNTS))
    for command_line, cells in cells_by_command.items():
        print_row(f"`{command_line.split()[0]}`", *cells)


def report_explain_overhead(cranfield, place_names):
    """Time searches and a match with and without `explain=True`, as the minimum of five calls."""
    workloads = {}
    if cranfield:
        dataset = text_corpora.read_cranfield(cranfield)
        collection = ct.Collection(pl.DataFrame(dataset.columns))
        workloads["One query"] = partial(collection.search, dataset.queries[0])
        workloads["All queries"] = partial(collection.search, dataset.queries, k=500)
    if place_names:
        names = text_corpora.read_place_names(place_names)
        random.Random(0).shuffle(names)
        left, right = names[:20_000], names[20_000:70_000]
        workloads["`match`"] = partial(ct.match, left, right, k=5, min_score=0)

    print_header("Workload", "Hits", "`explain=False`", "`explain=True`")
    for name, run_workload in workloads.items():
        hit_count = len(run_workload(explain=True))
        durations = [
            min(timeit.repeat(partial(run_workload, explain=explain), number=1, repeat=5))
            for explain in (False, True)
        ]
        print_row(name, f"{hit_count:,}", *map(format_duration, durations))

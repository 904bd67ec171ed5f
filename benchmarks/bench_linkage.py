"""Quality and speed of `match` and `dedupe` with their defaults, on tables and on names."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import peer_worker
import polars as pl
import record_corpora
import text_corpora
import worker_peers
from harness import Comparison, format_duration, print_header, print_row, skip_result_check
from measurement import profile_process
from record_corpora import LinkageSet
from threadpoolctl import threadpool_limits

import costheta as ct

PLACE_NAME_COUNTS = (1_000, 200_000)
PERSON_COUNT = 1_000_000
GENERATED_ROW_COUNT = 2_000
WARM_UP_ROW_COUNT = 10_000
# Estimating u can dominate Splink's time. Its default, then the size that its docs call adequate.
SPLINK_SAMPLED_PAIR_COUNTS = (1_000_000, 10_000_000)


def _evaluate_defaults(dataset, scoring="auto"):
    """Return the pairwise metrics, the number of false merges, and the number of entities at risk.

    In a `LinkageSet`, a false merge is a matched left row that has no true match.
    """
    if isinstance(dataset, LinkageSet):
        matches = ct.match(dataset.left, dataset.right, scoring=scoring)
        pairs = matches["left_row", "right_row"].to_numpy()
        unpaired_rows = np.setdiff1d(np.arange(len(dataset.left)), dataset.true_pairs[:, 0])
        metrics = record_corpora.compute_linkage_metrics(dataset.true_pairs, pairs)
        return metrics, np.isin(unpaired_rows, pairs[:, 0]).sum(), len(unpaired_rows)
    groups = ct.dedupe(dataset.table, scoring=scoring)["group"]
    return (
        record_corpora.compute_duplicate_metrics(dataset.true_groups, groups),
        record_corpora.count_false_merges(dataset.true_groups, groups),
        len(np.unique(dataset.true_groups)),
    )


def _format_metrics(metrics):
    return [f"{value:.3f}" for value in metrics]


def _report_benchmarks(data_directory):
    print_header("Benchmark", "F1", "Precision", "Recall", 'F1 with `scoring="cosine"`')
    benchmark_metrics = []
    for name, datasets in record_corpora.read_benchmarks(data_directory).items():
        metrics = np.mean([_evaluate_defaults(dataset)[0] for dataset in datasets], axis=0)
        cosine_f1_values = [_evaluate_defaults(dataset, "cosine")[0].f1 for dataset in datasets]
        metrics = np.append(metrics, np.mean(cosine_f1_values))
        benchmark_metrics.append(metrics)
        label = name if len(datasets) == 1 else f"{name}, mean of {len(datasets)}"
        print_row(label, *_format_metrics(metrics))
    mean_metrics = np.mean(benchmark_metrics, axis=0)
    print_row(f"Mean of {len(benchmark_metrics)}", *_format_metrics(mean_metrics))


def _iter_variants(data_directory):
    yield record_corpora.remove_half_of_true_matches(record_corpora.read_abt_buy(data_directory))
    yield record_corpora.add_febrl_relatives(record_corpora.read_febrl(data_directory))
    yield record_corpora.thin_groups(record_corpora.read_chicago(data_directory))


def _iter_generated_sets():
    yield record_corpora.generate_people(GENERATED_ROW_COUNT)
    household_options = {
        "Households": {},
        "Households without birth dates": {"has_birth_date": False},
        "Households with id numbers": {"has_id": True},
        "Households with 10% duplicates": {"duplicate_fraction": 0.1},
    }
    for name, options in household_options.items():
        yield record_corpora.generate_households(GENERATED_ROW_COUNT, **options)._replace(name=name)
    yield record_corpora.generate_customers_with_shared_categories(GENERATED_ROW_COUNT)
    yield record_corpora.generate_payments(GENERATED_ROW_COUNT)
    yield record_corpora.generate_citations(GENERATED_ROW_COUNT)


def _report_false_merges(title, datasets):
    print_header(title, "F1", "Precision", "Recall", "False merges")
    for dataset in datasets:
        metrics, false_merge_count, entity_count = _evaluate_defaults(dataset)
        if isinstance(dataset, LinkageSet):
            unit, has_true_pairs = "left rows without a true match", len(dataset.true_pairs) > 0
        else:
            unit, has_true_pairs = "entities", entity_count < len(dataset.table)
        metric_cells = _format_metrics(metrics) if has_true_pairs else [""] * len(metrics)
        print_row(dataset.name, *metric_cells, f"{false_merge_count:,} of {entity_count:,} {unit}")


def report_linkage_quality(linkage_data):
    if linkage_data:
        _report_benchmarks(linkage_data)
        print()
        _report_false_merges("Variant", _iter_variants(linkage_data))
        print()
    _report_false_merges("Generated set", _iter_generated_sets())


def create_grouper_run(worker, function_name, *columns, **options):
    """Return a run of string_grouper whose result is an array, with row indices in column 0."""
    options["number_of_processes"] = ct.thread_count()
    string_lists = [column.to_list() for column in columns]
    return worker.create_run(
        worker_peers.prepare_string_grouper, function_name, string_lists, options
    )


def iter_name_comparisons(worker, place_names, row_count):
    if not place_names:
        return
    all_names = pd.Series(text_corpora.read_place_names(place_names), name="name")
    for name_count in [row_count] if row_count else PLACE_NAME_COUNTS:
        names = all_names[:name_count]
        # string_grouper's default threshold is 0.8.
        for label, options in (("with defaults", {}), ("at 0.8", {"min_score": 0.8})):
            yield Comparison(
                f"dedupe: {len(names):,} place names {label}",
                partial(ct.dedupe, names, **options),
                {"string_grouper": create_grouper_run(worker, "group_similar_strings", names)},
                skip_result_check,
            )
        left, right = names[::2], names[1::2]
        peer_run = create_grouper_run(worker, "match_most_similar", right, left, min_similarity=0.5)
        yield Comparison(
            f"match: {len(left):,} x {len(right):,} place names",
            partial(ct.match, left, right),
            {"string_grouper": peer_run},
            skip_result_check,
        )


def _profile_dedupe(table_path, thread_count):
    table = pl.read_parquet(table_path)
    with ct.limit_threads(thread_count), threadpool_limits(thread_count):
        ct.dedupe(table.head(WARM_UP_ROW_COUNT))  # compiles or loads the kernels
        return profile_process(lambda: ct.dedupe(table)["group"].to_numpy())


def _profile_costheta(table_path, thread_count):
    with ProcessPoolExecutor(
        max_workers=1,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=os.putenv,
        initargs=("POLARS_MAX_THREADS", str(thread_count)),
    ) as executor:
        return executor.submit(_profile_dedupe, table_path, thread_count).result()


def _profile_splink(table_path, thread_count, sampled_pair_count, peer_python):
    arguments = (str(table_path), thread_count, sampled_pair_count)
    with (
        peer_worker.start_worker(peer_python, thread_count) as worker,
        worker.create_run(worker_peers.prepare_splink, *arguments) as run,
    ):
        name = f"Splink {worker.versions['splink']}, u from {sampled_pair_count:,} pairs"
        return name, run.apply_function(profile_process)


def report_person_dedupe(peer_python, row_count):
    """Time one run of each library in a new process, from a table in memory to its groups."""
    people = record_corpora.generate_people(row_count or PERSON_COUNT)
    thread_count = ct.thread_count()
    title = f"{len(people.table):,} people"
    print_header(title, "Time", "Ratio", "F1", "Precision", "Recall", "Process peak MB")

    def print_profile(name, profile, ratio_cell=""):
        metrics = record_corpora.compute_duplicate_metrics(people.true_groups, profile.result)
        duration = format_duration(profile.seconds)
        print_row(name, duration, ratio_cell, *_format_metrics(metrics), profile.peak_megabytes)

    with tempfile.TemporaryDirectory() as directory:
        table_path = Path(directory, "people.parquet")
        people.table.write_parquet(table_path)
        profile = _profile_costheta(table_path, thread_count)
        print_profile("costheta", profile)
        for pair_count in SPLINK_SAMPLED_PAIR_COUNTS:
            name, peer_profile = _profile_splink(table_path, thread_count, pair_count, peer_python)
            print_profile(name, peer_profile, f"{peer_profile.seconds / profile.seconds:.1f}x")

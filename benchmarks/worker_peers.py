"""The calls to the peers in peer-requirements.txt, which execute in the peer worker.

Each `prepare_*` function does the untimed setup and returns the callable to time. Peers are
imported inside functions, because the main process imports this module without them.
"""

import copyreg
import importlib
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

_SPLINK_THRESHOLD = 0.95  # the match probability in the example of Splink's clustering method


def prepare_paired_cosines(module_name, function_name, left, right, thread_count):
    """NumKong's and SimSIMD's calls have no thread option but release the GIL, so split by rows."""
    module = importlib.import_module(module_name)
    if allowed_capabilities := os.environ.get("BENCHMARK_SIMD_CAPABILITIES", "").split():
        for capability, is_enabled in module.get_capabilities().items():
            if is_enabled and capability not in allowed_capabilities:
                module.disable_capability(capability)
    compute_distances = getattr(module, function_name)
    chunks = [np.array_split(rows, thread_count) for rows in (left, right)]
    executor = ThreadPoolExecutor(thread_count)
    return lambda: 1 - np.concatenate(list(executor.map(compute_distances, *chunks)))


def prepare_sparse_top_k(queries, corpus, k, options):
    from sp_matmul_rs import sp_matmul_topn

    return partial(sp_matmul_topn, queries, corpus.T.tocsr(), k, **options)


def prepare_string_grouper(function_name, string_lists, options):
    """The two environments have different major versions of pandas, so its objects are not sent."""
    import pandas as pd
    import string_grouper

    copyreg.pickle(pd.DataFrame, lambda frame: (np.asarray, (frame.to_numpy(),)))
    columns = [pd.Series(strings, name="name") for strings in string_lists]
    return partial(getattr(string_grouper, function_name), *columns, **options)


def _create_implicit_model(class_name="ItemItemRecommender", **options):
    from implicit import nearest_neighbours

    warnings.filterwarnings(
        "ignore", module="implicit"
    )  # it warns about its own format conversions
    return getattr(nearest_neighbours, class_name)(**options)


def _fit_implicit(model, matrix):
    model.fit(matrix, show_progress=False)
    return model.similarity


def prepare_implicit_fit(matrix, k, thread_count):
    model = _create_implicit_model(K=k, num_threads=thread_count)
    return partial(_fit_implicit, model, matrix.astype(np.float64))


def prepare_implicit_table_fit(build_matrix, k, thread_count):
    """The time includes `build_matrix()`."""
    model = _create_implicit_model(K=k, num_threads=thread_count)
    return lambda: _fit_implicit(model, build_matrix().astype(np.float64))


def _bind_all_users(model, preferences, k):
    user_indices = np.arange(preferences.shape[0])
    return partial(model.recommend, user_indices, preferences.astype(np.float64), N=k)


def prepare_implicit_recommend(similarities, preferences, k, thread_count):
    model = _create_implicit_model(num_threads=thread_count)
    model.__setstate__({"similarity": similarities})
    return _bind_all_users(model, preferences, k)


def compute_implicit_recommendations(class_name, neighbor_count, preferences, k):
    """Fit a model and return the indices of each user's top `k` items."""
    model = _create_implicit_model(class_name, K=neighbor_count)
    _fit_implicit(model, preferences)
    return _bind_all_users(model, preferences, k)()[0]


def _create_splink_settings():
    """Return a model for the columns of `record_corpora.generate_people`."""
    import splink.comparison_level_library as levels
    import splink.comparison_library as comparisons
    from splink import SettingsCreator, block_on

    # The model assumes independent comparisons, so the correlated address columns form one.
    address_columns = ("street", "postcode", "city")
    address_comparison = comparisons.CustomComparison(
        output_column_name="address",
        comparison_levels=[
            levels.And(*map(levels.NullLevel, address_columns)),
            levels.ExactMatchLevel("street", term_frequency_adjustments=True),
            levels.LevenshteinLevel("street", 2),
            levels.ExactMatchLevel("postcode", term_frequency_adjustments=True),
            levels.ExactMatchLevel("city", term_frequency_adjustments=True),
            levels.ElseLevel(),
        ],
    )
    return SettingsCreator(
        link_type="dedupe_only",
        comparisons=[
            comparisons.ForenameSurnameComparison(
                "first_name", "surname", forename_surname_concat_col_name="full_name"
            ),
            comparisons.DateOfBirthComparison("dob", input_is_string=False),
            address_comparison,
            comparisons.EmailComparison("email"),
            comparisons.ExactMatch("phone"),
        ],
        blocking_rules_to_generate_predictions=[
            block_on("phone"),
            block_on("email"),
            block_on("dob", "surname"),
            block_on("dob", "first_name"),
            block_on("dob", "postcode"),
            block_on("street", "postcode"),
            block_on("full_name", "city"),
        ],
        retain_matching_columns=False,
    )


def _dedupe_with_splink(people, thread_count, sampled_pair_count):
    """Clean, train, predict and cluster. Return the group of each row of the Arrow table."""
    import duckdb
    from splink import DuckDBAPI, Linker, block_on

    people = people.append_column("unique_id", [np.arange(len(people))])
    connection = duckdb.connect(config={"threads": thread_count})
    connection.execute("set enable_progress_bar = false")
    cleaned_people = connection.from_arrow(people).project(
        "* replace (right(regexp_replace(phone, '[^0-9]', '', 'g'), 10) as phone, "
        "try_cast(dob as date) as dob), "
        "first_name || ' ' || surname as full_name"
    )
    cleaned_people.create("people")
    linker = Linker(
        DuckDBAPI(connection).register("people"), _create_splink_settings(), log_level="ERROR"
    )
    linker.training.estimate_probability_two_random_records_match(
        [block_on("phone"), block_on("full_name", "dob")], recall=0.8
    )
    linker.training.estimate_u_using_random_sampling(max_pairs=sampled_pair_count)
    for blocking_rule in (block_on("phone"), block_on("first_name", "surname", "dob")):
        linker.training.estimate_parameters_using_expectation_maximisation(
            blocking_rule, estimate_without_term_frequencies=True
        )
    predictions = linker.inference.predict(threshold_match_probability=_SPLINK_THRESHOLD)
    clusters = linker.clustering.cluster_pairwise_predictions_at_threshold(
        predictions, threshold_match_probability=_SPLINK_THRESHOLD
    )
    groups = clusters.as_duckdbpyrelation().order("unique_id").project("cluster_id")
    return groups.fetchnumpy()["cluster_id"]


def prepare_splink(table_path, thread_count, sampled_pair_count):
    from pyarrow import parquet

    _create_splink_settings()  # imports Splink outside the timed call
    importlib.import_module("splink.internals.duckdb.database_api")
    people = parquet.read_table(table_path)
    return partial(_dedupe_with_splink, people, thread_count, sampled_pair_count)

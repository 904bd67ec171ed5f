"""Properties of evidence scoring that hold for any seeded table."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import linear_sum_assignment

import costheta as ct
from costheta.engine import threads
from costheta.tasks.linkage import candidates
from tests.support.linkage_samples import (
    TABLE_FACTORIES,
    capture_plan,
    corrupt_rows,
    find_groups,
    find_pairs,
    make_names,
    make_people,
    make_words,
    plant_duplicates,
    to_partition,
)

for_each_table = pytest.mark.parametrize("make_table", TABLE_FACTORIES)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def make_ambiguous_table(rng, make_table):
    """Return several generations of corrupted copies, whose scores straddle the threshold."""
    generations = [make_table(rng, 60)]
    for row_count in (40, 30, 20):
        generations.append(corrupt_rows(rng, generations[-1].head(row_count)))
    return pl.concat(generations)


def make_sliding_windows(rng):
    """Return texts of 8 words, of which each shares 7 with the next."""
    words = make_words(rng, 24)
    return [" ".join(words[start : start + 8]) for start in range(17)]


@for_each_table
@pytest.mark.parametrize("seed", range(2))
def test_dedupe_returns_same_groups_after_rows_are_shuffled(make_table, seed):
    rng = np.random.default_rng(seed)
    table = make_ambiguous_table(rng, make_table)
    expected = to_partition(find_groups(table))
    assert 60 <= len(expected) < len(table)
    order = rng.permutation(len(table))
    assert to_partition(find_groups(table[order]), order) == expected


@for_each_table
def test_dedupe_returns_same_scores_with_shuffled_and_constant_columns(make_table, rng):
    table = make_ambiguous_table(rng, make_table)
    changed = table.with_columns(status=pl.lit("active"), version=7, note=None)
    changed = changed.select(rng.permutation(changed.columns).tolist())
    assert ct.dedupe(changed)["group", "score"].equals(ct.dedupe(table)["group", "score"])


@for_each_table
def test_match_returns_same_scores_after_rows_and_columns_are_shuffled(make_table, rng):
    right = make_table(rng, 60)
    left = corrupt_rows(rng, right.head(30))
    expected = ct.match(left, right)[:, :3].rows()
    assert expected
    left_order, right_order = rng.permutation(30), rng.permutation(60)
    matches = ct.match(left[left_order], right[right_order].select(right.columns[::-1]))
    rows = [(left_order[i], right_order[j], score) for i, j, score in matches[:, :3].rows()]
    assert sorted(rows) == expected


@for_each_table
def test_match_and_dedupe_return_same_result_for_any_thread_count(make_table, rng, monkeypatch):
    table = make_ambiguous_table(rng, make_table)
    monkeypatch.setattr(threads, "MIN_NANOSECONDS_PER_THREAD", 100)
    results = []
    for thread_count in ("1", "3"):
        monkeypatch.setenv("COSTHETA_THREADS", thread_count)
        results.append((ct.dedupe(table).rows(), ct.match(table[60:], table[:60], k=3).rows()))
    assert results[0] == results[1]


def test_dedupe_separates_unrelated_ends_of_a_chain_unless_chain_is_set(rng):
    texts = make_sliding_windows(rng)
    # As names, texts that differ in a word would conflict.
    types = {"text": "text"}
    partition = to_partition(find_groups(texts, types=types))
    assert len(partition) < len(texts)
    assert max(max(rows) - min(rows) for rows in partition) < 8
    assert find_groups(texts, types=types, chain=True) == [0] * len(texts)


@pytest.mark.parametrize("min_score", [0.6, 0.75, 0.85])
def test_dedupe_drops_only_rows_that_reach_explicit_min_score(min_score, rng):
    table = make_ambiguous_table(rng, make_people)
    for keep in ("first", "last"):
        dropped = ct.dedupe(table, min_score=min_score, keep=keep).filter(~pl.col("keep"))
        assert dropped["score"].min() >= min_score


@for_each_table
def test_match_returns_head_of_larger_k(make_table, rng):
    right = make_ambiguous_table(rng, make_table)
    left = corrupt_rows(rng, right.head(60))
    top_five = ct.match(left, right, k=5)
    assert top_five["left_row"].is_duplicated().any()
    assert ct.match(left, right).equals(top_five.filter(pl.col("left_row").is_first_distinct()))


@for_each_table
def test_match_one_to_one_equals_scipy_assignment_of_all_matches(make_table, rng):
    table = make_ambiguous_table(rng, make_table)
    left, right = table[::2].vstack(table[:9]), table[1::2].vstack(table[:30])
    all_matches = ct.match(left, right, k=None)
    assert all_matches["right_row"].is_duplicated().any()
    scores = np.zeros((len(left), len(right)))
    scores[all_matches["left_row"], all_matches["right_row"]] = all_matches["score"]

    matches = ct.match(left, right, one_to_one=True)
    assert matches["left_row"].is_unique().all()
    assert matches["right_row"].is_unique().all()
    np.testing.assert_array_equal(
        matches["score"], scores[matches["left_row"], matches["right_row"]]
    )
    expected_total = scores[linear_sum_assignment(scores, maximize=True)].sum()
    assert matches["score"].sum() == pytest.approx(expected_total, abs=1e-7)


@pytest.mark.parametrize(
    ("make_table", "on"), [(make_names, None), (make_people, "name")], ids=["only", "selected"]
)
def test_match_and_dedupe_use_cosine_for_one_column_with_min_score(make_table, on, rng):
    table = make_ambiguous_table(rng, make_table)
    for task, tables in [(ct.dedupe, [table]), (ct.match, [table[60:], table[:60]])]:
        result = task(*tables, on=on, min_score=0.55)
        assert result["score"].min() < 1
        assert result.equals(task(*tables, on=on, min_score=0.55, scoring="cosine"))


@for_each_table
def test_match_and_dedupe_find_exactly_the_planted_duplicates(make_table, rng):
    table, entity_ids = plant_duplicates(rng, make_table(rng, 150), 40)
    assert find_pairs(table[150:], table[:150]) == [(row, row) for row in range(40)]
    assert find_groups(table) == entity_ids


def test_match_and_dedupe_find_planted_people_in_large_tables(rng, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_TRIGRAM_PAIR_COUNT", 0)
    table, entity_ids = plant_duplicates(rng, make_people(rng, 300), 60)
    assert find_groups(table) == entity_ids
    assert find_pairs(table[300:], table[:300]) == [(row, row) for row in range(60)]


def test_match_and_dedupe_find_reordered_names_in_large_tables(rng, monkeypatch):
    monkeypatch.setattr(candidates, "MAX_TRIGRAM_PAIR_COUNT", 0)
    names = make_names(rng, 300)["name"].to_list()
    copies = [", ".join(name.upper().split()[::-1]) for name in names[:60]]
    assert find_groups(names + copies) == [*range(300), *range(60)]
    assert find_pairs(copies, names) == [(row, row) for row in range(60)]


@for_each_table
def test_match_and_dedupe_find_nothing_among_unrelated_rows(make_table, rng):
    table = make_table(rng, 300)
    assert find_groups(table) == list(range(300))
    assert find_pairs(table[:100], table[100:]) == []


def test_match_returns_same_result_with_planned_min_score(rng):
    table = make_ambiguous_table(rng, make_names)
    tables = table[60:], table[:60]
    plan = capture_plan(ct.match, *tables)
    # An override selects evidence scoring even for one column with a `min_score`.
    explicit = ct.match(*tables, min_score=plan.min_score, types={"name": "name"})
    assert explicit.equals(ct.match(*tables))

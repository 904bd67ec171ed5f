"""The options of `match` and `dedupe` under evidence scoring, and their errors."""

import numpy as np
import polars as pl
import pytest

import costheta as ct
from tests.support.linkage_samples import (
    CONTACTS,
    TABLE_FACTORIES,
    capture_plan,
    corrupt_rows,
    find_groups,
    find_pairs,
    make_people,
    parse_table,
    plant_duplicates,
)


def test_dedupe_with_types_changes_comparison():
    table = parse_table("name,reading\nNorth gauge,1.50\nNorth gauge,15.0\nWeir sensor,7.25")
    assert find_groups(table, types={"reading": "number"}) == [0, 1, 2]
    assert find_groups(table, types={"reading": "code"}) == [0, 0, 2]
    assert capture_plan(ct.dedupe, table, types={"reading": "id"}).ignored == {"reading": "row id"}


@pytest.mark.parametrize(("column", "expected_row"), [("name", 0), ("street", 1)])
def test_match_with_weights_prefers_agreement_in_heavier_column(column, expected_row):
    left = parse_table("name,street\nTagus Marine,7 Quay Lane")
    right = parse_table("name,street\nTagus Marine,7 Quay Lane East\nTagus Marine Co,7 Quay Lane")
    assert find_pairs(left, right, weights={column: 20}) == [(0, expected_row)]
    field = capture_plan(ct.match, left, right, weights={column: 20}).fields[0]
    assert (field.columns, field.weight) == ([column], 20)


def test_dedupe_with_zero_weight_equals_dedupe_without_column():
    rng = np.random.default_rng(0)
    table, _ = plant_duplicates(rng, make_people(rng, 40), 15)
    result = ct.dedupe(table, weights={"phone": 0})
    assert result.drop("phone").equals(ct.dedupe(table.drop("phone")))


def test_dedupe_with_must_agree_separates_conflicting_but_not_missing_cells():
    assert find_groups(CONTACTS)[:3] == [0, 0, 0]
    assert find_groups(CONTACTS, must_agree="city")[:3] in ([0, 0, 2], [0, 1, 1])


def test_match_with_must_agree_omits_conflicting_rows_at_any_min_score():
    pairs = find_pairs(CONTACTS[:1], CONTACTS, must_agree="city", k=None, min_score=0)
    assert pairs == [(0, 0), (0, 1)]


def test_match_and_dedupe_with_sufficient_pair_equal_but_not_missing_cells():
    assert find_groups(CONTACTS)[3:] == [3, 4, 5, 6]
    assert find_groups(CONTACTS, sufficient="email")[3:] == [3, 3, 5, 6]
    left, right = CONTACTS[[3, 5]], CONTACTS[[4, 6]]
    assert find_pairs(left, right) == []
    assert ct.match(left, right, sufficient="email")[:, :3].rows() == [(0, 0, 1)]


def test_dedupe_applies_must_agree_before_sufficient():
    options = {"sufficient": "email", "must_agree": "city"}
    assert find_groups(CONTACTS, **options)[3:] == [3, 4, 5, 6]
    plan = capture_plan(ct.dedupe, CONTACTS, **options)
    assert (plan.sufficient, plan.must_agree) == (["email"], ["city"])


def test_dedupe_applies_rule_to_column_that_is_not_compared():
    assert find_groups(CONTACTS[[0, 2]], on="name", must_agree="city") == [0, 1]
    assert find_groups(CONTACTS[3:], on="name", sufficient="email") == [0, 0, 2, 3]


def test_match_and_dedupe_with_block_pair_rows_only_within_a_block():
    rng = np.random.default_rng(0)
    table, _ = plant_duplicates(rng, make_people(rng, 40), 20)
    table = table.with_columns(zone=pl.Series(["north"] * 50 + ["south"] * 10))
    assert find_groups(table, block="zone") == [*range(40), *range(10), *range(50, 60)]
    assert find_pairs(table[40:], table[:40], block="zone") == [(row, row) for row in range(10)]


def test_dedupe_against_drops_existing_rows_and_groups_the_others():
    rng = np.random.default_rng(0)
    people = make_people(rng, 50)
    new_rows = pl.concat([corrupt_rows(rng, people[30:]), people[45:]])
    result = ct.dedupe(new_rows, against=people[:40].rename({"name": "customer"}))
    assert result["existing_row"].to_list() == [*range(30, 40), *[None] * 15]
    assert result["group"].to_list() == [*[None] * 10, *range(10, 20), *range(15, 20)]
    assert result["keep"].arg_true().to_list() == list(range(10, 20))


@pytest.mark.parametrize(
    ("keep", "expected_row"), [("first", 0), ("last", 2), ("complete", 1), ("max:row_id", 1)]
)
def test_dedupe_with_keep_selects_representative(keep, expected_row):
    table = CONTACTS[[1, 0, 1, 3]].with_columns(row_id=pl.Series([20, 90, 40, 70]))
    result = ct.dedupe(table, keep=keep)
    assert result["group"].to_list() == [expected_row] * 3 + [3]
    assert result["keep"].arg_true().to_list() == [expected_row, 3]


def test_dedupe_with_explain_scores_each_column_of_dropped_rows():
    result = ct.dedupe(CONTACTS[:4], explain=True)
    assert result["score_name", "score_email", "score_city"].rows() == [
        (None, None, None),
        (1, 1, None),
        (1, 1, 0),
        (None, None, None),
    ]


@pytest.mark.parametrize("make_table", TABLE_FACTORIES)
def test_match_with_explain_adds_contributions_that_sum_to_score(make_table):
    rng = np.random.default_rng(0)
    right = make_table(rng, 40)
    left = corrupt_rows(rng, right.head(20))
    matches = ct.match(left, right, explain=True)
    score_columns = [f"score_{name}" for name in right.columns]
    assert matches.drop("why", *score_columns).equals(ct.match(left, right))
    assert matches["score_name"].is_between(0, 1, closed="none").all()
    totals = [sum(item["share"] for item in items) for items in matches["why"]]
    assert len(totals) == 20
    assert totals == pytest.approx(matches["score"].to_list(), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"scoring": "fuzzy"}, "scoring.*'fuzzy'"),
        ({"types": {"city": "town"}}, "'city'.*types.*category.*'town'"),
        ({"types": ["city"]}, r"types.*\['city'\]"),
        ({"types": {"zone": "code"}}, "'zone'"),
        ({"weights": {"zone": 1}}, "'zone'"),
        ({"weights": {"city": -1}}, "'city'.*-1"),
        ({"weights": {"city": float("nan")}}, "'city'.*nan"),
        ({"weights": dict.fromkeys(CONTACTS.columns, 0)}, "weight.*0"),
        ({"on": "name", "weights": {"city": 2}}, r"weights.*'city'.*\['name'\]"),
        ({"must_agree": "zone"}, "'zone'"),
        ({"sufficient": "zone"}, "'zone'"),
        ({"scoring": "cosine", "sufficient": "email"}, "sufficient.*cosine"),
        ({"min_score": 80}, "min_score.*80"),
    ],
)
def test_match_and_dedupe_reject_invalid_options(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        ct.dedupe(CONTACTS, **options)
    with pytest.raises(ValueError, match=pattern):
        ct.match(CONTACTS, CONTACTS, **options)


def test_match_rejects_rule_whose_column_is_in_one_table():
    with pytest.raises(ValueError, match=r"both tables.*right.*'city'"):
        ct.match(CONTACTS, CONTACTS.drop("city"), must_agree="city")


def test_dedupe_rejects_overrides_for_vectors():
    table = pl.DataFrame({"vector": np.eye(2), "city": ["Porto", "Ghent"]})
    with pytest.raises(ValueError, match=r"must_agree.*vectors"):
        ct.dedupe(table, must_agree="city")


def test_dedupe_rejects_explain_for_cosine_of_several_columns():
    with pytest.raises(ValueError, match=r"explain.*several columns"):
        ct.dedupe(CONTACTS, scoring="cosine", explain=True)


def test_dedupe_rejects_chain_with_must_agree():
    with pytest.raises(ValueError, match=r"chain.*must_agree"):
        ct.dedupe(CONTACTS, chain=True, must_agree="city")


def test_dedupe_with_must_agree_distinguishes_signs():
    table = pl.DataFrame({"name": ["Nadia Ferreira"] * 3, "blood": ["A+", "A-", "a+"]})
    assert find_groups(table, on="name", must_agree="blood") == [0, 1, 0]

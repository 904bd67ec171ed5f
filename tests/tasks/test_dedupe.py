"""`dedupe`, checked against brute-force grouping."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.sparse.csgraph import connected_components

import costheta as ct
from costheta.engine import threaded_join
from tests.support.record_oracle import WEIGHTS, compute_expected_scores, make_table


def find_representatives(scores, keep_order, min_score):
    """Return, for each row, the best kept row that precedes it in `keep_order`, or else itself."""
    representatives = np.arange(len(scores))
    kept_rows = []
    for row in keep_order:
        candidates = [kept_row for kept_row in kept_rows if scores[row, kept_row] >= min_score]
        if candidates:
            representatives[row] = candidates[scores[row, candidates].argmax()]
        else:
            kept_rows.append(row)
    return representatives


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("is_blocked", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_dedupe_groups_equal_oracle(seed, is_blocked, missing_fraction, monkeypatch):
    monkeypatch.setattr(threaded_join, "BATCH_ROWS", 16)
    row_count, min_score = 70, 0.8
    ages = np.random.default_rng(seed).integers(9, size=row_count)
    table = make_table(seed, row_count, missing_fraction).with_columns(age=ages)
    scores = compute_expected_scores(table, table, is_blocked)
    options = {"on": WEIGHTS, "min_score": min_score, "block": "zone" if is_blocked else None}

    representatives = find_representatives(scores, np.argsort(-ages, kind="stable"), min_score)
    kept_rows = np.unique(representatives)
    assert 5 < len(kept_rows) < 60
    result = ct.dedupe(table, keep="max:age", **options)
    assert result["group"].to_list() == representatives.tolist()
    assert result["keep"].arg_true().to_list() == kept_rows.tolist()
    expected_scores = scores[np.arange(row_count), representatives]
    assert result["score"].to_numpy() == pytest.approx(expected_scores, abs=1e-9, nan_ok=True)

    _, component_ids = connected_components(scores >= min_score)
    _, first_rows = np.unique(component_ids, return_index=True)
    chained = ct.dedupe(table, chain=True, **options)
    assert chained["group"].to_list() == first_rows[component_ids].tolist()


def test_dedupe_uses_scores_of_match_for_text_with_missing_cells():
    rng = np.random.default_rng(0)

    def generate_cell():
        text = "".join(rng.choice(list("ab"), 4))
        return text if rng.random() > 0.2 else ""

    table = pl.DataFrame({name: [generate_cell() for _ in range(200)] for name in "xy"})
    result = ct.dedupe(table, scoring="cosine")
    matches = ct.match(table, table, k=200, min_score=0.75, scoring="cosine")
    scores = {(left, right): score for left, right, score in matches[:, :3].rows()}
    kept_rows = set(result["keep"].arg_true())
    assert not any(left != right and {left, right} <= kept_rows for left, right in scores)
    for row, (group, score) in enumerate(result.select("group", "score").rows()):
        assert score == scores.get((row, group))


def test_dedupe_groups_equal_names_but_not_empty_rows():
    result = ct.dedupe(["Acme Corp.", *["ACME Corporation"] * 49, "", None, " ", "-", "-"])
    assert result.columns == ["text", "group", "score", "keep"]
    assert result["group"].to_list() == [0] * 50 + [50, 51, 52, 53, 54]
    assert result["score"].to_list() == [1] * 50 + [None] * 5
    assert result["keep"].sum() == 6


def test_dedupe_groups_transitively_only_with_chain():
    angles = np.radians([0, 20, 40])
    vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    assert ct.dedupe(vectors)["group"].to_list() == [0, 0, 2]
    assert ct.dedupe(vectors, chain=True)["group"].to_list() == [0, 0, 0]


@pytest.mark.parametrize(
    ("keep", "expected_row"),
    [
        (None, 0),
        ("last", 3),
        ("complete", 2),
        ("longest", 1),
        ("max:price", 2),
        ("min:price", 3),
        ("max:local_time", 1),
        ("min:local_time", 2),
        ("max:zoned_time", 2),
        ("max:date", 2),
        ("max:id", 2),
    ],
)
def test_dedupe_keeps_row_selected_by_keep(keep, expected_row):
    table = pl.DataFrame(
        {
            "name": ["Acme Corp", "Acme Corporation", "ACME Corp", "acme corp"],
            "price": ["", "$99", "$1,200.50", "9"],
            "local_time": ["", "2024-10-01 08:00", "2024-09-30", "2024-10-01T07:00"],
            "zoned_time": [None, "2024-01-01T12:00:00+02:00", "2024-01-01T11:00:00+00:00", None],
            "date": [datetime.date(2020, 1, 1), None, datetime.date(2021, 1, 1), None],
            "id": [str(10**18 + offset) for offset in (0, 1, 3, 2)],
        }
    )
    result = ct.dedupe(table, on="name", keep=keep, kept_only=True)
    assert result.rows() == [(*table.row(expected_row), expected_row, 1, True)]


@pytest.mark.parametrize("keep", ["complete", "max:^a$"])
def test_dedupe_keeps_row_by_categorical_column_with_regex_name(keep):
    names = ["Acme Corp", "ACME Corporation", "Bolt"]
    table = pd.DataFrame({"name": names, "^a$": pd.Categorical([None, "2021-01-01", "2020-05-01"])})
    assert ct.dedupe(table, on="name", keep=keep)["group"].tolist() == [1, 1, 2]


def test_dedupe_preserves_pandas_source_with_index():
    table = pd.DataFrame({"name": ["Acme", "Bolt", "acme"], "score": [3, 4, 5]}, index=[9, 4, 4])
    result = ct.dedupe(table, on="name")
    assert list(result) == ["name", "score", "group", "ct_score", "keep"]
    pd.testing.assert_frame_equal(result[list(table)], table)
    assert ct.dedupe(table, on="name", kept_only=True).index.tolist() == [9, 4]
    assert list(table) == ["name", "score"]


def test_dedupe_against_reports_existing_row_of_table_or_collection(tmp_path):
    existing = pl.DataFrame({"sku": ["k1", "k2", "k3"], "name": ["Acme", "Acme", "Bolt Depot"]})
    table = pl.DataFrame({"name": ["bolt depot", "Cog Works", "Cog Works Ltd", "ACME", ""]})
    table_result = ct.dedupe(table, on="name", against=existing)
    assert table_result.select("group", "keep", "existing_row").rows() == [
        (None, False, 2),
        (1, True, None),
        (1, False, None),
        (None, False, 0),
        (4, True, None),
    ]
    ct.Collection(existing, on="name", id="sku").save(tmp_path / "shop")
    collection_result = ct.dedupe(table, against=tmp_path / "shop")
    assert collection_result.drop("existing_id").equals(table_result)
    assert collection_result["existing_id"].to_list() == ["k3", None, None, "k1", None]


def test_dedupe_separates_different_numbers_with_same_numbers():
    names = ["Harbour Growth Fund II", "Harbour Growth Fund III", "Harbour Growth Fund 2"]
    assert ct.dedupe(names, same_numbers=True)["group"].to_list() == [0, 1, 0]


def test_dedupe_applies_on_zero():
    table = pl.DataFrame({"v": [[1.0, 0], None, [0.0, 0], [0.0, 0]]})
    with pytest.raises(ct.ZeroVectorError, match=r"'v' row 2\b"):
        ct.dedupe(table)
    assert ct.dedupe(table, on_zero="skip")["score"].to_list() == [1, None, None, None]
    assert ct.dedupe(table, on_zero="zero")["score"].to_list() == [1, None, 0, 0]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"keep": "newest"}, "keep.*first.*last.*'newest'"),
        ({"keep": False}, "keep.*False"),  # in pandas, this drops every duplicate
        ({"keep": "max:date"}, r"'03/04/2024'.* row 0\b.*2024-03-31"),
        ({"keep": "max:name"}, "'name'.*number"),
        ({"against_on": "name"}, r"against_on.*against\b"),
    ],
)
def test_dedupe_rejects_invalid_arguments(options, pattern):
    table = pl.DataFrame({"name": ["a", "b"], "date": ["03/04/2024", "04/03/2024"]})
    with pytest.raises(ValueError, match=pattern):
        ct.dedupe(table, on="name", **options)

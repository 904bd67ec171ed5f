"""Evaluation of `where` conditions."""

import operator
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

from costheta.tables.filters import FilterEvaluator

TYPED_FRAME = pl.DataFrame(
    {
        "brand": ["LG", "Sony", None, "Café"],
        "year": [2019, 2020, 2020, None],
        "price": [9.99, 100.0, None, 1250.5],
        "in_stock": [True, False, None, True],
        "added": [date(2023, 12, 31), date(2024, 1, 31), None, date(2024, 10, 1)],
        "seen": [datetime(2024, 1, 31, 9), datetime(2024, 1, 31, 23), datetime(2024, 2, 1), None],
    }
)
RECAST_FRAME = TYPED_FRAME.with_columns(
    pl.col("brand").cast(pl.Categorical),
    pl.col("year").cast(pl.UInt16),
    pl.col("price").cast(pl.Float32),
    pl.col("seen").cast(pl.Datetime("ns")).dt.replace_time_zone("UTC"),
)
TEXT_FRAME = pl.DataFrame(
    {
        "Brand": [" LG", "Sony ", "", "Cafe\u0301"],
        "Year": ["2019", "2020", "2020.0", None],
        "Price": ["9,99 €", "100", "n/a", "1.250,50"],
        "In stock": ["TRUE", "false", None, "yes"],
        "Added": ["2023-12-31", "2024-01-31", "", "2024-10-01"],
        "Seen": ["2024-01-31T11:00+02:00", "2024-01-31 23:00", "2024-02-01", None],
    }
)


def find_matching_rows(frame, where):
    return np.flatnonzero(FilterEvaluator(frame).compute_mask(where)).tolist()


@pytest.mark.parametrize(
    "frame",
    [TYPED_FRAME, RECAST_FRAME, TYPED_FRAME.cast({"price": pl.Decimal(8, 2)}), TEXT_FRAME],
    ids=["typed", "other types", "decimal", "text"],
)
@pytest.mark.parametrize(
    ("where", "expected_rows"),
    [
        ({}, [0, 1, 2, 3]),
        ({"brand": "LG"}, [0]),
        ({"brand": ("Sony", "Café")}, [1, 3]),
        ({"brand": []}, []),
        ({"brand": {None, "LG"}}, [0, 2]),
        ({"brand": {"!=": "LG"}}, [1, 2, 3]),
        ({"year": 2020}, [1, 2]),
        ({"year": np.int64(2019)}, [0]),
        ({"year": [2019.0, 2020.5, -1, 10**30]}, [0]),
        ({"year": range(2000, 2020)}, [0]),
        ({"year": "2019"}, [0]),
        ({"year": {">": 2019.5}}, [1, 2]),
        ({"year": {">": -1, "<": 10**6}}, [0, 1, 2]),
        ({"price": 9.99}, [0]),
        ({"price": np.array([100, 7])}, [1]),
        ({"price": {"<=": Decimal("9.99")}}, [0]),
        ({"price": {">=": "100", "<": None}}, [1, 3]),
        ({"price": {">": 9.99, "<": "1250,5"}, "year": 2020}, [1]),
        ({"in_stock": True}, [0, 3]),
        ({"in_stock": "false"}, [1]),
        ({"added": date(2024, 1, 31)}, [1]),
        ({"added": {">=": "2024-01-31"}}, [1, 3]),
        ({"added": {"<": datetime(2024, 1, 31, 1)}}, [0, 1]),
        ({"seen": {"<=": "2024-01-31"}}, [0, 1]),
        ({"seen": {">": "2024-01-31T10:00+01:00"}}, [1, 2]),
        ({"seen": datetime(2024, 1, 31, 9, tzinfo=UTC)}, [0]),
        ({"seen": {">": np.datetime64("2024-01-31T22:00")}}, [1, 2]),
    ],
)
def test_compute_mask_selects_same_rows_for_any_dtype(frame, where, expected_rows):
    assert find_matching_rows(frame, where) == expected_rows


@pytest.mark.parametrize("operator_name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_compute_mask_compares_text_column_numerically(operator_name):
    numbers = np.random.default_rng(0).integers(-200, 200, 500)
    symbol = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}[operator_name]
    mask = FilterEvaluator(pl.DataFrame({"n": numbers.astype(str)})).compute_mask(
        {"n": {symbol: numbers[0]}}
    )
    assert (mask == getattr(operator, operator_name)(numbers, numbers[0])).all()


def test_compute_mask_matches_numeric_codes_exactly():
    frame = pl.DataFrame({"code": ["02134", "2134", str(2**60), str(2**60 + 1)]})
    assert find_matching_rows(frame, {"code": "02134"}) == [0]
    assert find_matching_rows(frame, {"code": 2**60 + 1}) == [3]


def test_compute_mask_matches_number_in_mixed_text_column():
    assert find_matching_rows(pl.DataFrame({"size": ["S", "10", "M"]}), {"size": [10, "M"]}) == [
        1,
        2,
    ]


def test_compute_mask_parses_single_letter_booleans():
    frame = pl.DataFrame({"active": ["Y", "n", "t", "F", ""]})
    assert find_matching_rows(frame, {"active": True}) == [0, 2]
    assert find_matching_rows(frame, {"active": False}) == [1, 3]


def test_compute_mask_accepts_polars_expression():
    assert find_matching_rows(
        TYPED_FRAME, pl.col("brand").str.starts_with("S") | (pl.col("year") < 2020)
    ) == [0, 1]


@pytest.mark.parametrize(
    ("frame", "where", "message"),
    [
        (TYPED_FRAME, {"prise": 1}, "Did you mean 'price'"),
        (TYPED_FRAME, {"price": (10, 20)}, "a range or two values"),
        (TYPED_FRAME, {"price": {"min": 10}}, "Use ==, !="),
        (TYPED_FRAME, {"price": slice(1, 2)}, "Pass a string, a number"),
        (TYPED_FRAME, {"price": "cheap"}, "'cheap' is not a number"),
        (TYPED_FRAME, {"year": True}, "cannot be compared with a boolean"),
        (TYPED_FRAME, {"added": {"<": 5}}, "not numeric"),
        (TYPED_FRAME, "price<5", "Pass a dict"),
        (TYPED_FRAME, pl.col("nothing"), "cannot be applied"),
        (TEXT_FRAME, {"brand": {"<": 5}}, "' LG' in row 0"),
        (TEXT_FRAME, {"price": {"<": "1,000"}}, "invalid bound < '1,000'"),
        (TEXT_FRAME, {"added": {"<": "31/01/2024"}}, "such as 2024-01-31"),
        (TEXT_FRAME, {"brand": {"<": date(2024, 1, 1)}}, "'LG' in row 0, which is not a date"),
        (pl.DataFrame({"tags": [["a"]]}), {"tags": "a"}, "Polars expression"),
    ],
)
def test_compute_mask_rejects_invalid_condition(frame, where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FilterEvaluator(frame).compute_mask(where)


@pytest.mark.parametrize("cells", [[41.5, 41.878, 1200.0], ["41.5", "41.878", "1,200.00"]])
def test_compute_mask_parses_point_in_argument_as_decimal_separator(cells):
    evaluator = FilterEvaluator(pl.DataFrame({"latitude": cells}))
    assert evaluator.compute_mask({"latitude": {">=": "41.878"}}).tolist() == [False, True, True]
    assert evaluator.compute_mask({"latitude": "41.878"}).tolist() == [False, True, False]


def test_compute_mask_rejects_ambiguous_point_with_decimal_commas():
    with pytest.raises(ValueError, match="cells have decimal commas"):
        FilterEvaluator(pl.DataFrame({"price": ["3,5", "1.299,50"]})).compute_mask(
            {"price": {"<": "1.299"}}
        )

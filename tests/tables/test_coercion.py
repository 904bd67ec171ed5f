"""Parsing of text cells."""

import polars as pl
import pytest

from costheta.tables.coercion import parse_boolean, parse_numbers


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["true", "TRUE", "t", " Yes ", "y", "1"], True),
        (["false", "False", "F", "no", "N", "0"], False),
        (["", "2", "-1", "maybe", "nan", "like", "same"], None),
    ],
)
def test_parse_boolean_accepts_only_boolean_words(texts, expected):
    for text in texts:
        assert parse_boolean(text) is expected, text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12", " 1.5 ", "", None, "n/a", "1e3", "-.5"], [12, 1.5, None, None, None, 1000, -0.5]),
        (["12,5", "1.299", "1 000,25 €"], [12.5, 1299, 1000.25]),
        (["$1,299", "0.125", "12,34,567", "1'000"], [1299, 0.125, 1234567, 1000]),
        (["\N{MINUS SIGN}3", "(4.50)", "5-", "-£6"], [-3, -4.5, -5, -6]),
        ([None, None], [None, None]),
        ([1.5, float("nan")], [1.5, None]),
    ],
)
def test_parse_numbers_accepts_localized_formats(cells, expected):
    assert parse_numbers(pl.Series(cells)).to_list() == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["999", "1.299"], "'1.299' in row 1, which is ambiguous"),
        (["1,299"], "thousands or decimals"),
        (["1.5", "2,5"], "both decimal points"),
        (["1", "1", "about 2"], "'about 2' in row 2, which is not a number"),
        (["1.2.3"], "not a number"),
    ],
)
def test_parse_numbers_names_invalid_or_ambiguous_cell(cells, message):
    with pytest.raises(ValueError, match=f"Column 'price' .*{message}"):
        parse_numbers(pl.Series("price", cells))

"""Parsing of text cells as numbers, booleans, dates, times and vectors."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import polars as pl
from polars.datatypes import DataTypeClass

# How values are compared, whatever their dtype. Error messages show these names.
type ValueType = Literal["text", "boolean", "number", "date", "date and time"]
type TextParser = Callable[[str], Any]

TEXT_DTYPES = (pl.String, pl.Categorical, pl.Enum)

# In a number such as 1.299, the point is either a decimal or a thousands separator.
AMBIGUOUS_DECIMAL_POINT = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")

BOOLEAN_WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}
_SPREADSHEET_ERRORS = ["#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"]
_MISSING_MARKERS = ["", "-", "na", "n/a", "nan", "none", "null", *_SPREADSHEET_ERRORS]
_UTC_OFFSET_PATTERN = r"\d[T ]\d.*(?:Z|[-+]\d\d:?(?:\d\d)?)$"
_DATE_PARSERS = (datetime.date.fromisoformat, datetime.datetime.fromisoformat)
_VALUE_TYPE_BY_DTYPE: dict[type[pl.DataType], ValueType] = {
    pl.Boolean: "boolean",
    pl.Date: "date",
    pl.Datetime: "date and time",
}


def parse_boolean(text: str) -> bool | None:
    """Parse true/false, t/f, yes/no, y/n or 1/0 in any case. Return `None` for other text."""
    return BOOLEAN_WORDS.get(text.strip().lower())


def parse_number_or_date(text: str) -> float | datetime.date | None:
    """Parse `text` as a number, an ISO 8601 date or a datetime. Return `None` for other text."""
    return _try_parsers(text, (_parse_number, *_DATE_PARSERS))


def coerce_scalar(value: Any, column: pl.Series) -> Any:
    """Return `value` as a Python scalar, or `None` if it is missing.

    A string is parsed as the value type of `column`.
    """
    if isinstance(value, np.generic):
        if isinstance(value, np.datetime64) and value.dtype != "datetime64[D]":
            value = value.astype("datetime64[us]")
        value = value.item()
    if not isinstance(value, str):
        return value if value == value else None  # NaN and NaT are missing
    text = unicodedata.normalize("NFC", value).strip()
    value_type = get_column_value_type(column)
    if value_type == "text" or not text:
        return text or None
    if value_type == "number":
        scalar = _try_parsers(text, [_parse_number])
    elif value_type == "boolean":
        scalar = parse_boolean(text)
    else:
        scalar = _try_parsers(text, _DATE_PARSERS)
    if scalar is None:
        raise ValueError(
            f"Column {column.name!r} has dtype {column.dtype}, and {value!r} is not a {value_type}."
        )
    return scalar


def to_naive_utc(timestamp: datetime.datetime) -> datetime.datetime:
    """Convert an aware `timestamp` to naive UTC. A naive one is returned unchanged."""
    if timestamp.tzinfo is None:
        return timestamp
    return timestamp.astimezone(datetime.UTC).replace(tzinfo=None)


def _try_parsers(text: str, parsers: Iterable[TextParser]) -> Any:
    """Return the result of the first parser that accepts `text`, or `None`."""
    for parse in parsers:
        with contextlib.suppress(ValueError):
            return parse(text)
    return None


def _parse_number(text: str) -> float | None:
    if AMBIGUOUS_DECIMAL_POINT.fullmatch(text):  # in an argument, a point is a decimal separator
        return float(text)
    if text.lstrip("+-").isdigit():
        return int(text)
    return parse_numbers(pl.Series([text]))[0]


def parse_numbers(column: pl.Series) -> pl.Series:
    """Parse `column` as Float64, with null for missing cells. A numeric column keeps its dtype.

    The decimal separator is the point or the comma, whichever parses every cell.
    """
    if column.dtype.is_numeric():
        return column.fill_nan(None) if column.dtype.is_float() else column
    if column.dtype not in (*TEXT_DTYPES, pl.Null):
        raise ValueError(f"Column {column.name!r} has dtype {column.dtype}, which is not numeric.")
    column = column.cast(pl.String)
    distinct_texts = column.unique(maintain_order=True).drop_nulls()
    normalized = _normalize_number_text(distinct_texts)
    point_values = _parse_with_separators(normalized, decimal=".", thousands=",")
    comma_values = _parse_with_separators(normalized, decimal=",", thousands=".")
    point_failures = normalized.is_not_null() & point_values.is_null()
    comma_failures = normalized.is_not_null() & comma_values.is_null()

    def describe_first_cell(mask: pl.Series) -> str:
        text = distinct_texts.filter(mask)[0]
        return f"{text!r} in row {column.index_of(text)}"

    if (invalid_mask := point_failures & comma_failures).any():
        raise ValueError(
            f"Column {column.name!r} has {describe_first_cell(invalid_mask)}, which is not a "
            "number. Correct the cell, or leave it empty."
        )
    requires_comma, requires_point = point_failures.any(), comma_failures.any()
    if requires_comma and requires_point:
        raise ValueError(
            f"Column {column.name!r} has both decimal points "
            f"({describe_first_cell(comma_failures)}) and decimal commas "
            f"({describe_first_cell(point_failures)}). Use one decimal separator throughout."
        )
    if not (requires_comma or requires_point) and (conflicts := point_values != comma_values).any():
        raise ValueError(
            f"Column {column.name!r} has {describe_first_cell(conflicts)}, which is ambiguous: no "
            "other cell shows whether its separator is for thousands or decimals. Remove the "
            "thousands separators, or append a 0 to the decimals of one cell."
        )
    if distinct_texts.is_empty():
        return column.cast(pl.Float64)
    values = comma_values if requires_comma else point_values
    return column.replace_strict(distinct_texts, values, default=None, return_dtype=pl.Float64)


def parse_valid_numbers(texts: pl.Series) -> pl.Series:
    """Parse `texts` with the decimal separator that fits more of them, with null for the rest."""
    normalized = _normalize_number_text(texts)
    point_values = _parse_with_separators(normalized, decimal=".", thousands=",")
    if not point_values.null_count():
        return point_values
    comma_values = _parse_with_separators(normalized, decimal=",", thousands=".")
    return min(point_values, comma_values, key=pl.Series.null_count)


def has_decimal_commas(texts: pl.Series) -> bool:
    """Return whether any cell is a number only if its comma is a decimal separator."""
    normalized = _normalize_number_text(texts.filter(texts.str.contains(",")).unique())
    point_values = _parse_with_separators(normalized, decimal=".", thousands=",")
    comma_values = _parse_with_separators(normalized, decimal=",", thousands=".")
    return bool((point_values.is_null() & comma_values.is_not_null()).any())


def has_words(column: pl.Series) -> bool:
    """Return whether any cell has a letter, other than in a number (1e3) or a marker (n/a)."""
    texts = column.alias("").cast(pl.String)  # Polars treats a name such as ^a$ as a regex
    for sample in (texts.head(100), texts):  # the first cells nearly always decide
        normalized = _normalize_number_text(sample.filter(sample.str.contains(r"\p{L}")).unique())
        values = _parse_with_separators(normalized, decimal=".", thousands=",")
        if (normalized.is_not_null() & values.is_null()).any():
            return True
    return False


def _normalize_number_text(texts: pl.Series) -> pl.Series:
    """Strip currency signs and padding, rewrite `(5)` and `5-` as `-5`, and nullify markers."""
    normalized = (
        texts.str.normalize("NFKC")
        .str.to_lowercase()
        .str.replace_all("[\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}]", "-")
        .str.replace(r"\s*\p{Sc}\s*", "")
        .str.strip_chars()
        .str.replace(r"^\((.+)\)$|^([^-]+)-$", "-${1}${2}")
    )
    return normalized.set(normalized.is_in(_MISSING_MARKERS), None)


def _parse_with_separators(texts: pl.Series, *, decimal: str, thousands: str) -> pl.Series:
    """Parse normalized `texts` as Float64, with null where a cell violates the convention."""
    group_separator = f"[{thousands} '\N{RIGHT SINGLE QUOTATION MARK}]"
    # Indian numbering has groups of two digits.
    grouped_digits = rf"[1-9]\d{{0,2}}(?:{group_separator}\d{{2,3}})*{group_separator}\d{{3}}"
    finite_number = rf"(?:\d*|{grouped_digits})(?:[{decimal}]\d*)?(?:e[-+]?\d+)?"
    valid_mask = texts.str.contains(rf"^[-+]?(?:{finite_number}|inf|infinity)$")
    literals = texts.str.replace_all(group_separator, "").str.replace(decimal, ".", literal=True)
    return literals.cast(pl.Float64, strict=False).set(~valid_mask, None)


def parse_vector_column(texts: pl.Series, location: str) -> pl.Series:
    """Parse vectors in JSON, Python or NumPy notation. Errors start with `location`."""
    stripped = texts.str.strip_chars().replace("", None)
    contents = stripped.str.strip_prefix("[").str.strip_suffix("]")
    comma_mask = contents.str.contains(",", literal=True).fill_null(True)
    tokens = contents.str.split(",")
    if not comma_mask.all():
        tokens = tokens.zip_with(comma_mask, contents.str.extract_all(r"\S+"))
    vectors = tokens.list.eval(pl.element().str.strip_chars().cast(pl.Float64, strict=False))
    invalid_rows = (vectors.list.drop_nulls().list.len() < vectors.list.len()).arg_true()
    if len(invalid_rows):
        row_index = invalid_rows[0]
        token = tokens[row_index].filter(vectors[row_index].is_null())[0]
        raise ValueError(
            f"{location} row {row_index} has {token[:40]!r} where a number should be. "
            "Write each vector in full, such as [0.5, 1]."
        )
    return vectors


def get_column_value_type(column: pl.Series) -> ValueType:
    """Return the value type that corresponds to the dtype of `column`."""
    if column.dtype in (*TEXT_DTYPES, pl.Null):
        return "text"
    if column.dtype.is_numeric():
        return "number"
    value_type = _VALUE_TYPE_BY_DTYPE.get(column.dtype.base_type())
    if value_type is None:
        raise ValueError(
            f"Column {column.name!r} has dtype {column.dtype}, which cannot be compared with a "
            "scalar. Filter it with a Polars expression."
        )
    return value_type


def coerce_column(column: pl.Series, value_type: ValueType) -> pl.Series:
    """Convert `column` to `value_type`, with null for missing cells."""
    source_type = get_column_value_type(column)
    # Polars treats a name such as ^a$ as a regex. Here the name is only used in errors.
    column = column.alias(column.name.removeprefix("^"))
    if value_type == "number":
        return parse_numbers(column.cast(pl.Float64) if column.dtype.is_decimal() else column)
    if source_type == "text":
        texts = column.cast(pl.String).str.strip_chars().str.normalize("NFC").replace("", None)
        if value_type == "text":
            return texts
        column = _parse_distinct_texts(texts, value_type)
    elif source_type != value_type and {source_type, value_type} != {"date", "date and time"}:
        raise ValueError(
            f"Column {column.name!r} has dtype {column.dtype}, which cannot be compared with a "
            f"{value_type} value."
        )
    if value_type == "date":
        return column.dt.date()
    return column.cast(pl.Datetime) if column.dtype == pl.Date else column


def _parse_date(text: str) -> datetime.date:
    return datetime.datetime.fromisoformat(text).date()


def _parse_naive_datetime(text: str) -> datetime.datetime:
    return to_naive_utc(datetime.datetime.fromisoformat(text))


# For each value type: its parser, its dtype, and an example for error messages.
_CELL_PARSERS: dict[ValueType, tuple[TextParser, type[pl.DataType], str]] = {
    "boolean": (parse_boolean, pl.Boolean, "true or false"),
    "date": (_parse_date, pl.Date, "2024-01-31"),
    "date and time": (_parse_naive_datetime, pl.Datetime, "2024-01-31 09:30"),
}


def _parse_distinct_texts(texts: pl.Series, value_type: ValueType) -> pl.Series:
    """Parse `texts` with a Python parser, which runs once for each distinct value."""
    parse, dtype, example = _CELL_PARSERS[value_type]
    distinct_texts = texts.drop_nulls().unique(maintain_order=True)
    values = [_try_parsers(text, (parse,)) for text in distinct_texts]
    if None in values:
        text = distinct_texts[values.index(None)]
        raise ValueError(
            f"Column {texts.name!r} has {text!r} in row {texts.index_of(text)}, which is not a "
            f"{value_type}. Use a value such as {example}."
        )
    parsed = texts.replace_strict(distinct_texts, pl.Series(values, dtype=dtype), default=None)
    return parsed.cast(dtype)


def parse_text_column(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Parse `texts` without loss as `dtype` or a wider dtype.

    If no parser applies to `dtype`, return the stripped text.
    """
    texts = texts.str.strip_chars().replace("", None)
    if texts.null_count() == len(texts):
        return texts
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric():
        vectors = parse_vector_column(texts, f"Column {texts.name!r}")
        return vectors.list.eval(_restore_narrow_floats(pl.element(), dtype.inner))
    if dtype.is_numeric():
        return _parse_exact_numbers(texts, dtype)
    if dtype in (pl.Date, pl.Datetime):
        return _parse_datetimes(texts, getattr(dtype, "time_zone", None))
    if dtype == pl.Time:
        times = texts.str.to_time("%T%.f", strict=False)
        return times if times.null_count() == texts.null_count() else texts
    return coerce_column(texts, "boolean") if dtype == pl.Boolean else texts


def _parse_exact_numbers(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    _check_no_loss(texts, r"^0\d", "its leading zero")
    exact_dtypes: list[pl.DataType] = [pl.Int64(), pl.UInt64()]
    if dtype.is_decimal():
        exact_dtypes.append(pl.Decimal(38, 18))
    for exact_dtype in exact_dtypes:
        numbers = texts.cast(exact_dtype, strict=False)
        if numbers.null_count() == texts.null_count():
            return numbers
    if not dtype.is_float():
        _check_no_loss(texts, r"^[-+]?\d{16,}$", "its last digits")
    floats = pl.lit(coerce_column(texts, "number"))
    return pl.select(_restore_narrow_floats(floats, dtype)).to_series()


def _restore_narrow_floats(numbers: pl.Expr, dtype: pl.DataType | DataTypeClass) -> pl.Expr:
    """Round the Float64 `numbers` that are the shortest decimal form of a `dtype` value.

    A Float32 0.1 is printed as "0.1", which differs from it when parsed as Float64.
    """
    if dtype not in (pl.Float16, pl.Float32):
        return numbers
    rounded = numbers.cast(dtype)
    is_shortest_form = rounded.cast(pl.String).cast(pl.Float64) == numbers
    return pl.when(is_shortest_form).then(rounded.cast(pl.Float64)).otherwise(numbers)


def _parse_datetimes(texts: pl.Series, time_zone: str | None) -> pl.Series:
    """Parse ISO 8601 datetimes. Those without a UTC offset are local to `time_zone`."""
    _check_no_loss(texts, r"\.\d{6}0*[1-9]", "its nanoseconds")
    naive_times = coerce_column(texts, "date and time")
    if time_zone is None:
        _check_no_loss(texts, _UTC_OFFSET_PATTERN, "its time zone")
        return naive_times
    local_times = naive_times.dt.replace_time_zone(time_zone, ambiguous="null", non_existent="null")
    converted_times = naive_times.dt.replace_time_zone("UTC").dt.convert_time_zone(time_zone)
    times = converted_times.zip_with(texts.str.contains(_UTC_OFFSET_PATTERN), local_times)
    invalid_texts = texts.filter(times.is_null()).drop_nulls()
    if len(invalid_texts):
        raise ValueError(
            f"Column {texts.name!r} has {invalid_texts[0]!r}, which is ambiguous or nonexistent "
            f"in the time zone {time_zone}. Add its UTC offset, such as +01:00."
        )
    return times


def _check_no_loss(texts: pl.Series, pattern: str, lost_part: str) -> None:
    """Raise `ValueError` if a cell matches `pattern`, since parsing would discard `lost_part`."""
    row_indices = texts.str.contains(pattern).arg_true()
    if len(row_indices):
        row_index = row_indices[0]
        raise ValueError(
            f"Column {texts.name!r} is not a text column, so {texts[row_index]!r} in row "
            f"{row_index} would lose {lost_part}. Remove that part, or build the collection with "
            "a text column."
        )

"""Evaluation of `where` conditions on typed columns, and on text columns that must be parsed."""

import datetime
import decimal
import operator
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Any

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.errors import Message, ParameterError
from costheta.tables.coercion import (
    AMBIGUOUS_DECIMAL_POINT,
    ValueType,
    coerce_column,
    coerce_scalar,
    get_column_value_type,
    has_decimal_commas,
    parse_number_or_date,
    to_naive_utc,
)
from costheta.tables.columns import find_column

_RANGE_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

# A bool is also an int, and a datetime is also a date, so the order matters.
_PYTHON_TYPES: dict[ValueType, type | UnionType] = {
    "text": str,
    "boolean": bool,
    "number": int | float | decimal.Decimal,
    "date and time": datetime.datetime,
    "date": datetime.date,
}


class FilterEvaluator:
    """Computes row masks of one frame. It caches parsed columns, since searches repeat filters."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame
        # A string is the error message of a coercion that failed.
        self._coerced_columns: dict[tuple[str, ValueType], pl.Series | str] = {}
        self._numeric_columns: dict[str, tuple[Array, Array | None]] = {}  # values, missing mask
        self._encoded_columns: dict[str, tuple[pl.Series, Array]] = {}  # sorted dictionary, codes

    def compute_mask(self, where: Any) -> Any:
        """Return the mask of the rows that satisfy `where`.

        `where` is a mapping of conditions, a Polars expression, or a mask, which is not validated.
        """
        if isinstance(where, pl.Expr):
            try:
                return self._frame.with_columns(_=where)["_"].fill_null(False).to_numpy()
            except pl.exceptions.PolarsError as error:
                raise ParameterError(
                    "{where} cannot be applied to the table: {reason}", reason=str(error)
                ) from None
        if isinstance(where, str):
            template = '{where} is the string {value!r}. Pass a dict: {{"column": "value"}}.'
            raise TypeError(Message(template, value=where))
        if not isinstance(where, Mapping):
            return _fill_missing_with_false(where)
        mask = np.ones(len(self._frame), bool)
        for requested_name, condition in where.items():
            column_name = find_column(self._frame, requested_name)
            comparisons = condition if isinstance(condition, Mapping) else {"==": condition}
            for symbol, value in comparisons.items():
                mask &= self._evaluate_condition(column_name, symbol, value)
        return mask

    def _evaluate_condition(self, column_name: str, symbol: str, value: Any) -> Array:
        if symbol in ("==", "!="):
            mask = self._evaluate_membership(column_name, _to_value_list(value, column_name))
            return mask if symbol == "==" else ~mask
        if symbol not in _RANGE_OPERATORS:
            raise ParameterError(
                "{where} has the unknown operator {symbol!r} for column {column_name!r}. "
                'Use ==, !=, <, <=, > or >=, as in {{"price": {{">=": 10, "<": 20}}}}.',
                symbol=symbol,
                column_name=column_name,
            )
        if value is None:
            return np.ones(len(self._frame), bool)
        bound = self._parse_bound(column_name, symbol, value)
        column = self._get_coerced_column(column_name, _get_value_type(bound, column_name))
        if column.dtype in (pl.Int64, pl.Float64) and isinstance(bound, int | float):
            return self._compare_numbers(column_name, column, symbol, bound)
        # An expression, unlike a Series, accepts a bound outside the range of the dtype.
        comparison = _RANGE_OPERATORS[symbol](pl.lit(column), _to_comparable(bound, column))
        return pl.select(comparison.fill_null(False)).to_series().to_numpy()

    def _parse_bound(self, column_name: str, symbol: str, value: Any) -> Any:
        bound = coerce_scalar(value, self._frame[column_name])
        if isinstance(bound, str):
            is_ambiguous = AMBIGUOUS_DECIMAL_POINT.fullmatch(bound)
            if is_ambiguous and has_decimal_commas(self._get_coerced_column(column_name, "text")):
                raise ParameterError(
                    "{where} has the ambiguous bound {symbol} {value!r} for column "
                    "{column_name!r}, whose cells have decimal commas. Remove the thousands "
                    "separator, or append a 0 to the decimals.",
                    symbol=symbol,
                    value=value,
                    column_name=column_name,
                )
            bound = parse_number_or_date(bound)
        if bound is None:
            raise ParameterError(
                "{where} has the invalid bound {symbol} {value!r} for column {column_name!r}. "
                "Use a number without a thousands separator, such as 1500.5, or a date, such as "
                "2024-01-31.",
                symbol=symbol,
                value=value,
                column_name=column_name,
            )
        return bound

    def _evaluate_membership(self, column_name: str, values: list[Any]) -> Array:
        column = self._frame[column_name]
        mask = np.zeros(len(self._frame), bool)
        scalars_by_type: dict[ValueType, list[Any]] = {}
        for value in values:
            scalar = coerce_scalar(value, column)
            if scalar is None:
                coerced = self._get_coerced_column(column_name, get_column_value_type(column))
                mask |= coerced.is_null().to_numpy()
                continue
            exceeds_float64 = isinstance(scalar, int) and abs(scalar) > 2**53
            if exceeds_float64 and get_column_value_type(column) == "text":
                scalar = str(scalar)  # as a float, it would also equal adjacent integers
            scalars_by_type.setdefault(_get_value_type(scalar, column_name), []).append(scalar)
        for value_type, scalars in scalars_by_type.items():
            if value_type == "text":
                mask |= self._match_texts(column_name, scalars)
            else:
                mask |= self._match_scalars(column_name, value_type, scalars)
        return mask

    def _match_scalars(self, column_name: str, value_type: ValueType, scalars: list[Any]) -> Array:
        try:
            column = self._get_coerced_column(column_name, value_type)
        except ValueError:
            if value_type != "number" or get_column_value_type(self._frame[column_name]) != "text":
                raise
            # In a mixed column such as S, M, 10, a number matches its text.
            column = self._get_coerced_column(column_name, "text")
            scalars = list(map(str, scalars))
        if column.dtype.is_integer():
            scalars = [int(scalar) for scalar in scalars if scalar % 1 == 0]
        comparable = [_to_comparable(scalar, column) for scalar in scalars]
        members = pl.Series(comparable, dtype=column.dtype, strict=False)
        return column.is_in(members.implode()).fill_null(False).to_numpy()

    def _match_texts(self, column_name: str, texts: list[str]) -> Array:
        """Compare dictionary codes, which is ten times faster than comparing strings."""
        if column_name not in self._encoded_columns:
            column = self._get_coerced_column(column_name, "text")
            self._encoded_columns[column_name] = _build_dictionary_encoding(column)
        dictionary, codes = self._encoded_columns[column_name]
        indices = dictionary.search_sorted(pl.Series(texts, dtype=pl.String)).to_list()
        matching_codes = [
            index
            for index, text in zip(indices, texts, strict=True)
            if index < len(dictionary) and dictionary[index] == text
        ]
        if len(matching_codes) == 1:
            return codes == matching_codes[0]
        return np.isin(codes, np.array(matching_codes, codes.dtype))

    def _compare_numbers(
        self, column_name: str, column: pl.Series, symbol: str, bound: float
    ) -> Array:
        """Compare in NumPy: unpacking a Polars bitmap takes ten times as long as the comparison."""
        if column_name not in self._numeric_columns:
            missing_mask = column.is_null().to_numpy() if column.has_nulls() else None
            self._numeric_columns[column_name] = column.fill_null(0).to_numpy(), missing_mask
        numbers, missing_mask = self._numeric_columns[column_name]
        mask = _RANGE_OPERATORS[symbol](numbers, bound)
        return mask if missing_mask is None else mask & ~missing_mask

    def _get_coerced_column(self, column_name: str, value_type: ValueType) -> pl.Series:
        key = column_name, value_type
        if key not in self._coerced_columns:
            try:
                self._coerced_columns[key] = coerce_column(self._frame[column_name], value_type)
            except ValueError as error:
                self._coerced_columns[key] = str(error)
        result = self._coerced_columns[key]
        if isinstance(result, str):
            raise ValueError(result)
        return result


def _build_dictionary_encoding(texts: pl.Series) -> tuple[pl.Series, Array]:
    """Return the sorted distinct texts, and each row's index in them. A null is past the end."""
    texts = texts.alias("")  # Polars treats a name such as ^a$ as a regex
    dictionary = texts.drop_nulls().unique().sort()
    size = len(dictionary)
    codes = texts.replace_strict(dictionary, pl.int_range(size, eager=True), default=size)
    return dictionary, codes.to_numpy().astype(np.min_scalar_type(size))


def _fill_missing_with_false(mask: Any) -> Any:
    """Replace the nulls that a Polars, Arrow or pandas comparison yields for missing cells."""
    dtype_name = str(getattr(mask, "dtype", getattr(mask, "type", "")))
    fill_missing = getattr(mask, "fill_null", getattr(mask, "fillna", None))
    if fill_missing and dtype_name.lower().startswith("bool"):
        return fill_missing(False)
    return mask


def _to_value_list(value: Any, column_name: str) -> list[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [value]
    is_pair = isinstance(value, tuple) and len(value) == 2
    if is_pair and not all(isinstance(item, str) for item in value):
        lower, upper = value
        raise ParameterError(
            "{where} has {value!r} for column {column_name!r}, which may be a range or two values. "
            'Pass {{">=": {lower!r}, "<=": {upper!r}}} or [{lower!r}, {upper!r}].',
            value=value,
            column_name=column_name,
            lower=lower,
            upper=upper,
        )
    return list(value)


def _get_value_type(value: object, column_name: str) -> ValueType:
    for value_type, python_types in _PYTHON_TYPES.items():
        if isinstance(value, python_types):
            return value_type
    raise TypeError(
        Message(
            "{where} has {value!r} for column {column_name!r}. "
            "Pass a string, a number, a date or a bool.",
            value=value,
            column_name=column_name,
        )
    )


def _to_comparable(value: Any, column: pl.Series) -> Any:
    """Convert `value` for comparison with `column`. A naive datetime is in the column's zone."""
    if isinstance(value, decimal.Decimal):
        return float(value)
    if not isinstance(column.dtype, pl.Datetime):
        return value
    time_zone = column.dtype.time_zone
    if time_zone is None:
        return to_naive_utc(value)
    if value.tzinfo:
        return pl.Series([value]).dt.convert_time_zone(time_zone)[0]
    return pl.Series([value]).dt.replace_time_zone(time_zone)[0]

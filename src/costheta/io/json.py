"""Reader for JSON and JSON Lines."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from costheta.tables.columns import ABSENT_KEYS

type Record = dict[str, Any]

_WHITESPACE = re.compile(r"\s*")
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def read_json(text: str, name: str, is_json_lines: bool) -> pl.DataFrame:
    """Parse an array of objects, or one object on each line. Errors start with `name`.

    A row that is a scalar becomes the column `text`, and one that is an array becomes `vector`.
    """
    # Polars is the fast path. The standard parser below reports the line of a syntax error.
    with contextlib.suppress(pl.exceptions.PolarsError, ValueError):
        if re.match(r"\s*\[\s*\{", text):
            table = pl.read_json(io.BytesIO(text.encode()), infer_schema_length=None)
            if not (_may_have_coerced_booleans(table, text) or _may_have_rounded_integers(table)):
                return _restore_key_order(table, text)
        if re.match(r"\{.*\}\s*\n\s*\{", text):
            table = _parse_json_lines(text)
            if not _may_have_rounded_integers(table):
                return table
    records = _parse_records(text, name, is_json_lines)
    if not records:
        return pl.DataFrame(schema={"text": pl.String})
    with contextlib.suppress(pl.exceptions.PolarsError):
        table = _build_frame(records)
        if not _may_have_rounded_integers(table):
            return table
    keys = dict.fromkeys(key for record in records for key in record)
    columns = {key: _build_column([record.get(key) for record in records]) for key in keys}
    return pl.DataFrame(columns)


def add_absent_keys(table: pl.DataFrame, text: str, name: str, is_json_lines: bool) -> pl.DataFrame:
    """Return `table`, the result of `read_json`, with `ABSENT_KEYS` if an object lacks a key."""
    nullable_names = [column.name for column in table if column.has_nulls()]
    records = _parse_records(text, name, is_json_lines) if nullable_names else []
    absent_keys = [[key for key in nullable_names if key not in record] for record in records]
    if not any(absent_keys):
        return table
    return table.hstack([pl.Series(ABSENT_KEYS, absent_keys, pl.List(pl.String))])


def _parse_records(text: str, name: str, is_json_lines: bool) -> list[Record]:
    rows = list(_iter_json_values(text, name))
    if len(rows) == 1 and not (is_json_lines and isinstance(rows[0], dict)):
        rows = _extract_rows(rows[0], name)
    return [row if isinstance(row, dict) else _wrap_value(row) for row in rows]


def _wrap_value(value: object) -> Record:
    return {"vector": value} if isinstance(value, list) else {"text": value}


def _iter_json_values(text: str, name: str) -> Iterator[Any]:
    # Python writes a missing number as NaN, which is not valid JSON. It is read as null.
    decoder = json.JSONDecoder(parse_constant=lambda _: None, strict=False)
    end = 0
    while (start := _WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{name} has invalid JSON at line {error.lineno}, column {error.colno}: "
                f"{error.msg}."
            ) from None
        except RecursionError:
            raise ValueError(f"{name} is nested too deeply to be a table.") from None
        yield value


def _extract_rows(document: Any, name: str) -> list[Any]:
    """Return the rows of a single JSON document.

    They are the items of an array, the only array of objects in an object (an API response), or
    the transpose of an object of columns. Any other document is one row.
    """
    if isinstance(document, list):
        is_vector = document and all(isinstance(item, int | float) for item in document)
        return [document] if is_vector else document
    if not isinstance(document, dict):
        return [document]
    table_keys = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    ]
    if len(table_keys) == 1:
        return document[table_keys[0]]
    lengths = {len(value) if isinstance(value, list) else 0 for value in document.values()}
    if not table_keys and len(lengths) == 1 and 0 not in lengths:
        rows = zip(*document.values(), strict=True)
        return [dict(zip(document, row, strict=True)) for row in rows]
    if table_keys or (document and all(isinstance(value, dict) for value in document.values())):
        keys = list(table_keys or document)[:10]
        raise ValueError(
            f"{name} contains several tables or objects, under the keys {keys}. "
            "Save one array with an object for each row."
        )
    return [document]


def _build_column(values: list[Any]) -> pl.Series:
    """Return `values` in their common dtype, or as JSON text if no dtype is lossless."""
    with contextlib.suppress(pl.exceptions.PolarsError):
        column = _build_frame([{"value": value} for value in values]).to_series()
        if not column.dtype.is_float() or column.to_list() == values:
            return column
    texts = [value if isinstance(value, str | None) else _encode_json(value) for value in values]
    return _build_column(texts)


def _build_frame(records: list[Record]) -> pl.DataFrame:
    return _parse_json_lines("\n".join(map(_encode_json, records)))


def _parse_json_lines(text: str) -> pl.DataFrame:
    table = pl.read_ndjson(text.encode(errors="replace"), infer_schema_length=None)
    return _restore_key_order(table, text)


def _restore_key_order(table: pl.DataFrame, text: str) -> pl.DataFrame:
    """Order the columns as in the first object. Polars reorders more than 32 keys."""
    first_record, _ = json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))
    names = dict.fromkeys([*first_record, *table.columns])
    return pl.DataFrame([table[name] for name in names if name in table.schema])


def _may_have_rounded_integers(table: pl.DataFrame) -> bool:
    """Return whether a float column has a value beyond the range of exact integers."""
    return any(column.dtype.is_float() and (column.abs() >= 2**53).any() for column in table)


def _may_have_coerced_booleans(table: pl.DataFrame, text: str) -> bool:
    """Return whether a numeric column has a boolean in `text`, which Polars reads as 0 or 1."""
    key_patterns = [
        pl.escape_regex(_encode_json(column.name)) for column in table if column.dtype.is_numeric()
    ]
    if not key_patterns:
        return False
    return pl.Series([text]).str.contains(rf"(?:{'|'.join(key_patterns)})\s*:\s*[tf]")[0]

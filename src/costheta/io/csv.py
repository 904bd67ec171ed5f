"""Reader for CSV and TSV, with separator detection. Every column has the dtype String."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from costheta.io import headers

_SEPARATORS = "\t;,|"
_QUOTED_FIELD = '"[^"]*(?:""[^"]*)*"'
_MIN_REGULAR_ROW_FRACTION = 0.75
_NO_SEPARATOR = "\x1f"  # a control character, so that each line is one field


class _SeparatorScore(NamedTuple):
    """The criteria for a separator, in order of priority. Greater is better."""

    is_uniform: bool
    weighted_row_count: float
    has_balanced_quotes: bool
    is_expected: bool


def read_csv(text: str, name: str, expected_separator: str | None) -> pl.DataFrame:
    """Parse `text` with the detected separator. `expected_separator` is that of the file suffix."""
    separator = detect_separator(text, expected_separator)
    sample_rows = _parse_sample_rows(text, separator)
    header_index = headers.find_header_index(sample_rows)
    headers.log_skipped_rows(sample_rows[:header_index], name)
    header = sample_rows[header_index]
    if not _is_rfc4180(text, separator):
        text = _to_rfc4180(text, name, separator)
    # The extra columns absorb trailing separators, and reveal a row with too many fields.
    column_count = max(map(len, sample_rows)) + 1
    body = _parse_rfc4180(text, name, separator, column_count)[header_index + 1 :]
    extra_columns = body[:, len(header) :]
    long_row_mask = extra_columns.select(pl.any_horizontal(pl.all().str.contains(r"\S")))[:, 0]
    if long_row_mask.any():
        row_index = header_index + 1 + long_row_mask.arg_true()[0]
        raise _build_long_row_error(text, name, separator, row_index)
    if len(header) > 1 and all(field.startswith(" ") for field in header[1:]):  # as in "a, b"
        body = body.with_columns(pl.exclude("0").str.strip_prefix(" "))
    return headers.apply_header(body[:, : len(header)], header)


def detect_separator(text: str, expected_separator: str | None) -> str:
    """Return the separator that splits the most rows into the same number of fields, above one."""
    scores = {
        separator: score
        for separator in _SEPARATORS
        if (score := _score_separator(text, separator, expected_separator))
    }
    if scores:
        return max(scores, key=scores.__getitem__)
    # Most rows have one field. The first row decides whether they are short rows of a wider table.
    first_row = _parse_sample_rows(text.lstrip(), expected_separator or ",")[0]
    return expected_separator if expected_separator and len(first_row) > 1 else _NO_SEPARATOR


def is_rectangular(text: str, separator: str) -> bool:
    """Return whether the header has several fields, and every sampled row below has as many."""
    sample_rows = _parse_sample_rows(text, separator)
    table_rows = _drop_empty_rows(sample_rows[headers.find_header_index(sample_rows) :])
    if len(table_rows) <= max(1, len(_drop_empty_rows(sample_rows)) / 2):
        return False
    width = len(table_rows[0])
    return width > 1 and all(
        headers.find_nonempty_indices(row)[-1] < width <= len(row) for row in table_rows
    )


def _score_separator(
    text: str, separator: str, expected_separator: str | None
) -> _SeparatorScore | None:
    """Return `None` if `separator` does not split `text` into a table."""
    rows = _drop_empty_rows(_parse_sample_rows(text, separator))
    rows_after_comments = list(itertools.dropwhile(headers.is_comment, rows))
    if len(rows_after_comments) > 1:
        rows = rows_after_comments
    width = headers.find_modal_width(map(len, rows))
    body = list(itertools.dropwhile(lambda row: len(row) == 1, rows))
    is_ragged = sum(len(row) == width for row in body) < _MIN_REGULAR_ROW_FRACTION * len(body)
    # One field above ragged rows is not a title. It is the header of a single column whose values
    # contain `separator`.
    is_single_column = len(body) < len(rows) and (is_ragged or len(body) == 1)
    if width <= 1 or is_single_column or (is_ragged and separator == "|"):
        return None
    regular_row_count = sum(len(row) == width for row in rows)
    irregular_row_count = sum(len(row) not in (1, width) for row in rows)
    return _SeparatorScore(
        is_uniform=regular_row_count == len(rows),
        weighted_row_count=regular_row_count + 0.5 * irregular_row_count,
        has_balanced_quotes=not any(field.count('"') % 2 for row in rows for field in row),
        is_expected=separator == expected_separator,
    )


def _drop_empty_rows(rows: list[list[str]]) -> list[list[str]]:
    return [row for row in rows if headers.find_nonempty_indices(row)]


def _iter_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the offset and the raw fields of each row. Quotes must enclose a whole field."""
    terminator = f"(?:({re.escape(separator)})|\r*\n|\r|\\Z)"
    field = re.compile(f"(?: *({_QUOTED_FIELD}) *|([^{re.escape(separator)}\r\n]*)){terminator}")
    row_offset, row = 0, []
    for match in field.finditer(text):
        row.append(match[1] or match[2])
        if match[3] is None:
            yield row_offset, row
            row_offset, row = match.end(), []


def _is_quoted(field: str) -> bool:
    return field.startswith('"') and re.fullmatch(_QUOTED_FIELD, field) is not None


def _parse_sample_rows(text: str, separator: str) -> list[list[str]]:
    return [
        [field[1:-1].replace('""', '"') if _is_quoted(field) else field for field in row]
        for _, row in itertools.islice(_iter_rows(text, separator), headers.SAMPLE_ROW_COUNT)
    ]


def _is_rfc4180(text: str, separator: str) -> bool:
    """Return whether `text` follows RFC 4180. On other input, Polars may drop quotes or rows."""
    field = f'(?:{_QUOTED_FIELD}|[^"\r\n{separator}]*)'
    return pl.Series([text]).str.contains(f"\\A(?:{field}(?:[{separator}]|\r?\n))*{field}\\z")[0]


def _to_rfc4180(text: str, name: str, separator: str) -> str:
    """Rewrite `text` as RFC 4180. An unescaped quote, as in `27" screen`, stays in its field."""
    output = io.StringIO()
    for row_offset, row in _iter_rows(text, separator):
        for index, field in enumerate(row):
            if '"' not in field or _is_quoted(field):
                continue
            if separator != "\t" and field.startswith('"') and field.count('"') % 2:
                raise ValueError(
                    f"{name} line {_get_line_number(text, row_offset)} has an unterminated quoted "
                    f"field: {field[:40]}. Add the closing quote, and escape a quote inside a "
                    'field as "".'
                )
            row[index] = '"{}"'.format(field.replace('"', '""'))
        output.write(separator.join(row) + "\n")
    return output.getvalue()


def _parse_rfc4180(text: str, name: str, separator: str, column_count: int) -> pl.DataFrame:
    try:
        # The leading newline stops Polars from mistaking the first bytes for a compression header.
        return pl.read_csv(
            b"\n" + text.encode(),
            has_header=False,
            separator=separator,
            schema={str(index): pl.String for index in range(column_count)},
            missing_columns="insert",
        )[1:]
    except pl.exceptions.ComputeError:
        for row_index, (_, row) in enumerate(_iter_rows(text, separator)):
            if len(row) > column_count:
                raise _build_long_row_error(text, name, separator, row_index) from None
        raise


def _build_long_row_error(text: str, name: str, separator: str, row_index: int) -> ValueError:
    row_offset, row = next(itertools.islice(_iter_rows(text, separator), row_index, None))
    return ValueError(
        f"{name} line {_get_line_number(text, row_offset)} has {len(row)} fields, which is more "
        f"than the header. Quote each field that contains {separator!r}, or name every column."
    )


def _get_line_number(text: str, offset: int) -> int:
    return len(re.findall("\r\n?|\n", text[:offset])) + 1

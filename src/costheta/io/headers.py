"""Header detection in the raw rows of a CSV file or a worksheet."""

from collections import Counter
from collections.abc import Iterable, Sequence

import polars as pl

from costheta._logging import logger

SAMPLE_ROW_COUNT = 200

type Row = Sequence[str | None]


def find_nonempty_indices(row: Row) -> list[int]:
    """Return the indices of the cells that contain more than whitespace."""
    return [index for index, cell in enumerate(row) if cell and not cell.isspace()]


def find_modal_width(widths: Iterable[int]) -> int:
    """Return the most frequent of `widths`. A tie goes to the largest."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def is_comment(row: Row) -> bool:
    return len(row) > 0 and str(row[0]).startswith("# ")


def find_header_index(rows: Sequence[Row]) -> int:
    """Return the index of the header in the sample `rows`, below any title or comment rows."""
    nonempty_indices = [find_nonempty_indices(row) for row in rows]
    row_widths = [indices[-1] + 1 if indices else 0 for indices in nonempty_indices]
    min_table_width = min(2, max(row_widths, default=0))
    table_width = max(find_modal_width(filter(None, row_widths)), min_table_width)
    for index, row in enumerate(rows):
        # A comment may have more commas than the header, but a space follows each of them.
        if is_comment(row) and row_widths[index] > table_width and str(row[1]).startswith(" "):
            row_widths[index] = 0
    first_full_index = next((i for i, width in enumerate(row_widths) if width >= table_width), 0)
    for index, row in enumerate(rows[:first_full_index]):
        is_mostly_full = len(nonempty_indices[index]) > max(1, table_width // 2)
        adjoins_table = all(nonempty_indices[index:first_full_index])
        if is_mostly_full and adjoins_table and not is_comment(row):
            return index  # a header whose last columns are unnamed
    if first_full_index + 1 >= len(rows):
        return first_full_index
    # A sparse row above a full row labels groups of columns, and the full row is the header.
    labels, next_cells = nonempty_indices[first_full_index : first_full_index + 2]
    is_sparse = bool(labels) and len(labels) <= min(table_width // 2, labels[-1] - labels[0])
    if is_sparse and len(next_cells) >= table_width:
        return first_full_index + 1
    return first_full_index


def log_skipped_rows(rows: Sequence[Row], name: str) -> None:
    """Log the first cell of each row above the header, so that no row is dropped silently."""
    first_cells = [row[indices[0]] for row in rows if (indices := find_nonempty_indices(row))]
    if first_cells:
        summary = ", ".join(map(repr, first_cells))
        logger.info("Skipped above the header of %s: %.200s", name, summary)


def apply_header(body: pl.DataFrame, header: Row) -> pl.DataFrame:
    """Name the columns of `body` after `header`. Drop empty rows, and empty unnamed columns."""
    missing_masks = pl.DataFrame([_compute_missing_mask(column) for column in body])
    header_names = [(cell or "").strip() for cell in header] + [""] * (body.width - len(header))
    columns: dict[str, pl.Series] = {}
    for index, (column, header_name) in enumerate(zip(body, header_names, strict=True)):
        if not header_name and missing_masks.to_series(index).all():
            continue
        base_name = header_name or f"column_{index + 1}"
        unique_name, suffix = base_name, 1
        while unique_name in columns or (suffix > 1 and unique_name in header_names):
            suffix += 1
            unique_name = f"{base_name}_{suffix}"
        columns[unique_name] = column
    nonempty_row_mask = missing_masks.select(~pl.all_horizontal(pl.all())).to_series()
    return pl.DataFrame(columns).filter(nonempty_row_mask)


def _compute_missing_mask(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        return ~column.str.contains(r"\S").fill_null(False)
    return column.is_null()

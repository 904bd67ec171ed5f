"""Tables and progress bars for a terminal."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

_MAX_ROW_COUNT = 100
_MIN_COLUMN_WIDTH = 16
_MAX_COLUMN_WIDTH = 60
_MAX_CELL_LENGTH = 1000  # characters that are formatted, before truncation to the column width
_COLUMN_GAP = 2
_SECONDS_BEFORE_PROGRESS = 0.5
# C0 and C1 controls, line and paragraph separators, bidirectional controls, and surrogates.
_CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace control characters with escape sequences, so that a terminal does not run them."""
    return _CONTROL_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_table(table: "pl.DataFrame", source_columns: Collection[str]) -> None:
    """Print the first rows, with every result column and as many `source_columns` as fit."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from costheta.io.writing import serialize_nested_columns

    console = Console(highlight=False)
    frame = serialize_nested_columns(table.head(_MAX_ROW_COUNT))
    headers, cells, preferred_widths = {}, {}, {}
    for name, column in frame.to_dict().items():
        is_source_column = name in source_columns
        headers[name] = _format_cell(name, is_source_column)
        cells[name] = [_format_cell(value, is_source_column) for value in column]
        content_width = max(map(cell_len, [headers[name], *cells[name]]))
        preferred_widths[name] = min(content_width, _MAX_COLUMN_WIDTH)
    widths = _allocate_widths(preferred_widths, source_columns, console.width)

    rich_table = Table(box=None, pad_edge=False)
    for name, width in widths.items():
        is_numeric = frame.schema[name].is_numeric()
        rich_table.add_column(
            Text(headers[name]),
            justify="right" if is_numeric else "left",
            width=width,
            no_wrap=True,
        )
    for row in zip(*(cells[name] for name in widths), strict=True):
        rich_table.add_row(*map(Text, row))
    console.print(rich_table)

    omissions = [header for name, header in headers.items() if name not in widths]
    if len(table) > len(frame):
        omissions.insert(0, f"{len(table) - len(frame):,} more rows")
    if omissions:
        remedy = "Use -o FILE or a pipe for the full result."
        console.print(Text(f"Not shown: {', '.join(omissions)}. {remedy}"))


def _format_cell(value: object, is_source_column: bool) -> str:
    if isinstance(value, float) and not is_source_column:
        return f"{value:.4f}" if abs(value) >= 1e-3 or not value else f"{value:.2e}"
    text = "" if value is None else str(value)[:_MAX_CELL_LENGTH]
    return escape_control_characters(re.sub(r"\s*[\t\r\n]\s*", " ", text))


def _allocate_widths(
    preferred_widths: dict[str, int], optional_columns: Collection[str], terminal_width: int
) -> dict[str, int]:
    """Return the width of each column that fits, in table order.

    Each column first gets its minimum width, and optional columns are dropped from the end. The
    remaining space then widens the columns, required ones first.
    """
    min_widths = {name: min(width, _MIN_COLUMN_WIDTH) for name, width in preferred_widths.items()}
    widths = {name: width for name, width in min_widths.items() if name not in optional_columns}
    free_width = terminal_width + _COLUMN_GAP - sum(widths.values()) - _COLUMN_GAP * len(widths)
    for name in optional_columns:
        if name in min_widths and min_widths[name] + _COLUMN_GAP <= free_width:
            widths[name] = min_widths[name]
            free_width -= widths[name] + _COLUMN_GAP
    for name in widths:
        extra_width = max(0, min(free_width, preferred_widths[name] - widths[name]))
        widths[name] += extra_width
        free_width -= extra_width
    return {name: widths[name] for name in preferred_widths if name in widths}


@contextlib.contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[float], None] | None]:
    """Yield a progress callback, or None if stderr is not a terminal.

    The bar appears only if the work outlasts `_SECONDS_BEFORE_PROGRESS`.
    """
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    progress_bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task_id = progress_bar.add_task(label, total=1.0)
    start_time = time.monotonic()

    def update_progress(fraction: float) -> None:
        progress_bar.update(task_id, completed=fraction)
        if fraction < 1 and time.monotonic() - start_time > _SECONDS_BEFORE_PROGRESS:
            progress_bar.start()

    try:
        yield update_progress
    finally:
        progress_bar.stop()

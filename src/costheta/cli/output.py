"""Checking a command's paths before it runs, and writing its result."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from costheta.storage.filesystem import expand_user

if TYPE_CHECKING:
    import polars as pl

    from costheta.report.html.layouts import HtmlReport


def check_paths(
    output: Path | None, sources: Sequence[Path | None], *, is_table: bool = True
) -> None:
    """Raise `ValueError` if stdin is read twice, or `output` is unwritable or among `sources`."""
    if list(sources).count(Path("-")) > 1:
        raise ValueError("Only one input can be standard input (-).")
    if output is None:
        return
    from costheta.io.formats import get_table_writer, is_html_path
    from costheta.io.shards import find_shards
    from costheta.io.writing import check_output_file

    if is_table and not is_html_path(output):
        get_table_writer(output)  # raises for an unknown suffix
    input_files = []
    for source in map(expand_user, filter(None, sources)):
        shards = find_shards(source)
        input_files += shards or [source]
        if shards and not output.exists() and _would_be_shard(output, source):
            raise ValueError(
                f"{output} would become part of the input {source}. Choose another directory."
            )
    check_output_file(output, input_files)


def _would_be_shard(output: Path, source: Path) -> bool:
    """Return whether `source`, a directory or a glob pattern, would include a new `output`."""
    if source.is_dir():
        return output.parent.resolve() == source.resolve() and output.name[0] not in "._"
    return output.absolute().match(str(source.absolute()))


def write_result(
    table: "pl.DataFrame",
    optional_columns: Sequence[str],
    output: Path | None,
    summary_lines: Sequence[str],
    build_report: "Callable[[], HtmlReport] | None" = None,
) -> None:
    """Write `table` to `output`, to a terminal as a grid, or to a pipe as CSV.

    A narrow terminal omits `optional_columns` from the last. A web page shows the report, or else
    the table, under the last of `summary_lines`, all of which go to stderr.
    """
    from costheta.io.formats import is_html_path, write_table
    from costheta.io.writing import write_csv

    *detail_lines, summary = summary_lines
    if output is not None and is_html_path(output):
        from costheta.report.html.page import write_report, write_table_page
        from costheta.report.summaries import format_count

        if build_report is None:
            omitted_count = write_table_page(table, list(optional_columns), summary, output)
        else:
            omitted_count = write_report(build_report(), summary, output)
        if omitted_count:
            summary += f" The page omits {format_count(omitted_count, 'row')}: a .csv has all."
    elif output is not None:
        write_table(table, output)
    elif sys.stdout.isatty():
        from costheta.report.terminal import print_table

        print_table(table, list(optional_columns))
    else:
        write_csv(table, sys.stdout.buffer)
        sys.stdout.flush()
    for line in (*detail_lines, summary):
        print_diagnostic(line)


def print_diagnostic(message: str) -> None:
    """Print one line on stderr. It may quote the user's files, so control codes are escaped."""
    from costheta.report.terminal import escape_control_characters

    print(escape_control_characters(message), file=sys.stderr)


def format_explanations(hits: "pl.DataFrame", output: Path | None) -> "pl.DataFrame":
    """Return `hits` with the term contributions as text, unless the output supports lists."""
    from costheta.io.formats import supports_vectors
    from costheta.report.summaries import format_contributions

    if supports_vectors(output):
        return hits
    return format_contributions(hits, abbreviate=output is None and sys.stdout.isatty())

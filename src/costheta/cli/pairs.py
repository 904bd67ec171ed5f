"""The command `pairs`."""

from pathlib import Path
from typing import Annotated

import typer

import costheta
from costheta.cli.options import (
    EncodingOption,
    OnZeroOption,
    SchedulerOption,
    ThreadsOption,
    connect_to_scheduler,
)
from costheta.cli.output import check_paths, print_diagnostic


def pairs(
    context: typer.Context,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SOURCE", help="Vectors: a table, a .npy or .npz file, or shards of them."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="DIR", help="The directory for the Parquet files."),
    ],
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="Pair with these, not with each other.")
    ] = None,
    on: Annotated[
        str | None,
        typer.Option("--on", metavar="COLUMN", help="The column of vectors, if there are several."),
    ] = None,
    min_score: Annotated[
        float, typer.Option(metavar="S", help="The lowest score of a pair.")
    ] = 0.9,
    on_zero: OnZeroOption = "raise",
    encoding: EncodingOption = None,
    scheduler: SchedulerOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Write every pair of similar vectors to a directory. Run it again to resume a stopped job.

    \b
    Examples:
      costheta pairs embeddings/ --min-score 0.95 -o pairs/
      costheta pairs 'part-*.npy' -o pairs/ --scheduler tcp://127.0.0.1:8786
    """
    from costheta.io.formats import find_format, is_html_path, is_shard_name
    from costheta.report.summaries import format_count
    from costheta.report.terminal import show_progress_bar

    check_paths(None, [source, other])
    is_table_name = find_format(output, allows_gzip=True) and not is_shard_name(output)
    if is_table_name or is_html_path(output):
        raise ValueError(f"--output must be a directory for Parquet files; got {output}.")
    client = connect_to_scheduler(context, scheduler)
    with costheta.limit_threads(threads), show_progress_bar("Pairing") as on_progress:
        counts = costheta.write_pairs(
            output,
            costheta.Files(source, on),
            other and costheta.Files(other, on),
            min_score=min_score,
            on_zero=on_zero,
            encoding=encoding,
            client=client,
            progress=on_progress,
        )
    summary = (
        f"{format_count(counts.pairs, 'pair')} in {output}, as {format_count(counts.parts, 'part')}"
    )
    if counts.reused_parts:
        summary += f", {counts.reused_parts:,} of them from an earlier run"
    print_diagnostic(f"{summary}.")

"""The command `identify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import costheta
from costheta.cli.options import (
    EncodingOption,
    KindOption,
    ModelOption,
    OnZeroOption,
    OutputOption,
    ThreadsOption,
)
from costheta.cli.output import check_paths, print_diagnostic, write_result

_REQUIRED_COLUMN_COUNT = 4  # probe, status, label and score


def identify(
    gallery: Annotated[
        Path,
        typer.Argument(
            metavar="GALLERY",
            help="A directory with a subdirectory of images for each label, or a labelled table.",
        ),
    ],
    probes: Annotated[
        Path,
        typer.Argument(
            metavar="PROBES", help="An image, a directory of images, a table or a .npy file."
        ),
    ],
    labels: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The gallery's column of labels.")
    ] = None,
    on: Annotated[
        str | None,
        typer.Option("--on", metavar="COLUMN", help="The column of vectors or of image paths."),
    ] = None,
    false_match_rate: Annotated[
        float | None,
        typer.Option(metavar="R", help="The fraction of impostors to accept. [default: 0.01]"),
    ] = None,
    min_score: Annotated[
        float | None, typer.Option(metavar="S", help="Use this threshold, without calibration.")
    ] = None,
    model: ModelOption = None,
    faces: Annotated[
        bool, typer.Option("--faces", help="Detect the faces in each image, with a face model.")
    ] = False,
    kind: KindOption = None,
    on_zero: OnZeroOption = "raise",
    encoding: EncodingOption = None,
    output: OutputOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Label each probe from a gallery, or report it as unknown.

    The threshold is calibrated on the gallery. For people, use --faces: a general image model
    responds to hair, clothes and background as much as to the face.

    \b
    Examples:
      costheta identify birds/ sightings/ --false-match-rate 0.05
      costheta identify staff/ party.jpg --faces
      costheta identify voices.parquet calls.parquet --labels speaker
    """
    from costheta.report.summaries import format_count
    from costheta.report.terminal import show_progress_bar

    check_paths(output, [gallery, probes])
    with costheta.limit_threads(threads), show_progress_bar("Identifying") as on_progress:
        result = costheta.identify(
            gallery,
            probes,
            labels=labels,
            on=on,
            false_match_rate=false_match_rate,
            min_score=min_score,
            model=model,
            faces=faces,
            kind=kind,
            on_zero=on_zero,
            encoding=encoding,
            progress=on_progress,
        )
    table: Any = result.table
    status_counts = table.to_series(1).alias("status").value_counts(sort=True).rows()
    statuses = ", ".join(f"{count:,} {status}" for status, count in status_counts)
    summary = f"{format_count(table.to_series(0).n_unique(), 'probe')}: {statuses}."
    write_result(table, table.columns[_REQUIRED_COLUMN_COUNT:], output, [summary])
    if result.threshold is not None:
        print_diagnostic(str(result.threshold))

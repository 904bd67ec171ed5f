"""The command `calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

import costheta
from costheta.cli.options import EncodingOption, OutputOption
from costheta.cli.output import check_paths, write_result


def calibrate(
    source: Annotated[
        Path, typer.Argument(metavar="FILE", help="A table of scored pairs, some with a label.")
    ],
    label: Annotated[
        str, typer.Option(metavar="COLUMN", help="The column of labels: 1 or 0, or yes or no.")
    ] = "label",
    score: Annotated[str, typer.Option(metavar="COLUMN", help="The column of scores.")] = "score",
    precision: Annotated[
        float | None, typer.Option(metavar="P", help="The minimum precision of accepted pairs.")
    ] = None,
    false_match_rate: Annotated[
        float | None,
        typer.Option(metavar="R", help="The maximum fraction of non-matches to accept."),
    ] = None,
    min_score: Annotated[
        float | None, typer.Option(metavar="S", help="Evaluate this threshold, and choose none.")
    ] = None,
    confidence: Annotated[
        float, typer.Option(metavar="C", help="The confidence level of the intervals.")
    ] = 0.95,
    curve: Annotated[
        bool, typer.Option("--curve", help="Output the rates at every threshold.")
    ] = False,
    encoding: EncodingOption = None,
    output: OutputOption = None,
) -> None:
    """Choose a threshold from labelled pairs: by default, the one with the best F1.

    \b
    Examples:
      costheta calibrate checked.xlsx --label correct
      costheta calibrate checked.xlsx --label correct --precision 0.99
    """
    from costheta.report.summaries import summarize_calibration

    check_paths(output, [source])
    calibration = costheta.calibrate(
        source,
        label,
        score=score,
        precision=precision,
        false_match_rate=false_match_rate,
        min_score=min_score,
        confidence=confidence,
        encoding=encoding,
    )
    summary_lines = summarize_calibration(calibration, is_chosen=min_score is None)
    write_result(calibration.curve if curve else calibration.to_frame(), [], output, summary_lines)

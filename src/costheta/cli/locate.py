"""The command `locate`."""

from pathlib import Path
from typing import Annotated

import typer

import costheta
from costheta.cli.options import ModelOption, OutputOption, ThreadsOption
from costheta.cli.output import check_paths, write_result

_HEAT_MAP_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def locate(
    template: Annotated[
        Path, typer.Argument(metavar="TEMPLATE", help="An image of the object alone.")
    ],
    scene: Annotated[Path, typer.Argument(metavar="SCENE", help="The image to search.")],
    k: Annotated[
        int, typer.Option("-k", min=1, metavar="N", help="The maximum number of boxes.")
    ] = 10,
    min_score: Annotated[
        float, typer.Option(metavar="S", help="The lowest score of a detection.")
    ] = 0.45,
    min_size: Annotated[
        float | None,
        typer.Option(metavar="PIXELS", help="Detect objects down to this size. Less is slower."),
    ] = None,
    model: ModelOption = None,
    heat_map: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the heat map and the boxes, as .png or .jpg."),
    ] = None,
    output: OutputOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Find an object in a larger image, and print a box for each detection.

    \b
    Example:
      costheta locate mug.jpg kitchen.jpg --heat-map found.png
    """
    from PIL import Image

    from costheta.encoders.image.decoding import open_image
    from costheta.io.writing import write_atomically
    from costheta.report.plots import draw_detections
    from costheta.report.summaries import format_count
    from costheta.report.terminal import show_progress_bar

    check_paths(output, [template, scene])
    if heat_map is not None and heat_map.suffix.lower() not in _HEAT_MAP_SUFFIXES:
        suffixes = ", ".join(_HEAT_MAP_SUFFIXES)
        raise ValueError(f"--heat-map is {heat_map}. End its name with one of {suffixes}.")
    check_paths(heat_map, [template, scene], is_table=False)
    with costheta.limit_threads(threads), show_progress_bar("Locating") as on_progress:
        result = costheta.locate(
            template,
            scene,
            k=k,
            min_score=min_score,
            min_size=min_size,
            model=model,
            progress=on_progress,
        )
    if heat_map is not None:
        image_format = Image.registered_extensions()[heat_map.suffix.lower()]
        with write_atomically(heat_map) as file:
            draw_detections(open_image(scene), result.boxes, result.heat).save(file, image_format)
    if not len(result.boxes):
        summary = (
            f"Not found: the best candidate scores {result.best_score:.2f}, below --min-score "
            f"{min_score:g}. For an object under {result.min_size} pixels, pass --min-size."
        )
    else:
        summary = f"{format_count(len(result.boxes), 'detection')}."
        if len(result.boxes) == k:
            summary += " For more, raise -k."
    write_result(result.boxes, [], output, [summary])

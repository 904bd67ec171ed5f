"""Draw vector pairs, heat maps and histograms with Matplotlib, and detections with Pillow."""

import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from PIL import Image, ImageDraw, ImageFont

from costheta._optional import import_optional
from costheta._typing import Array
from costheta.io.writing import check_output_file, write_atomically
from costheta.report.terminal import escape_control_characters
from costheta.tasks.explain import Explanation, format_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#1f6fb4", "#d9650a", "#8a8a8a"

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_LABEL_LENGTH = 32
_LITERAL_TEXT_STYLE = {"parse_math": False, "usetex": False}  # "$5 to $10" is not a formula

# Outside these limits, an arrow or the unit circle would be too small to see.
_MIN_DRAWN_NORM = 0.2
_MAX_DRAWN_NORM = 12
_MAX_DRAWN_NORM_RATIO = 12

_MAX_TICK_COUNT = 40  # per axis of a heat map
_MAX_ANNOTATED_SIDE_LENGTH = 12  # in cells

_BIN_COUNT = 50
_MIN_HISTOGRAM_RANGE = 0.2
_LOG_SCALE_RATIO = 100  # of the largest bin count to the first quartile of the bin counts

_MAX_SCENE_SIDE_LENGTH = 2000
# The color map is fixed, so that a scene without the object stays dark.
_COLOR_MAP_SCORES = (0.03, 0.12, 0.2, 0.32)
_COLOR_MAP_COLORS = ((0, 0, 40), (120, 28, 110), (237, 105, 37), (252, 255, 164))
_BOX_COLOR = (0, 255, 128)


def check_plot_path(path: Path, input_paths: list[Path]) -> None:
    """Raise if Matplotlib is missing, or if `path` is not a valid output file for a plot."""
    import_optional("matplotlib", "plot")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(
            f"Cannot write a plot to {path}. Use one of the suffixes {', '.join(_PLOT_SUFFIXES)}."
        )
    check_output_file(path, input_paths)


def save_plot(path: Path, draw_plot: Callable[["Axes"], object]) -> None:
    """Call `draw_plot` on new axes and write the figure to `path`, without opening a window."""
    figure = import_optional("matplotlib.figure", "plot").Figure()
    draw_plot(figure.subplots())
    with write_atomically(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150, bbox_inches="tight")


def _format_label(label: object) -> str:
    text = escape_control_characters(" ".join(str(label).split()))
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def _to_unit_vectors(angles: Array) -> Array:
    return np.column_stack([np.cos(angles), np.sin(angles)])


def draw_vector_pair(ax: "Axes", explanation: Explanation, labels: Sequence[object]) -> None:
    """Draw two vectors with their angle, the projection of a onto b, and the unit circle.

    Two-dimensional vectors keep their coordinates. Others are drawn in the plane that they span,
    with b along the x axis.
    """
    norms = explanation.norm_a, explanation.norm_b
    if not all(norms):
        name = "b" if explanation.norm_a else "a"
        raise ValueError(f"{name} has norm 0, so it has no direction to draw. Pass another input.")
    is_planar = explanation.input_type == "vectors" and explanation.width == len(explanation.a) == 2
    unit_a, unit_b = explanation.unit_a, explanation.unit_b
    if not is_planar:
        unit_a, unit_b = _to_unit_vectors(np.array([explanation.angle, 0]))
    max_norm = min(_MAX_DRAWN_NORM, _MAX_DRAWN_NORM_RATIO * min(norms))
    is_to_scale = min(norms) >= _MIN_DRAWN_NORM and max(norms) <= max_norm
    a, b = (norms[0] * unit_a, norms[1] * unit_b) if is_to_scale else (unit_a, unit_b)
    projection = float(a @ unit_b) * unit_b
    visible_points = np.array([a, b, projection, [1, 1], [-1, -1]])
    extent = float(np.ptp(visible_points, axis=0).max())

    legend_labels = {}
    for vector, norm, label, color in zip((a, b), norms, labels, (BLUE, ORANGE), strict=True):
        style = {"arrowstyle": "-|>", "color": color, "linewidth": 2, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", vector, (0, 0), arrowprops=style)
        (legend_handle,) = ax.plot([], [], color=color)
        legend_labels[legend_handle] = f"{_format_label(label)}: length {format_number(norm)}"

    start_angle = math.atan2(unit_b[1], unit_b[0])
    signed_angle = math.copysign(explanation.angle, unit_b[0] * unit_a[1] - unit_b[1] * unit_a[0])
    arc_radius = min(0.25 * extent, 0.6 * min(np.hypot(*a), np.hypot(*b)))
    arc = arc_radius * _to_unit_vectors(np.linspace(start_angle, start_angle + signed_angle, 40))
    (arc_line,) = ax.plot(*arc.T, color="black", linewidth=1)
    legend_labels[arc_line] = f"θ = {explanation.degrees:.4g}°"

    style = {"color": BLUE, "alpha": 0.25, "linewidth": 7, "solid_capstyle": "butt"}
    (projection_line,) = ax.plot([0, projection[0]], [0, projection[1]], **style)
    legend_labels[projection_line] = "projection"
    ax.plot(*np.array([a, projection]).T, color=GREY, linestyle="--", linewidth=1)

    circle = _to_unit_vectors(np.linspace(0, 2 * math.pi, 120))
    (circle_line,) = ax.plot(*circle.T, color=GREY, linewidth=0.8)
    legend_labels[circle_line] = "unit circle"

    min_x, min_y = visible_points.min(axis=0) - 0.08 * extent
    max_x, max_y = visible_points.max(axis=0) + 0.08 * extent
    ax.set(xlim=(min_x, max_x), ylim=(min_y, max_y), aspect="equal")
    notes = []
    if not is_planar:
        notes.append("in the plane of the two vectors")
    if not is_to_scale:
        notes.append("both drawn at length 1")
    ax.set_xlabel(", ".join(notes))
    ax.set_title(f"cos θ = {format_number(explanation.cosine)}")
    ax.spines[["top", "right"]].set_visible(False)
    legend = ax.legend(
        legend_labels,
        legend_labels.values(),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set(**_LITERAL_TEXT_STYLE)


def draw_heat_map(
    ax: "Axes",
    scores: Array,
    row_labels: Sequence[object] | None,
    column_labels: Sequence[object] | None,
) -> None:
    """Draw a matrix of cosines. The color map is fixed, so that heat maps are comparable."""
    image = ax.imshow(scores, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    image.set_cmap(image.get_cmap().with_extremes(bad=GREY))
    color_bar = ax.figure.colorbar(image, ax=ax, label="cosine")
    if not (scores < 0).any():
        color_bar.ax.set_ylim(0, 1)

    rotated_style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    for axis, labels, style in [
        (ax.yaxis, row_labels, {}),
        (ax.xaxis, column_labels, rotated_style),
    ]:
        if labels is None:
            axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            continue
        tick_indices = range(0, len(labels), math.ceil(len(labels) / _MAX_TICK_COUNT))
        tick_labels = [_format_label(labels[i]) for i in tick_indices]
        font_size = "small" if len(tick_indices) <= _MAX_TICK_COUNT // 2 else "x-small"
        axis.set_ticks(tick_indices, tick_labels, size=font_size, **style, **_LITERAL_TEXT_STYLE)

    if max(scores.shape) <= _MAX_ANNOTATED_SIDE_LENGTH:
        for (row, column), score in np.ndenumerate(scores):
            if not np.isnan(score):
                text = f"{score:z.2f}"
                color = "white" if abs(score) > 0.6 else "black"
                ax.text(column, row, text, color=color, size="small", ha="center", va="center")


def draw_score_histogram(ax: "Axes", scores: Array, min_score: float | None) -> None:
    """Draw a histogram. `min_score` is a bin edge, so no bin mixes accepted and rejected scores."""
    origin = scores.min() if min_score is None else min_score
    upper_limit = max(scores.max(), origin)
    lower_limit = min(scores.min(), origin, upper_limit - _MIN_HISTOGRAM_RANGE)
    bin_width = (upper_limit - lower_limit) / _BIN_COUNT
    bin_indices, counts = np.unique(np.floor((scores - origin) / bin_width), return_counts=True)
    colors = np.where(bin_indices >= 0, BLUE, GREY)
    ax.bar(origin + bin_indices * bin_width, counts, bin_width, align="edge", color=colors)
    x_limits = lower_limit - 2 * bin_width, upper_limit + 2 * bin_width
    ax.set(xlabel="score", ylabel="count", xlim=x_limits)
    ax.spines[["top", "right"]].set_visible(False)
    if counts.max() >= _LOG_SCALE_RATIO * np.quantile(counts, 0.25):
        ax.set(yscale="log", ylim=(0.5, None), ylabel="count, on a log scale")
    else:
        ax.yaxis.get_major_locator().set_params(integer=True)
    if min_score is not None:
        ax.axvline(min_score, color=ORANGE, linestyle="--")
        accepted_count = int(np.count_nonzero(scores >= min_score))
        fraction = accepted_count / len(scores)
        ax.set_title(
            f"{accepted_count:,} of {len(scores):,} ({fraction:.1%}) score {min_score:g} or more"
        )


def draw_detections(scene: Image.Image, boxes: pl.DataFrame, heat_map: Array | None) -> Image.Image:
    """Return a copy of `scene`, downscaled if large, with the heat map and the labelled boxes."""
    image = scene.copy()
    image.thumbnail((_MAX_SCENE_SIDE_LENGTH, _MAX_SCENE_SIDE_LENGTH))
    if heat_map is not None:
        channels = [
            np.interp(heat_map, _COLOR_MAP_SCORES, channel_values)
            for channel_values in zip(*_COLOR_MAP_COLORS, strict=True)
        ]
        overlay = Image.fromarray(np.dstack(channels).astype(np.uint8))
        overlay = overlay.resize(image.size, Image.Resampling.BICUBIC)
        image = Image.blend(image.convert("L").convert("RGB"), overlay, 0.6)

    scale = image.width / scene.width
    line_width = max(round(max(image.size) / 400), 1)
    font = ImageFont.load_default(max(7 * line_width, 11))
    canvas = ImageDraw.Draw(image)
    for rank, score, *box in boxes.reverse().iter_rows():  # the best box is drawn on top
        left, top, right, bottom = (coordinate * scale for coordinate in box)
        canvas.rectangle((left, top, right, bottom), outline=_BOX_COLOR, width=line_width)
        label = f"{rank}: {score:.2f}"
        _, _, label_width, label_height = canvas.textbbox((line_width, line_width), label, font)
        x = min(left, image.width - label_width)
        y = max(top - label_height, 0)
        canvas.rectangle((x, y, x + label_width + line_width, y + label_height), fill=_BOX_COLOR)
        canvas.text((x + line_width, y), label, "black", font)
    return image

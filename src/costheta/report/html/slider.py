"""The threshold slider of a report: its scale, and the histogram of all scores above it."""

import itertools
import json
import math
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Decimal
from typing import Self
from xml.etree.ElementTree import Element

import numpy as np

from costheta._typing import Array
from costheta.report.html.layouts import HtmlReport
from costheta.report.html.markup import create_element

_MIN_STEP_COUNT = 200  # a step is a power of ten, so there are fewer than ten times as many
_SCORE_DECIMALS = 12
_MAX_BAR_COUNT = 50
_HISTOGRAM_HEIGHT = 100
_MIN_BAR_HEIGHT = 3
_CAPTION = "All scores. Bar heights are square roots of counts, so that rare scores are visible."
_VIEW_LABELS = {
    "all": "All",
    "near": "Near the threshold",
    "accepted": "At or above",
    "below": "Below",
}


@dataclass(frozen=True)
class SliderScale:
    """The slider's thresholds. Each is exactly the float that its label gives as `--min-score`."""

    labels: list[str]
    thresholds: Array
    step_exponent: int  # consecutive thresholds differ by 10 ** step_exponent

    @classmethod
    def from_scores(cls, scores: Array, min_score: float | None) -> Self:
        """Create a scale that covers `scores`, starting at `min_score` if it bounds them."""
        finite_scores = scores[np.isfinite(scores)]
        lowest_score, highest_score = 0.0, 1.0
        if len(finite_scores):
            lowest_score, highest_score = float(finite_scores.min()), float(finite_scores.max())
        is_cosine = lowest_score >= -1 and highest_score <= 1
        # Chained duplicates may score below `min_score`.
        starts_at_min_score = (
            is_cosine and min_score is not None and -1 <= min_score <= lowest_score
        )
        start = Decimal(repr(min_score if starts_at_min_score else lowest_score))
        end = Decimal(1 if is_cosine else repr(highest_score))
        score_range = end - start or abs(end)
        exponent = max((score_range / _MIN_STEP_COUNT).adjusted(), -_SCORE_DECIMALS)
        steps = range(math.floor(start.scaleb(-exponent)), math.ceil(end.scaleb(-exponent)) + 1)
        thresholds = [Decimal(step).scaleb(exponent) for step in steps]
        if starts_at_min_score and thresholds[0] != start:
            thresholds[0] = start
        labels = list(map(_format_decimal, thresholds))
        return cls(labels, np.array(list(map(float, thresholds))), exponent)

    def find_threshold_indices(self, scores: Array) -> Array:
        """Return, for each score, the index of the highest threshold that accepts it."""
        return self.thresholds.searchsorted(scores, "right") - 1

    def count_accepted_scores(self, scores: Array) -> Array:
        """Return, for each threshold, the number of `scores` that reach it."""
        return len(scores) - np.sort(scores).searchsorted(self.thresholds)

    def format_score(self, score: float) -> str:
        """Format `score` rounded down, so that it never seems to reach a higher threshold."""
        if not math.isfinite(score):
            return str(score)
        exponent = min(self.step_exponent, -3) if self.step_exponent < 9 else self.step_exponent
        quantum = Decimal(1).scaleb(exponent)
        return _format_decimal(Decimal(repr(score)).quantize(quantum, ROUND_FLOOR))


def _format_decimal(value: Decimal) -> str:
    return f"{value:f}" if value.adjusted() < 15 else f"{value:e}"


def create_slider(report: HtmlReport, scale: SliderScale) -> Element:
    """Create the slider's form. It carries the counts at every threshold, for page.js to read."""
    pair_counts = scale.count_accepted_scores(report.pairs["score"].to_numpy()).tolist()
    best_scores = report.pairs.select("left", "score").group_by("left").max()["score"].to_numpy()
    counts = {
        "labels": scale.labels,
        "pairCounts": pair_counts,
        "leftCounts": scale.count_accepted_scores(best_scores).tolist(),
        "rightNoun": report.right_noun,
        "leftNoun": report.left_noun,
    }
    max_index = len(scale.thresholds) - 1
    tick_indices = sorted({max_index * quarter // 4 for quarter in range(5)})
    ticks = [create_element("span", scale.labels[index]) for index in tick_indices]
    return create_element(
        "form.controls",
        _create_readout(scale.labels[0]),
        create_element("small", _CAPTION),
        _create_histogram(scale, pair_counts),
        create_element("input", id="slider", type="range", min=0, max=max_index, value=0),
        create_element("div.ticks", *ticks, aria_hidden="true"),
        autocomplete="off",
        data_counts=json.dumps(counts, separators=(",", ":")),
    )


def _create_readout(initial_label: str) -> Element:
    """Create the current threshold, its counts, and the radio buttons that select the view."""
    view_options = []
    for view, label in _VIEW_LABELS.items():
        radio_button = create_element("input", type="radio", name="view", value=view)
        if view == "all":
            radio_button.set("checked", "")
        view_options.append(create_element("label", radio_button, label))
    threshold = create_element("b", initial_label, id="threshold")
    return create_element(
        "div.readout",
        create_element("label", "Threshold ", threshold, **{"for": "slider"}),
        create_element("span", id="counts"),
        create_element("fieldset", *view_options, aria_label="Rows to show"),
    )


def _create_histogram(scale: SliderScale, accepted_counts: list[int]) -> Element:
    """Create an SVG whose x unit is one slider step. The last bin includes its upper edge."""
    max_index = len(accepted_counts) - 1
    width = max(max_index, 1)
    edges = [*range(0, width, math.ceil(width / _MAX_BAR_COUNT)), width]
    bin_counts = -np.diff([accepted_counts[edge] for edge in edges[:-1]] + [0])
    bars = []
    for (start, stop), count in zip(itertools.pairwise(edges), bin_counts.tolist(), strict=True):
        if not count:
            continue
        relative_height = (count / bin_counts.max()) ** 0.5
        height = round(max(_MIN_BAR_HEIGHT, _HISTOGRAM_HEIGHT * relative_height), 1)
        tooltip = f"{scale.labels[start]} to {scale.labels[min(stop, max_index)]}: {count:,}"
        bounds = {"x": start, "width": stop - start, "y": _HISTOGRAM_HEIGHT - height}
        bars.append(
            create_element("rect.bar", create_element("title", tooltip), **bounds, height=height)
        )
    return create_element(
        "svg",
        *bars,
        create_element("rect", id="overlay", x=0, y=0, width=0, height=_HISTOGRAM_HEIGHT),
        create_element("line", id="marker", x1=0, x2=0, y1=0, y2=_HISTOGRAM_HEIGHT),
        viewBox=f"0 0 {width} {_HISTOGRAM_HEIGHT}",
        preserveAspectRatio="none",
        role="img",
        aria_label="Histogram of all scores",
    )

"""Choose a score threshold from labelled pairs, and estimate its error rates."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array, TableLike
from costheta.datasets.loading import LoadOptions, load_dataset
from costheta.errors import Parameter, ParameterError
from costheta.tables.coercion import BOOLEAN_WORDS, parse_numbers
from costheta.tables.columns import find_column

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    import torch

type ColumnLike = Sequence[object] | Array | pl.Series | pd.Series | pa.Array | torch.Tensor

_LABEL_WORDS = {
    **BOOLEAN_WORDS,
    **dict.fromkeys(["match", "same", "duplicate"], True),
    **dict.fromkeys(["-1", "non-match", "nonmatch", "no match", "different"], False),
}
_POSITIVE_LABELS = [word for word, is_match in _LABEL_WORDS.items() if is_match]
_NEGATIVE_LABELS = [word for word, is_match in _LABEL_WORDS.items() if not is_match]
_MISSING_LABELS = ["", "nan"]


@dataclass(frozen=True)
class Calibration:
    """A threshold and its error rates on the labelled pairs, as returned by `calibrate`.

    A pair is accepted if its score is at least `threshold`.

    Attributes:
        threshold: The minimum score of an accepted pair.
        precision: The fraction of accepted pairs that are matches.
        recall: The fraction of matches that are accepted.
        f1: The harmonic mean of `precision` and `recall`.
        false_match_rate: The fraction of non-matches that are accepted.
        miss_rate: 1 - `recall`.
        intervals: The exact binomial (Clopper-Pearson) interval of each of the five rates.
        confidence: The confidence level of `intervals`.
        matches: The number of pairs labelled as matches.
        non_matches: The number of pairs labelled as non-matches.
        unlabelled: The number of pairs that were skipped because the label is missing.
        curve: A Polars frame with `threshold` and the five rates at each distinct score, in
            descending order.

    Examples:
        >>> import costheta as ct
        >>> calibration = ct.calibrate([0.9, 0.8, 0.4, 0.2], [1, 1, 0, 0])
        >>> calibration.threshold, calibration.matches, calibration.non_matches
        (0.6, 2, 2)
    """

    threshold: float
    precision: float
    recall: float
    f1: float
    false_match_rate: float
    miss_rate: float
    intervals: dict[str, tuple[float, float]]
    confidence: float
    matches: int
    non_matches: int
    unlabelled: int
    curve: pl.DataFrame = field(repr=False, compare=False)

    def to_frame(self) -> pl.DataFrame:
        """Return the threshold and each rate with its interval, one per row.

        Returns:
            A Polars frame with the columns `measure` (String) and `value`, `low` and `high`
            (Float64). The threshold is the first row, and its `low` and `high` are null.

        Examples:
            >>> import costheta as ct
            >>> ct.calibrate([0.9, 0.8, 0.4, 0.2], [1, 1, 0, 0]).to_frame().row(0)
            ('threshold', 0.6, None, None)
        """
        rows: list[tuple[object, ...]] = [("threshold", self.threshold, None, None)]
        for name, (low, high) in self.intervals.items():
            rows.append((name, getattr(self, name), low, high))
        return pl.DataFrame(rows, ["measure", "value", "low", "high"], orient="row")

    def __str__(self) -> str:
        """Return the threshold, then each rate with its interval."""
        lines = [
            f"threshold {self.threshold:.12g}, from {self.matches:,} matches and "
            f"{self.non_matches:,} non-matches ({self.confidence * 100:g}% intervals)"
        ]
        for name, (low, high) in self.intervals.items():
            lines.append(f"{name:<17} {getattr(self, name):.4f}  ({low:.4f} to {high:.4f})")
        return "\n".join(lines)


def calibrate(
    scores: ColumnLike | TableLike,
    labels: ColumnLike | str,
    *,
    score: str = "score",
    precision: float | None = None,
    false_match_rate: float | None = None,
    min_score: float | None = None,
    confidence: float = 0.95,
    encoding: str | None = None,
) -> Calibration:
    """Choose the threshold that maximizes F1, or that maximizes recall within an error limit.

    Pass at most one of `precision`, `false_match_rate` and `min_score`.

    Args:
        scores: The score of each pair, or a table of scores and labels. A pair with a missing
            score is never accepted.
        labels: Whether each pair is a true match: booleans, 1 and 0, or "yes" and "no". Pairs
            with a missing label are skipped. If `scores` is a table, the name of its label column.
        score: The column of scores, if `scores` is a table.
        precision: The minimum fraction of accepted pairs that must be matches.
        false_match_rate: The maximum fraction of non-matches that may be accepted.
        min_score: A threshold to evaluate, instead of choosing one.
        confidence: The confidence level of the intervals, from 0 to 1.
        encoding: The encoding of a text file. By default it is detected.

    Returns:
        A `Calibration` with the threshold, its rates and their confidence intervals.

    Raises:
        TypeError: `scores` or `labels` is not a list or a column.
        ValueError: An option is invalid, the lengths differ, a score or a label cannot be parsed,
            a required class has no examples, or no threshold reaches `precision`.

    Examples:
        >>> import costheta as ct
        >>> scores = [0.95, 0.9, 0.8, 0.7, 0.6, 0.4]
        >>> labels = ["yes", "yes", "no", "yes", "no", "no"]
        >>> calibration = ct.calibrate(scores, labels)
        >>> calibration.threshold, calibration.precision, calibration.recall
        (0.65, 0.75, 1.0)
        >>> ct.calibrate(scores, labels, precision=1).threshold
        0.85
    """
    _check_options(precision, false_match_rate, min_score, confidence)
    if isinstance(labels, str):
        scores, labels = _read_table_columns(scores, score, labels, encoding)
    score_values, match_mask, unlabelled_count = _parse_labelled_scores(scores, labels)
    match_count = int(match_mask.sum())
    non_match_count = len(match_mask) - match_count
    requires_matches = false_match_rate is None and min_score is None
    if not non_match_count or (requires_matches and not match_count):
        raise ValueError(
            f"labels contains {match_count:,} matches and {non_match_count:,} non-matches. "
            "Label some pairs of each class."
        )

    thresholds, true_positives, false_positives = _count_accepted_pairs(score_values, match_mask)
    ratios = _build_ratios(true_positives, false_positives, match_count, non_match_count)
    with np.errstate(invalid="ignore"):
        rates = {name: _to_rate(name, count / total) for name, (count, total) in ratios.items()}
    if min_score is None:
        index = _choose_threshold_index(rates, true_positives, precision, false_match_rate)
        max_rejected_score = thresholds[index + 1] if index + 1 < len(thresholds) else None
        threshold = _round_threshold(max_rejected_score, thresholds[index])
    else:
        index = int(np.count_nonzero(thresholds[1:] >= min_score))
        threshold = float(min_score)
    return Calibration(
        threshold,
        **{name: float(rate[index]) for name, rate in rates.items()},
        intervals={
            name: compute_rate_interval(name, int(count[index]), int(total[index]), confidence)
            for name, (count, total) in ratios.items()
        },
        confidence=confidence,
        matches=match_count,
        non_matches=non_match_count,
        unlabelled=unlabelled_count,
        curve=pl.DataFrame({"threshold": thresholds, **rates}).slice(1),
    )


def _read_table_columns(
    source: object, score_column: str, label_column: str, encoding: str | None
) -> tuple[pl.Series, pl.Series]:
    dataset = load_dataset(source, "scores", LoadOptions(encoding, lists_sources=True))
    if not dataset.has_columns:
        raise TypeError(
            f"{dataset.name} has no columns, such as {label_column!r}. Pass a table of scores and "
            "labels."
        )
    frame = dataset.frame
    return frame[find_column(frame, score_column)], frame[find_column(frame, label_column)]


def _check_options(
    precision: float | None,
    false_match_rate: float | None,
    min_score: float | None,
    confidence: float,
) -> None:
    targets = {"precision": precision, "false_match_rate": false_match_rate, "min_score": min_score}
    options = {name: value for name, value in targets.items() if value is not None}
    if len(options) > 1:
        first, second, *_ = (Parameter(name, value) for name, value in options.items())
        raise ParameterError(
            "{first} and {second} are mutually exclusive. Pass only one.",
            first=first,
            second=second,
        )
    options["confidence"] = confidence
    for name, value in options.items():
        if not isinstance(value, Real) or math.isnan(value):
            raise ParameterError(
                "{option} must be a number; got {value!r}.", option=Parameter(name), value=value
            )
        if name != "min_score" and not 0 <= value <= 1:
            raise ParameterError(
                "{option} must be from 0 to 1, such as 0.95 for 95%; got {value}.",
                option=Parameter(name),
                value=value,
            )


def _to_series(values: Any, name: str) -> pl.Series:
    shape = getattr(values, "shape", (0,))
    if len(shape) != 1:
        raise ValueError(f"{name} has shape {tuple(shape)}. Pass one value for each pair.")
    if isinstance(values, pl.Series):
        return values
    if not hasattr(values, "__len__") or isinstance(values, str):
        raise TypeError(f"{name} has type {type(values).__name__}. Pass a list or a column.")
    if hasattr(values, "isna"):  # pandas has several representations of a missing value
        has_missing = values.isna().any()
        values = values.to_numpy(object, na_value=None) if has_missing else values.to_numpy()
    if hasattr(values, "detach"):  # a PyTorch tensor
        values = values.detach().cpu().double().numpy()
    is_object_array = isinstance(values, np.ndarray) and values.dtype == object
    if is_object_array or isinstance(values, list | tuple):
        pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
        values = [None if value is pandas_na else value for value in values]
    series = pl.Series(name, values, strict=False)
    if series.dtype.is_nested() or series.dtype == pl.Object:
        raise ValueError(f"{name} has dtype {series.dtype}. Pass one scalar for each pair.")
    return series


def _parse_labelled_scores(scores: object, labels: ColumnLike) -> tuple[Array, Array, int]:
    """Return the labelled pairs' scores (NaN if missing) and labels, and the unlabelled count."""
    score_column = parse_numbers(_to_series(scores, "scores")).cast(pl.Float64)
    label_column = _to_series(labels, "labels")
    if len(score_column) != len(label_column):
        raise ValueError(
            f"There are {len(score_column):,} scores and {len(label_column):,} labels. "
            "Pass one score and one label for each pair."
        )
    infinite_mask = score_column.is_infinite()
    if infinite_mask.any():
        raise ValueError(
            f"The score in row {infinite_mask.arg_max()} is infinite. "
            "Replace it with a finite or missing value."
        )

    distinct_labels = label_column.unique(maintain_order=True)
    label_texts = distinct_labels.cast(pl.String).fill_null("").str.strip_chars()
    label_texts = label_texts.str.to_lowercase().str.replace(r"[.,]0+$", "")
    invalid_mask = ~label_texts.is_in([*_POSITIVE_LABELS, *_NEGATIVE_LABELS, *_MISSING_LABELS])
    if invalid_mask.any():
        label = distinct_labels.filter(invalid_mask)[0]
        raise ValueError(
            f"The label in row {label_column.index_of(label)} is {label!r}. Label a match with 1, "
            "true or yes, and a non-match with 0, false or no."
        )
    positive_labels = distinct_labels.filter(label_texts.is_in(_POSITIVE_LABELS))
    negative_labels = distinct_labels.filter(label_texts.is_in(_NEGATIVE_LABELS))
    match_mask = label_column.is_in(positive_labels.implode())
    non_match_mask = label_column.is_in(negative_labels.implode())
    labelled_mask = (match_mask | non_match_mask).fill_null(False)
    return (
        score_column.filter(labelled_mask).to_numpy(),
        match_mask.filter(labelled_mask).to_numpy(),
        int((~labelled_mask).sum()),
    )


def _count_accepted_pairs(scores: Array, match_mask: Array) -> tuple[Array, Array, Array]:
    """Return the candidate thresholds, and the true and false positive counts at each.

    The thresholds are infinity, which accepts nothing, then the distinct scores, descending.
    """
    valid_mask = ~np.isnan(scores)
    if not valid_mask.any():
        raise ValueError("No labelled pair has a score. Label pairs that were scored.")
    thresholds = np.append(np.unique(scores[valid_mask]), math.inf)

    def count_accepted(class_mask: Array) -> Array:
        sorted_scores = np.sort(scores[valid_mask & class_mask])
        return len(sorted_scores) - sorted_scores.searchsorted(thresholds)[::-1]

    return thresholds[::-1], count_accepted(match_mask), count_accepted(~match_mask)


def _build_ratios(
    true_positives: Array, false_positives: Array, match_count: int, non_match_count: int
) -> dict[str, tuple[Array, Array]]:
    """Return each rate as a binomial (count, total). For F1, that ratio is the Jaccard index."""
    match_counts = np.full(len(true_positives), match_count)
    non_match_counts = np.full(len(true_positives), non_match_count)
    return {
        "precision": (true_positives, true_positives + false_positives),
        "recall": (true_positives, match_counts),
        "f1": (true_positives, match_counts + false_positives),
        "false_match_rate": (false_positives, non_match_counts),
        "miss_rate": (match_counts - true_positives, match_counts),
    }


def _to_rate[Ratio: (float, Array)](rate_name: str, ratio: Ratio) -> Ratio:
    """Convert a Jaccard index J to F1 = 2J / (1 + J). Every other ratio is its own rate."""
    return 2 * ratio / (1 + ratio) if rate_name == "f1" else ratio


def _choose_threshold_index(
    rates: dict[str, Array],
    true_positives: Array,
    precision: float | None,
    false_match_rate: float | None,
) -> int:
    """Return the index of the best threshold. Ties go to the highest threshold."""
    if false_match_rate is not None:
        feasible_mask = rates["false_match_rate"] <= false_match_rate
        if not true_positives[feasible_mask].any():
            return int(np.flatnonzero(feasible_mask)[-1])
    elif precision is not None:
        feasible_mask = rates["precision"] >= precision
        if not feasible_mask.any():
            raise ParameterError(
                "No threshold reaches {target}. The maximum is {maximum:.4g}: lower the target, "
                "or compare more columns.",
                target=Parameter("precision", precision),
                maximum=np.nanmax(rates["precision"]),
            )
    else:
        return int(rates["f1"].argmax())
    return int(np.where(feasible_mask, true_positives, -1).argmax())


def _round_threshold(max_rejected_score: float | None, min_accepted_score: float) -> float:
    """Return the shortest decimal in the middle half of the gap between the two scores.

    A threshold near the midpoint leaves a margin for new pairs of both classes.
    """
    if max_rejected_score is None:
        return float(min_accepted_score)
    if min_accepted_score == math.inf:
        next_float = np.nextafter(max_rejected_score, math.inf)
        return float(max(max_rejected_score + SCORE_RESOLUTION, next_float))
    midpoint = (max_rejected_score + min_accepted_score) / 2
    tolerance = (min_accepted_score - max_rejected_score) / 4
    for digit_count in range(1, 18):
        candidate = round(float(midpoint), digit_count)
        if candidate > max_rejected_score and abs(candidate - midpoint) <= tolerance:
            return candidate
    return float(min_accepted_score)


def compute_rate_interval(
    rate_name: str, count: int, total: int, confidence: float
) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of a rate with `count` successes in `total` trials."""
    from scipy.special import betaincinv

    tail_probability = (1 - confidence) / 2
    low = betaincinv(count, total - count + 1, tail_probability) if count else 0.0
    high = betaincinv(count + 1, total - count, 1 - tail_probability) if count < total else 1.0
    return float(_to_rate(rate_name, low)), float(_to_rate(rate_name, high))

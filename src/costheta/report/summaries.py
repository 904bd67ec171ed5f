"""The text with which each command summarizes its result."""

__lazy_modules__ = ["costheta.encoders.text.attribution"]

from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.encoders.text.attribution import EXPLANATION_COLUMN, EXPLANATION_DTYPE

if TYPE_CHECKING:
    from costheta.tasks.calibrate import Calibration
    from costheta.tasks.cluster import ClusterResult
    from costheta.tasks.dedupe import DedupeResult
    from costheta.tasks.match import MatchResult
    from costheta.tasks.records.outcome import RunSummary
    from costheta.tasks.records.task_inputs import TaskInput
    from costheta.tasks.search import DatasetSearchResult

_MIN_HISTOGRAM_ROW_COUNT = 20
_MAX_BAR_WIDTH = 30
_BIN_EDGES = (0.99, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
_ABBREVIATED_TERM_COUNT = 3


_MAX_LISTED_CLUSTER_COUNT = 20


def format_score_histogram(
    title: str, scores: Array, row_count: int, min_score: float
) -> list[str]:
    """Return the lines of a histogram with cumulative percentages, or none for few rows.

    Of the `row_count` rows, those without an entry in `scores` count in the lowest bin.
    """
    if row_count < _MIN_HISTOGRAM_ROW_COUNT:
        return []
    edges = sorted({*_BIN_EDGES, min_score}, reverse=True)
    cumulative_counts = [int(np.count_nonzero(scores >= edge)) for edge in edges] + [row_count]
    counts = np.diff(cumulative_counts, prepend=0)
    lines = [f"{title}, with the percentage at or above each score:"]
    for edge, count, cumulative in zip([*edges, None], counts, cumulative_counts, strict=True):
        label = "lower" if edge is None else f"{edge:g}"
        bar = "#" * int(np.ceil(_MAX_BAR_WIDTH * count / counts.max()))
        marker = "  <- --min-score" if edge == min_score else ""
        fraction = cumulative / row_count
        lines.append(f"  {label:<6}{count:>9,} {bar:<{_MAX_BAR_WIDTH}} {fraction:>6.1%}{marker}")
    return lines


def format_contributions(result: pl.DataFrame, abbreviate: bool) -> pl.DataFrame:
    """Convert the `why` column to text such as `wireless 0.412, hedphones~headphones 0.305`.

    With `abbreviate`, only the first terms are kept, with two decimals.
    """
    column_name = next(
        name
        for name, dtype in result.schema.items()
        if dtype == EXPLANATION_DTYPE and name.endswith(EXPLANATION_COLUMN)
    )
    fields = pl.element().struct
    contribution = fields.field("share").cast(pl.Decimal(9, 2 if abbreviate else 3)).cast(pl.String)
    entry_text = pl.concat_str(
        fields.field("word"), "~" + fields.field("matched"), " " + contribution, ignore_nulls=True
    )
    entries = pl.col(column_name)
    if not abbreviate:
        return result.with_columns(entries.list.eval(entry_text).list.join(", "))
    text = entries.list.head(_ABBREVIATED_TERM_COUNT).list.eval(entry_text).list.join(", ")
    is_truncated = entries.list.len() > _ABBREVIATED_TERM_COUNT
    return result.with_columns(
        text + pl.when(is_truncated).then(pl.lit(", ...")).otherwise(pl.lit(""))
    )


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` with its noun, such as "1 row" or "1,000 rows"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def describe_missing_rows(row_count: int, are_images: bool) -> str:
    """Return a sentence to append about the rows that can match nothing, if there are any."""
    state = "empty or unreadable" if are_images else "empty there"
    return f" {format_count(row_count, 'row is', 'rows are')} {state}." if row_count else ""


def _describe_skipped_rows(row_count: int, kind: str) -> str:
    return f"{row_count:,} skipped as {'empty or unreadable' if kind == 'image' else 'empty'}"


def _describe_columns(task_input: "TaskInput") -> str:
    return f", on {', '.join(task_input.columns)}" if task_input.dataset.has_columns else ""


def _format_plan(summary: "RunSummary") -> list[str]:
    """Return the lines of the plan, unless the last line of the summary says as much."""
    plan = summary.plan
    if len(plan.fields) == 1 and not (plan.ignored or plan.must_agree or plan.sufficient):
        return []
    return [
        "Compared columns, types and weights:",
        *(f"  {line}" for line in str(plan).splitlines()),
    ]


def summarize_search(result: "DatasetSearchResult", row_count: int) -> list[str]:
    """Return the summary of the `search` command."""
    searched_rows = format_count(row_count, "row")
    if result.allowed_mask is not None:
        searched_rows = f"{result.allowed_mask.sum():,} of {searched_rows}"
    summary = (
        f"{format_count(len(result.hits), 'hit')} for "
        f"{format_count(len(result.queries), 'query', 'queries')} among {searched_rows}"
    )
    summary += f", on {', '.join(result.searched_columns)}." if result.searched_columns else "."
    are_images = result.collection is not None and result.collection.holds_photos
    return [summary + describe_missing_rows(result.missing_row_count, are_images)]


def summarize_match(result: "MatchResult") -> list[str]:
    """Return the plan, a histogram of the best scores, and then the summary."""
    inputs = result.summary.inputs
    min_score = result.summary.plan.min_score
    left_count, right_count = (len(task_input.dataset) for task_input in inputs)
    left_missing_count, right_missing_count = result.summary.missing_row_counts
    matched_count = result.results["left_row"].n_unique()
    summary = (
        f"{format_count(left_count, 'row')} against {right_count:,}"
        f"{_describe_columns(inputs[0])}: {matched_count:,} matched at "
        f"{min_score:g} or more, {left_count - matched_count - left_missing_count:,} "
        f"unmatched, {_describe_skipped_rows(left_missing_count, result.summary.kind)}"
    )
    summary += f" (and {right_missing_count:,} on the right)." if right_missing_count else "."
    if "numbers_differ" in result.results and (count := result.results["numbers_differ"].sum()):
        summary += f" Numbers differ in {format_count(int(count), 'match', 'matches')}."
    histogram = format_score_histogram(
        "Best scores",
        result.best_scores,
        left_count - left_missing_count,
        min_score,
    )
    return [*_format_plan(result.summary), *histogram, summary]


def summarize_dedupe(result: "DedupeResult") -> list[str]:
    """Return the plan, a histogram of nearest-neighbor scores, and then the summary."""
    inputs = result.summary.inputs
    min_score = result.summary.plan.min_score
    row_count, kept_count = len(result.results), int(result.results["keep"].sum())
    missing_count = result.summary.missing_row_counts[0]
    summary = (
        f"{format_count(row_count, 'row')}{_describe_columns(inputs[0])}: {kept_count:,} to "
        f"keep, {format_count(row_count - kept_count, 'duplicate')} at {min_score:g} or more"
    )
    for existing in inputs[1:]:
        summary += (
            f", {result.results['existing_row'].count():,} of them in {existing.dataset.name}"
        )
    summary += "."
    if missing_count:
        summary += (
            f" Those kept include {_describe_skipped_rows(missing_count, result.summary.kind)}."
        )
    if not result.summary.uses_evidence and (mismatch_count := result.count_number_mismatches()):
        summary += f" In {mismatch_count:,} the numbers differ: --same-numbers keeps those apart."
    scores, sample_size = result.sample_nearest_scores()
    title = "Nearest-row scores"
    if sample_size < row_count - missing_count:
        title += f" of {sample_size:,} sampled rows"
    histogram = format_score_histogram(title, scores, sample_size, min_score)
    return [*_format_plan(result.summary), *histogram, summary]


def summarize_cluster(result: "ClusterResult", k: int | None, has_model: bool) -> list[str]:
    """Return a line for each of the largest clusters, and then the summary."""
    from costheta.models.resolution import DEFAULT_IMAGE_MODEL

    rows = result.results
    clusters = rows.drop_nulls("cluster").group_by("cluster", "label").len().sort("cluster")
    lines = [
        f"{cluster_id:>4} {size:>9,}  {label}"
        for cluster_id, label, size in clusters.head(_MAX_LISTED_CLUSTER_COUNT).rows()
    ]
    summary = (
        f"{format_count(len(rows), 'row')}{_describe_columns(result.task_input)}: "
        f"{format_count(len(clusters), 'topic')}"
    )
    if len(clusters) > _MAX_LISTED_CLUSTER_COUNT:
        summary += f" (the largest {_MAX_LISTED_CLUSTER_COUNT} are listed)"
    summary += f", {_describe_skipped_rows(rows['cluster'].null_count(), result.kind)}."
    if result.kind == "image" and not has_model:
        summary += f" To group images by their content, add --model {DEFAULT_IMAGE_MODEL}."
    if k is not None and 0 < len(clusters) < k:
        summary += f" The rows are too similar for {k}."
    return [*lines, summary]


def summarize_calibration(calibration: "Calibration", is_chosen: bool) -> list[str]:
    """Return the label counts and, if the threshold `is_chosen`, the option that applies it."""
    row_count = calibration.matches + calibration.non_matches + calibration.unlabelled
    summary = (
        f"{format_count(row_count, 'row')}: "
        f"{format_count(calibration.matches, 'match', 'matches')}, "
        f"{format_count(calibration.non_matches, 'non-match', 'non-matches')}, "
        f"{calibration.unlabelled:,} skipped without a label."
    )
    if calibration.threshold > 1 and not calibration.recall:
        summary += " Non-matches have the top score, so only accepting nothing meets that rate."
    elif is_chosen:
        summary += f" Use --min-score {calibration.threshold!r}."
    return [summary]


def describe_recommender(info: dict[str, Any]) -> str:
    """Return the data that a recommender with this `info()` was fitted to, and its gaps."""
    if info["rating"] is None:
        values = "the events"
    elif info["scale"] is None:
        values = f"the counts in {info['rating']}"
    else:
        values = "the ratings in {} ({:g} to {:g})".format(info["rating"], *info["scale"])
    summary = (
        f"{values} of {format_count(info['users'], 'user')} ({info['user']}) "
        f"and {format_count(info['items'], 'item')} ({info['item']})."
    )
    for key, singular, plural, condition in [
        ("blank_rows", "row has", "rows have", "no user or no item"),
        ("blank_ratings", "rating is", "ratings are", "missing"),
        ("undescribed_items", "item is", "items are", "not in the items table"),
    ]:
        if info[key]:
            summary += f" {format_count(info[key], singular, plural)} {condition}."
    return summary

"""Record linkage: the best matches of each row of one table in another."""

__lazy_modules__ = [
    "costheta.tasks.contributions",
    "costheta.tasks.linkage.explanations",
    "costheta.tasks.linkage.matching",
    "costheta.tasks.linkage.problem",
]

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from costheta._typing import (
    Array,
    ColumnSelector,
    DaskClient,
    DeviceLike,
    ModelLike,
    SourceLike,
    SupportsFrame,
)
from costheta.datasets.dataset import Dataset
from costheta.datasets.loading import LoadOptions, load_dataset
from costheta.distributed.executor import create_executor
from costheta.encoders.base import EncoderOptions
from costheta.engine.progress import ProgressCallback
from costheta.errors import ParameterError
from costheta.tables.columns import rename_conflicting_columns
from costheta.tables.frames import concatenate_with_prefixes
from costheta.tasks.contributions import compute_match_contributions, find_lexical_fields
from costheta.tasks.linkage.explanations import compute_field_scores, compute_word_contributions
from costheta.tasks.linkage.matching import match_by_evidence
from costheta.tasks.linkage.options import FieldSelection, LinkageOptions, Scoring, select_fields
from costheta.tasks.linkage.problem import LinkageProblem, split_linkage_progress
from costheta.tasks.records.cosine_matching import match_by_cosine
from costheta.tasks.records.encoding import Comparison, ComparisonOptions, find_number_mismatches
from costheta.tasks.records.outcome import RowMatches, RunSummary
from costheta.tasks.records.plan import PlanCallback
from costheta.tasks.records.task_inputs import InputColumns, WeightedInputs
from costheta.validation.checks import OnZero
from costheta.validation.parameters import build_request


def match[Frame: SupportsFrame = pl.DataFrame](
    left: SourceLike[Frame],
    right: SourceLike[SupportsFrame],
    *,
    on: ColumnSelector | None = None,
    right_on: ColumnSelector | None = None,
    k: int | None = 1,
    min_score: float | None = None,
    one_to_one: bool = False,
    block: ColumnSelector | None = None,
    right_block: ColumnSelector | None = None,
    same_numbers: bool = False,
    keep_unmatched: bool = False,
    explain: bool = False,
    types: Mapping[str, str] | None = None,
    weights: Mapping[str, float] | None = None,
    must_agree: ColumnSelector | None = None,
    sufficient: ColumnSelector | None = None,
    scoring: Scoring = "auto",
    model: ModelLike | None = None,
    kind: str | None = None,
    on_zero: OnZero = "raise",
    encoding: str | None = None,
    device: DeviceLike | None = None,
    client: DaskClient | None = None,
    progress: ProgressCallback | None = None,
    on_plan: PlanCallback | None = None,
) -> Frame:
    """Find the rows of `right` that describe the same thing as each row of `left`.

    Args:
        left: The rows to find matches for: a table, a `Collection`, a directory of documents or
            images, an array of vectors or a list of texts.
        right: The rows to search, in any of the same forms.
        on: A column, a list of columns or a mapping of their weights. By default, the column of
            vectors, or else every column except row ids.
        right_on: The columns of `right`, in the same order, if their names differ. Without
            `on`, columns are aligned by their names and their contents.
        k: The maximum number of matches for a left row, or `None` for no limit.
        min_score: The lowest score of a match. By default it is estimated from the data.
        one_to_one: Whether to use each row at most once, and maximize the total score.
        block: Columns in which two rows must be equal to be compared.
        right_block: The blocking columns of `right`, if their names differ.
        same_numbers: Whether to compare only rows whose texts contain the same numbers.
        keep_unmatched: Whether to include the left rows that have no match.
        explain: Whether to add `why`, with each word's contribution to the score, and a column
            such as `score_name` for each compared column.
        types: The type of any column whose inferred type is wrong: "name", "text", "address",
            "category", "number", "amount", "date", "phone", "email", "code" or "id".
        weights: The weight of any column whose estimate should be replaced. The largest estimate
            is 1, and 0 ignores the column.
        must_agree: Columns in which two rows must not differ. A missing cell does not differ.
        sufficient: Columns in which equal cells alone make a match, unless `must_agree` forbids it.
        scoring: "cosine" for the weighted mean of the columns' cosines, with a fixed threshold.
            "auto" uses it only for vectors, for images, and for one column with a `min_score`.
        model: An embedding model: a hub name, a directory, or a function from a list to an array.
        kind: "image" if the cells are paths of images. By default, the source determines it.
        on_zero: Whether a zero vector raises, has no matches ("skip") or scores 0 ("zero").
        encoding: The encoding of text files. By default it is detected.
        device: A GPU on which to search dense vectors.
        client: A Dask client, to run the job on its cluster.
        progress: Called periodically with the completed fraction.
        on_plan: Called once with the `LinkagePlan`: the columns, types, weights and threshold.

    Returns:
        A frame of the type of `left`, with a row for each match: `left_row`, `right_row`, `score`,
        `margin` (over the next-best match) and, for text, `numbers_differ`. Both tables' columns
        follow, with the prefixes `left_` and `right_`.

    Raises:
        ValueError: If a source cannot be read, a column does not exist, or the columns to compare
            are ambiguous.

    Examples:
        >>> import costheta as ct
        >>> matches = ct.match(["Acme Corp"], ["Globex", "ACME Corporation"])
        >>> matches["left_text", "right_text"].rows()
        [('Acme Corp', 'ACME Corporation')]
    """
    executor = None if client is None else create_executor(client)
    load_options = LoadOptions(encoding, kind, executor)
    options = MatchOptions(
        ComparisonOptions(EncoderOptions(model, on_zero), kind, same_numbers, device, executor),
        LinkageOptions(scoring, types, weights, must_agree, sufficient),
        on=on,
        right_on=right_on,
        block=block,
        right_block=right_block,
        k=k,
        min_score=min_score,
        one_to_one=one_to_one,
        explain=explain,
    )
    left_dataset = load_dataset(left, "the left table", load_options)
    right_dataset = load_dataset(right, "the right table", load_options)
    result = run_match(left_dataset, right_dataset, options, progress)
    if on_plan is not None:
        on_plan(result.summary.plan)
    return result.to_table(keep_unmatched)


@dataclass(frozen=True)
class MatchOptions:
    """The options of `match`."""

    comparison: ComparisonOptions
    linkage: LinkageOptions
    on: ColumnSelector | None
    right_on: ColumnSelector | None
    block: ColumnSelector | None
    right_block: ColumnSelector | None
    k: int | None
    min_score: float | None
    one_to_one: bool
    explain: bool


@dataclass(frozen=True)
class MatchResult:
    """The matches, and the statistics for a summary."""

    summary: RunSummary
    results: pl.DataFrame
    best_scores: Array  # of each left row that has any hit, even below `min_score`

    def to_table(self, keep_unmatched: bool) -> Any:
        """Return `results` with both inputs' columns, in the frame type of the left input."""
        left, right = (task_input.dataset for task_input in self.summary.inputs)
        results = self.results
        if keep_unmatched:
            all_rows = pl.DataFrame({"left_row": np.arange(len(left))})
            results = all_rows.join(results, "left_row", "left", maintain_order="left_right")
        tables = {
            prefix: dataset.take_rows(results[f"{prefix}row"])
            for prefix, dataset in (("left_", left), ("right_", right))
            if not dataset.is_vector_only
        }
        source_columns = [
            prefix + name for prefix, table in tables.items() for name in table.frame.columns
        ]
        results = rename_conflicting_columns(results, source_columns)
        return concatenate_with_prefixes(results, left.to_native_frame, tables)


def run_match(
    left: Dataset, right: Dataset, options: MatchOptions, on_progress: ProgressCallback | None
) -> MatchResult:
    """Implement `match`, for the function and the command."""
    columns = InputColumns(
        [left, right], (options.on, options.right_on), (options.block, options.right_block)
    )
    selection = select_fields(columns, options.comparison, options.linkage, options.min_score)
    k = build_request((0, len(right)), options.k, options.min_score).k or max(len(right), 1)
    if options.one_to_one and options.k != 1:
        raise ParameterError(
            "With {one_to_one=True} a row has a single match, so {k} must be 1; got {value}.",
            value=options.k,
        )
    if isinstance(selection, FieldSelection):
        summary, matches, explanations = _run_with_evidence(selection, k, options, on_progress)
    else:
        summary, matches, explanations = _run_with_cosines(selection, k, options, on_progress)
    pairs = matches.pairs
    margins = (pairs.score - matches.next_best_scores).round(12)
    results = pl.DataFrame(
        {
            "left_row": pairs.left,
            "right_row": pairs.right,
            "score": pairs.score,
            "margin": pl.Series(margins, nan_to_null=True),
        }
    )
    if field_indices := summary.text_field_indices:
        mismatch_mask = find_number_mismatches(summary.inputs, field_indices, *pairs[:2])
        results = results.with_columns(numbers_differ=mismatch_mask)
    return MatchResult(summary, results.hstack(explanations), matches.best_scores)


def _run_with_evidence(
    selection: FieldSelection, k: int, options: MatchOptions, on_progress: ProgressCallback | None
) -> tuple[RunSummary, RowMatches, list[pl.Series]]:
    with split_linkage_progress(options.comparison, on_progress) as (on_encoding, on_search):
        problem = LinkageProblem(selection, options.comparison, False, on_encoding)
        matches, min_score = match_by_evidence(
            problem, k, options.min_score, options.one_to_one, on_search
        )
    explanations = []
    if options.explain:
        left_ids, right_ids = problem.records.record_ids
        pairs = left_ids[matches.pairs.left], right_ids[matches.pairs.right]
        field_scores = compute_field_scores(problem, *pairs)
        words = compute_word_contributions(problem, *pairs, field_scores, matches.pairs.score)
        explanations = [words, *field_scores]
    return problem.summarize_run(min_score), matches, explanations


def _run_with_cosines(
    selection: WeightedInputs, k: int, options: MatchOptions, on_progress: ProgressCallback | None
) -> tuple[RunSummary, RowMatches, list[pl.Series]]:
    comparison = Comparison(*selection, options.comparison)
    lexical_fields = find_lexical_fields(comparison.encoders) if options.explain else []
    on_encoding_progress, on_search_progress = comparison.split_progress(on_progress)
    encoded = comparison.encode_inputs(on_encoding_progress)
    min_score = options.min_score
    if min_score is None:
        min_score = encoded.match_min_score
        if options.linkage.scoring == "auto":
            min_score = comparison.correct_for_chance(encoded, min_score)
    matches = match_by_cosine(encoded, k, min_score, options.one_to_one, on_search_progress)
    explanations = []
    if options.explain:
        explanations.append(
            compute_match_contributions(
                selection.inputs, encoded.records, lexical_fields, matches.pairs
            )
        )
    return comparison.summarize_run(encoded, min_score), matches, explanations

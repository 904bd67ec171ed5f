"""Deduplication: grouping the rows of a table that describe the same thing."""

__lazy_modules__ = [
    "costheta.tasks.linkage.explanations",
    "costheta.tasks.linkage.grouping",
    "costheta.tasks.linkage.problem",
]

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from costheta.tasks.linkage.explanations import compute_duplicate_field_scores, name_field_score
from costheta.tasks.linkage.grouping import expand_groups_to_rows, group_by_evidence
from costheta.tasks.linkage.options import FieldSelection, LinkageOptions, Scoring, select_fields
from costheta.tasks.linkage.problem import LinkageProblem, split_linkage_progress
from costheta.tasks.records.cosine_grouping import group_by_cosine, sample_nearest_scores
from costheta.tasks.records.encoding import Comparison, ComparisonOptions, find_number_mismatches
from costheta.tasks.records.keep_rules import compute_keep_order
from costheta.tasks.records.outcome import NO_ROW, RowGroups, RunSummary
from costheta.tasks.records.plan import PlanCallback
from costheta.tasks.records.task_inputs import InputColumns, WeightedInputs
from costheta.validation.checks import OnZero
from costheta.validation.parameters import validate_min_score

# Returns the score of some rows with their nearest rows, and the number of rows that it sampled.
type NearestScoreSampler = Callable[[], tuple[Array, int]]


def dedupe[Frame: SupportsFrame = pl.DataFrame](
    table: SourceLike[Frame],
    *,
    on: ColumnSelector | None = None,
    min_score: float | None = None,
    keep: str | None = None,
    kept_only: bool = False,
    chain: bool = False,
    block: ColumnSelector | None = None,
    same_numbers: bool = False,
    against: SourceLike[SupportsFrame] | None = None,
    against_on: ColumnSelector | None = None,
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
    """Group near-duplicate rows, and mark one row of each group to keep.

    Args:
        table: A table, a `Collection`, a directory of documents or images, an array of vectors or
            a list of texts.
        on: A column, a list of columns or a mapping of their weights. By default, the column of
            vectors, or else every column except row ids.
        min_score: The lowest score of a duplicate. By default it is estimated from the data.
        keep: Which row to keep: "first", "last", "complete" (the fewest missing cells), "longest",
            "max:COLUMN" or "min:COLUMN". By default the first, or of images the best copy.
        kept_only: Whether to omit the rows that are not kept.
        chain: Whether to group connected components, however dissimilar their ends.
        block: Columns in which two rows must be equal to be compared.
        same_numbers: Whether to compare only rows whose texts contain the same numbers.
        against: Existing rows, in any form of `table`. A duplicate of one of them is not kept.
        against_on: The columns of `against`, if their names differ.
        explain: Whether to add a column such as `score_name` for each compared column.
        types: The type of any column whose inferred type is wrong: "name", "text", "address",
            "category", "number", "amount", "date", "phone", "email", "code" or "id".
        weights: The weight of any column whose estimate should be replaced. The largest estimate
            is 1, and 0 ignores the column.
        must_agree: Columns in which two rows must not differ. A missing cell does not differ.
        sufficient: Columns in which equal cells alone make a duplicate, unless `must_agree`
            forbids it.
        scoring: "cosine" for the weighted mean of the columns' cosines, with a fixed threshold.
            "auto" uses it only for vectors, for images, and for one column with a `min_score`.
        model: An embedding model: a hub name, a directory, or a function from a list to an array.
        kind: "image" if the cells are paths of images. By default, the source determines it.
        on_zero: Whether a zero vector raises, has no duplicates ("skip") or scores 0 ("zero").
        encoding: The encoding of text files. By default it is detected.
        device: A GPU on which to search dense vectors.
        client: A Dask client, to run the job on its cluster.
        progress: Called periodically with the completed fraction.
        on_plan: Called once with the `LinkagePlan`: the columns, types, weights and threshold.

    Returns:
        The table with the columns `group` (the index of the kept row), `score` (with that row) and
        `keep`. With `against`, a duplicate of an existing row has no `group`. That row's index is
        in `existing_row` and, for a `Collection` with ids, its id is in `existing_id`.

    Raises:
        ValueError: If a source cannot be read, a column does not exist, or `keep` is invalid.

    Examples:
        >>> import costheta as ct
        >>> ct.dedupe(["Acme Corp", "Globex", "ACME corp."])["group"].to_list()
        [0, 1, 0]
    """
    executor = None if client is None else create_executor(client)
    load_options = LoadOptions(encoding, kind, executor)
    options = DedupeOptions(
        ComparisonOptions(EncoderOptions(model, on_zero), kind, same_numbers, device, executor),
        LinkageOptions(scoring, types, weights, must_agree, sufficient),
        on=on,
        against_on=against_on,
        block=block,
        min_score=min_score,
        keep=keep,
        chain=chain,
        explain=explain,
    )
    dataset = load_dataset(table, "the table", load_options)
    existing = (
        None if against is None else load_dataset(against, "the existing table", load_options)
    )
    result = run_dedupe(dataset, existing, options, progress)
    if on_plan is not None:
        on_plan(result.summary.plan)
    return result.to_table(kept_only)


@dataclass(frozen=True)
class DedupeOptions:
    """The options of `dedupe`."""

    comparison: ComparisonOptions
    linkage: LinkageOptions
    on: ColumnSelector | None
    against_on: ColumnSelector | None
    block: ColumnSelector | None
    min_score: float | None
    keep: str | None
    chain: bool
    explain: bool


@dataclass(frozen=True)
class DedupeResult:
    """The result columns, and the statistics for a summary."""

    summary: RunSummary
    results: pl.DataFrame
    sample_nearest_scores: NearestScoreSampler

    def to_table(self, kept_only: bool) -> Any:
        """Return the input with `results` appended, in its own frame type."""
        row_indices = np.flatnonzero(self.results["keep"].to_numpy()) if kept_only else None
        return self.summary.inputs[0].dataset.append_result_columns(self.results, row_indices)

    def count_number_mismatches(self) -> int:
        """Return how many duplicates contain other numbers than the rows that they duplicate."""
        count = 0
        for column, other_input in zip(
            ("group", "existing_row"), self.summary.inputs, strict=False
        ):
            rows = (self.results[column].is_not_null() & ~self.results["keep"]).arg_true()
            count += find_number_mismatches(
                [self.summary.inputs[0], other_input],
                self.summary.text_field_indices,
                rows.to_numpy(),
                self.results[column][rows].to_numpy(),
            ).sum()
        return int(count)


def run_dedupe(
    dataset: Dataset,
    existing: Dataset | None,
    options: DedupeOptions,
    on_progress: ProgressCallback | None,
) -> DedupeResult:
    """Implement `dedupe`, for the function and the command."""
    if existing is None and options.against_on is not None:
        raise ParameterError("{against_on} names the columns of {against}. Pass that table too.")
    if options.chain and options.linkage.must_agree:
        raise ParameterError(
            "{chain=True} can join rows that differ in the columns of {must_agree}. Omit either."
        )
    if options.min_score is not None:
        validate_min_score(options.min_score)
    datasets = [dataset] if existing is None else [dataset, existing]
    on, blocks = (options.on, options.against_on), (options.block, None)
    columns = InputColumns(datasets, on, blocks, "against_on")
    selection = select_fields(
        columns, options.comparison, options.linkage, options.min_score, keep_unaligned=True
    )
    keep = "first" if options.keep is None else options.keep
    keep_order = compute_keep_order(selection.inputs[0], keep)
    if isinstance(selection, FieldSelection):
        run = _run_with_evidence(selection, keep_order, options, on_progress)
    else:
        run = _run_with_cosines(selection, keep_order, options, on_progress)
    representatives, existing_rows, scores = run.groups
    results = pl.DataFrame(
        {
            "group": pl.Series(representatives).replace(NO_ROW, None),
            "score": pl.Series(scores, nan_to_null=True),
            "keep": representatives == np.arange(len(representatives)),
        }
    )
    if existing is not None:
        results = results.hstack(_build_existing_columns(existing, existing_rows))
    return DedupeResult(run.summary, results.hstack(run.field_scores), run.sample_nearest_scores)


class _Run(NamedTuple):
    summary: RunSummary
    groups: RowGroups
    field_scores: list[pl.Series]
    sample_nearest_scores: NearestScoreSampler


def _run_with_evidence(
    selection: FieldSelection,
    keep_order: Array,
    options: DedupeOptions,
    on_progress: ProgressCallback | None,
) -> _Run:
    with split_linkage_progress(options.comparison, on_progress) as (on_encoding, on_search):
        problem = LinkageProblem(selection, options.comparison, True, on_encoding)
        record_groups = group_by_evidence(problem, options.min_score, options.chain, on_search)
        groups = expand_groups_to_rows(problem, record_groups, keep_order)
    field_scores = compute_duplicate_field_scores(problem, groups) if options.explain else []
    row_counts = problem.records.row_counts[: len(record_groups.nearest_scores)]
    nearest_scores = record_groups.nearest_scores.repeat(row_counts)
    summary = problem.summarize_run(record_groups.min_score)
    return _Run(summary, groups, field_scores, lambda: (nearest_scores, len(nearest_scores)))


def _run_with_cosines(
    selection: WeightedInputs,
    keep_order: Array,
    options: DedupeOptions,
    on_progress: ProgressCallback | None,
) -> _Run:
    first_field, *other_fields = selection.inputs[0].fields
    if options.explain and other_fields:
        raise ParameterError(
            "{explain} cannot separate the cosine of several columns. Omit it, or select one "
            "column with {on}."
        )
    comparison = Comparison(*selection, options.comparison)
    on_encoding_progress, on_search_progress = comparison.split_progress(on_progress)
    encoded = comparison.encode_inputs(on_encoding_progress)
    if options.keep is None and encoded.compute_keep_ranks is not None:
        keep_order = np.argsort(-encoded.compute_keep_ranks(), kind="stable")
    min_score = options.min_score
    if min_score is None:
        min_score = encoded.duplicate_min_score
        if options.linkage.scoring == "auto":
            min_score = comparison.correct_for_chance(encoded, min_score)
    scores_zero_vectors = options.comparison.encoder.on_zero == "zero"
    groups = group_by_cosine(
        encoded, keep_order, min_score, options.chain, scores_zero_vectors, on_search_progress
    )
    field_scores = []
    if options.explain:
        is_kept = groups.representatives == np.arange(len(groups.scores))
        scores = np.where(is_kept, np.nan, groups.scores)
        field_scores.append(pl.Series(name_field_score(first_field), scores, nan_to_null=True))
    summary = comparison.summarize_run(encoded, min_score)
    return _Run(summary, groups, field_scores, functools.partial(sample_nearest_scores, encoded))


def _build_existing_columns(existing: Dataset, existing_rows: Array) -> list[pl.Series]:
    row_indices = pl.Series("existing_row", existing_rows).replace(NO_ROW, None)
    if existing.collection is None or existing.id_column is None:
        return [row_indices]
    return [
        row_indices,
        existing.frame[existing.id_column].gather(row_indices).alias("existing_id"),
    ]

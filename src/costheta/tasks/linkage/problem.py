"""From tables and options to distinct records, their candidate search and their scorer."""

import contextlib
from collections.abc import Iterator

import numpy as np

from costheta._typing import Array
from costheta.encoders.registry import create_encoder
from costheta.engine.progress import ProgressCallback, split_progress
from costheta.tasks.linkage.candidates import CandidateSearch
from costheta.tasks.linkage.comparators import COMPARATORS
from costheta.tasks.linkage.distinct_records import (
    NO_RECORD,
    Rules,
    build_records,
    compute_rule_ids,
)
from costheta.tasks.linkage.options import FieldSelection
from costheta.tasks.linkage.scoring import PairScorer
from costheta.tasks.linkage.selection import ROW_ID_REASON
from costheta.tasks.linkage.verdicts import VerdictModel
from costheta.tasks.records.encoding import ComparisonOptions, compute_block_ids
from costheta.tasks.records.outcome import RunSummary
from costheta.tasks.records.plan import LinkagePlan, build_field_plans


@contextlib.contextmanager
def split_linkage_progress(
    options: ComparisonOptions, on_progress: ProgressCallback | None
) -> Iterator[list[ProgressCallback | None]]:
    """Yield the callbacks for encoding and for searching, and then report completion."""
    stage_weights = [1, 2, 1] if options.encoder.model is None else [38, 1, 1]
    yield split_progress(on_progress, stage_weights)[:2]
    if on_progress is not None:
        on_progress(1.0)


class LinkageProblem:
    """What `match` and `dedupe` share when they score pairs by their evidence."""

    def __init__(
        self,
        selection: FieldSelection,
        options: ComparisonOptions,
        is_strict: bool,
        on_progress: ProgressCallback | None,
    ) -> None:
        self._selection, fields = selection, selection.fields
        number_field_indices = selection.text_field_indices if options.same_numbers else []
        block_ids = compute_block_ids(selection.inputs, number_field_indices)
        has_model = options.encoder.model is not None
        self.records = build_records(
            fields,
            Rules(*(list(map(compute_rule_ids, rule)) for rule in selection.rule_fields)),
            np.concatenate(block_ids) if block_ids else None,
            is_strict,
            create_encoder("text", options.encoder) if has_model else None,
            on_progress,
        )
        weights = self._override_weights(np.array([f.prior_weight for f in self.records.fields]))
        self.search = CandidateSearch(self.records, weights.tolist(), options)
        is_exact = len(fields) == 1 and fields[0].type in COMPARATORS
        has_cosines = not (self.search.uses_keys or self.search.has_embeddings or is_exact)
        record_vectors = self.search.lexical_vectors if has_cosines and len(self.records) else None
        # Rows that differ in an id may be different entities, even if they are equal otherwise.
        trusts_copies = not (is_strict and ROW_ID_REASON in selection.ignored.values())
        verdict_model = VerdictModel(self.records, trusts_copies)
        self.scorer = PairScorer(self.records, weights, record_vectors, verdict_model)

    def fit_parameters(self, left: Array, right: Array) -> None:
        """Fit the scorer to the candidate pairs, except for the weights that the caller set."""
        self.scorer.fit_parameters(left, right)
        self.scorer.weights = self._override_weights(self.scorer.weights)

    def _override_weights(self, weights: Array) -> Array:
        """Scale the largest of `weights` to 1, and replace those that the caller set."""
        fields = self._selection.fields
        is_estimated = np.array([field.weight is None for field in fields])
        weights = weights / (weights[is_estimated].max() if is_estimated.any() else 1)
        return np.array([f.weight or weight for f, weight in zip(fields, weights, strict=True)])

    def summarize_run(self, min_score: float) -> RunSummary:
        """Return the summary, whose plan has the fitted weights."""
        fields, inputs, ignored, rule_fields = self._selection
        types = [field.type for field in fields]
        other_ignored = [
            name
            for task_input in inputs[1:]
            for name in task_input.dataset.frame.columns
            if name not in task_input.columns
        ]
        plan = LinkagePlan(
            build_field_plans(inputs, types, self.scorer.weights.tolist()),
            min_score,
            ignored,
            other_ignored,
            *([field.names[0][0] for field in rule] for rule in rule_fields),
        )
        missing_counts = [int(np.sum(ids == NO_RECORD)) for ids in self.records.record_ids]
        return RunSummary(
            inputs, "text", plan, True, self._selection.text_field_indices, missing_counts
        )

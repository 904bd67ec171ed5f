"""Verification of duplicate document images, which can score as copies despite different text."""

import functools
from collections import defaultdict

import numpy as np

from costheta._typing import Array
from costheta.encoders.image.duplicates import DocumentComparator
from costheta.engine import threads
from costheta.engine.matches import Matches
from costheta.tasks.records.records import Records
from costheta.tasks.records.searching import RecordSearcher

# For each row. Comparing every pair of 1,000 invoices would take hours.
_MAX_COMPARISON_COUNT = 3
_TEMPLATE_NEIGHBOR_COUNT = 16
_EXISTING_NEIGHBOR_COUNT = 256


class DocumentVerifier:
    """Accepts a match only if `comparator` finds no difference in content.

    `comparator` indexes the rows of `records`, followed by those of the existing table, if any.
    """

    def __init__(
        self,
        comparator: DocumentComparator,
        searcher: RecordSearcher,
        records: Records,
        min_score: float,
    ) -> None:
        self._comparator = comparator
        self._searcher = searcher
        self._records = records
        self._min_score = min_score
        self._has_different_content = functools.cache(comparator.has_different_content)

    def find_existing_duplicates(self, existing: Records) -> Matches:
        """Return each row's best verified duplicate in `existing`, if it has one."""
        matches = self._searcher.find_top_k(
            self._records, existing, _EXISTING_NEIGHBOR_COUNT, min_score=self._min_score
        )
        is_duplicate = np.zeros(len(matches.score), np.bool_)
        comparator_rows = matches.right + len(self._records)
        for hit_indices in _split_by_query(np.arange(len(comparator_rows)), matches):
            if not len(hit_indices):
                continue
            row, candidates = matches.left[hit_indices[0]], comparator_rows[hit_indices]
            duplicate_row = self._find_duplicate(
                row, candidates, matches.score[hit_indices], template_row=candidates[0]
            )
            is_duplicate[hit_indices] = candidates == duplicate_row
        return matches.where(is_duplicate)

    def split_groups(self, keep_order: Array, representatives: Array) -> Array:
        """Return representatives such that each row joins its best earlier verified duplicate.

        `representatives` has the groups by score alone, and `keep_order` defines "earlier".
        """
        if not self._has_false_duplicate(keep_order, representatives):
            return representatives

        # A group by score contains the documents of one template, such as one invoice layout.
        templates = representatives
        representatives = templates.copy()
        nearby_templates = self._find_nearby_templates(keep_order, np.unique(templates[keep_order]))
        kept_rows: dict[int, list[int]] = defaultdict(list)  # by template
        for row, neighbors in zip(keep_order, nearby_templates, strict=True):
            candidate_templates = sorted({templates[row], *neighbors})
            candidates = np.array(
                [kept_row for template in candidate_templates for kept_row in kept_rows[template]]
            )
            if len(candidates):
                repeated_row = np.full(len(candidates), row)
                scores = self._searcher.score_pairs(self._records, repeated_row, candidates)
                hit_count = np.sum(scores >= self._min_score)
                order = np.argsort(-scores, kind="stable")[:hit_count]
                representatives[row] = self._find_duplicate(
                    row, candidates[order], scores[order], templates[row]
                )
            if representatives[row] == row:
                kept_rows[templates[row]].append(row)
        return representatives

    def _has_false_duplicate(self, keep_order: Array, representatives: Array) -> bool:
        """Return whether any document differs in content from its representative."""
        is_member = representatives[keep_order] != keep_order
        rows = keep_order[is_member & self._comparator.document_mask[keep_order]]
        # In this order, each representative's image is read once.
        rows = rows[representatives[rows].argsort(kind="stable")]
        scores = self._searcher.score_pairs(self._records, rows, representatives[rows])
        inexact_rows = rows[scores < 1].tolist()

        def differs_from_representative(row: int) -> bool:
            return self._has_different_content(representatives[row], row)

        thread_count = threads.thread_count()
        return any(threads.run_tasks(differs_from_representative, inexact_rows, thread_count))

    def _find_nearby_templates(self, row_indices: Array, template_rows: Array) -> list[Array]:
        """Return, for each row, the nearest templates whose groups may contain its duplicate."""
        # A duplicate is within the angle t = arccos(min_score) of the row and of its own template,
        # so that template scores at least cos(2t) with the row.
        min_template_score = 2 * self._min_score**2 - 1
        matches = self._searcher.find_top_k(
            self._records.take_rows(row_indices),
            self._records.take_rows(template_rows),
            _TEMPLATE_NEIGHBOR_COUNT,
            min_score=min_template_score,
        )
        return _split_by_query(template_rows[matches.right], matches)

    def _find_duplicate(self, row: int, candidates: Array, scores: Array, template_row: int) -> int:
        """Return the candidate that is a duplicate of `row`, or else `row`. `scores` descend."""
        if len(candidates) and scores[0] >= 1:
            return int(candidates[0])
        if len(candidates) > 1 and self._comparator.document_mask[row]:
            # Scores reflect image edits more than text, so rank by pixel distance instead.
            distances = self._comparator.estimate_distances(row, candidates, template_row)
            candidates = candidates[distances.argsort(kind="stable")]
        for candidate in candidates[:_MAX_COMPARISON_COUNT]:
            if not self._has_different_content(candidate, row):
                return int(candidate)
        return row


def _split_by_query(values: Array, matches: Matches) -> list[Array]:
    """Split `values`, which has an element for each hit, into an array for each query."""
    return np.split(values, np.cumsum(matches.counts)[:-1])

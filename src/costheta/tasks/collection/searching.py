"""Lexical, dense and hybrid search over all the segments of a snapshot."""

import datetime
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from costheta._numeric import SCORE_RESOLUTION
from costheta._typing import Array, FilterLike
from costheta.encoders.text.attribution import NO_TERMS_MESSAGE
from costheta.engine.hits import Pairs, concatenate_pairs
from costheta.engine.join import SearchRequest
from costheta.engine.matches import Matches
from costheta.engine.progress import ProgressCallback, ProgressTracker, split_progress
from costheta.engine.segments import SegmentSearch, search_hybrid, search_segments
from costheta.engine.sparse.csr import SparseRows
from costheta.engine.threads import split_by_size
from costheta.errors import ParameterError
from costheta.tasks.collection.snapshot import Snapshot
from costheta.tasks.contributions import (
    TextQueries,
    compute_search_contributions,
    get_row_texts,
)
from costheta.validation.checks import validate_rows
from costheta.validation.conversion import to_dense_rows, to_texts
from costheta.validation.operands import convert_queries
from costheta.validation.parameters import build_request

DEFAULT_DENSE_WEIGHT = 0.5
QUERY_BATCH_SIZE = 4096
_STAGE_COSTS = (9, 1)  # the approximate relative times of embedding and searching
_MASK_CACHE_SIZE = 8
_LITERAL_TYPES = (str, int, float, bool, type(None), datetime.date, datetime.datetime)

type SegmentMasks = list[Array | None]  # each segment's allowed rows, or `None` for all its rows
type QueryEmbedder = Callable[[Any, ProgressCallback | None], Array]


class SearchParameters(NamedTuple):
    """Validated options. With `w = dense_weight`, `score = (1 - w) * lexical + w * dense`."""

    request: SearchRequest
    masks: SegmentMasks
    dense_weight: float
    explain: bool


class SearchResult(NamedTuple):
    """The hits, whose `right` indexes the stored rows, and their explanations if requested."""

    matches: Matches
    term_contributions: pl.Series | None


class SnapshotSearcher:
    """Searches one snapshot, and caches the masks of recent filters."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._is_text = snapshot.settings.analyzer is not None
        self._vector_columns = snapshot.settings.vector_columns
        self._mask_cache: dict[str, SegmentMasks] = {}

    def prepare_segments(self) -> None:
        """Build the indexes that the first search would otherwise build."""
        for segment in self.snapshot.segments:
            _ = segment.prepared
        if self._is_text:
            _ = self.snapshot.lexical_index

    def build_parameters(
        self,
        k: int | None,
        min_score: float | None,
        where: FilterLike | None,
        meaning: float | None,
        explain: bool,
        on_progress: ProgressCallback | None,
    ) -> SearchParameters:
        """Validate the options of `Collection.search`, before any query is embedded."""
        if explain and not self._is_text:
            raise ValueError(NO_TERMS_MESSAGE)
        shape = 0, self.snapshot.live_row_count
        request = build_request(shape, k, min_score, progress=on_progress)
        dense_weight = self._resolve_dense_weight(meaning)
        if dense_weight < 1:  # a score of 0 is not a hit
            request = request._replace(min_score=max(request.min_score, SCORE_RESOLUTION))
        return SearchParameters(request, self._get_masks(where), dense_weight, explain)

    def _resolve_dense_weight(self, requested_weight: float | None) -> float:
        is_hybrid = self._is_text and self.snapshot.settings.model is not None
        if requested_weight is None:
            if is_hybrid:
                return DEFAULT_DENSE_WEIGHT
            return 0.0 if self._is_text else 1.0
        if not is_hybrid:
            raise ParameterError(
                "{meaning} is for text with a model; got {value!r}. Omit it, or build a collection "
                "of text with {model}.",
                value=requested_weight,
            )
        if not isinstance(requested_weight, Real) or not 0 <= requested_weight <= 1:
            raise ParameterError(
                "{meaning} must be a number from 0 to 1, the model's weight in the score; got "
                "{value!r}.",
                value=requested_weight,
            )
        return float(requested_weight)

    def search_queries(
        self, queries: Any, typos: bool, parameters: SearchParameters, embed_queries: QueryEmbedder
    ) -> SearchResult:
        """Encode `queries`, and return the best rows for each."""
        snapshot, model = self.snapshot, self.snapshot.settings.model
        lexical_vectors = dense_vectors = None
        if self._is_text:
            queries = to_texts(queries, "queries")
        if parameters.dense_weight < 1:
            lexical_vectors = snapshot.lexical_index.encode_queries(queries, typos)
        if self._vector_columns is not None:
            empty_corpus = np.empty((0, sum(self._vector_columns.dimension_counts.values())))
            vectors = self._vector_columns.encode_queries(queries)
            dense_vectors = convert_queries(
                vectors, "queries", empty_corpus, "the collection", None
            )
        elif parameters.dense_weight and model:
            request = parameters.request
            on_embedding_progress, on_search_progress = split_progress(
                request.on_progress, _STAGE_COSTS
            )
            embeddings = embed_queries(queries, on_embedding_progress)
            dense_vectors = to_dense_rows(model.conform_dimensions(embeddings), "queries")
            request = request._replace(on_progress=on_search_progress)
            parameters = parameters._replace(request=request)
        matches = self._find_matches(lexical_vectors, dense_vectors, parameters)
        if not parameters.explain:
            return SearchResult(matches, None)
        text_queries = TextQueries(queries, lexical_vectors, typos)
        return self._explain_matches(matches, text_queries, parameters.dense_weight)

    def find_similar_rows(self, row_indices: Array, parameters: SearchParameters) -> SearchResult:
        """Return the best other rows for each of the stored rows at `row_indices`."""
        snapshot, k = self.snapshot, parameters.request.k
        lexical_vectors = dense_vectors = None
        if parameters.dense_weight < 1:
            lexical_vectors = snapshot.lexical_index.encode_rows_as_queries(row_indices)
        if parameters.dense_weight:
            dense_vectors = to_dense_rows(snapshot.take_vectors(row_indices), "queries")
        request = parameters.request._replace(k=k and k + 1)  # one hit may be the row itself
        parameters = parameters._replace(request=request)
        matches = self._find_matches(lexical_vectors, dense_vectors, parameters)
        query_rows = row_indices[matches.left]
        matches = matches.where((query_rows != matches.right) & ~snapshot.missing_mask[query_rows])
        if k is not None:
            matches = matches.where(matches.rank <= k)
        if not parameters.explain:
            return SearchResult(matches, None)
        texts = get_row_texts(snapshot, row_indices)
        text_queries = TextQueries(texts, lexical_vectors, correct_typos=False)
        return self._explain_matches(matches, text_queries, parameters.dense_weight)

    def _explain_matches(
        self, matches: Matches, queries: TextQueries, dense_weight: float
    ) -> SearchResult:
        contributions = compute_search_contributions(self.snapshot, matches, queries, dense_weight)
        return SearchResult(matches, contributions)

    def _find_matches(
        self,
        lexical_vectors: SparseRows | None,
        dense_vectors: Array | None,
        parameters: SearchParameters,
    ) -> Matches:
        queries = lexical_vectors if dense_vectors is None else dense_vectors
        assert queries is not None
        shape = len(queries), self.snapshot.stored_row_count
        model = self.snapshot.settings.model
        if model and not model.dimension_count:  # no row has an embedding: every dense score is 0
            if lexical_vectors is None:
                return search_segments([], shape, parameters.request)
            dense_vectors = np.zeros((len(lexical_vectors), 1), np.float32)
        if dense_vectors is None:
            assert lexical_vectors is not None
            searches = self._iter_lexical_searches(lexical_vectors, parameters.masks)
        elif lexical_vectors is None:
            searches = self._iter_dense_searches(dense_vectors, parameters.masks)
        else:
            return self._search_hybrid(lexical_vectors, dense_vectors, parameters)
        return search_segments(searches, shape, parameters.request)

    def _iter_lexical_searches(
        self, lexical_vectors: SparseRows, masks: SegmentMasks
    ) -> Iterable[SegmentSearch]:
        queries = validate_rows(lexical_vectors, "queries", "skip", find_duplicates=False)
        segment_queries = self.snapshot.lexical_index.project_queries(queries)
        corpora = (segment.prepared.corpus for segment in self.snapshot.segments)
        return map(SegmentSearch, segment_queries, corpora, masks)

    def _iter_dense_searches(
        self, dense_vectors: Array, masks: SegmentMasks
    ) -> Iterable[SegmentSearch]:
        on_zero = self.snapshot.settings.on_zero
        queries = validate_rows(dense_vectors, "queries", on_zero, find_duplicates=False)
        corpora = (segment.prepared.dense_corpus for segment in self.snapshot.segments)
        return map(SegmentSearch, itertools.repeat(queries), corpora, masks)

    def _search_hybrid(
        self, lexical_vectors: SparseRows, dense_vectors: Array, parameters: SearchParameters
    ) -> Matches:
        snapshot, request, masks = self.snapshot, parameters.request, parameters.masks
        if request.k:  # only the first k rows of a duplicate group can be hits
            segment_groups = (segment.duplicate_groups for segment in snapshot.segments)
            masks = [
                groups.get_first_rows_mask(request.k, mask) if groups else mask
                for groups, mask in zip(segment_groups, masks, strict=True)
            ]
        weights = 1 - parameters.dense_weight, parameters.dense_weight
        query_count = len(lexical_vectors)
        progress = ProgressTracker(request.on_progress, query_count)
        batch_pairs = []
        for batch in split_by_size(query_count, QUERY_BATCH_SIZE):
            lexical_batch = lexical_vectors.take_rows(np.arange(batch.start, batch.stop))
            searches = zip(
                self._iter_lexical_searches(lexical_batch, masks),
                self._iter_dense_searches(dense_vectors[batch.start : batch.stop], masks),
                strict=True,
            )
            left, right, scores = search_hybrid(searches, weights, request)
            batch_pairs.append(Pairs(left + batch.start, right, scores))
            progress.record_work(len(batch))
        return Matches(*concatenate_pairs(batch_pairs), (query_count, snapshot.stored_row_count))

    def _get_masks(self, where: FilterLike | None) -> SegmentMasks:
        """Return the masks of `where`. Filtering can cost as much as searching, hence the cache."""
        if where is None:
            return self._unfiltered_masks
        if not (isinstance(where, Mapping) and _is_literal(where)):
            return self._compute_filter_masks(where)
        # The cache is replaced and never mutated, so threads can share it without a lock.
        key, cache = repr(where), self._mask_cache
        masks = cache.get(key) or self._compute_filter_masks(where)
        newest_entries = list(cache.items())[1 - _MASK_CACHE_SIZE :]
        self._mask_cache = dict(newest_entries) | {key: masks}
        return masks

    @functools.cached_property
    def _searchable_mask(self) -> Array | None:
        snapshot = self.snapshot
        if self._vector_columns is None or not snapshot.missing_row_count:
            return snapshot.live_mask
        return snapshot.copy_live_mask() & ~snapshot.missing_mask

    @functools.cached_property
    def _unfiltered_masks(self) -> SegmentMasks:
        return self._split_mask(self._searchable_mask)

    def _compute_filter_masks(self, where: FilterLike) -> SegmentMasks:
        snapshot = self.snapshot
        unvalidated_mask = snapshot.filter_evaluator.compute_mask(where)
        mask = build_request((0, snapshot.live_row_count), None, None, unvalidated_mask).where
        assert mask is not None
        if snapshot.live_mask is not None:  # expand from the live rows to the stored rows
            stored_row_mask = np.zeros(snapshot.stored_row_count, np.bool_)
            stored_row_mask[snapshot.live_mask] = mask
            mask = stored_row_mask
        if self._searchable_mask is not None:
            mask = mask & self._searchable_mask
        return self._split_mask(mask)

    def _split_mask(self, mask: Array | None) -> SegmentMasks:
        return [
            None if mask is None or mask[row_slice].all() else mask[row_slice]
            for row_slice in self.snapshot.segment_slices
        ]


def _is_literal(value: Any) -> bool:
    """Return whether `repr(value)` determines `value`, and so can be a cache key."""
    if type(value) is dict:
        return _is_literal(list(value.items()))
    if type(value) in (list, tuple, set, frozenset):
        return all(map(_is_literal, value))
    return type(value) in _LITERAL_TYPES

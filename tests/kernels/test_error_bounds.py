"""The bounds of every dense screen contain the exact score, and each error margin is necessary."""

import math

import numpy as np
import pytest

from costheta.engine.collectors import ThresholdCollector
from costheta.engine.join import Corpus, SearchRequest
from costheta.engine.screens import blas, int8
from costheta.engine.threaded_join import ThreadedJoin
from costheta.kernels.candidates import CandidateBuffer
from costheta.kernels.int8_tile import INSTRUCTION
from costheta.validation.checks import validate_rows
from costheta.validation.conversion import to_dense_rows
from costheta.vectors import search as vector_search
from tests.support import oracle, samples
from tests.support.quantization import make_worst_case_quantization_rows


class ScreenHarness:
    """Runs a screen in isolation. Scores and bounds are in the screen's own scale."""

    def __init__(self, queries, corpus, metric="cosine"):
        query_rows = validate_rows(to_dense_rows(queries, "rows"), "rows", "zero")
        corpus_rows = validate_rows(to_dense_rows(corpus, "rows"), "rows", "zero")
        request = SearchRequest(device=vector_search.choose_device(None))
        self.join = ThreadedJoin(query_rows, Corpus(corpus_rows, metric == "dot"), None, request)
        scores = oracle.compute_scores(queries, corpus, metric, "zero")
        self.exact_scores = scores / self.join.score_scales[:, None]

    def compute_bounds(self, threshold_values=-math.inf):
        """Return the lower and upper bounds of every pair, or NaN if the screen dropped it."""
        query_count, row_count = self.exact_scores.shape
        pair_count = query_count * row_count
        query_range = range(query_count)
        collector = ThresholdCollector(query_range, self.join.score_scales, -math.inf, math.inf)
        collector.thresholds.values[:query_count] = threshold_values
        indices = np.empty((2, pair_count + 1), np.int64)
        bounds = np.empty((2, pair_count + 1), np.float32)
        size = np.zeros(1, np.int64)
        pair_filter = self.join.scan.pair_filter
        candidates = CandidateBuffer(pair_filter, collector.thresholds, size, *indices, *bounds)

        scan_blocks = self.join.scan.create_scanner(query_range)
        scan_blocks(candidates, np.array([[0, row_count]]), pair_count)

        query_indices, row_indices = indices[:, : size[0]]
        bound_matrices = np.full((2, query_count, row_count), np.nan)
        bound_matrices[:, query_indices, row_indices] = bounds[:, : size[0]]
        return bound_matrices

    def check_final_bounds(self):
        lower_bounds, upper_bounds = self.compute_bounds()
        oracle.check_bound(lower_bounds <= self.exact_scores)
        oracle.check_bound(self.exact_scores <= upper_bounds)

    def check_all_stages(self):
        """Check that no stage drops a pair whose score reaches the threshold."""
        for rank in (-1, -2, -10, self.exact_scores.shape[1] // 2):
            thresholds = np.sort(self.exact_scores, axis=1)[:, rank]
            dropped_mask = np.isnan(self.compute_bounds(thresholds)[1])
            oracle.check_bound(~dropped_mask[self.exact_scores >= thresholds[:, None]])

    def compute_dropped_fraction(self):
        """Return the fraction of pairs dropped if each threshold is the query's best score."""
        return np.isnan(self.compute_bounds(self.exact_scores.max(axis=1))[1]).mean()


def shrink_radii(monkeypatch, stage, factor):
    """Multiply the int8 error bound of `stage` by `factor`."""

    def quantize_rows(
        residuals, axis_components, margins, codes, first_row, scratch, original=int8.quantize_rows
    ):
        original(residuals, axis_components, margins, codes, first_row, scratch)
        codes.radii[stage, first_row : first_row + len(residuals)] *= math.sqrt(factor)

    monkeypatch.setattr(int8, "quantize_rows", quantize_rows)


def disable_axis(monkeypatch):
    """Make the int8 screen quantize whole rows, with no axis component."""
    monkeypatch.setattr(int8, "_find_dominant_direction", lambda rows: 0 * rows[0])


@pytest.mark.parametrize("screen_type", ["blas", "int8", "rotated int8", "torch"])
@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize("make_rows", samples.DISTRIBUTIONS)
@pytest.mark.parametrize("dimension_count", [1, 5, 64, 100, 531])
def test_screen_bounds_contain_exact_scores(
    force_screen, screen_type, metric, make_rows, dimension_count
):
    spy = force_screen(screen_type)
    rng = np.random.default_rng(dimension_count)
    corpus = make_rows(rng, 333, dimension_count).astype(np.float32)
    corpus[7] = 0
    new_queries = make_rows(rng, 14, dimension_count).astype(np.float32)
    queries = np.concatenate([corpus[:30], -corpus[:5], new_queries])
    harness = ScreenHarness(queries, corpus, metric)
    harness.check_final_bounds()
    harness.check_all_stages()
    if dimension_count >= 64:
        assert harness.compute_dropped_fraction() > 0.25
        assert set(spy.scan_counts) == {screen_type}


def test_int8_bound_fails_when_final_radius_is_reduced(force_screen, monkeypatch):
    force_screen("int8")
    disable_axis(monkeypatch)
    rows = make_worst_case_quantization_rows(128, INSTRUCTION.max_code)
    ScreenHarness(rows, rows).check_final_bounds()
    shrink_radii(monkeypatch, stage=-1, factor=0.8)
    with pytest.raises(oracle.OracleMismatchError):
        ScreenHarness(rows, rows).check_final_bounds()


@pytest.mark.parametrize("screen_type", ["int8", "rotated int8"])
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_int8_screen_drops_hits_when_early_radius_is_reduced(
    force_screen, monkeypatch, screen_type, stage
):
    force_screen(screen_type)
    rows = samples.make_noise(np.random.default_rng(2), 2000, 128)
    queries = rows[::20]
    ScreenHarness(queries, rows).check_all_stages()
    shrink_radii(monkeypatch, stage, factor=0.5)
    with pytest.raises(oracle.OracleMismatchError):
        ScreenHarness(queries, rows).check_all_stages()


def test_blas_bound_fails_when_rounding_margin_is_reduced(force_screen, monkeypatch):
    force_screen("blas")
    rows = samples.make_shared_direction_rows(np.random.default_rng(3), 200, 64)
    ScreenHarness(rows, rows).check_final_bounds()

    def compute_reduced_bound(dimension_count, original=blas.compute_rounding_error_bound):
        return original(dimension_count) / 50

    monkeypatch.setattr(blas, "compute_rounding_error_bound", compute_reduced_bound)
    with pytest.raises(oracle.OracleMismatchError):
        ScreenHarness(rows, rows).check_final_bounds()


@pytest.mark.parametrize("screen_type", ["blas", "int8"])
def test_screen_sums_do_not_overflow_at_max_dimension_count(force_screen, monkeypatch, screen_type):
    force_screen(screen_type)
    disable_axis(monkeypatch)
    rows = np.ones((3, int8.MAX_DIMENSION_COUNT), np.float32)
    rows[1] = -1
    rows[2, ::2] = -1
    ScreenHarness(rows, rows).check_final_bounds()

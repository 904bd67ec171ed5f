"""The formulas on dense arrays, against textbook NumPy versions."""

import math
from fractions import Fraction

import numpy as np
import pytest

import costheta as ct
from costheta.engine import matrix
from costheta.validation import stacks
from tests.support import oracle, samples
from tests.support.formula_oracle import (
    BATCH_SHAPE_PAIRS,
    FORMULAS_WITH_AXIS,
    PAIRWISE_REFERENCES,
    compute_cosine,
    compute_expected,
    compute_norm,
    select_inputs,
)


@pytest.mark.parametrize("formula", PAIRWISE_REFERENCES)
@pytest.mark.parametrize(("a_shape", "b_shape"), BATCH_SHAPE_PAIRS)
@pytest.mark.parametrize("block_size", [1, 4, 1 << 14])
def test_formula_broadcasts_batch_axes(monkeypatch, formula, a_shape, b_shape, block_size):
    monkeypatch.setattr(stacks, "_MAX_BLOCK_VECTORS", block_size)
    monkeypatch.setattr(stacks, "_MAX_FAST_PATH_VECTORS", block_size)
    rng = np.random.default_rng(0)
    for dimension_count in (3, 16, 37):
        a = rng.standard_normal((*a_shape, dimension_count))
        b = rng.standard_normal((*b_shape, dimension_count))
        actual = formula(a, b)
        expected = compute_expected(formula, a, b)
        assert np.shape(actual) == expected.shape
        assert (type(actual) is float) == (expected.shape == ())
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_formulas_compute_along_axis(axis):
    a, b = np.random.default_rng(1).standard_normal((2, 4, 5, 6))
    a_stack, b_stack = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    for formula in FORMULAS_WITH_AXIS:
        expected = compute_expected(formula, a_stack, b_stack)
        if formula in (ct.project, ct.normalize):
            expected = np.moveaxis(expected, -1, axis)
        np.testing.assert_allclose(formula(*select_inputs(formula, a, b), axis=axis), expected)
    vector = b_stack[0, 0]
    np.testing.assert_allclose(ct.cosine(a, vector, axis=axis), compute_cosine(a_stack, vector))


@pytest.mark.parametrize("to_layout", samples.LAYOUTS)
def test_formulas_are_independent_of_memory_layout(to_layout):
    a, b = np.random.default_rng(2).standard_normal((2, 20, 33))
    np.testing.assert_array_equal(ct.cosine(to_layout(a), to_layout(b)), ct.cosine(a, b))
    np.testing.assert_array_equal(ct.normalize(to_layout(a)), ct.normalize(a))
    np.testing.assert_array_equal(ct.matrix(to_layout(a), b), ct.matrix(a, b))
    assert ct.cosine(to_layout(a)[3], to_layout(b)[3]) == ct.cosine(a[3], b[3])


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e-20, 1e20, 1e160, 1e300])
def test_formulas_are_accurate_at_extreme_magnitudes(scale):
    a, b = np.array([3.0, 4.0]) * scale, np.array([4.0, 3.0]) * scale
    for actual, expected in (
        (ct.norm(a), 5 * scale),
        (ct.euclidean(a, b), math.sqrt(2) * scale),
        (ct.dot(a, [4 / scale, 3 / scale]), 24),
        (ct.angle(a, b), math.acos(0.96)),
        (ct.normalize(a), [0.6, 0.8]),
        (ct.project(a, [1 / scale, 0]), [3 * scale, 0]),
        (ct.project([3, 4], b), [3.84, 2.88]),
        (ct.project(a.tolist(), np.float32([1, 0])), [3 * scale, 0]),
    ):
        assert actual == pytest.approx(expected, rel=1e-14, abs=0)


def test_formulas_are_accurate_for_subnormal_vectors():
    subnormal, near_overflow = np.array([4.0, 3.0]) * 5e-324, [1.2e308, 1.6e308]
    assert ct.angle(near_overflow, subnormal) == pytest.approx(math.acos(0.96), rel=1e-14)
    assert ct.angle(subnormal, subnormal) == 0
    assert ct.normalize(subnormal) == pytest.approx([0.8, 0.6], rel=1e-14)
    assert ct.project([3, 4], subnormal) == pytest.approx([3.84, 2.88], rel=1e-14)


def test_euclidean_resolves_small_difference_between_large_vectors():
    assert ct.euclidean([1e300, 1e-300], [1e300, 0]) == 1e-300
    assert ct.euclidean([1e300, 5], [1e300, 5]) == 0


def test_formulas_do_not_overflow_integers():
    assert ct.dot(np.int8([127, -128]), np.int8([127, -128])) == 127**2 + 128**2
    assert ct.euclidean(np.uint8([0, 0]), np.uint8([3, 4])) == 5
    assert ct.cosine([3 * 10**30, 4 * 10**30], [Fraction(4), Fraction(3)]) == pytest.approx(0.96)


@pytest.mark.parametrize("radians", [1e-3, 1e-8, 1e-12, 1e-100])
def test_angle_is_accurate_for_nearly_parallel_vectors(radians):
    vector = [math.cos(radians), math.sin(radians)]
    assert ct.angle([2, 0], vector) == pytest.approx(radians, rel=1e-14, abs=0)
    assert ct.angle([-2, 0], vector) == pytest.approx(math.pi - radians, abs=1e-15)


def test_angle_is_exact_for_multiples_of_90_degrees():
    assert ct.angle([1, 0], [[3, 0], [0, 2], [-1, 0]], degrees=True).tolist() == [0, 90, 180]


def test_cosine_keeps_twelve_digits_over_millions_of_dimensions():
    a, b = np.full(3_000_000, 0.1), np.tile([0.7, 0.3, 0.9], 1_000_000)
    expected = 1.9 / math.sqrt(3 * 1.39)
    assert ct.cosine(a, b) == pytest.approx(expected, abs=1e-12)
    assert ct.matrix(a, b)[0, 0] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("dtype", "expected_dtype", "tolerance"),
    [
        ("float16", "float32", 1e-5),
        ("float32", "float32", 1e-5),
        ("int8", "float32", 1e-5),
        ("float64", "float64", 1e-12),
        ("int64", "float64", 1e-12),
    ],
)
@pytest.mark.parametrize(
    "make_rows", [samples.make_embeddings, samples.make_duplicate_rows, samples.make_near_ties]
)
@pytest.mark.parametrize("tile_rows", [37, 1024])
def test_matrix_matches_oracle(monkeypatch, dtype, expected_dtype, tolerance, make_rows, tile_rows):
    monkeypatch.setattr(matrix, "_TILE_ROWS", tile_rows)
    rows = samples.as_dtype(make_rows(np.random.default_rng(3), 300, 70), dtype)
    self_scores = ct.matrix(rows)
    np.testing.assert_array_equal(self_scores, self_scores.T)
    for scores, queries in ((self_scores, rows), (ct.matrix(rows[:50], rows), rows[:50])):
        assert scores.dtype == expected_dtype
        expected = oracle.compute_cosines(queries, rows)
        np.testing.assert_allclose(scores, expected, rtol=0, atol=tolerance)
        assert np.abs(scores).max() <= 1
        duplicate_mask = (queries[:, None] == rows).all(axis=2)
        assert (scores[duplicate_mask] == 1).all()


@pytest.mark.parametrize("dimension_count", [190, 320, 440, 600, 1000, 2040, 5000, 70_000])
@pytest.mark.parametrize("row_count", [1, 3, 40])
def test_matrix_is_accurate_when_rounding_errors_correlate(dimension_count, row_count):
    for extra_count in range(0, 60, 7):
        a, b = np.ones((2, row_count, dimension_count + extra_count), np.float32)
        b[:, 0] += np.linspace(0.5, 8, row_count)
        np.testing.assert_allclose(ct.matrix(a, b), oracle.compute_cosines(a, b), rtol=0, atol=1e-5)


def test_matrix_is_accurate_when_fingerprints_collide():
    rows = np.ones((2, 1000), np.float32)
    rows[1, 0] = 1.3
    statistics = compute_norm(rows.astype(float)), np.zeros(2)
    scores = matrix.compute_cosine_matrix(rows, None, (statistics, statistics), np.float32)
    np.testing.assert_allclose(scores, oracle.compute_cosines(rows, rows), rtol=0, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 2e-12, 1e11, 1e25])
def test_matrix_is_accurate_near_float32_range_limits(scale):
    a = (np.random.default_rng(4).standard_normal((6, 20)) * scale).astype(np.float32)
    for b in (a, a / np.float32(scale)):
        scores = ct.matrix(a, b)
        np.testing.assert_allclose(scores, oracle.compute_cosines(a, b), rtol=0, atol=1e-6)
        assert (scores.diagonal() == 1).all()


def test_fast_path_leaves_inputs_writable():
    a, b = np.ones((2, 3)), np.ones((2, 3))
    assert ct.dot(a, b).tolist() == [3, 3]
    assert a.flags.writeable and b.flags.writeable


def test_matrix_accepts_empty_input():
    assert ct.matrix([]).shape == (0, 0)
    assert ct.matrix(np.eye(3), []).shape == (3, 0)


@pytest.mark.parametrize(
    ("on_zero", "score", "degrees"), [("skip", math.nan, math.nan), ("zero", 0, 90)]
)
def test_formulas_apply_on_zero(on_zero, score, degrees):
    rows = [[0, 0], [2, 0]]
    for actual, expected in (
        (ct.cosine(np.zeros(2), np.ones(2), on_zero=on_zero), score),
        (ct.cosine(rows, [1, 0], on_zero=on_zero), [score, 1]),
        (ct.matrix(rows, on_zero=on_zero), [[score, score], [score, 1]]),
        (ct.angle(rows, [1, 0], degrees=True, on_zero=on_zero), [degrees, 0]),
        (ct.normalize(rows, on_zero=on_zero), [[score, score], [1, 0]]),
        (ct.project([3, 4], rows, on_zero=on_zero), [[score, score], [3, 0]]),
    ):
        np.testing.assert_array_equal(actual, expected)


def test_formulas_accept_zero_vector_where_result_is_defined():
    assert ct.norm([0, 0]) == 0
    assert ct.dot([0, 0], [1, 2]) == 0
    assert ct.euclidean([0, 0], [3, 4]) == 5
    assert ct.project([0, 0], [1, 2]).tolist() == [0, 0]

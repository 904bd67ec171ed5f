"""Values, dtypes and errors of the formulas on tensors, for every backend."""

# The fixture is imported because conftest.py must load without torch.
# ruff: noqa: F811

import itertools
import math
import re
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import costheta as ct
from costheta.vectors import array_formulas
from tests.support import oracle, samples
from tests.support.formula_oracle import (
    BATCH_SHAPE_PAIRS,
    FORMULAS_WITH_AXIS,
    FORMULAS_WITH_ON_ZERO,
    PAIRWISE_REFERENCES,
    REFERENCES,
    compute_expected,
    get_shape_or_error,
    select_inputs,
)
from tests.support.hard_pairs import HARD_PAIRS, load_hard_pair

torch = pytest.importorskip("torch")

from tests.support.tensor_backends import backend, set_block_size, to_numpy  # noqa: E402, F401

ROWS = np.random.default_rng(0).standard_normal((30, 5))


@pytest.mark.parametrize(
    ("dtype", "expected_dtype"),
    [
        *((dtype, "float32") for dtype in ("float16", "bfloat16", "float32", "int8", "int16")),
        *((dtype, "float64") for dtype in ("float64", "int64")),
    ],
)
def test_formulas_match_reference_for_dtype(backend, dtype, expected_dtype):
    values = np.random.default_rng(1).normal(0, 30, (2, 9, 37))
    a, b = (backend.make_tensor(rows, dtype) for rows in values)
    original_a = a.clone()
    relative_tolerance = 1e-6 if expected_dtype == "float32" else 1e-13
    for formula in REFERENCES:
        actual = formula(*select_inputs(formula, a, b))
        is_float64_dot = formula is ct.dot and "int" in dtype and backend.supports_float64
        assert actual.dtype == getattr(torch, "float64" if is_float64_dot else expected_dtype)
        assert actual.device == backend.device
        expected = compute_expected(formula, to_numpy(a), to_numpy(b))
        tolerance = relative_tolerance * max(1, np.abs(expected).max())
        np.testing.assert_allclose(to_numpy(actual), expected, rtol=0, atol=tolerance)
    assert torch.equal(a, original_a)


@pytest.mark.parametrize("block_size", [1, 40, 1 << 18])
def test_formulas_broadcast_batch_axes(backend, monkeypatch, block_size):
    set_block_size(monkeypatch, block_size)
    rng = np.random.default_rng(2)
    for a_shape, b_shape in BATCH_SHAPE_PAIRS:
        a = backend.make_tensor(rng.standard_normal((*a_shape, 9)), "float32")
        b = backend.make_tensor(rng.standard_normal((*b_shape, 9)), "float32")
        for formula in PAIRWISE_REFERENCES:
            actual = formula(a, b)
            expected = compute_expected(formula, to_numpy(a), to_numpy(b))
            assert actual.shape == expected.shape
            np.testing.assert_allclose(to_numpy(actual), expected, atol=2e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("axis", [0, 1, -2])
def test_formulas_compute_along_axis(backend, dtype, axis):
    a, b = backend.make_tensor(np.random.default_rng(3).standard_normal((2, 4, 5, 6)), dtype)
    for formula in FORMULAS_WITH_AXIS:
        actual = formula(*select_inputs(formula, a, b), axis=axis)
        expected = formula(*select_inputs(formula, to_numpy(a), to_numpy(b)), axis=axis)
        np.testing.assert_allclose(to_numpy(actual), expected, atol=2e-6)


@pytest.mark.parametrize("case", HARD_PAIRS, ids=lambda case: case["name"])
def test_cosine_matches_hard_pair(backend, case):
    a, b = (backend.make_tensor(vector, case["dtype"]) for vector in load_hard_pair(case))
    for compute_score, float32_tolerance in (
        (lambda: ct.cosine(a, b), 1e-6),
        (lambda: ct.cosine(torch.stack([a, a]), b)[1], 1e-6),
        (lambda: ct.angle(a, b).cos(), 1e-6),
        (lambda: ct.matrix(a, b)[0, 0], 1e-5),
    ):
        if case["expected"] == "error":
            with pytest.raises(ValueError, match=r"all zeros|NaN or infinite|dimension counts"):
                compute_score()
        elif abs(case["expected"]) == 1:
            assert compute_score().item() == case["expected"]
        else:
            tolerance = 1e-12 if a.element_size() == 8 else float32_tolerance
            assert abs(compute_score().item() - case["expected"]) <= tolerance


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float64", 1e-300), ("float64", 1e300), ("float32", 2.0**-120), ("float32", 2.0**120)],
)
def test_formulas_are_accurate_at_extreme_magnitudes(backend, dtype, scale):
    a = backend.make_tensor([3 * scale, 4 * scale], dtype)
    b = backend.make_tensor([4 * scale, 3 * scale], dtype)
    reciprocal = backend.make_tensor([1 / scale, 0], dtype)
    for actual, expected in (
        (ct.norm(a), 5 * scale),
        (ct.euclidean(a, b), math.sqrt(2) * scale),
        (ct.dot(a, reciprocal), 3),
        (ct.angle(a, b), math.acos(0.96)),
        (ct.normalize(a), [0.6, 0.8]),
        (ct.project(a, reciprocal), [3 * scale, 0]),
    ):
        np.testing.assert_allclose(to_numpy(actual), expected, rtol=8 * torch.finfo(a.dtype).eps)


@pytest.mark.parametrize("shape", [(5, 7), (150, 90)])
def test_matrix_is_exactly_symmetric_on_cpu(shape):
    scores = ct.matrix(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    assert torch.equal(scores, scores.T)


def test_angle_is_accurate_for_nearly_parallel_vectors(backend):
    a, b = backend.make_tensor([2, 0], "float32"), backend.make_tensor([1, 2.0**-90], "float32")
    assert ct.angle(a, b).item() == pytest.approx(2.0**-90, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_identical_rows_score_exactly_one(backend, monkeypatch, dtype):
    set_block_size(monkeypatch, 5000)
    rows = backend.make_tensor(samples.make_noise(np.random.default_rng(4), 200, 77), dtype)
    for scores in (
        ct.cosine(rows, rows),
        ct.cosine(rows.T.contiguous(), rows.T, axis=0),
        ct.cosine(rows[:20, None], rows[None, :20]).diagonal(),
        -ct.cosine(rows, -rows),
        ct.matrix(rows).diagonal(),
        ct.matrix(rows, 4 * rows).diagonal(),
        ct.matrix(torch.cat([rows, rows])).diagonal(200),
    ):
        assert (scores == 1).all()
    assert not ct.angle(rows, rows).any()
    assert ct.cosine(rows, 3 * rows).max() <= 1
    assert ct.matrix(rows, 3 * rows).max() <= 1


@pytest.mark.parametrize("dimension_count", [120, 250, 500, 1000, 1990, 5000, 70_000])
def test_cosine_is_accurate_when_rounding_errors_correlate(backend, dimension_count):
    if backend.name == "fast_cosine" and dimension_count > 500:
        pytest.skip("a CPU sums a norm in fewer lanes than CUDA does")
    rng = np.random.default_rng(5)
    a, b = np.ones((2, 40, dimension_count + 7)) * rng.uniform(1, 2, (2, 40, 1))
    b[:, 0] *= np.linspace(1.5, 30, 40)
    a, b = backend.make_tensor(a, "float32"), backend.make_tensor(b, "float32")
    expected = oracle.compute_cosines(to_numpy(a), to_numpy(b))
    np.testing.assert_allclose(to_numpy(ct.cosine(a, b)), expected.diagonal(), rtol=0, atol=1e-6)
    np.testing.assert_allclose(to_numpy(ct.matrix(a, b)), expected, rtol=0, atol=1e-5)


def test_matrix_is_accurate_under_autocast_and_reduced_precision(backend):
    if not backend.supports_float64:
        pytest.skip("devices without float64 have no reduced-precision setting")
    values = samples.make_embeddings(np.random.default_rng(6), 256, 128)
    rows = backend.make_tensor(values, "float32")
    expected = oracle.compute_cosines(to_numpy(rows), to_numpy(rows))
    with torch.autocast(backend.device.type, torch.bfloat16):
        results = [ct.matrix(rows), ct.cosine(rows[:, None], rows)]
    torch.set_float32_matmul_precision("medium")
    try:
        results.append(ct.matrix(rows))
    finally:
        torch.set_float32_matmul_precision("highest")
    for scores in results:
        assert scores.dtype == torch.float32
        np.testing.assert_allclose(to_numpy(scores), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("on_zero", ["skip", "zero"])
def test_formulas_apply_on_zero(backend, on_zero):
    rows, nonzero_rows = [[0, 0], [2, 0]], [[3, 4], [1, 0]]
    operand_pairs = (rows, nonzero_rows), (nonzero_rows, rows), (rows, rows)
    for formula, operands in itertools.product(FORMULAS_WITH_ON_ZERO, operand_pairs):
        tensors = [backend.make_tensor(operand, "float32") for operand in operands]
        actual = formula(*select_inputs(formula, *tensors), on_zero=on_zero)
        expected = formula(*select_inputs(formula, *operands), on_zero=on_zero)
        np.testing.assert_allclose(to_numpy(actual), expected, atol=1e-6)
    actual = ct.matrix(backend.make_tensor(rows, "float32"), on_zero=on_zero)
    np.testing.assert_array_equal(to_numpy(actual), ct.matrix(rows, on_zero=on_zero))


@pytest.mark.parametrize("formula", REFERENCES)
def test_formula_raises_same_errors_as_for_arrays(backend, formula):
    rows = ROWS.astype(np.float32)
    edge_cases = [rows[:, :1], rows[:7], rows[:0], rows[:, :0], rows[0, :0]]
    edge_cases += [np.zeros((2, 30, 5)), np.array(3.0)]
    for index, value in (([18, 20], 0), ((11, 4), np.nan), ((11, 4), np.inf), ((3, 0), -np.inf)):
        invalid_rows = rows.copy()
        invalid_rows[index] = value
        edge_cases.append(invalid_rows)
    option_sets = [{}]
    if formula in FORMULAS_WITH_AXIS:
        option_sets.append({"axis": 2})
    if formula in FORMULAS_WITH_ON_ZERO:
        option_sets += [{"on_zero": on_zero} for on_zero in ("skip", "zero", "ignore")]
    for case in edge_cases:
        for arrays in ((case, rows), (rows, case), (0 * rows, case), (case, 0 * rows)):
            tensors = [backend.make_tensor(array, "float32") for array in arrays]
            for options in option_sets if case.ndim else [{}]:
                expected = get_shape_or_error(formula, *arrays, **options)
                assert get_shape_or_error(formula, *tensors, **options) == expected


def test_formulas_accept_tensor_with_list_or_array(backend):
    tensor = backend.make_tensor(ROWS, "float32")
    widest_dtype = torch.float64 if backend.supports_float64 else torch.float32
    read_only_rows = np.broadcast_to(ROWS.astype(np.float32), ROWS.shape)
    for array_like, expected_dtype in (
        (ROWS.tolist(), torch.float32),
        (read_only_rows, torch.float32),
        (ROWS, widest_dtype),
    ):
        for formula in (*PAIRWISE_REFERENCES, ct.matrix):
            for actual, expected in (
                (formula(tensor, array_like[::-1]), formula(to_numpy(tensor), ROWS[::-1])),
                (formula(array_like[::-1], tensor), formula(ROWS[::-1], to_numpy(tensor))),
            ):
                assert (actual.dtype, actual.device) == (expected_dtype, backend.device)
                np.testing.assert_allclose(to_numpy(actual), expected, atol=2e-6)


@pytest.mark.parametrize(
    ("make_operand", "expected_message"),
    [
        (lambda: torch.ones(2, device="meta"), "a is on cpu and b is on meta"),
        (lambda: torch.ones(2).to_sparse(), "b.to_dense()"),
        (lambda: torch.ones(2) * 1j, "b contains complex numbers"),
        (lambda: sparse.eye_array(2), "b.toarray()"),
        (lambda: None, "b is None"),
        (lambda: ["1", "2"], "b contains text"),
    ],
)
def test_cosine_rejects_incompatible_operand(make_operand, expected_message):
    with pytest.raises((ValueError, TypeError), match=re.escape(expected_message)):
        ct.cosine(torch.ones(2), make_operand())


def test_formulas_infer_shape_of_meta_tensors():
    rows = torch.ones(7, 3, device="meta", dtype=torch.float16)
    assert ct.cosine(rows[:, None], rows[:2]).shape == ct.matrix(rows, rows[:2]).shape == (7, 2)


def test_cosine_reads_cpu_tensor_without_copy(monkeypatch):
    rows = torch.ones(50, 8)
    kernel_inputs = []

    def record_input(left_rows, right_rows, left_indices, right_indices, zero_result, output):
        kernel_inputs.append(left_rows)
        output.fill(1)

    monkeypatch.setitem(array_formulas._KERNELS, "cosine", (record_input, 0.0))
    ct.cosine(rows, rows)
    assert np.shares_memory(kernel_inputs[0], rows.numpy())


def test_cosine_of_arrays_does_not_import_torch():
    code = "import sys, costheta as ct; ct.cosine([[1, 2]], [3, 4]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

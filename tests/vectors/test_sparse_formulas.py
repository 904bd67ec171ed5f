"""The formulas on SciPy sparse arrays, against textbook NumPy versions on the same values."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import costheta as ct
from costheta.engine import threads
from costheta.engine.sparse import csr, formulas, products
from costheta.kernels.sparse import formulas as kernels
from costheta.validation import conversion
from tests.support import oracle
from tests.support.formula_oracle import (
    FORMULAS_WITH_AXIS,
    FORMULAS_WITH_ON_ZERO,
    REFERENCES,
    compute_expected,
    get_shape_or_error,
    select_inputs,
)
from tests.support.hard_pairs import HARD_PAIRS, check_hard_pair

LARGE_DIMENSION_COUNT = 2**40


@pytest.fixture(autouse=True)
def disable_densification(monkeypatch):
    monkeypatch.setattr(conversion, "MAX_SPARSE_DENSITY", 1)


@pytest.fixture(params=["default_chunks", "small_chunks"])
def chunk_sizes(request, monkeypatch):
    if request.param == "small_chunks":
        monkeypatch.setattr(formulas, "DENSIFY_CHUNK_VALUES", 5)
        monkeypatch.setattr(formulas, "MIN_PAIRS_TO_SCATTER", 1)
        monkeypatch.setattr(formulas, "MAX_MARKED_COLUMNS", 0)
        monkeypatch.setattr(products, "DENSE_COLUMN_FRACTION", 1)
        monkeypatch.setattr(csr, "EXTRA_SLOT_COUNT", 0)
        monkeypatch.setattr(threads, "MIN_NANOSECONDS_PER_THREAD", 10)
        monkeypatch.setenv("COSTHETA_THREADS", "3")


def make_zipf_rows(seed, row_count=40, dimension_count=300, dtype=np.float64):
    """Return mostly zero dense rows with mixed signs and Zipf-distributed column frequencies."""
    rng = np.random.default_rng(seed)
    shape = row_count, dimension_count
    uniform_values = rng.random(shape)
    probabilities = rng.uniform(0, 4, (row_count, 1)) / np.arange(1, dimension_count + 1)
    nonzero_mask = uniform_values < probabilities
    nonzero_mask[np.arange(row_count), rng.integers(0, dimension_count, row_count)] = True
    return (rng.uniform(1, 20, shape) * rng.choice([-1, 1], shape) * nonzero_mask).astype(dtype)


def make_noncanonical_csr(rows, column_mapping, seed):
    """Return `rows` with remapped columns, duplicate entries, stored zeros and unsorted indices."""
    rng = np.random.default_rng(seed)
    stored_mask = (rows != 0) | (rng.random(rows.shape) < 0.02)
    row_indices, column_indices = (np.tile(indices, 2) for indices in np.nonzero(stored_mask))
    order = np.lexsort((rng.random(len(column_indices)), row_indices))
    data = rows[row_indices, column_indices][order] / 2
    indices = column_mapping[column_indices][order]
    indptr = np.searchsorted(row_indices[order], np.arange(len(rows) + 1))
    return sparse.csr_array((data, indices, indptr), shape=(len(rows), LARGE_DIMENSION_COUNT))


def to_sparse(values):
    sparse_class = sparse.coo_array if np.ndim(values) == 1 else sparse.csr_array
    return sparse_class(np.asarray(values))


def to_dense(values):
    return values.toarray() if sparse.issparse(values) else values


def iter_sparse_combinations(a, b):
    yield to_sparse(a), to_sparse(b)
    yield to_sparse(a), np.array(b)
    yield np.array(a), to_sparse(b)


def test_cosine_matches_bag_of_words_example():
    query = to_sparse([1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0])
    rows = to_sparse(
        [[1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0], [0, 1, 1, 0, 1, 0, 0, 0, 0, 1, 1, 1, 1]]
    )
    assert ct.cosine(query, rows).round(3).tolist() == [0.632, 0.507]
    assert ct.matrix(query, rows).round(3).tolist() == [[0.632, 0.507]]


@pytest.mark.parametrize("formula", REFERENCES)
def test_formula_matches_reference_for_all_shapes_and_formats(chunk_sizes, formula):
    a, b = make_zipf_rows(0), make_zipf_rows(1)
    returns_vectors = formula in (ct.project, ct.normalize)
    for left, right in [
        (a, b),
        (a, b[3]),
        (a[3], b),
        (a[:, :9] + 0.5, b[3, :9] + 0.5),
        (a, b[3:4]),
        (a[3:4], b),
        (a[3], b[3]),
        (a[:1], b[3]),
        (a[:0], b[3]),
        (a[3], b[:0]),
    ]:
        expected = compute_expected(formula, left, right)
        for operands in iter_sparse_combinations(left, right):
            inputs = select_inputs(formula, *operands)
            actual = formula(*inputs)
            has_sparse_input = any(map(sparse.issparse, inputs))
            assert sparse.issparse(actual) == (returns_vectors and has_sparse_input)
            assert (type(actual) is float) == (expected.shape == ())
            assert np.shape(actual) == expected.shape
            np.testing.assert_allclose(to_dense(actual), expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("axis", [0, -2, 1])
def test_formulas_compute_along_axis(axis):
    a, b = make_zipf_rows(2), make_zipf_rows(3)
    move_axis = np.array if axis == 1 else np.transpose
    cases = (b, to_sparse(move_axis(b))), (b, move_axis(b)), (b[0], to_sparse(b[0]))
    for formula, (b_rows, b_input) in itertools.product(FORMULAS_WITH_AXIS, cases):
        actual = formula(*select_inputs(formula, to_sparse(move_axis(a)), b_input), axis=axis)
        expected = move_axis(compute_expected(formula, a, b_rows))
        np.testing.assert_allclose(to_dense(actual), expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("interface", ["array", "matrix"])
def test_vector_result_keeps_array_or_matrix_interface(sparse_format, interface):
    a, b = make_zipf_rows(4, 5, 30), make_zipf_rows(5, 5, 30)
    sparse_a = getattr(sparse, f"{sparse_format}_{interface}")(a)
    for actual, expected in (
        (ct.normalize(sparse_a), compute_expected(ct.normalize, a, b)),
        (ct.project(sparse_a, b), compute_expected(ct.project, a, b)),
        (ct.project(b, sparse_a), compute_expected(ct.project, b, a)),
    ):
        assert type(actual) is getattr(sparse, f"csr_{interface}")
        actual.check_format()
        np.testing.assert_allclose(actual.toarray(), expected, atol=1e-13)


@pytest.mark.parametrize(
    ("dtype", "expected_dtype"),
    [("bool", "float32"), ("int8", "float32"), ("float32", "float32"), ("int64", "float64")],
)
def test_result_dtype_follows_input_dtype(dtype, expected_dtype):
    a, b = make_zipf_rows(6, dtype=dtype), make_zipf_rows(7, dtype=dtype)
    for formula in (ct.dot, ct.normalize, ct.project, ct.matrix):
        actual = formula(*select_inputs(formula, to_sparse(a), to_sparse(b)))
        assert actual.dtype == ("float64" if formula is ct.dot else expected_dtype)
        expected = compute_expected(formula, a, b)
        np.testing.assert_allclose(to_dense(actual), expected, rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("formula", REFERENCES)
def test_formula_accepts_noncanonical_csr_with_64_bit_indices(chunk_sizes, formula):
    column_mapping = np.random.default_rng(8).permutation(300) * 2**31 + 5  # equal low bits
    a = make_zipf_rows(9)
    for b in (make_zipf_rows(10), make_zipf_rows(10)[:1]):
        sparse_a = make_noncanonical_csr(a, column_mapping, seed=0)
        sparse_b = make_noncanonical_csr(b, column_mapping, seed=1)
        inputs = select_inputs(formula, sparse_a, sparse_b)
        snapshots = [(array.data.copy(), array.indices.copy()) for array in inputs]
        results = [formula(*inputs)]
        if formula is not ct.matrix:
            results.append(formula(*(array.T for array in inputs), axis=0).T)
        expected = compute_expected(formula, a, b)
        for result in results:
            actual = result
            if sparse.issparse(result):
                assert result.shape == (len(a), LARGE_DIMENSION_COUNT)
                indices = np.argsort(column_mapping)[result.indices >> 31]
                actual = sparse.csr_array((result.data, indices, result.indptr), a.shape).toarray()
                result.data[:] = result.indices[:] = 0  # must not affect the inputs
            np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-13)
        for array, (data, indices) in zip(inputs, snapshots, strict=True):
            np.testing.assert_array_equal(array.data, data)
            np.testing.assert_array_equal(array.indices, indices)


def test_formulas_accept_single_vector_with_64_bit_indices():
    shape = (LARGE_DIMENSION_COUNT,)
    last_index = LARGE_DIMENSION_COUNT - 1
    a = sparse.coo_array(([3.0, 4], ([last_index, 7],)), shape=shape)
    b = sparse.coo_array(([4.0, 3], ([last_index, 7],)), shape=shape)
    assert (ct.cosine(a, b), ct.dot(a, b), ct.norm(a)) == (0.96, 24, 5)
    assert ct.matrix(a, b)[0, 0] == pytest.approx(0.96, abs=1e-15)
    for actual, expected in ((ct.normalize(a), [0.8, 0.6]), (ct.project(a, b), [2.88, 3.84])):
        assert actual.shape == shape
        assert actual.coords[0].tolist() == [7, last_index]
        assert actual.data == pytest.approx(expected, rel=1e-15)


def test_vector_result_shares_no_memory_with_input():
    rows = to_sparse(make_zipf_rows(11))
    for result in (ct.normalize(rows), ct.project(rows, rows)):
        for attribute in ("data", "indices", "indptr"):
            assert getattr(result, attribute).flags.writeable
            assert not np.shares_memory(getattr(result, attribute), getattr(rows, attribute))


@pytest.mark.parametrize("case", HARD_PAIRS, ids=lambda case: case["name"])
def test_cosine_matches_hard_pair(chunk_sizes, case):
    def to_csr(values):  # SciPy has no float16
        return to_sparse(values.astype(np.float32) if values.dtype == np.float16 else values)

    if not (case["a"] and case["b"]):
        with pytest.raises(ValueError, match="no values"):
            ct.cosine(sparse.csr_array((1, 0)), sparse.csr_array((1, 0)))
        return
    check_hard_pair(case, lambda a, b: ct.cosine(to_csr(a), to_csr(b)))
    check_hard_pair(case, lambda a, b: ct.cosine(to_csr(np.stack([a, a])), to_csr(b))[1])
    check_hard_pair(case, lambda a, b: ct.matrix(to_csr(a), to_csr(b))[0, 0], 1e-7)


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e-20, 1e160, 1e300])
def test_formulas_are_accurate_at_extreme_magnitudes(chunk_sizes, scale):
    a = to_sparse([[3 * scale, 4 * scale, 0]] * 2)
    b = to_sparse([[0, 3 * scale, 4 * scale]] * 2)
    reciprocal = to_sparse([[1 / scale, 0, 0]] * 2)
    for row_count in (1, 2):
        for actual, expected in (
            (ct.norm(a), 5 * scale),
            (ct.euclidean(a, b[:row_count]), math.sqrt(26) * scale),
            (ct.dot(a, reciprocal[:row_count]), 3),
            (ct.angle(a, b[:row_count]), math.acos(0.48)),
            (ct.matrix(a, reciprocal[:row_count]), 0.6),
            (ct.normalize(a).toarray()[1], [0.6, 0.8, 0]),
            (ct.project(a, reciprocal[:row_count]).toarray()[1], [3 * scale, 0, 0]),
        ):
            np.testing.assert_allclose(actual, expected, rtol=1e-14)


@pytest.mark.parametrize("offset", [1e-3, 1e-9, 1e-100])
def test_formulas_resolve_small_value_in_column_absent_from_rows(chunk_sizes, offset):
    rows, vector = to_sparse([[3.0, 4, 0]] * 40), to_sparse([3, 4, 5 * offset])
    np.testing.assert_allclose(ct.euclidean(rows, vector), 5 * offset, rtol=1e-14)
    np.testing.assert_allclose(ct.angle(vector, rows), math.atan(offset), rtol=1e-12)
    np.testing.assert_allclose(ct.cosine(rows, vector), math.cos(math.atan(offset)), rtol=1e-15)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("has_long_rows", [False, True])
def test_identical_rows_score_exactly_one(chunk_sizes, dtype, has_long_rows):
    if has_long_rows:
        values = np.random.default_rng(12).standard_normal((40, 7000))
    else:
        values = make_zipf_rows(12)
    rows = to_sparse(values.astype(dtype))
    noncanonical = make_noncanonical_csr(rows.toarray(), np.arange(rows.shape[1]), seed=0)
    rows.resize(40, LARGE_DIMENSION_COUNT)
    for scores in (
        ct.cosine(rows, noncanonical),
        -ct.cosine(rows, -rows),
        np.array([ct.cosine(rows, noncanonical[i : i + 1])[i] for i in range(0, 40, 4)]),
        ct.matrix(rows).diagonal(),
        ct.matrix(rows, 4 * noncanonical).diagonal(),
        -ct.matrix(noncanonical, -rows).diagonal(),
    ):
        assert (scores == 1).all()
    assert not ct.angle(rows, noncanonical).any()
    assert not ct.euclidean(rows, noncanonical).any()
    assert ct.cosine(rows, 3 * rows).max() <= 1
    assert ct.matrix(rows, 3 * rows).max() <= 1


def test_cosine_keeps_twelve_digits_over_many_entries(chunk_sizes):
    a = to_sparse([np.full(900_000, 0.1)])
    b = to_sparse([np.tile([0.7, 0.0, 0.9], 300_000)])
    expected = 1.6 / math.sqrt(3 * 1.3)
    for left, right in ((a, b), (b, a)):
        assert ct.cosine(left, right)[0] == pytest.approx(expected, abs=1e-12)
        assert ct.matrix(left, right)[0, 0] == pytest.approx(expected, abs=1e-12)


def test_matrix_uses_blas_above_max_density(monkeypatch):
    monkeypatch.setattr(conversion, "MAX_SPARSE_DENSITY", 0.2)
    monkeypatch.delattr(products.kernels, "compute_cosine_rows")
    a, b = np.random.default_rng(13).standard_normal((2, 9, 20))
    expected = oracle.compute_cosines(a, b)
    for b_input in (b, to_sparse(b)):
        np.testing.assert_allclose(ct.matrix(to_sparse(a), b_input), expected, atol=1e-14)


@pytest.mark.parametrize("on_zero", ["skip", "zero"])
def test_formulas_apply_on_zero(chunk_sizes, on_zero):
    rows = np.array([[0.0, 0], [2, 0], [0, 0], [1, 3]])
    nonzero_rows = np.array([[3.0, 4], [1, 0]] * 2)
    rows_with_stored_zeros = sparse.csr_array((rows.ravel(), [0, 1] * 4, range(0, 9, 2)))
    for formula, a, b in itertools.product(
        FORMULAS_WITH_ON_ZERO,
        (to_sparse(rows), rows_with_stored_zeros),
        map(to_sparse, (nonzero_rows, nonzero_rows[0], rows[0])),
    ):
        for inputs in (select_inputs(formula, a, b), select_inputs(formula, b, a)):
            actual = formula(*inputs, on_zero=on_zero)
            expected = formula(*map(to_dense, inputs), on_zero=on_zero)
            if sparse.issparse(actual):  # a skipped vector stores a NaN in column 0 only
                expected[..., 1:] = np.nan_to_num(expected[..., 1:])
            np.testing.assert_allclose(to_dense(actual), expected, atol=1e-15)


@pytest.mark.parametrize("formula", REFERENCES)
def test_formula_raises_same_errors_as_for_dense_arrays(formula):
    rows = make_zipf_rows(14, 40, 6)
    zero_rows, nan_rows, infinite_rows = rows.copy(), rows.copy(), rows.copy()
    zero_rows[[18, 20]] = 0
    nan_rows[11, 4] = np.nan
    infinite_rows[3, 0] = -np.inf
    edge_cases = [rows[:, :1], rows[:7], rows[:0], rows[:, :0], 0 * rows[0], 1j * rows]
    edge_cases += [zero_rows, nan_rows, infinite_rows, infinite_rows[3], nan_rows[11:12]]
    if formula is not ct.matrix:  # to `matrix`, a dense 1-D array of size 0 means no rows
        edge_cases.append(rows[0, :0])
    option_sets = [{}]
    if formula in FORMULAS_WITH_AXIS:
        option_sets.append({"axis": 2})
    if formula in FORMULAS_WITH_ON_ZERO:
        option_sets += [{"on_zero": "skip"}, {"on_zero": "ignore"}]
    for case in edge_cases:
        for a, b in ((case, rows), (rows, case), (0 * rows, case), (case, rows[0])):
            for options in [{}] if case.dtype == complex else option_sets:
                expected = get_shape_or_error(formula, a, b, **options)
                for operands in iter_sparse_combinations(a, b):
                    assert get_shape_or_error(formula, *operands, **options) == expected


def test_cosine_rejects_three_axes_with_sparse_input():
    with pytest.raises(ValueError, match=r"b has shape \(2, 1, 3\). Pass one vector, or a 2-D"):
        ct.cosine(sparse.eye_array(3), np.ones((2, 1, 3)))


def test_euclidean_with_long_vector_densifies_only_row_entries(monkeypatch):
    rows = sparse.eye_array(5000, format="csr")
    vector = np.arange(1.0, 5001)
    densify_pairs = kernels.densify_pairs
    value_counts = []

    def record_value_count(*arguments):
        pair_count = densify_pairs(*arguments)
        offsets = arguments[-3]
        value_counts.append(offsets[pair_count])
        return pair_count

    monkeypatch.setattr(kernels, "densify_pairs", record_value_count)
    expected = np.sqrt(vector @ vector - 2 * vector + 1)
    np.testing.assert_allclose(ct.euclidean(rows, vector), expected, rtol=1e-14)
    assert value_counts == [2 * 5000]
    vector[7] = math.inf
    with pytest.raises(ValueError, match="b has a NaN or infinite value"):
        ct.euclidean(rows, vector)
    assert len(value_counts) == 1


def test_project_stores_no_entries_for_orthogonal_rows():
    rows = sparse.eye_array(3000, 6000, format="csr")
    onto = to_sparse(np.arange(6000.0) // 2999)
    ct.project(rows, onto)  # excludes compilation from the trace
    tracemalloc.start()
    try:
        assert ct.project(rows, onto).nnz == 3001
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2e6

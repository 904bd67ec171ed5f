"""SciPy sparse arrays as input: formats, dtypes, non-canonical storage and invalid data."""

import numpy as np
import pytest
from scipy import sparse

import costheta as ct
from tests.support import oracle, sparse_screens
from tests.support.sparse_screens import check_sparse_search, make_documents


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr"])
@pytest.mark.parametrize("container", ["array", "matrix"])
def test_search_accepts_sparse_format(sparse_format, container):
    rows = getattr(sparse, f"{sparse_format}_{container}")(make_documents(100))
    check_sparse_search(rows, rows)


@pytest.mark.parametrize("dtype", [bool, "int8", "uint16", "int64", "float32", "longdouble"])
def test_search_accepts_sparse_dtype(dtype):
    rows = (make_documents(100) * 3).astype(dtype)
    check_sparse_search(rows, rows)


@pytest.mark.parametrize("screen_type", sparse_screens.SCREEN_TYPES)
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_search_accepts_non_canonical_csr_without_modifying_it(
    force_screen, screen_type, index_dtype
):
    """The rows have duplicate entries, unsorted indices, explicit zeros and negative values."""
    force_screen(screen_type)
    rng = np.random.default_rng(1)
    indices = rng.integers(60, size=200 * 9).astype(index_dtype)
    data = rng.choice([-2.0, -1, 0, 1, 3], len(indices))
    data[::9] += 1 / 8  # no row cancels to zero
    indptr = np.arange(0, len(indices) + 1, 9, index_dtype)
    rows = sparse.csr_array((data.copy(), indices.copy(), indptr), shape=(200, 60))
    rows.has_canonical_format = True  # the flag is stale after the arrays are modified in place
    check_sparse_search(rows, rows, k=150)
    np.testing.assert_array_equal(rows.indices, indices)
    np.testing.assert_array_equal(rows.data, data)


def test_neighbors_raises_zero_vector_error_when_entries_cancel_or_are_zero():
    rows = sparse.coo_array(([1, 2, -2, 0], ([0, 1, 1, 2], [0, 5, 5, 7])), shape=(4, 50))
    with pytest.raises(ct.ZeroVectorError, match=r"vectors row 1 \(and 2 more\)"):
        ct.neighbors(rows)


@pytest.mark.parametrize(
    ("corrupt_rows", "message"),
    [
        (lambda rows: rows.data.put(rows.indptr[3], np.nan), "row 3 has a NaN"),
        (lambda rows: rows.indices.put(-1, 400), "damaged"),
        (lambda rows: rows.indices.put(0, -1), "damaged"),
        (lambda rows: rows.indptr.put(2, 0), "damaged"),
        (lambda rows: setattr(rows, "data", rows.data * 1j), "complex"),
    ],
)
def test_neighbors_rejects_invalid_csr(corrupt_rows, message):
    rows = make_documents(10)
    corrupt_rows(rows)
    with pytest.raises((ValueError, TypeError), match=message):
        ct.neighbors(rows)


def test_search_accepts_one_dense_and_one_sparse_operand():
    rows = make_documents(100)
    expected = oracle.find_hits(oracle.compute_scores(rows[:5].toarray(), rows.toarray()), 10)
    oracle.assert_same_hits(ct.search(rows[:5].toarray(), rows), expected)
    oracle.assert_same_hits(ct.Index(rows.toarray()).search(rows[:5]), expected)


def test_search_accepts_one_dimensional_sparse_query():
    rows = make_documents(100)
    query = sparse.coo_array(rows[[4]].toarray()[0])
    assert ct.search(query, rows).right[0] == 4


def test_search_rejects_sparse_operands_with_different_dimension_counts():
    rows = make_documents(100)
    with pytest.raises(ValueError, match="399 in queries, 400 in corpus"):
        ct.search(rows[:, 1:], rows)


def test_search_uses_dense_screen_when_sparse_input_has_high_density(spy):
    rows = sparse.csr_array(np.random.default_rng(2).integers(1, 9, (300, 20)))
    check_sparse_search(rows, rows)
    assert spy.scan_counts

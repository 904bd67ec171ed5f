"""Accepted input types, and the errors for invalid input."""

import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import costheta as ct
from costheta.errors import render_message

ROWS = np.random.default_rng(0).standard_normal((30, 5))
ROW_LISTS = ROWS.tolist()

CONTAINER_FACTORIES = {
    "lists": lambda: ROW_LISTS,
    "list of arrays": lambda: list(ROWS),
    "polars array": lambda: pl.Series(ROWS),
    "polars list": lambda: pl.Series(ROW_LISTS),
    "polars slice": lambda: pl.Series([[9.0], *ROW_LISTS])[1:],
    "polars frame": lambda: pl.DataFrame(ROWS),
    "arrow list": lambda: pa.array(ROW_LISTS),
    "arrow fixed list": lambda: pa.array(ROW_LISTS, pa.list_(pa.float64(), 5)),
    "arrow chunks": lambda: pa.chunked_array([ROW_LISTS[:7], ROW_LISTS[7:]]),
    "pandas arrays": lambda: pd.Series(list(ROWS), index=range(30, 0, -1)),
    "pandas lists": lambda: pd.Series(ROW_LISTS),
    "pandas arrow": lambda: pd.Series(ROW_LISTS, dtype=pd.ArrowDtype(pa.list_(pa.float64()))),
    "pandas frame": lambda: pd.DataFrame(ROWS),
    "masked array": lambda: np.ma.array(ROWS),
}

CALLS_WITH_ON_ZERO = {
    "cosine": lambda rows, **options: ct.cosine(rows, ROWS, **options),
    "angle": lambda rows, **options: ct.angle(ROWS, rows, **options),
    "project": lambda rows, **options: ct.project(ROWS, rows, **options),
    "normalize": ct.normalize,
    "matrix": lambda rows, **options: ct.matrix(ROWS, rows, **options),
    "corpus": lambda rows, **options: ct.search(ROWS[0], rows, **options),
    "filtered corpus": lambda rows, **options: ct.search(
        ROWS[0], rows, where=np.arange(30) < 3, **options
    ),
    "queries": lambda rows, **options: ct.search(rows, ROWS, **options),
    "Index": ct.Index,
    "Index.search": lambda rows, **options: ct.Index(ROWS, **options).search(rows),
    "neighbors": ct.neighbors,
    "pairs": lambda rows, **options: ct.pairs(ROWS, rows, **options),
    "iter_pairs": ct.iter_pairs,
    "groups": ct.groups,
}


@pytest.mark.parametrize("container_name", CONTAINER_FACTORIES)
def test_container_gives_same_results_as_array(container_name):
    data = CONTAINER_FACTORIES[container_name]()
    assert ct.search(data, data) == ct.Index(data).search(ROWS) == ct.search(ROWS, ROWS)
    np.testing.assert_array_equal(ct.cosine(data, ROWS[0]), ct.cosine(ROWS, ROWS[0]))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_neighbors_accepts_tensor_that_requires_grad(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(ROWS, dtype=getattr(torch, dtype), requires_grad=True)
    assert ct.neighbors(tensor) == ct.neighbors(tensor.tolist())


@pytest.mark.parametrize("call_name", CALLS_WITH_ON_ZERO)
def test_zero_vector_error_reports_first_row_and_count(call_name):
    rows = ROWS.copy()
    rows[[18, 20, 29]] = 0
    pattern = r'row 18 \(and 2 more\) is all zeros.*on_zero="skip"'
    with pytest.raises(ct.ZeroVectorError, match=pattern):
        CALLS_WITH_ON_ZERO[call_name](rows)


def test_zero_vector_error_keeps_parameter_after_pickling():
    with pytest.raises(ct.ZeroVectorError) as error_info:
        ct.normalize([0, 0])
    error = pickle.loads(pickle.dumps(error_info.value))
    message = render_message(error, lambda parameter: f"<{parameter.name} {parameter.value}>")
    assert "<on_zero skip>" in message


@pytest.mark.parametrize("call_name", CALLS_WITH_ON_ZERO)
def test_unknown_on_zero_raises(call_name):
    with pytest.raises(ValueError, match=r"on_zero must be .*'ignore'"):
        CALLS_WITH_ON_ZERO[call_name](ROWS, on_zero="ignore")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_non_finite_value_raises_regardless_of_on_zero(value, dtype):
    rows = ROWS.astype(dtype)
    rows[11, 4] = value
    calls = [
        *(lambda call=call: call(rows, on_zero="skip") for call in CALLS_WITH_ON_ZERO.values()),
        lambda: ct.norm(rows),
        lambda: ct.dot(rows, 0 * ROWS),
        lambda: ct.euclidean(ROWS, rows),
        lambda: ct.project(rows, ROWS),
        lambda: ct.search(ROWS, rows, metric="dot"),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="row 11 has a NaN or infinite value"):
            call()


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: ct.cosine(ROWS, [1.0]), "5 in a, 1 in b"),
        (lambda: ct.cosine(ROWS, ROWS[:7]), "use matrix()"),
        (lambda: ct.cosine(ROWS, ROWS, axis=2), "has no axis 2"),
        (lambda: ct.cosine([], []), "has no values"),
        (lambda: ct.cosine(3, 4), "a is a scalar"),
        (lambda: ct.cosine("cat", "dog"), "a contains text"),
        (lambda: ct.cosine(pd.Series(["1", "2"]), [1, 2]), "a contains text"),
        (lambda: ct.cosine([1j, 2], [1, 2]), "complex numbers"),
        (lambda: ct.cosine([1, None], [1, 2]), "NaN or infinite"),
        (lambda: ct.cosine(np.zeros((2, 3, 4)), np.ones(4)), "a at (0, 0) (and 5 more)"),
        (lambda: ct.cosine(np.ma.array([1, 2], mask=[0, 1]), [1, 2]), "masked values"),
        (lambda: ct.search(ROWS[:, :4], ROWS), "4 in queries, 5 in corpus"),
        (lambda: ct.search(ROWS, np.ones((2, 3, 5))), "corpus has shape (2, 3, 5)"),
        (lambda: ct.neighbors(np.ones((4, 0))), "vectors has shape (4, 0)"),
        (lambda: ct.neighbors([[1, 2], [3, 4], [5]]), "row 2 has 1 values, but row 0 has 2"),
        (lambda: ct.neighbors(pl.Series([[1, 2], [3]])), "row 1 has 1 values"),
        (lambda: ct.neighbors(pl.Series([[1, 2], None])), "row 1 has no vector"),
        (
            lambda: ct.neighbors(pl.Series([[1, 2], None], dtype=pl.Array(pl.Int64, 2))),
            "row 1 has no vector",
        ),
        (lambda: ct.neighbors(pl.Series([[1, 2], [3, None]])), "row 1 has a NaN"),
        (lambda: ct.neighbors(pd.Series([[1, 2], None])), "row 1 has no vector"),
        (lambda: ct.search(ROWS, ROWS, k=0), "k must be 1 or more; got 0"),
        (lambda: ct.search(ROWS, ROWS, k=2.5), "k must be an integer"),
        (lambda: ct.search(ROWS, ROWS, min_score=np.nan), "min_score is NaN"),
        (lambda: ct.pairs(ROWS, min_score=90), "For 90%, pass 0.9"),
        (lambda: ct.pairs(ROWS, min_score=None), "min_score must be a number; got None"),
        (lambda: ct.search(ROWS, ROWS, metric="l2"), "metric must be"),
        (lambda: ct.search(ROWS, ROWS, where=[1, 5]), "where must be a boolean mask"),
        (lambda: ct.search(ROWS, ROWS, where=[True]), "each of 30 rows"),
        (lambda: ct.search(ROWS, ROWS, exclude=sparse.eye_array(4)), "mask of shape (30, 30)"),
        (lambda: ct.search(ROWS[0], ROWS[:3], exclude=[2, 0, 1]), "sparse or boolean mask"),
        (lambda: ct.search(None, ROWS), "queries is None"),
        (lambda: ct.matrix(pd.DataFrame({"v": ROW_LISTS})), "Pass the column"),
        (lambda: ct.limit_threads(0).__enter__(), "at least 1, or None; got 0"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, expected_message):
    with pytest.raises((ValueError, TypeError), match=re.escape(expected_message)):
        call()


def test_search_canonicalizes_exclude_without_modifying_it():
    mask = sparse.csr_matrix(([1, 0, 1, 1], [2, 1, 0, 2], [0, 4]), shape=(1, 4))
    assert ct.search([1, 1], np.ones((4, 2)), exclude=mask).right.tolist() == [1, 3]
    assert mask.indices.tolist() == [2, 1, 0, 2]

"""Brute-force reference results in float64 NumPy. This module does not use costheta."""

import numpy as np


class OracleMismatchError(AssertionError):
    """A result or a bound contradicts the oracle, as opposed to any other failed assertion."""


def check_bound(is_satisfied):
    """Raise `OracleMismatchError` unless the boolean array `is_satisfied` is all true."""
    if not np.all(is_satisfied):
        raise OracleMismatchError(f"The bound fails for {np.count_nonzero(~is_satisfied)} pairs.")


def _scale_rows(rows):
    """Scale each row by a power of two, which is exact, so that its squares cannot overflow."""
    rows = np.asarray(rows, np.float64)
    _, exponents = np.frexp(np.abs(rows).max(axis=1, initial=0))
    return np.ldexp(rows, -exponents[:, None])


def compute_cosines(left, right):
    """Return the cosine matrix, with NaN for a zero row."""
    left, right = _scale_rows(left), _scale_rows(right)
    norm_products = np.sqrt(np.outer((left * left).sum(1), (right * right).sum(1)))
    with np.errstate(invalid="ignore"):
        return (left @ right.T / norm_products).clip(-1, 1)


def compute_scores(left, right, metric="cosine", on_zero="raise"):
    """Return the matrix of search scores, with NaN for a pair that can never be a hit."""
    if metric == "dot":  # summed without BLAS, so that equal rows tie exactly
        right = np.ascontiguousarray(right, np.float64)
        dots = [(right * row).sum(1) for row in np.asarray(left, np.float64)]
        return np.array(dots).reshape(len(left), len(right))
    scores = compute_cosines(left, right).round(12)
    return np.nan_to_num(scores) if on_zero == "zero" else scores


def find_hits(scores, k=None, min_score=None, allowed=True):
    """Return (left, right, score) of each query's top hits. Ties resolve to the lower row."""
    threshold = -np.inf if min_score is None else min_score
    left, right = np.nonzero(allowed & (scores >= threshold))
    order = np.lexsort((right, -scores[left, right], left))
    left, right = left[order], right[order]
    if k is not None:
        ranks = np.arange(len(left)) - np.searchsorted(left, left)
        left, right = left[ranks < k], right[ranks < k]
    return left, right, scores[left, right]


def find_representatives(scores, min_score):
    """Return each row's representative under leader clustering in row order."""
    labels = np.arange(len(scores))
    representatives = []
    for row_index, row_scores in enumerate(scores):
        candidates = [index for index in representatives if row_scores[index] >= min_score]
        if candidates:
            labels[row_index] = max(candidates, key=lambda index: (row_scores[index], -index))
        else:
            representatives.append(row_index)
    return labels


def find_components(scores, min_score):
    """Return the lowest row index of each row's connected component, by label propagation."""
    row_count = len(scores)
    adjacency = (scores >= min_score) | np.eye(row_count, dtype=bool)
    labels = np.arange(row_count)
    while True:
        new_labels = np.where(adjacency, labels, row_count).min(axis=1, initial=row_count)
        if (new_labels == labels).all():
            return labels
        labels = new_labels


def assert_same_hits(matches, expected, scale=1.0):
    """Allow one unit of error in the twelfth decimal, times `scale`, the scores' magnitude."""
    expected_left, expected_right, expected_scores = expected
    try:
        np.testing.assert_array_equal(matches.left, expected_left)
        np.testing.assert_array_equal(matches.right, expected_right)
        np.testing.assert_allclose(matches.score, expected_scores, rtol=0, atol=1.1e-12 * scale)
    except AssertionError as error:
        raise OracleMismatchError(*error.args) from None

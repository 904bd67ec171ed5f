"""Textbook NumPy versions of the formulas, and helpers that call any formula uniformly."""

import numpy as np

import costheta as ct
from tests.support import oracle


def compute_norm(a):
    return np.linalg.vector_norm(a, axis=-1)


def compute_cosine(a, b):
    return np.vecdot(a, b) / compute_norm(a) / compute_norm(b)


PAIRWISE_REFERENCES = {
    ct.cosine: compute_cosine,
    ct.dot: np.vecdot,
    ct.angle: lambda a, b: np.arccos(compute_cosine(a, b)),
    ct.euclidean: lambda a, b: compute_norm(a - b),
    ct.project: lambda a, b: (np.vecdot(a, b) / np.vecdot(b, b))[..., None] * b,
}
REFERENCES = {
    **PAIRWISE_REFERENCES,
    ct.norm: compute_norm,
    ct.normalize: lambda a: a / compute_norm(a)[..., None],
    ct.matrix: lambda a, b: oracle.compute_cosines(np.atleast_2d(a), np.atleast_2d(b)),
}
FORMULAS_WITH_AXIS = [*PAIRWISE_REFERENCES, ct.norm, ct.normalize]
FORMULAS_WITH_ON_ZERO = [ct.cosine, ct.angle, ct.project, ct.normalize, ct.matrix]

BATCH_SHAPE_PAIRS = [
    ((), ()),
    ((9,), ()),
    ((), (9,)),
    ((9,), (9,)),
    ((5, 1), (1, 7)),
    ((2, 1, 3), (4, 1)),
    ((1,), (6,)),
    ((0,), ()),
    ((3, 0), (3, 1)),
]


def select_inputs(formula, a, b):
    """Return `a` alone for a unary formula, and both inputs otherwise."""
    return (a,) if formula in (ct.norm, ct.normalize) else (a, b)


def compute_expected(formula, a, b):
    """Evaluate the textbook version of `formula` in float64."""
    return REFERENCES[formula](*select_inputs(formula, a.astype(float), b.astype(float)))


def get_shape_or_error(formula, a, b, **options):
    """Return the shape of the result, or the type and message of the error."""
    try:
        return tuple(np.shape(formula(*select_inputs(formula, a, b), **options)))
    except (ValueError, TypeError) as error:
        return type(error), str(error)

"""The public formulas, which dispatch to the array or the tensor implementation."""

# mypy is configured to skip torch, so here `Tensor` is `Any` and shadows the later overloads.
# mypy: disable-error-code="overload-cannot-match"

import math
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from costheta._typing import Array, SparseMatrix, VectorsLike
from costheta.kernels.formulas import compute_single_cosine
from costheta.validation.checks import OnZero
from costheta.validation.stacks import FLOAT_DTYPES, has_tensor
from costheta.vectors.array_formulas import (
    apply_formula,
    compute_matrix,
    compute_norms,
    normalize_vectors,
)

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike

type Tensor = torch.Tensor
type DenseLike = ArrayLike


@overload
def cosine(a: Tensor, b: VectorsLike, *, axis: int = ..., on_zero: OnZero = ...) -> Tensor: ...
@overload
def cosine(a: VectorsLike, b: Tensor, *, axis: int = ..., on_zero: OnZero = ...) -> Tensor: ...
@overload
def cosine(
    a: VectorsLike, b: VectorsLike, *, axis: int = ..., on_zero: OnZero = ...
) -> float | Array: ...
def cosine(
    a: VectorsLike, b: VectorsLike, *, axis: int = -1, on_zero: OnZero = "raise"
) -> float | Array | Tensor:
    """Compute the cosine similarity `a·b / (|a| |b|)`, from -1 to 1.

    Args:
        a: One vector, or an array of vectors. It may be dense, sparse or a tensor.
        b: The vectors to pair with those of `a`. All axes but `axis` broadcast.
        axis: The vector axis of both inputs. A 1-D input is one vector for any `axis`.
        on_zero: Whether a zero vector raises ("raise"), scores NaN ("skip") or scores 0 ("zero").

    Returns:
        A float for one pair, or a float64 array of the broadcast shape without `axis`. If an input
        is a tensor, the result is a differentiable tensor on its device.

    Raises:
        ZeroVectorError: A vector is all zeros, and `on_zero` is "raise".
        ValueError: A value is not finite, or the shapes are incompatible.
        TypeError: An input does not contain real numbers.

    Examples:
        >>> import costheta as ct
        >>> ct.cosine([3, 4], [4, 3])
        0.96
        >>> ct.cosine([[1, 0], [0, 5], [-3, 0]], [1, 0])
        array([ 1.,  0., -1.])
    """
    # For one pair, the setup of the general path would cost twenty times the arithmetic.
    if (
        type(a) is type(b) is np.ndarray
        and a.ndim == b.ndim == 1
        and a.dtype in FLOAT_DTYPES
        and b.dtype in FLOAT_DTYPES
        and on_zero == "raise"
    ):
        score = compute_single_cosine(a, b)
        if score == score:  # NaN defers to the general path
            return score
    if has_tensor(a, b):
        return _apply_to_tensors("cosine", (a, b), axis, on_zero)
    return apply_formula("cosine", a, b, axis, on_zero)


@overload
def dot(a: Tensor, b: VectorsLike, *, axis: int = ...) -> Tensor: ...
@overload
def dot(a: VectorsLike, b: Tensor, *, axis: int = ...) -> Tensor: ...
@overload
def dot(a: VectorsLike, b: VectorsLike, *, axis: int = ...) -> float | Array: ...
def dot(a: VectorsLike, b: VectorsLike, *, axis: int = -1) -> float | Array | Tensor:
    """Compute the dot product `a·b` in floating point, so that integers never wrap around.

    Args:
        a: One vector, or an array of vectors. It may be dense, sparse or a tensor.
        b: The vectors to pair with those of `a`. All axes but `axis` broadcast.
        axis: The vector axis of both inputs. A 1-D input is one vector for any `axis`.

    Returns:
        A float for one pair, or a float64 array of the broadcast shape without `axis`. If an input
        is a tensor, the result is a differentiable tensor on its device.

    Raises:
        ValueError: A value is not finite, or the shapes are incompatible.
        TypeError: An input does not contain real numbers.

    Examples:
        >>> import costheta as ct
        >>> ct.dot([3, 4], [4, 3])
        24.0
    """
    if has_tensor(a, b):
        return _apply_to_tensors("dot", (a, b), axis)
    return apply_formula("dot", a, b, axis)


@overload
def angle(
    a: Tensor, b: VectorsLike, *, degrees: bool = ..., axis: int = ..., on_zero: OnZero = ...
) -> Tensor: ...
@overload
def angle(
    a: VectorsLike, b: Tensor, *, degrees: bool = ..., axis: int = ..., on_zero: OnZero = ...
) -> Tensor: ...
@overload
def angle(
    a: VectorsLike, b: VectorsLike, *, degrees: bool = ..., axis: int = ..., on_zero: OnZero = ...
) -> float | Array: ...
def angle(
    a: VectorsLike,
    b: VectorsLike,
    *,
    degrees: bool = False,
    axis: int = -1,
    on_zero: OnZero = "raise",
) -> float | Array | Tensor:
    """Compute the angle between vectors, from 0 to π.

    Kahan's formula `2 atan2(|u - v|, |u + v|)`, for the unit vectors u and v, stays accurate for
    nearly parallel vectors, where `acos(cosine)` does not.

    Args:
        a: One vector, or an array of vectors. It may be dense, sparse or a tensor.
        b: The vectors to pair with those of `a`. All axes but `axis` broadcast.
        degrees: Whether to return degrees instead of radians.
        axis: The vector axis of both inputs. A 1-D input is one vector for any `axis`.
        on_zero: Whether a zero vector raises ("raise"), or its angle is NaN ("skip") or a right
            angle ("zero").

    Returns:
        A float for one pair, or a float64 array of the broadcast shape without `axis`. If an input
        is a tensor, the result is a differentiable tensor on its device.

    Raises:
        ZeroVectorError: A vector is all zeros, and `on_zero` is "raise".
        ValueError: A value is not finite, or the shapes are incompatible.
        TypeError: An input does not contain real numbers.

    Examples:
        >>> import costheta as ct
        >>> ct.angle([1, 0], [0, 2], degrees=True)
        90.0
        >>> ct.angle([1, 0], [1, 1e-12])
        1e-12
    """
    if has_tensor(a, b):
        result = _apply_to_tensors("angle", (a, b), axis, on_zero)
    else:
        result = apply_formula("angle", a, b, axis, on_zero)
    if degrees:
        result *= 180 / math.pi
    return result


@overload
def euclidean(a: Tensor, b: VectorsLike, *, axis: int = ...) -> Tensor: ...
@overload
def euclidean(a: VectorsLike, b: Tensor, *, axis: int = ...) -> Tensor: ...
@overload
def euclidean(a: VectorsLike, b: VectorsLike, *, axis: int = ...) -> float | Array: ...
def euclidean(a: VectorsLike, b: VectorsLike, *, axis: int = -1) -> float | Array | Tensor:
    """Compute the Euclidean distance `|a - b|`.

    Args:
        a: One vector, or an array of vectors. It may be dense, sparse or a tensor.
        b: The vectors to pair with those of `a`. All axes but `axis` broadcast.
        axis: The vector axis of both inputs. A 1-D input is one vector for any `axis`.

    Returns:
        A float for one pair, or a float64 array of the broadcast shape without `axis`. If an input
        is a tensor, the result is a differentiable tensor on its device.

    Raises:
        ValueError: A value is not finite, or the shapes are incompatible.
        TypeError: An input does not contain real numbers.

    Examples:
        >>> import costheta as ct
        >>> ct.euclidean([1, 1], [4, 5])
        5.0
    """
    if has_tensor(a, b):
        return _apply_to_tensors("euclidean", (a, b), axis)
    return apply_formula("euclidean", a, b, axis)


@overload
def project(a: Tensor, onto: VectorsLike, *, axis: int = ..., on_zero: OnZero = ...) -> Tensor: ...
@overload
def project(a: VectorsLike, onto: Tensor, *, axis: int = ..., on_zero: OnZero = ...) -> Tensor: ...
@overload
def project(a: DenseLike, onto: DenseLike, *, axis: int = ..., on_zero: OnZero = ...) -> Array: ...
@overload
def project(
    a: VectorsLike, onto: VectorsLike, *, axis: int = ..., on_zero: OnZero = ...
) -> SparseMatrix: ...
def project(
    a: VectorsLike, onto: VectorsLike, *, axis: int = -1, on_zero: OnZero = "raise"
) -> Array | SparseMatrix | Tensor:
    """Compute the vector projection `(a·onto / onto·onto) onto`.

    Args:
        a: The vectors to project, which may be zero. They may be dense, sparse or a tensor.
        onto: The directions to project on. All axes but `axis` broadcast.
        axis: The vector axis of both inputs. A 1-D input is one vector for any `axis`.
        on_zero: Whether a zero vector in `onto` raises ("raise"), or the projection on it is NaN
            ("skip") or zero ("zero").

    Returns:
        An array of the broadcast shape: float32 if that dtype represents both inputs exactly, and
        float64 otherwise. The result is a tensor or a sparse array if an input is.

    Raises:
        ZeroVectorError: A vector of `onto` is all zeros, and `on_zero` is "raise".
        ValueError: A value is not finite, or the shapes are incompatible.
        TypeError: An input does not contain real numbers.

    Examples:
        >>> import costheta as ct
        >>> ct.project([3, 4], onto=[2, 0])
        array([3., 0.])
    """
    if has_tensor(a, onto):
        return _apply_to_tensors("project", (a, onto), axis, on_zero)
    return apply_formula("project", a, onto, axis, on_zero)


@overload
def norm(a: Tensor, *, axis: int = ...) -> Tensor: ...
@overload
def norm(a: VectorsLike, *, axis: int = ...) -> float | Array: ...
def norm(a: VectorsLike, *, axis: int = -1) -> float | Array | Tensor:
    """Compute the L2 norm `|a|`, with no intermediate overflow or underflow.

    Args:
        a: One vector, or an array of vectors. It may be dense, sparse or a tensor.
        axis: The vector axis. A 1-D input is one vector for any `axis`.

    Returns:
        A float for one vector, or a float64 array of the shape of `a` without `axis`. If `a` is a
        tensor, the result is a differentiable tensor on its device.

    Raises:
        ValueError: A value is not finite, or `axis` is out of range or has size 0.
        TypeError: `a` does not contain real numbers.

    Examples:
        >>> import costheta as ct
        >>> ct.norm([[3, 4], [0, 2]])
        array([5., 2.])
    """
    if has_tensor(a):
        return _apply_to_tensors("norm", (a,), axis)
    return compute_norms(a, axis)


@overload
def normalize(a: Tensor, *, axis: int = ..., on_zero: OnZero = ...) -> Tensor: ...
@overload
def normalize(a: DenseLike, *, axis: int = ..., on_zero: OnZero = ...) -> Array: ...
@overload
def normalize(a: SparseMatrix, *, axis: int = ..., on_zero: OnZero = ...) -> SparseMatrix: ...
def normalize(
    a: VectorsLike, *, axis: int = -1, on_zero: OnZero = "raise"
) -> Array | SparseMatrix | Tensor:
    """Return the unit vectors `a / |a|`, without modifying `a`.

    Args:
        a: One vector, or an array of vectors. It may be dense, sparse or a tensor.
        axis: The vector axis. A 1-D input is one vector for any `axis`.
        on_zero: Whether a zero vector raises ("raise"), becomes NaN ("skip") or stays zero
            ("zero").

    Returns:
        An array of the shape of `a`: float32 if that dtype represents `a` exactly, and float64
        otherwise. The result is a tensor or a sparse array if `a` is.

    Raises:
        ZeroVectorError: A vector is all zeros, and `on_zero` is "raise".
        ValueError: A value is not finite, or `axis` is out of range or has size 0.
        TypeError: `a` does not contain real numbers.

    Examples:
        >>> import costheta as ct
        >>> ct.normalize([3, 4])
        array([0.6, 0.8])
    """
    if has_tensor(a):
        return _apply_to_tensors("normalize", (a,), axis, on_zero)
    return normalize_vectors(a, axis, on_zero)


@overload
def matrix(a: Tensor, b: VectorsLike | None = ..., *, on_zero: OnZero = ...) -> Tensor: ...
@overload
def matrix(a: VectorsLike, b: Tensor, *, on_zero: OnZero = ...) -> Tensor: ...
@overload
def matrix(a: VectorsLike, b: VectorsLike | None = ..., *, on_zero: OnZero = ...) -> Array: ...
def matrix(
    a: VectorsLike, b: VectorsLike | None = None, *, on_zero: OnZero = "raise"
) -> Array | Tensor:
    """Compute the cosine similarity of every row of `a` with every row of `b`.

    Args:
        a: One vector, or one vector in each row. It may be dense, sparse or a tensor.
        b: One vector, or one vector in each row. The default is `a`.
        on_zero: Whether a zero vector raises ("raise"), scores NaN ("skip") or scores 0 ("zero").

    Returns:
        A dense array of shape (rows of `a`, rows of `b`): float32 if that dtype represents both
        inputs exactly, and float64 otherwise. If an input is a tensor, the result is a
        differentiable tensor on its device.

    Raises:
        ZeroVectorError: A vector is all zeros, and `on_zero` is "raise".
        TooLargeError: The result would not fit in memory.
        ValueError: A value is not finite, or the shapes are incompatible.
        TypeError: An input does not contain real numbers.

    Examples:
        >>> import costheta as ct
        >>> ct.matrix([[1, 0], [3, 4]])
        array([[1. , 0.6],
               [0.6, 1. ]])
    """
    if has_tensor(a, b):
        return _apply_to_tensors("matrix", (a,) if b is None else (a, b), -1, on_zero)
    return compute_matrix(a, b, on_zero)


def _apply_to_tensors(
    formula_name: str, inputs: tuple[Any, ...], axis: int, on_zero: OnZero = "zero"
) -> Tensor:
    from costheta.vectors.tensors.operators import apply_tensor_formula  # imports torch

    return apply_tensor_formula(formula_name, inputs, axis, on_zero)

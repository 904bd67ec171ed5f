"""Plot vectors, cosine matrices and score distributions. Requires `pip install "costheta[plot]"`.

Each function draws on the Matplotlib axes `ax`, or in a new figure, and returns the axes.
"""

import math
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from costheta._optional import import_optional
from costheta._typing import DataFrameLike, ImageLike, VectorsLike
from costheta.encoders.text.vocabulary import vectorize
from costheta.engine.matches import Matches
from costheta.errors import ParameterError
from costheta.report.plots import draw_heat_map, draw_score_histogram, draw_vector_pair
from costheta.tasks.explain import ExplainOptions, Explanation, explain
from costheta.validation.checks import OnZero
from costheta.validation.conversion import is_sparse, to_array, to_texts
from costheta.vectors.formulas import matrix

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["heat_map", "scores", "vectors"]

# More cells than a figure has pixels. Matplotlib makes several copies of the matrix.
_MAX_CELL_COUNT = 25_000_000


def vectors(
    a: VectorsLike | str | ImageLike | Explanation,
    b: VectorsLike | str | ImageLike | None = None,
    *,
    labels: tuple[object, object] | None = None,
    ax: "Axes | None" = None,
    **options: Unpack[ExplainOptions],
) -> "Axes":
    """Draw two vectors in the plane that they span, with their angle and the projection.

    If the norms are too different from each other or from 1, both are drawn with length 1.

    Args:
        a: One vector, text or image, or the result of `costheta.explain`.
        b: A second input of the same type. Omit it if `a` is an `Explanation`.
        labels: The two legend labels. The default is the inputs if they are strings, and
            otherwise "a" and "b".
        ax: The axes to draw on. By default, a new figure is created.
        **options: Keyword arguments for `costheta.explain`: `weighting`, `ngrams`, `language`,
            `stem`, `stop_words`, `model`, `kind` and `on_zero`.

    Returns:
        The Matplotlib axes.

    Raises:
        ValueError: A vector has norm 0, the inputs are invalid, or `labels` is not a pair.
        TypeError: `b` is missing, and `a` is not an `Explanation`.
        ImportError: Matplotlib is not installed.

    Examples:
        >>> import costheta as ct
        >>> ct.plot.vectors([3, 4], [4, 1]).get_title()
        'cos θ = 0.776114'
    """
    if isinstance(a, Explanation):
        explanation = a
    elif b is None:
        raise TypeError("b is required unless a is an Explanation. Pass a second input.")
    else:
        explanation = explain(a, b, **options)
    if labels is None:
        labels = (a, b) if isinstance(a, str) else ("a", "b")
    if isinstance(labels, str) or len(labels) != 2:
        raise ValueError(f"labels must have one entry for each of the two vectors; got {labels!r}.")
    ax = _resolve_axes(ax)
    draw_vector_pair(ax, explanation, labels)
    return ax


def heat_map(
    a: VectorsLike | Iterable[str],
    b: VectorsLike | Iterable[str] | None = None,
    *,
    labels: Iterable[object] | None = None,
    b_labels: Iterable[object] | None = None,
    on_zero: OnZero = "raise",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the cosine of every row of `a` with every row of `b` as a heat map.

    Args:
        a: A matrix with one vector per row, or a list of texts, which are compared by TF-IDF.
        b: Vectors or texts of the same type. By default, `a` is compared with itself.
        labels: One label per row of `a`, for the y axis. Texts are their own default labels.
        b_labels: One label per row of `b`, for the x axis. Without `b`, the default is `labels`.
        on_zero: Whether a zero vector raises ("raise"), is drawn grey ("skip") or scores 0
            ("zero").
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The Matplotlib axes.

    Raises:
        ValueError: The matrix would have no cells or more than 25 million, or the number of labels
            differs from the number of rows.
        TypeError: `a` or `b` is a single string.
        ZeroVectorError: A row has norm 0, and `on_zero` is "raise".
        ImportError: Matplotlib is not installed.

    Examples:
        >>> import costheta as ct
        >>> ax = ct.plot.heat_map(["red kettle", "steel kettle", "red hat"])
        >>> ax.images[0].get_array().shape
        (3, 3)
    """
    operands: dict[str, Any] = {"a": a} if b is None else {"a": a, "b": b}
    row_labels = None if labels is None else list(labels)
    column_labels = None if b_labels is None else list(b_labels)
    if all(_is_text_column(operand, name) for name, operand in operands.items()):
        a_texts = to_texts(a, "a")
        b_texts = [] if b is None else to_texts(b, "b")
        text_vectors, _ = vectorize([*a_texts, *b_texts])
        operands["a"] = text_vectors[: len(a_texts)]
        row_labels = row_labels or list(a_texts)
        if b is not None:
            operands["b"] = text_vectors[len(a_texts) :]
            column_labels = column_labels or list(b_texts)
    if b is None and column_labels is None:
        column_labels = row_labels

    matrices = [
        operand if is_sparse(operand) else to_array(operand, name)
        for name, operand in operands.items()
    ]
    _check_cell_count(_count_rows(matrices[0]) * _count_rows(matrices[-1]))
    cosines = to_array(matrix(*matrices, on_zero=on_zero), "the cosines")
    _check_label_count("labels", row_labels, cosines.shape[0])
    _check_label_count("b_labels", column_labels, cosines.shape[1])
    ax = _resolve_axes(ax)
    draw_heat_map(ax, cosines, row_labels, column_labels)
    return ax


def scores(
    scores: VectorsLike | Matches | DataFrameLike,
    *,
    min_score: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a histogram of scores, optionally with a threshold.

    Args:
        scores: An array or column of scores, a `Matches`, or a result table with a `ct_score` or
            `score` column. Missing and infinite values are ignored.
        min_score: A threshold to mark. The title then gives the number of scores that reach it.
        ax: The axes to draw on. By default, a new figure is created.

    Returns:
        The Matplotlib axes.

    Raises:
        ValueError: There is no finite score or no score column, or `min_score` is not finite.
        ImportError: Matplotlib is not installed.

    Examples:
        >>> import costheta as ct
        >>> ct.plot.scores([0.95, 0.9, 0.6, 0.4], min_score=0.8).get_title()
        '2 of 4 (50.0%) score 0.8 or more'
    """
    if min_score is not None and not (isinstance(min_score, Real) and math.isfinite(min_score)):
        raise ParameterError("{min_score} must be a finite number; got {value!r}.", value=min_score)
    values = to_array(_select_scores(scores), "scores").astype(np.float64).ravel()
    values = values[np.isfinite(values)]
    if not len(values):
        raise ValueError("scores has no finite value to draw. Pass at least one score.")
    ax = _resolve_axes(ax)
    draw_score_histogram(ax, values, min_score)
    return ax


def _select_scores(source: Any) -> Any:
    """Return the score column of a table, the scores of `Matches`, or else `source` itself."""
    column_names = list(getattr(source, "column_names", getattr(source, "columns", [])))
    if not column_names:
        return getattr(source, "score", source)
    for name in ("ct_score", "score"):
        if name in column_names:
            return source[name]
    raise ValueError(f"None of the columns {column_names} is named score. Pass a column of scores.")


def _is_text_column(operand: Any, name: str) -> bool:
    if isinstance(operand, str):
        raise TypeError(f"{name} is a single string. Pass a list of texts.")
    if len(getattr(operand, "shape", ())) > 1 or is_sparse(operand):
        return False
    values = (value.as_py() if hasattr(value, "as_py") else value for value in operand)
    return any(isinstance(value, str) for value in values)


def _count_rows(operand: Any) -> int:
    """Return the number of rows, counting a non-empty one-dimensional array as one row."""
    return operand.shape[0] if operand.ndim > 1 else min(operand.shape[0], 1)


def _check_cell_count(cell_count: int) -> None:
    if not 0 < cell_count <= _MAX_CELL_COUNT:
        remedy = "Pass a sample of the rows." if cell_count else "Pass at least one row."
        raise ValueError(
            f"A heat map must have 1 to {_MAX_CELL_COUNT:,} cells; got {cell_count:,}. {remedy}"
        )


def _check_label_count(name: str, labels: list[object] | None, row_count: int) -> None:
    if labels is not None and len(labels) != row_count:
        raise ValueError(
            f"{name} has {len(labels)} entries for {row_count} rows. Pass one label per row."
        )


def _resolve_axes(ax: "Axes | None") -> "Axes":
    if ax is None:
        _, ax = import_optional("matplotlib.pyplot", "plot").subplots(layout="constrained")
    return ax

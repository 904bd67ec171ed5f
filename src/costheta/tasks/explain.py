"""Compute the cosine of two vectors, texts or images, and display every intermediate value."""

import math
import os
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict
from xml.etree.ElementTree import Element

import numpy as np

from costheta._typing import Array, ImageLike, ModelLike, VectorsLike
from costheta.errors import Message, Parameter, ParameterError, ZeroVectorError
from costheta.validation.checks import OnZero, check_dimension_counts, check_on_zero
from costheta.validation.conversion import is_instance, is_sparse, to_array, to_sparse_rows
from costheta.vectors import formulas

type InputType = Literal["vectors", "words", "ngrams", "text_embeddings", "images"]

_MAX_DISPLAYED_COLUMNS = 8
_MAX_DISPLAYED_TERMS = 20
_MAX_DISPLAYED_PRODUCTS = 3
_MAX_TERM_LENGTH = 30
_LINE_WIDTH = 80
_HIGH_COSINE = 0.9
_LOW_COSINE = 0.2
_HEADINGS: dict[InputType, str] = {
    "vectors": "Two vectors, a and b, of width {:,}.",
    "words": "Two texts, a and b, as vectors with one column per term: {:,} in total.",
    "ngrams": "Two texts, a and b, as vectors with one column per character n-gram: {:,} in total.",
    "text_embeddings": "Two texts, a and b, as embeddings of width {:,}. Columns are not words.",
    "images": "Two images, a and b, as vectors of width {:,}. Columns are not pixels.",
}


class VectorPair(NamedTuple):
    """Two inputs as dense float64 vectors."""

    a: Array
    b: Array
    input_type: InputType
    dimension_count: int
    column_indices: Array  # for sparse input, only the columns that either vector stores
    terms: list[str] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The cosine of two inputs with every intermediate value, as returned by `explain`.

    It prints as a step-by-step calculation, and a notebook displays it as tables.

    Attributes:
        a: The first vector, as a float64 array with one value per entry of `columns`.
        b: The second vector, in the same form.
        input_type: What the vectors represent: "vectors", "words", "ngrams", "text_embeddings"
            or "images".
        width: The number of dimensions.
        columns: The column indices that the arrays contain. For sparse input, only the columns
            that either vector stores.
        terms: The term of each column for texts compared without a model, otherwise None.
        cosine: a.b / (|a| |b|). It is correct even if `dot` or a norm overflows.
        dot: The dot product a.b.
        norm_a: The L2 norm |a|.
        norm_b: The L2 norm |b|.
        unit_a: a / |a|.
        unit_b: b / |b|.
        projection: The vector projection of `a` onto `b`.
        shadow: The scalar projection a.b / |b|, which is negative for an obtuse angle.
        angle: The angle between the vectors, in radians.
        degrees: The same angle, in degrees.
        euclidean: The Euclidean distance |a - b|.
        unit_euclidean: The Euclidean distance between the unit vectors.

    Examples:
        >>> import costheta as ct
        >>> explanation = ct.explain([3, 4], [2, 0])
        >>> explanation.cosine, explanation.projection.tolist()
        (0.6, [3.0, 0.0])
    """

    a: Array
    b: Array
    input_type: InputType
    width: int
    columns: Array
    terms: list[str] | None
    cosine: float
    dot: float
    norm_a: float
    norm_b: float
    unit_a: Array
    unit_b: Array
    projection: Array
    shadow: float
    angle: float
    degrees: float
    euclidean: float
    unit_euclidean: float

    @property
    def shares(self) -> Array:
        """The contribution of each column to the cosine: `unit_a * unit_b`."""
        return self.unit_a * self.unit_b + 0.0  # adding 0 turns -0.0 into 0.0

    @property
    def words(self) -> dict[str, float]:
        """The contribution of each term that both texts contain, in descending order."""
        if self.terms is None:
            return {}
        contributions = self.shares
        order = np.argsort(-contributions, kind="stable")
        return {self.terms[i]: float(contributions[i]) for i in order if contributions[i] > 0}

    @property
    def reading(self) -> str:
        """An interpretation of the cosine, in a few sentences."""
        return _interpret_cosine(self)

    def __repr__(self) -> str:
        """Return the calculation as plain text."""
        return _render_text(_build_sections(self))

    def _repr_html_(self) -> str:
        return _render_html(_build_sections(self))


class ExplainOptions(TypedDict, total=False):
    """The keyword arguments of `explain`, for functions that forward them."""

    weighting: Literal["tfidf", "count"]
    ngrams: int | tuple[int, int] | None
    language: str | None
    stem: bool | None
    stop_words: str | Iterable[str] | None
    model: ModelLike | None
    kind: str | None
    on_zero: OnZero


def explain(
    a: VectorsLike | str | ImageLike,
    b: VectorsLike | str | ImageLike,
    *,
    weighting: Literal["tfidf", "count"] = "tfidf",
    ngrams: int | tuple[int, int] | None = None,
    language: str | None = "english",
    stem: bool | None = None,
    stop_words: str | Iterable[str] | None = None,
    model: ModelLike | None = None,
    kind: str | None = None,
    on_zero: OnZero = "raise",
) -> Explanation:
    """Compute the cosine of two vectors, texts or images, with every intermediate value.

    `weighting`, `ngrams`, `language`, `stem` and `stop_words` apply only to texts that are
    compared without a model.

    Args:
        a: One dense or sparse vector, one text, or one image (a path or a PIL image).
        b: A second input of the same type.
        weighting: "tfidf" for TF-IDF weights, or "count" for raw term counts.
        ngrams: Compare character n-grams of this length, or of this (minimum, maximum) range of
            lengths, instead of words.
        language: The language of the stemmer and of the common words that TF-IDF downweights.
        stem: Whether to stem words. By default, only TF-IDF words are stemmed.
        stop_words: Words to ignore, or the name of a language for its most common words.
        model: The embedding model for texts or images: a Hugging Face name, a directory, a model
            object, or a function from a list of inputs to an array.
        kind: "text" for strings that look like image paths, or "image" for arrays of pixels. By
            default it is inferred.
        on_zero: Whether a zero vector raises ("raise"), scores NaN ("skip") or scores 0 ("zero").

    Returns:
        An `Explanation`, which prints as a step-by-step calculation.

    Raises:
        ZeroVectorError: A vector has norm 0 or a text has no terms, and `on_zero` is "raise".
        TypeError: Only one input is a text, or `kind` or `model` is passed with vectors.
        ValueError: An input is not one finite vector, the dimensions differ, or a text option
            is passed where it does not apply.

    Examples:
        >>> import costheta as ct
        >>> explanation = ct.explain("tea for two, tea", "green tea for me", weighting="count")
        >>> round(explanation.cosine, 3)
        0.612
        >>> {word: round(value, 3) for word, value in explanation.words.items()}
        {'tea': 0.408, 'for': 0.204}
    """
    options = {"ngrams": ngrams, "stem": stem, "stop_words": stop_words}
    text_options: dict[str, object] = {
        name: value for name, value in options.items() if value is not None
    }
    if weighting != "tfidf":
        text_options["weighting"] = weighting
    if language != "english":
        text_options["language"] = language
    pair = encode_pair(a, b, kind, model, on_zero, **text_options)
    return build_explanation(pair, on_zero)


def build_explanation(pair: VectorPair, on_zero: OnZero) -> Explanation:
    """Compute every intermediate value for an encoded `pair`."""
    a, b = pair.a, pair.b
    cosine = formulas.cosine(a, b, on_zero=on_zero)
    unit_a = formulas.normalize(a, on_zero="zero")
    unit_b = formulas.normalize(b, on_zero="zero")
    return Explanation(
        a=a,
        b=b,
        input_type=pair.input_type,
        width=pair.dimension_count,
        columns=pair.column_indices,
        terms=pair.terms,
        cosine=cosine,
        dot=formulas.dot(a, b),
        norm_a=formulas.norm(a),
        norm_b=formulas.norm(b),
        unit_a=unit_a,
        unit_b=unit_b,
        projection=formulas.project(a, b, on_zero=on_zero),
        shadow=formulas.dot(a, unit_b),
        angle=formulas.angle(a, b, on_zero=on_zero),
        degrees=formulas.angle(a, b, degrees=True, on_zero=on_zero),
        euclidean=formulas.euclidean(a, b),
        unit_euclidean=formulas.euclidean(unit_a, unit_b),
    )


def encode_pair(
    a: Any,
    b: Any,
    kind: str | None,
    model: ModelLike | None,
    on_zero: OnZero,
    **text_options: Any,
) -> VectorPair:
    """Encode two vectors, texts or images. `text_options` are passed to `vectorize`."""
    check_on_zero(on_zero)
    if kind is not None:  # explaining two vectors imports no encoder
        from costheta.encoders.registry import check_kind

        check_kind(kind)
    if kind is None and not text_options and is_image_pair(a, b):
        kind = "image"
    is_text_pair = isinstance(a, str) and isinstance(b, str) and kind != "image"
    if text_options and (model is not None or not is_text_pair):
        raise ParameterError(
            "{option} applies only to two texts that are compared without {model}. Omit it.",
            option=Parameter(next(iter(text_options))),
        )
    if is_text_pair or kind == "image":
        return _encode_cells([a, b], kind or "text", model, on_zero, text_options)
    if isinstance(a, str) or isinstance(b, str):
        raise TypeError(
            f"a has type {type(a).__name__} and b has type {type(b).__name__}. "
            "Pass two texts, two images or two vectors."
        )
    if kind or model is not None:
        raise TypeError(
            Message("{kind} and {model} apply only to texts and images. Omit them for vectors.")
        )
    return _align_vectors(a, b)


def is_image_pair(a: object, b: object) -> bool:
    """Return whether `a` and `b` should be interpreted as images."""
    if not (isinstance(a, str) and isinstance(b, str)):
        return any(
            isinstance(operand, os.PathLike) or is_instance(operand, "PIL.Image", "Image")
            for operand in (a, b)
        )
    from costheta.io.images import IMAGE_SUFFIXES, is_image_file

    if is_image_file(a) or is_image_file(b):
        return True
    # Mistyped paths must raise an error rather than be compared as texts.
    suffixes = tuple(IMAGE_SUFFIXES)
    return a.lower().endswith(suffixes) and b.lower().endswith(suffixes)


def _create_dense_pair(
    vectors: Array, input_type: InputType, terms: list[str] | None = None
) -> VectorPair:
    a, b = vectors.astype(np.float64)
    return VectorPair(a, b, input_type, len(a), np.arange(len(a)), terms)


def _encode_cells(
    cells: list[Any],
    kind: str,
    model: ModelLike | None,
    on_zero: OnZero,
    text_options: dict[str, Any],
) -> VectorPair:
    def fit_terms(texts: list[str]) -> Any:
        from costheta.encoders.text.vocabulary import vectorize

        return vectorize(texts, **text_options)

    from costheta.encoders.base import EncoderOptions
    from costheta.encoders.registry import create_encoder

    encoder = create_encoder(kind, EncoderOptions(model, on_zero, fit_terms))
    column = encoder.encode_items(cells, "alike")
    if encoder.is_text and on_zero == "raise" and not column.valid_mask.all():
        text = cells[column.valid_mask.argmin()]
        raise ZeroVectorError(f"{text.strip()!r} has no words to compare. Pass another text.")
    if column.vocabulary is None:
        input_types: dict[str, InputType] = {"text": "text_embeddings", "image": "images"}
        return _create_dense_pair(column.vectors, input_types.get(kind, "vectors"))
    input_type: InputType = "words" if text_options.get("ngrams") is None else "ngrams"
    if not column.vocabulary:  # a vector needs at least one dimension, so add a placeholder term
        return _create_dense_pair(np.zeros((2, 1)), input_type, [""])
    return _create_dense_pair(column.vectors.toarray(), input_type, list(column.vocabulary))


def _align_vectors(a: VectorsLike, b: VectorsLike) -> VectorPair:
    """Return both vectors over the union of their stored columns."""
    a_indices, a_values, dimension_count = _extract_entries(a, "a")
    b_indices, b_values, b_dimension_count = _extract_entries(b, "b")
    check_dimension_counts("a", dimension_count, "b", b_dimension_count)
    column_indices = a_indices
    if is_sparse(a) or is_sparse(b):
        column_indices = np.union1d(a_indices, b_indices)
    if not len(column_indices):
        column_indices = np.zeros(1, np.int64)
    vectors = np.zeros((2, len(column_indices)))
    with np.errstate(over="ignore"):  # a long double may overflow; `cosine` then rejects it
        vectors[0, column_indices.searchsorted(a_indices)] = a_values
        vectors[1, column_indices.searchsorted(b_indices)] = b_values
    return VectorPair(vectors[0], vectors[1], "vectors", dimension_count, column_indices)


def _extract_entries(operand: Any, name: str) -> tuple[Array, Array, int]:
    """Return the column indices, values and dimension count of a vector or a one-row matrix."""
    vector = operand if is_sparse(operand) else to_array(operand, name)
    *leading_shape, dimension_count = vector.shape
    if leading_shape not in ([], [1]) or not dimension_count:
        raise ValueError(f"{name} has shape {vector.shape}. Pass one non-empty vector.")
    if not is_sparse(vector):
        return np.arange(dimension_count), vector.reshape(-1), dimension_count
    csr = to_sparse_rows(vector, name).csr
    return csr.indices.astype(np.int64), csr.data, dimension_count


class _Sections(NamedTuple):
    """The formatted parts of an explanation, shared by the text and HTML renderers."""

    heading: str
    table: list[list[str]]  # the first row is the header
    steps: list[tuple[str, str]]
    interpretation: str


def format_number(value: float) -> str:
    """Format `value` with six significant digits, or describe it if it is not finite."""
    if not math.isfinite(value):
        return "undefined" if math.isnan(value) else "beyond float64"
    return f"{value + 0.0:.6g}"


def _build_sections(explanation: Explanation) -> _Sections:
    if explanation.terms == [""]:  # only the placeholder term
        dimension_count, column_order = 0, np.arange(0)
    else:
        dimension_count, column_order = explanation.width, _rank_columns(explanation)
    return _Sections(
        _HEADINGS[explanation.input_type].format(dimension_count),
        _build_table(explanation, column_order),
        _build_steps(explanation, column_order),
        _interpret_cosine(explanation),
    )


def _rank_columns(explanation: Explanation) -> Array:
    """Order the columns by contribution, then by magnitude. A short vector keeps its order."""
    if explanation.terms is None and len(explanation.a) <= _MAX_DISPLAYED_COLUMNS:
        return np.arange(len(explanation.a))
    magnitudes = np.maximum(abs(explanation.unit_a), abs(explanation.unit_b))
    return np.lexsort((-magnitudes, -abs(explanation.shares)))


def _build_table(explanation: Explanation, column_order: Array) -> list[list[str]]:
    has_terms = explanation.terms is not None
    displayed_indices = column_order[
        : _MAX_DISPLAYED_TERMS if has_terms else _MAX_DISPLAYED_COLUMNS
    ]
    contributions = explanation.shares
    arrays = {
        "a": explanation.a,
        "b": explanation.b,
        "a / |a|": explanation.unit_a,
        "b / |b|": explanation.unit_b,
        "projection": explanation.projection,
        "share": contributions,
    }
    table = [["term" if has_terms else "column", *arrays]]
    for index in displayed_indices:
        cells = [format_number(array[index]) for array in arrays.values()]
        table.append([_format_column_label(explanation, index), *cells])
    omitted_count = explanation.width - len(displayed_indices)
    if len(displayed_indices) and omitted_count:
        empty_cells = [""] * (len(arrays) - 1)
        remainder = np.delete(contributions, displayed_indices).sum()
        table.append([f"{omitted_count:,} more", *empty_cells, format_number(remainder)])
    return table


def _format_column_label(explanation: Explanation, index: int) -> str:
    if explanation.terms is None:
        return str(explanation.columns[index])
    term = explanation.terms[index].replace(" ", "_")  # shows word boundaries in n-grams
    return term if len(term) <= _MAX_TERM_LENGTH else term[: _MAX_TERM_LENGTH - 3] + "..."


def _build_steps(explanation: Explanation, column_order: Array) -> list[tuple[str, str]]:
    # The cosine is not derived from the dot product or the norms, so it is correct even if they
    # overflow or underflow.
    has_underflow = abs(explanation.dot) < sys.float_info.min and abs(explanation.cosine) > 1e-12
    has_overflow = not np.isfinite([explanation.dot, explanation.norm_a, explanation.norm_b]).all()
    dot = "too small for float64" if has_underflow else format_number(explanation.dot)
    norm_a = format_number(explanation.norm_a)
    norm_b = format_number(explanation.norm_b)
    distance = format_number(explanation.euclidean)
    a, b = explanation.a[column_order], explanation.b[column_order]
    steps = [
        ("Dot product", f"a.b = {_format_products(a, b)} = {dot}"),
        ("Lengths", f"|a| = sqrt({_format_products(a, a)}) = {norm_a}"),
        ("", f"|b| = sqrt({_format_products(b, b)}) = {norm_b}"),
    ]
    if not (explanation.norm_a and explanation.norm_b):
        return [
            *steps,
            ("Distance", f"|a - b| = {distance}"),
            ("Cosine", "a.b / (|a| |b|) = 0 / 0, which is undefined"),
        ]

    formula = f"a.b / (|a| |b|) = {dot} / ({norm_a} * {norm_b})"
    if has_underflow or has_overflow:
        formula = "the sum of the shares"
    unit_distance = format_number(explanation.unit_euclidean)
    if unit_distance != distance:
        distance += f", or {unit_distance} between the unit vectors"
    scalar_projection = format_number(explanation.shadow)
    degrees = format_number(explanation.degrees)
    return [
        *steps,
        ("Unit vectors", "a / |a| and b / |b|, above; their products are the shares"),
        ("Projection", f"a.b / |b| = {scalar_projection}, which is how far a reaches along b"),
        ("Angle", f"{degrees} degrees, or {format_number(explanation.angle)} radians"),
        ("Distance", f"|a - b| = {distance}"),
        ("Cosine", f"{formula} = {format_number(explanation.cosine)}"),
    ]


def _format_products(a: Array, b: Array) -> str:
    """Format the sum of a[i] * b[i]. A long sum omits its zeros, then is truncated."""
    indices = np.arange(len(a))
    if len(indices) > _MAX_DISPLAYED_PRODUCTS:
        indices = np.flatnonzero((a != 0) & (b != 0))
    is_truncated = len(indices) > _MAX_DISPLAYED_PRODUCTS
    if is_truncated:
        indices = indices[: _MAX_DISPLAYED_PRODUCTS - 1]
    products = [f"{_format_factor(a[i])}*{_format_factor(b[i])}" for i in indices]
    if is_truncated:
        products.append("...")
    return " + ".join(products) or "0"


def _format_factor(value: float) -> str:
    return f"({value:.4g})" if value < 0 else f"{value + 0.0:.4g}"


def _interpret_cosine(explanation: Explanation) -> str:
    if not (explanation.norm_a and explanation.norm_b):
        name = "b" if explanation.norm_a else "a"
        reason = "is all zeros" if explanation.terms is None else "has no words"
        is_undefined = math.isnan(explanation.cosine)
        outcome = "The cosine is undefined." if is_undefined else "The score is 0, as requested."
        return f"{name} {reason}, so it has no direction. {outcome}"

    score = round(explanation.cosine, 12)
    if explanation.terms is not None:
        return _interpret_lexical_cosine(score, len(explanation.words), len(explanation.terms))
    interpretation = (
        f"The vectors point {_describe_direction(score)}. 1 is the same direction, whatever the "
        "lengths; 0 is unrelated, not opposite; -1 is opposite."
    )
    if explanation.input_type != "vectors":
        interpretation += " Unrelated inputs may score well above 0, so compare with other pairs."
    return interpretation


def _describe_direction(score: float) -> str:
    if abs(score) == 1:
        return "the same way" if score > 0 else "exactly opposite ways"
    if abs(score) >= _HIGH_COSINE:
        return "nearly the same way" if score > 0 else "nearly opposite ways"
    if abs(score) >= _LOW_COSINE:
        return "partly the same way" if score > 0 else "partly opposite ways"
    return "almost at right angles" if score else "at right angles"


def _interpret_lexical_cosine(score: float, shared_term_count: int, term_count: int) -> str:
    if not shared_term_count:
        summary = "The texts share no terms, although their meaning may be the same."
    elif score == 1:
        summary = "The texts have the same terms in the same proportions, ignoring order."
    else:
        summary = f"The texts share {shared_term_count:,} of {term_count:,} terms."
    return f"{summary} Lexical scores range from 0 to 1, and 0 is unrelated, not opposite."


def _render_text(sections: _Sections) -> str:
    from rich.cells import cell_len

    columns = zip(*sections.table, strict=True)
    label_width, *value_widths = (max(map(cell_len, column)) for column in columns)
    table_lines = []
    for label, *cells in sections.table:
        padding = " " * (label_width - cell_len(label))  # `ljust` miscounts wide characters
        values = (cell.rjust(width + 2) for cell, width in zip(cells, value_widths, strict=True))
        table_lines.append(label + padding + "".join(values))
    name_width = max(len(name) for name, _ in sections.steps) + 2
    step_lines = [name.ljust(name_width) + text for name, text in sections.steps]
    paragraphs = [
        sections.heading,
        "\n".join(table_lines),
        "\n".join(step_lines),
        textwrap.fill(sections.interpretation, _LINE_WIDTH),
    ]
    return "\n\n".join(paragraphs)


def _render_html(sections: _Sections) -> str:
    # `report` is a higher layer, so it is imported only when a notebook requests HTML.
    from costheta.report.html.markup import create_element, serialize_element

    def create_row(texts: Iterable[str], cell_tag: str, alignment: str) -> Element:
        label, *values = texts
        header_cell = create_element("th", label, style="text-align:left")
        cells = [create_element(cell_tag, text, style=f"text-align:{alignment}") for text in values]
        return create_element("tr", header_cell, *cells)

    header, *rows = sections.table
    table_head = create_element("thead", create_row(header, "th", "right"))
    table_body = create_element("tbody", *(create_row(row, "td", "right") for row in rows))
    steps_body = create_element("tbody", *(create_row(row, "td", "left") for row in sections.steps))
    root = create_element(
        "div.tex2jax_ignore.mathjax_ignore",  # stops MathJax from parsing the text as formulas
        create_element("p", sections.heading),
        create_element("table", table_head, table_body),
        create_element("table", steps_body),
        create_element("p", sections.interpretation),
    )
    return serialize_element(root)

"""The command `compare`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import costheta
from costheta.cli.options import (
    KindOption,
    LanguageOption,
    ModelOption,
    OnZeroOption,
    StopWordsOption,
)
from costheta.cli.parsing import is_vector_literal, parse_language, parse_stop_words, parse_vector
from costheta.storage.filesystem import expand_user


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A text, an image, or a vector: 6,3.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another of the same kind.")],
    model: ModelOption = None,
    kind: KindOption = None,
    weighting: Annotated[
        Literal["tfidf", "count"] | None,
        typer.Option(help="Weight stemmed words by TF-IDF (the default), or count plain words."),
    ] = None,
    ngrams: Annotated[
        int | None, typer.Option(metavar="N", help="Compare character N-grams instead of words.")
    ] = None,
    language: LanguageOption = "english",
    stop_words: StopWordsOption = None,
    text: Annotated[bool, typer.Option("--text", help="Treat numbers and paths as text.")] = False,
    on_zero: OnZeroOption = "raise",
    explain: Annotated[
        bool, typer.Option("--explain", help="Show the calculation, step by step.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the vectors in a .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Print the cosine of two texts, two images or two vectors.

    \b
    Examples:
      costheta compare "electric kettle" "kettles, stainless steel"
      costheta compare 1,0 -3,0
      costheta compare 3,4 4,1 --explain --plot angle.png
      costheta compare "a kitten" "a young cat" --model sentence-transformers/all-MiniLM-L6-v2
      costheta compare beach.jpg beach-small.png
    """
    from costheta.tasks.explain import build_explanation, encode_pair, is_image_pair

    has_term_options = any(option is not None for option in (weighting, ngrams, stop_words))
    if has_term_options and (model is not None or kind not in (None, "text")):
        raise ValueError(
            "--weighting, --ngrams and --stop-words are for comparing words. Omit them."
        )
    if kind is None and (text or has_term_options):
        kind = "text"
    are_literals = [is_vector_literal(a), is_vector_literal(b)]
    operands: list[Any] = [a, b]
    if kind is None and not all(are_literals) and is_image_pair(a, b):
        kind = "image"
    # A typo in one of two vectors must not turn both into text.
    are_vectors = all(are_literals) or (any(are_literals) and "," in a and "," in b)
    if kind is None and model is None and are_vectors:
        operands = [parse_vector(operand, ", or add --text") for operand in operands]
    else:
        kind = kind or "text"
    term_options = {}
    if kind == "text" and model is None:
        term_options = {
            "weighting": weighting or "tfidf",
            "ngrams": ngrams,
            "language": parse_language(language),
            "stop_words": parse_stop_words(stop_words),
        }

    if plot is not None:
        from costheta.report.plots import check_plot_path, draw_vector_pair, save_plot

        check_plot_path(plot, [expand_user(path) for path in (a, b) if kind == "image"])
    pair = encode_pair(operands[0], operands[1], kind, model, on_zero, **term_options)
    if explain or plot is not None:
        explanation = build_explanation(pair, on_zero)
    if plot is not None:
        labels = (Path(a).name, Path(b).name) if kind == "image" else (a.strip(), b.strip())
        save_plot(plot, lambda axes: draw_vector_pair(axes, explanation, labels))
    score = costheta.cosine(pair.a, pair.b, on_zero=on_zero)
    print(explanation if explain else f"{round(score, 12) + 0.0:.12g}")

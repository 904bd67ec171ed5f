"""Build HTML as an element tree. Users' text enters only as text nodes, which are escaped."""

import base64
import bisect
import hashlib
import html
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from string import Template
from xml.etree.ElementTree import Element, tostring

import polars as pl

from costheta.io.writing import serialize_nested_columns, write_atomically
from costheta.report.terminal import escape_control_characters

type Span = tuple[int, int]  # the start and stop offsets of a substring

MAX_CELL_LENGTH = 2000  # characters of a cell that are searched for shared terms
MAX_EXCERPT_LENGTH = 300

_MAX_COLUMN_NAME_LENGTH = 60
_MAX_LISTED_COLUMN_COUNT = 30
_CONTEXT_LENGTH = 40  # characters before the first highlight of an excerpt
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_NEWLINE_PATTERN = re.compile(r"\r\n?|\n")


def create_element(selector: str, /, *children: Element | str, **attributes: object) -> Element:
    """Create an element from a tag name with optional classes, such as "p.note".

    Underscores in the names of `attributes` become hyphens.
    """
    tag_name, *class_names = selector.split(".")
    element = Element(
        tag_name, {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    )
    if class_names:
        element.set("class", " ".join(class_names))
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + _escape_controls_in_lines(child)
        else:
            element.text = (element.text or "") + _escape_controls_in_lines(child)
    return element


def serialize_element(element: Element) -> str:
    return tostring(element, "unicode", "html")


def _escape_controls_in_lines(text: str) -> str:
    """Escape control characters except newlines. Browsers drop some, and others reorder text."""
    if text.isprintable():
        return text
    lines = _NEWLINE_PATTERN.split(text.replace("\t", " "))
    return "\n".join(map(escape_control_characters, lines))


def extract_cell_texts(frame: pl.DataFrame) -> dict[str, list[str]]:
    """Return each column's cells as NFC text, truncated to `MAX_CELL_LENGTH`."""
    texts_by_column = {}
    for column in serialize_nested_columns(frame):
        texts = column.alias("").cast(pl.String).fill_null("").str.slice(0, MAX_CELL_LENGTH)
        texts_by_column[column.name] = texts.str.normalize("NFC").to_list()
    return texts_by_column


def create_excerpt(
    text: str, highlights: Sequence[Span] = (), max_length: int = MAX_EXCERPT_LENGTH
) -> list[Element | str]:
    """Return the nodes for the `max_length` characters of `text` with the most `highlights`."""
    offset = _find_excerpt_start(text, highlights, max_length) if len(text) > max_length else 0
    excerpt_stop = offset + max_length
    nodes: list[Element | str] = []
    if offset:
        nodes.append(create_element("span.ellipsis", _ELLIPSIS))
    for start, stop in highlights:
        if offset <= start < excerpt_stop:
            nodes.append(text[offset:start])
            offset = min(stop, excerpt_stop)
            nodes.append(create_element("mark", text[start:offset]))
    nodes.append(text[offset:excerpt_stop])
    if excerpt_stop < len(text):
        nodes.append(create_element("span.ellipsis", _ELLIPSIS))
    return nodes


def _find_excerpt_start(text: str, highlights: Sequence[Span], max_length: int) -> int:
    def count_highlights(start: int) -> int:
        stop = start + max_length - _CONTEXT_LENGTH
        return bisect.bisect(highlights, (stop,)) - bisect.bisect(highlights, (start,))

    max_start = len(text) - max_length
    candidates = [max(0, min(start - _CONTEXT_LENGTH, max_start)) for start, _ in highlights]
    best_start = max([0, *candidates], key=count_highlights)
    if best_start == 0:
        return 0
    space_index = text.find(" ", best_start - 1, best_start + _CONTEXT_LENGTH)
    return best_start if space_index < 0 else space_index + 1  # start at a word boundary


def truncate_column_name(name: str) -> str:
    if len(name) <= _MAX_COLUMN_NAME_LENGTH:
        return name
    return name[:_MAX_COLUMN_NAME_LENGTH] + _ELLIPSIS


def describe_omitted_columns(column_names: Sequence[str]) -> str:
    text = ", ".join(map(truncate_column_name, column_names[:_MAX_LISTED_COLUMN_COUNT]))
    if len(column_names) > _MAX_LISTED_COLUMN_COUNT:
        text += f" and {len(column_names) - _MAX_LISTED_COLUMN_COUNT:,} more"
    return f"Columns that are not shown: {text}."


def write_page(
    path: Path, title: str, summary: str, notes: list[str], content: Iterable[Element]
) -> None:
    """Write a page whose Content-Security-Policy allows only its own inline style and script."""
    header = create_element("header", create_element("h1", title), create_element("p", summary))
    if notes:
        notes_title = create_element("summary", "Omissions and limits")
        notes_list = create_element("ul", *(create_element("li", note) for note in notes))
        header.append(create_element("details", notes_title, notes_list, open=""))
    main = create_element("main", *content)
    style = _read_resource("page.css")
    script = _read_resource("page.js")
    page = Template(_read_resource("page.html")).substitute(
        title=html.escape(escape_control_characters(title)),
        body=f"{serialize_element(header)}\n{serialize_element(main)}",
        style=style,
        style_hash=_compute_csp_hash(style),
        script=script,
        script_hash=_compute_csp_hash(script),
    )
    with write_atomically(path) as file:
        file.write(page.encode())


def _read_resource(file_name: str) -> str:
    return resources.files("costheta.report.html").joinpath(file_name).read_text("utf-8")


def _compute_csp_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()

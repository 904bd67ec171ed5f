"""The type of each column, inferred from its values and its header."""

import re
from typing import Literal, get_args

import numpy as np
import polars as pl

from costheta.tasks.linkage.columns import MISSING_ID, ColumnValues

type FieldType = Literal[
    "name",
    "text",
    "address",
    "category",
    "number",
    "amount",
    "date",
    "phone",
    "email",
    "code",
    "id",
]

FIELD_TYPES: tuple[FieldType, ...] = get_args(FieldType.__value__)

_MONTH_PATTERN = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_PATTERN = (
    r"^(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}"
    r"|(?:1[89]|20)\d\d(?:0\d|1[0-2])[0-3]\d"
    rf"|(?:\d\d?[a-z]{{0,2}}[ -]{_MONTH_PATTERN}|{_MONTH_PATTERN} \d\d?[a-z]{{0,2}})"
    r",?[ -]\d{2,4})"
    r"(?:[t ,]+\d\d?:\d\d.*)?$"
)
_EMAIL_PATTERN = r"^\S+@\S+$"
_PHONE_PATTERN = r"^\+?(?:[ ().\-/]*\d){7,15}(?: ?(?:x|ext\.?) ?\d+)?$"
_AMOUNT_PATTERN = (
    r"^[-+(]?(?:\p{Sc}|usd|eur|gbp)? ?-?\d+(?:[,.' ]\d{2,3})*(?:[.,]\d+)?(?:e[-+]?\d+)?"
    r" ?(?:\p{Sc}|usd|eur|gbp)?[-)]?$"
)
_INTEGER_PATTERN = r"^[-(]?\d+[).,]{0,2}$"  # also "(1994)."
_CODE_PATTERN = r"^(?:\S*\d\S*|\S{0,3}\d\S{0,3} \S{0,3}\d\S{0,3})$"
_ADDRESS_PATTERN = r"^\d+[a-z]?,? +\S.*\p{L}{2}"

# Each pattern matches whole words of a header.
_HEADER_PATTERNS = {
    hint: re.compile(rf"\b(?:{words})\b")
    for hint, words in {
        "id": r"(?:uu|gu)?id$|key$|sku$|index$|row$|unnamed",
        "name": r"\w*name|title|company|firm|business|organi[sz]ation|supplier|vendor|payee"
        r"|merchant|customer|product|label|nom|nombre",
        "name part": r"^(?:\w+ )?(?:first|last|given|family|middle|sur|fore|vor|nach|f|l)"
        r" ?name$"
        r"|^(?:first|last|given|family|middle|nom|pr[eé]nom|nombre|apellidos?)$",
        "text": r"desc|description|abstract|summary|notes?|comments?|overview|details|body",
        "address": r"addr\w*|street|strasse|adresse",
        "category": r"city|town|suburb|county|state|region|country|brand|category|type|status"
        r"|department|gender|sex",
        "amount": r"amount|price|cost|total|balance|salary|revenue|weight|fee|debit|credit",
        "phone": r"(?:tele)?phone|tel|mobile|cell|fax",
        "postcode": r"zip\w*|post(?:al)? ?code|plz",
        "birth": r"\w*birth\w*|dob|born",
        "audit": r"updated?|modified|imported|loaded|last|sign ?up|joined|registered|registration"
        r"|since",
        "creation": r"created?|creation",
        "provenance": r"source(?: system| file)?$",
    }.items()
}

_MIN_PATTERN_FRACTION = 0.8  # of the cells, since real columns have corrupt ones
_MIN_ID_FRACTION = 0.8  # distinct values per cell, since a copied row repeats its id
_MIN_CODE_DIGIT_COUNT = 5
_MIN_PROSE_WORD_COUNT = 25
_MAX_CATEGORY_FRACTION = 0.2  # distinct values per cell
_MIN_CATEGORY_CELL_COUNT = 10
_MIN_COUNTER_CELL_COUNT = 10


def has_header_hint(column_name: str, hint: str) -> bool:
    """Return whether `column_name` has one of the words that suggest `hint`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z\d])|[\W_]+", " ", column_name).lower().strip()
    return _HEADER_PATTERNS[hint].search(words) is not None


def infer_field_type(column: ColumnValues) -> FieldType:
    """Return the type of `column`. Its header decides only what its values leave ambiguous."""
    cells, name = column.sample_cells(), column.name
    if not len(cells):
        return "category"

    def compute_fraction(pattern: str) -> float:
        return int(cells.str.contains(pattern).sum()) / len(cells)

    def is_typical(pattern: str) -> bool:
        return compute_fraction(pattern) >= _MIN_PATTERN_FRACTION

    cell_count = int(np.count_nonzero(column.value_ids != MISSING_ID))
    if len(column.values) >= _MIN_ID_FRACTION * cell_count and has_header_hint(name, "id"):
        return "id"
    if is_typical(_EMAIL_PATTERN):
        return "email"
    if is_typical(_DATE_PATTERN):
        return "date"
    is_integer, is_amount = is_typical(_INTEGER_PATTERN), is_typical(_AMOUNT_PATTERN)
    if has_header_hint(name, "postcode") or (is_integer and has_header_hint(name, "address")):
        return "category"
    if is_amount and has_header_hint(name, "amount"):
        return "amount"
    if is_typical(_PHONE_PATTERN) and (
        has_header_hint(name, "phone") or compute_fraction(r"^[+(]|\d\D+\d+\D+\d") >= 0.5
    ):
        return "phone"
    if cell_count >= _MIN_COUNTER_CELL_COUNT and is_counter(column):
        return "id"
    if is_integer:
        lengths = cells.str.len_chars().to_numpy()
        return "code" if np.quantile(lengths, 0.1) >= _MIN_CODE_DIGIT_COUNT else "number"
    if is_amount:
        return "amount"
    is_repetitive = (
        cell_count >= _MIN_CATEGORY_CELL_COUNT
        and len(column.values) <= _MAX_CATEGORY_FRACTION * cell_count
    )
    if is_typical(_CODE_PATTERN):
        return "category" if is_repetitive else "code"
    if is_prose(column):
        return "text"
    if has_header_hint(name, "address"):
        return "address"
    if has_header_hint(name, "category"):
        return "category"
    if has_header_hint(name, "name part"):
        return "name"
    if has_header_hint(name, "name") and not (
        is_repetitive and len(column.values) ** 2 < cell_count
    ):
        return "name"
    if is_typical(_ADDRESS_PATTERN):
        return "address"
    return "category" if is_repetitive else "text"


def is_prose(column: ColumnValues, use_header: bool = True) -> bool:
    """Return whether the cells describe an entity, as opposed to naming it."""
    word_counts = column.sample_cells().str.count_matches(r"\S+")
    is_long = word_counts.sum() > _MIN_PROSE_WORD_COUNT * len(word_counts)
    return is_long or (use_header and has_header_hint(column.name, "text"))


def is_counter(column: ColumnValues) -> bool:
    """Return whether the cells are distinct, nearly consecutive integers with a common prefix."""
    values = column.values
    if len(values) != len(column.value_ids) or not len(values):
        return False
    for texts in (values.head(_MIN_COUNTER_CELL_COUNT), values):  # the first nearly always decide
        prefixes = texts.str.extract(r"^([^\d\s]*)\d+$")
        if prefixes.has_nulls() or prefixes.n_unique() > 1:
            return False
    counters = values.str.extract(r"([0-9]+)$").cast(pl.Float64).to_numpy()
    return bool(np.ptp(counters) < 2 * len(counters))

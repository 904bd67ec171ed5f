"""The canonical form of each type of value, in which equivalent spellings are equal."""

import numpy as np
import polars as pl

from costheta.encoders.text.names import ABBREVIATIONS
from costheta.encoders.text.numbers import NUMBER_VALUES, convert_digits_to_ascii
from costheta.encoders.text.tokenization import Tokens, deduplicate_tokens, tokenize_texts
from costheta.tables.coercion import parse_valid_numbers
from costheta.tables.texts import fold_case
from costheta.tasks.linkage.columns import ColumnValues
from costheta.tasks.linkage.profiling import FieldType

DATE_FORMAT = "%Y%m%d"

_UNAMBIGUOUS_DATE_FORMATS = ("%Y-%m-%d", "%d-%b-%Y", "%b-%d-%Y", "%d-%B-%Y", "%B-%d-%Y")
_DAY_FIRST_FORMAT, _MONTH_FIRST_FORMAT = "%d-%m-%Y", "%m-%d-%Y"
_TIME_PATTERN = r"[t ,]+(\d\d?:\d\d.*)$"

_LEGAL_FORMS = {
    "limited liability company": "llc",
    "limited liability partnership": "llp",
    "public limited company": "plc",
    "gesellschaft mit beschränkter haftung": "gmbh",
}
# A single letter is more often an initial than a Roman numeral.
_CANONICAL_WORDS = ABBREVIATIONS | {
    word: digits for word, digits in NUMBER_VALUES.items() if len(word) > 1
}


def canonicalize_column(column: ColumnValues, field_type: FieldType) -> ColumnValues:
    """Return `column` with the canonical form of each value. Texts are left to `split_words`."""
    if field_type in ("name", "text", "address", "category"):
        return column
    values = convert_digits_to_ascii(fold_case(column.values))
    match field_type:
        case "email":
            values = values.str.strip_prefix("mailto:")
        case "date":
            values = _canonicalize_dates(values)
        case "amount":
            numbers = parse_valid_numbers(values.str.replace_all(r"^[a-z]{3}|[a-z]{3}$", ""))
            values = (numbers.set(~numbers.is_finite(), None) + 0.0).cast(pl.String)
        case "phone":
            digits = values.str.replace_all(r"\(0\)|(?:x|ext).*$|[^0-9]", "")
            values = digits.str.strip_chars_start("0").str.tail(15)
        case "number":
            values = values.str.replace_all(r"[^\w.-]|\.0*$|\.\W+$", "")
            values = values.str.replace(r"^0+(\d)", "$1")
        case _:
            values = strip_separators(values).zip_with(~values.str.contains(r"^-\d+$"), values)
    return column.map_values(values.replace("", None))


def strip_separators(texts: pl.Series) -> pl.Series:
    """Return `texts` in lower case, with only their letters, digits and signs, as in C++."""
    return texts.str.to_lowercase().str.replace_all(r"[^\p{L}\p{M}\p{N}+]+", "")


def _canonicalize_dates(texts: pl.Series) -> pl.Series:
    """Return `DATE_FORMAT` and any time of day, or the text itself if it is not a valid date."""
    times = texts.str.extract(_TIME_PATTERN).str.replace_all(r"^[0:.]*z?$|:", "").fill_null("")
    date_texts = (
        texts.str.replace(_TIME_PATTERN, "")
        .str.replace(r"(\d)(?:st|nd|rd|th)\b", "$1")
        .str.replace_all(r"\W+", "-")
        .str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3")
        .str.replace(r"^(\w{1,3}-\w+)-([0-3]\d)$", "${1}-20$2")
        .str.replace(r"^(\w{1,3}-\w+)-(\d\d)$", "${1}-19$2")
    )

    def parse_dates(date_format: str) -> pl.Series:
        dates = date_texts.str.to_date(date_format, strict=False)
        return dates.set(dates.dt.year() < 1000, None)

    # One convention applies to a whole column.
    candidates = map(parse_dates, (_DAY_FIRST_FORMAT, _MONTH_FIRST_FORMAT))
    dates = min(candidates, key=pl.Series.null_count)
    for date_format in _UNAMBIGUOUS_DATE_FORMATS:
        if dates.has_nulls():
            dates = dates.fill_null(parse_dates(date_format))
    return dates.dt.to_string(DATE_FORMAT).fill_null(strip_separators(date_texts)) + times


def split_words(texts: pl.Series) -> tuple[Tokens, pl.Series]:
    """Return the canonical words of `texts`, and the distinct words as a series."""
    tokens = tokenize_texts(texts.str.to_lowercase().str.replace_many(_LEGAL_FORMS).to_list())
    canonical_words = (
        pl.Series(tokens.unique_tokens, dtype=pl.String)
        .replace(_CANONICAL_WORDS)
        .str.replace(r"^(\d+)(?:st|nd|rd|th)$", "$1")
    )
    # An umlaut is either dropped or transliterated, as in Muller and Mueller.
    shortened_words = canonical_words.str.replace_all(r"([aou])e", "$1")
    is_transliteration = shortened_words.is_in(canonical_words.implode())
    is_transliteration &= canonical_words.str.contains(r"[aou]e\p{L}{2}")
    canonical_words = shortened_words.zip_with(is_transliteration, canonical_words)
    words, word_ids = deduplicate_tokens(canonical_words.to_list())
    canonical_tokens = Tokens(words, word_ids[tokens.token_ids].astype(np.int32), tokens.offsets)
    return canonical_tokens, pl.Series(words, dtype=pl.String)

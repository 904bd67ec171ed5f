"""Extract the numbers of texts, whether they are written as digits, Roman numerals or words."""

import unicodedata

import polars as pl

from costheta.tables.texts import fold_case

_ROMAN_UNITS = ["", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"]
_NUMBER_WORDS = [
    "one two three four five six seven eight nine ten",
    "first second third fourth fifth sixth seventh eighth ninth tenth",
]
NUMBER_VALUES = {
    **{"x" * (value // 10) + _ROMAN_UNITS[value % 10]: str(value) for value in range(1, 40)},
    **{word: str(value) for words in _NUMBER_WORDS for value, word in enumerate(words.split(), 1)},
}
_MINUS = "\N{MINUS SIGN}"
_WORD_PATTERN = f"(?:[ivx]+|{'|'.join(' '.join(_NUMBER_WORDS).split())})"
_NUMBER_PATTERN = rf"{_MINUS}?\d+(?:[.,]\d+)*\p{{Ll}}?|\b{_WORD_PATTERN}\b"
# Matches every text that has a number. It avoids `\b`, which is slow on non-ASCII text.
_PREFILTER_PATTERN = rf"\d|(?:^|[^a-z]){_WORD_PATTERN}(?:$|[^a-z])"

# A one-letter unit symbol is indistinguishable from a suffix, so unit names are abbreviated.
_UNIT_NAME_PATTERN = (
    r"(?:(a)mp(?:ere)?|(g)r(?:am)?|(l)(?:iter|itre|tr)|(m)et(?:er|re)|(v)olt|(w)att)"
)
_DIMENSION_SEPARATOR_REWRITE = r"(\d\s*)x(\s*\d)", "$1 $2"

# Each (pattern, replacement) is applied in order to the lowercase text.
_REWRITES = [
    # A dash is a sign only at the start of a word, so not in "KT-1042", "10-12" or "Sony - 500".
    (f"[{_MINUS}\N{HYPHEN}\N{EN DASH}]", "-"),
    (r"(^|[\s(\[:;=\p{Sc}])-\p{Sc}?(\d)", f"${{1}}{_MINUS}$2"),
    # Word separators: the underscore of "Fund_II", scripts that have no spaces, and "I'm".
    (r"[_\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]+|\bi['\u2019][mvld]", " "),
    # Letters that are neither numerals nor suffixes.
    (r"\b(?:\p{L}\.)+\p{L}\b|\b\p{L}\.\s+(\p{L})", "$1"),  # I.B.M.; V. Smith
    (r"\b[^\W\divx]/[ivx]\b|\b[ivx](?:/[^\W\divx]\b|-[^\W\divx]\pL+)", " "),  # A/V; V-neck
    (r"(\d)\s+[nsew]\s+(\w)", "$1 $2"),  # 12 N Main St
    _DIMENSION_SEPARATOR_REWRITE,
    _DIMENSION_SEPARATOR_REWRITE,  # the two matches in "2 x 4 x 8" overlap
    # Attach suffixes: "14 A" and "14-A", but not "14 O'Neill Road" or "2 T-shirts".
    (r"(\d)(?:\s+|-)(\p{Ll})($|[^\w'\u2019&-])", "$1$2$3"),
    (rf"(\d)[\s-]*{_UNIT_NAME_PATTERN}s?\b", "$1$2$3$4$5$6$7"),
    (r"(\d)\p{Ll}{2,}", "$1 "),  # 256GB; 1st
]


def extract_numbers(texts: pl.Series) -> pl.Series:
    """Return a list of the numbers in each text, in order, or null for a null text.

    A number has the canonical form `[-]digits[.digits][letter]`, such as "-1500", "2.5" or "14a".
    Several letters after the digits, as in "256GB" or "1st", are a unit or an ordinal ending and
    are dropped.
    """
    texts = fold_case(texts)
    candidate_mask = texts.str.contains(_PREFILTER_PATTERN)
    candidates = convert_digits_to_ascii(texts.filter(candidate_mask))
    for pattern, replacement in _REWRITES:
        candidates = candidates.str.replace_all(pattern, replacement)
    canonical_number = (
        pl.element()
        .replace(NUMBER_VALUES)
        .str.replace(_MINUS, "-", literal=True)
        .str.replace_all(r",(\d{3})(\b|\p{Ll})", "$1$2")
        .str.replace_all(",", ".", literal=True)
        .str.replace(r"^(-?)0+(\d)", "$1$2")
        .str.replace(r"^(-?\d+)\.0{1,2}(\p{Ll}?)$", "$1$2")
    )
    numbers = candidates.str.extract_all(_NUMBER_PATTERN).list.eval(canonical_number)
    # Index 0 is the empty list, for the texts that are not candidates.
    indices = candidate_mask.cum_sum() * candidate_mask
    return pl.Series(texts.name, [[]], pl.List(pl.String)).append(numbers).gather(indices)


def compute_number_keys(texts: pl.Series) -> pl.Series:
    """Return a key for the distinct numbers of each text, in order of first occurrence.

    Different keys distinguish names that are otherwise similar, such as "Fund II" and "Fund III".
    """
    return extract_numbers(texts).list.unique(maintain_order=True).list.join(" ")


def convert_digits_to_ascii(texts: pl.Series) -> pl.Series:
    """Return `texts` with the decimal digits of every script as 0 to 9."""
    texts_with_non_ascii_digits = texts.filter(texts.str.contains(r"[\d--0-9]"))
    characters = set("".join(texts_with_non_ascii_digits.to_list()))
    digits = {digit: str(unicodedata.decimal(digit)) for digit in filter(str.isdecimal, characters)}
    return texts.str.replace_many(digits) if digits else texts

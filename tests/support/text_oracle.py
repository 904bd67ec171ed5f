# ruff: noqa: RUF001
"""An independent pure-Python text encoder, valid for texts made of `TEXT_FRAGMENTS`."""

import itertools
import math
import re
import unicodedata
from collections import Counter

import Stemmer

# fmt: off
TEXT_FRAGMENTS = [
    "phone", "Phones", "PHONE", "running", "runs", "the", "The", "with", "a", "C", "s", "t", "7",
    "5G", "10", "ab350e", "café", "cafe\u0301", "Straße", "Œuvre", "ΟΔΟΣ", "οδός", "ёж", "Йод",
    "ｆｕｌｌ", "ﬁn", "٣", "北京", "大学", "猫", "カメラ", "か\u3099", "서울", "हिन्दी", "किताब",
    "สวัสดี", "👍", "supercalifragilisticexpialidocious", "x" * 16, "\u00ad",
    *" " * 12, "\n", "\0", "\ud800", "-", ".", ",", "'", "’", "+", "#", "。",
]
# fmt: on
COMMON_WORDS = {"the", "with"}

_HAN = "\u4e00-\u9fff\uac00-\ud7a3"
_UNSPACED = f"[{_HAN}\u3041-\u30fa\u0e01-\u0e4e]"
_LETTER = "[a-z0-9α-ωа-я\u0900-\u0963]"
_WORD_PATTERN = re.compile(
    rf"{_UNSPACED}+|👍|(?<={_LETTER})[+#](?!{_LETTER})|(?:{_LETTER}|(?<=\d)\.(?=\d))+"
)


def generate_texts(rng, text_count, fragment_limit=12):
    texts = []
    for _ in range(text_count):
        indices = rng.integers(len(TEXT_FRAGMENTS), size=rng.integers(fragment_limit))
        text = "".join(TEXT_FRAGMENTS[i] for i in indices)
        # The oracle's punctuation rules do not handle a following soft hyphen.
        texts.append(re.sub("(?<=[.,'’+#st])\u00ad+", "", text))
    return texts


def split_words(text):
    text = unicodedata.normalize("NFKC", text).casefold()
    characters = ["é", "ό", "ё", "œ", "٣", "\u00ad"]
    folded_forms = [*"eοе", "oe", "3", ""]
    for character, folded_form in zip(characters, folded_forms, strict=True):
        text = text.replace(character, folded_form)
    text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    text = re.sub(rf"(?<={_LETTER})['’](?=[st](?!(?!\d){_LETTER}))", "", text)
    return _WORD_PATTERN.findall(text)


def _split_bigrams(word):
    letters = re.findall(".[\u0e31\u0e34-\u0e3a\u0e47-\u0e4e]*", word)
    if not re.match(_UNSPACED, word) or len(letters) == 1:
        return [word]
    bigrams = list(map("".join, itertools.pairwise(letters)))
    return re.findall(f"[{_HAN}]", word) + bigrams


def count_terms(text, *, ngrams=None, stem=False, stop_words=()):
    words = split_words(text)
    if not ngrams:
        words = [token for word in words for token in _split_bigrams(word)]
    words = [word for word in words if word not in stop_words]
    if stem:
        stemmer = Stemmer.Stemmer("english")
        words = [word if re.search(r"\d", word) else stemmer.stemWord(word) for word in words]
    if not ngrams:
        return Counter(words)
    min_size, max_size = ngrams
    ngram_counts = Counter()
    for word in words:
        padded_word = f" {word} "
        for size in {min(size, len(padded_word)) for size in range(min_size, max_size + 1)}:
            starts = range(len(padded_word) - size + 1)
            ngram_counts.update(padded_word[start : start + size] for start in starts)
    del ngram_counts[" "]
    return ngram_counts


def normalize_vector(vector):
    norm = math.hypot(*vector.values())
    return {term: value / norm for term, value in vector.items()}


def compute_sublinear_weights(term_counts, common_words=COMMON_WORDS):
    return {
        term: (1 + math.log(count)) * (0.25 if term in common_words else 1)
        for term, count in term_counts.items()
    }


def compute_tfidf(term_counts, corpus_counts, common_words):
    def compute_idf(term):
        document_frequency = sum(term in document for document in corpus_counts)
        return 1 + math.log((1 + len(corpus_counts)) / (1 + document_frequency))

    weights = compute_sublinear_weights(term_counts, common_words)
    return normalize_vector({term: weight * compute_idf(term) for term, weight in weights.items()})


def compute_cosine(left, right):
    left, right = normalize_vector(left), normalize_vector(right)
    return sum(value * right.get(term, 0) for term, value in left.items())

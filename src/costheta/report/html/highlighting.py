"""Find the character offsets of terms in a text, for highlighting.

The tokenizer returns case-folded tokens without offsets. Each character is therefore also folded
separately, and the tokens are located in the concatenation of the folded characters.
"""

import itertools
from collections.abc import Collection, Iterable

import numpy as np

from costheta.encoders.text.analysis import TextAnalyzer
from costheta.encoders.text.tokenization import Tokens, to_code_points, tokenize_texts
from costheta.report.html.markup import Span


class TermHighlighter:
    """The terms of a fixed set of texts, excluding the analyzer's common words."""

    def __init__(self, texts: Iterable[str], analyzer: TextAnalyzer) -> None:
        distinct_texts = list(dict.fromkeys(texts))
        tokens = tokenize_texts(distinct_texts, split_unspaced=False)
        self._tokens_by_text = dict(zip(distinct_texts, _to_token_lists(tokens), strict=True))

        # A token in a script without spaces splits into several words. Any other is one word.
        words = analyzer.tokenize_texts(tokens.unique_tokens)
        terms = analyzer.map_words_to_terms(words.unique_tokens)
        excluded_terms = analyzer.common_words | {""}
        term_by_word = {
            word: term
            for word, term in zip(words.unique_tokens, terms, strict=True)
            if term not in excluded_terms
        }
        self._word_terms_by_token = {
            token: {
                _remove_periods(word): term_by_word[word]
                for word in token_words
                if word in term_by_word
            }
            for token, token_words in zip(tokens.unique_tokens, _to_token_lists(words), strict=True)
        }

        characters = sorted(set().union(*distinct_texts))
        character_tokens = _to_token_lists(tokenize_texts(characters, split_unspaced=False))
        folded_forms = [_remove_periods("".join(parts)) for parts in character_tokens]
        self._folding_table = dict(zip(map(ord, characters), folded_forms, strict=True))
        self._code_points = to_code_points("".join(characters))
        self._folded_lengths = np.array(list(map(len, folded_forms)), np.int64)

    def get_terms(self, text: str) -> set[str]:
        tokens = set(self._tokens_by_text[text])
        return {term for token in tokens for term in self._word_terms_by_token[token].values()}

    def find_spans(self, text: str, terms: Collection[str]) -> list[Span]:
        """Return the sorted spans of `terms` in `text`. Spans that touch or overlap are merged."""
        folded_ranges = self._find_folded_ranges(text, terms)
        if not folded_ranges:
            return []
        character_indices = self._code_points.searchsorted(to_code_points(text))
        folded_stops = self._folded_lengths[character_indices].cumsum()
        spans: list[Span] = []
        for first, last in folded_stops.searchsorted(sorted(folded_ranges), "right").tolist():
            if spans and first <= spans[-1][1]:
                previous_start, previous_stop = spans[-1]
                spans[-1] = previous_start, max(last + 1, previous_stop)
            else:
                spans.append((first, last + 1))
        return spans

    def _find_folded_ranges(self, text: str, terms: Collection[str]) -> list[tuple[int, int]]:
        """Return the first and last index, inclusive, of each occurrence in the folded text."""
        folded_text = text.translate(self._folding_table)
        ranges = []
        token_stop = 0
        for token in self._tokens_by_text[text]:
            folded_token = _remove_periods(token)
            token_start = folded_text.find(folded_token, token_stop)
            if token_start < 0:
                continue
            token_stop = token_start + len(folded_token)
            for word, term in self._word_terms_by_token[token].items():
                if term not in terms:
                    continue
                index = folded_text.find(word, token_start, token_stop)
                while index >= 0:
                    ranges.append((index, index + len(word) - 1))
                    index = folded_text.find(word, index + 1, token_stop)
        return ranges


def _to_token_lists(tokens: Tokens) -> list[list[str]]:
    """Return the list of tokens of each text."""
    flat_tokens = np.array(tokens.unique_tokens, object)[tokens.token_ids].tolist()
    return [flat_tokens[start:stop] for start, stop in itertools.pairwise(tokens.offsets.tolist())]


def _remove_periods(token: str) -> str:
    """Remove periods, which are kept between digits but vanish when folded separately."""
    return token.replace(".", "")

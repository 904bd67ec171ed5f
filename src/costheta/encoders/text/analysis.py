# ruff: noqa: RUF001
"""Map tokens to weighted terms, with stemming, stop words and common words.

The terms of a text do not depend on any other text.
"""

import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import Stemmer

from costheta._typing import Array, SparseMatrix
from costheta.encoders.text.tokenization import Tokens, deduplicate_tokens, tokenize_texts
from costheta.errors import ParameterError
from costheta.kernels import tokens as token_kernels
from costheta.validation.conversion import to_texts

# High enough that a search finds "The Who", and too low for "the" to make two texts similar.
COMMON_WORD_WEIGHT = 0.25
MAX_NGRAM_SIZE = 16

# Articles, prepositions, conjunctions, pronouns and auxiliary verbs. Negations are excluded, and
# so are words that are ambiguous after folding (IT, US, can, été).
COMMON_WORDS = {
    "arabic": """في من إلى عن مع هذا هذه ذلك تلك التي الذي الذين هو هي هم نحن أنا أنت كان كانت
        يكون قد لقد أن أو ثم لكن كما عند بين حتى إذا ما ماذا كيف هل و""",
    "danish": """af at blev bliver da de dem den denne der deres det dette disse du efter eller
        en er et for fra ham han hans har havde hun hvad hvem hvis hvor i jeg med men mig min når
        og om på sig sin som til var ved vi være""",
    "dutch": """aan al als bij dan dat de deze die dit door een en er had heb hebben heeft hem
        het hij hoe hun ik in is je maar me met mij mijn naar of om ons ook op over te tot u uit
        van voor wat we welke werd wie wij worden wordt ze zich zij zijn zo""",
    "english": """a about also an and any are as at be because been being between both but by
        could did do does during each for from had has have having he her here him his how i if in
        into is its me my of on onto or our shall she should so some such than that the their them
        then there these they this those through to upon very was we were what when where whether
        which while who whom whose why with would you your""",
    "finnish": """että he hän ja jo joka jos jotka kanssa koska kuin kun me mikä minä mitä mutta
        myös ne niin nämä olen oli olivat olla ollut on ovat se sekä sen sinä tai te tämä vai""",
    "french": """à au aux avec avait ce ces cet cette chez comme comment d dans de des donc dont
        du elle elles en entre est et étaient était être il ils j je l la le les leur leurs lui ma
        mais me mes mon nos notre nous on ont ou par pour qu que quel quelle qui sa se ses si sont
        sur ta te tes tu un une vos votre vous y""",
    "german": """aber als am an auch auf aus bei bin bis da das dass dem den der des die diese
        diesem diesen dieser dieses du durch ein eine einem einen einer eines er es für haben hat
        hatte ich ihm ihn ihr ihre im in ins ist mein mich mir mit nach oder sein seine sich sie
        sind so über um und uns vom von vor war was welche wenn wer werden wie wir wird wo wurde
        zu zum zur""",
    "hindi": """और का कि की के को जो तक तो था थी थे ने पर भी मैं में यह या ये लिए वह वे से हम ही
        हूँ है हैं हो""",
    "indonesian": """adalah akan anda apa atau bahwa dalam dan dari dengan di dia ia ini itu juga
        kami karena ke kita mereka oleh pada saya sebagai sudah telah tetapi untuk yang""",
    "italian": """a ad agli ai al alla alle allo anche che chi ci come con cui da dai dal dalla
        degli dei del dell della delle dello di e ed gli ha hanno ho i il in io l la le lei lo
        loro lui ma mi nei nel nell nella nelle noi o per quale quella quello questa questo se si
        sono su sua sul sulla suo tra tu un una uno voi""",
    "norwegian": """å at av ble blir da de dem den denne der deres det dette disse du ei eller en
        er et etter for fra hadde ham han hans har hun hva hvem hvis hvor i jeg med meg men min
        når og om på seg sin som til var ved vi være""",
    "polish": """a aby ale być był była było co czy dla do go i ich ja jak jako jego jej jest
        która które który lub na o od on ona oni oraz po przez przy są się ta te tego ten to tym
        w we z za ze że""",
    "portuguese": """a ao aos as com como da das de do dos e ela elas ele eles em entre essa esse
        esta este eu foi há isso isto lhe mas me meu minha na nas no nos num numa o os ou para
        pela pelo por qual quando que quem se ser seu sua também tem um uma você""",
    "russian": """а бы был была были было быть в во вы где да для до его её ей ему если же за и
        из или им их к как когда которая которые который кто ли меня мне мы на но о об он она они
        оно от по при с со так также то ты у что чтобы эта эти это этот я""",
    "spanish": """a al como con cual cuando de del desde donde e el ella ellas ellos en entre es
        esa ese eso esta estas este esto estos fue ha han hasta hay la las le les lo los me mi nos
        o para pero por porque que quien se ser si son su sus también te tu un una unas unos y
        yo""",
    "swedish": """att av blev blir de dem den denna deras dessa det detta du där då efter eller
        en ett från för hade han hans har hon hur i jag med men mig min när och om på sig sin som
        till vad var vara vem vi vid är""",
    "turkish": """ama ben bir biz bu çünkü da de diye gibi için ile ise kadar ki mi mu nasıl o
        olan olarak onlar sen siz şu ve veya ya""",
}

_has_digit = re.compile("[0-9]").search


@dataclass(frozen=True)
class TextAnalyzer:
    """The rules that map a text to terms.

    The fields are plain data, with explicit word lists, so that a collection can store them.
    """

    ngrams: tuple[int, int] | None
    stemmer: str | None
    stop_words: frozenset[str]  # removed
    common_words: frozenset[str]  # weighted by COMMON_WORD_WEIGHT

    @classmethod
    def from_options(
        cls,
        *,
        ngrams: int | tuple[int, int] | None = None,
        language: str | None,
        stem: bool | None = None,
        stop_words: str | Iterable[str] | None,
    ) -> "TextAnalyzer":
        """Validate the public text options. By default, `stem` is true if `language` is set."""
        if stem is None:
            stem = language is not None
        if language is not None:
            language = validate_language(language)
        elif stem:
            raise ParameterError(
                "{stem=True} requires {language}; got None. Pass one, such as {language='english'}."
            )
        if isinstance(stop_words, str):
            stop_words = get_stop_words(stop_words)
        elif isinstance(stop_words, Iterable):
            stop_words = list(stop_words)
        ngram_range = None if ngrams is None else _validate_ngram_range(ngrams)
        folded_stop_words: frozenset[str] = frozenset()
        if stop_words is not None:
            folded_stop_words = _fold_words(to_texts(stop_words, "stop_words"))
        return cls(
            ngrams=ngram_range,
            stemmer=language if stem else None,
            stop_words=folded_stop_words,
            common_words=_get_common_words(language if ngrams is None else None),
        )

    def tokenize_texts(self, texts: list[str]) -> Tokens:
        """Return the words of `texts`, or the n-grams of their stemmed and filtered words."""
        if not (self.ngrams and (self.stemmer or self.stop_words)):
            return tokenize_texts(texts, self.ngrams)
        words = tokenize_texts(texts, split_unspaced=False)
        unique_word_terms = np.array(self.map_words_to_terms(words.unique_tokens), object)
        terms = unique_word_terms[words.token_ids].tolist()
        spans = itertools.pairwise(words.offsets.tolist())
        folded_texts = [" ".join(terms[start:stop]) for start, stop in spans]
        return tokenize_texts(folded_texts, self.ngrams, is_folded=True)

    def extract_terms(self, unique_tokens: list[str]) -> tuple[list[str], Array]:
        """Return the unique terms, and each token's term index (-1 for a stop word)."""
        if self.ngrams or not (self.stemmer or self.stop_words):
            return unique_tokens, np.arange(len(unique_tokens), dtype=np.int32)
        return deduplicate_tokens(self.map_words_to_terms(unique_tokens))

    def look_up_columns(
        self, tokens: list[str], term_columns: dict[str, int]
    ) -> tuple[Array, list[str]]:
        """Return each token's column (-1 for a stop word), and the terms not in `term_columns`.

        The new terms take consecutive columns, starting at `len(term_columns)`.
        """
        terms = tokens if self.ngrams else self.map_words_to_terms(tokens)
        new_columns = {"": -1}
        columns = [
            term_columns[term]
            if term in term_columns
            else new_columns.setdefault(term, len(term_columns) + len(new_columns) - 1)
            for term in terms
        ]
        return np.fromiter(columns, np.int32, len(columns)), list(new_columns)[1:]

    def compute_term_weights(self, terms: list[str]) -> Array:
        """Return the weight of each of `terms`, before IDF."""
        if not self.common_words:
            return np.ones(len(terms))
        common_mask = np.fromiter(map(self.common_words.__contains__, terms), np.bool_, len(terms))
        return np.where(common_mask, COMMON_WORD_WEIGHT, 1.0)

    def map_words_to_terms(self, words: list[str]) -> list[str]:
        """Return the term of each of `words`, which is the empty string for a stop word."""
        overrides = self._term_overrides
        if not self.stemmer:
            return list(map(overrides.get, words, words))
        # Model numbers are not stemmed.
        words_with_digits = list(filter(_has_digit, itertools.filterfalse(str.isalpha, words)))
        if words_with_digits:
            overrides = {word: word for word in words_with_digits} | overrides
        return list(map(overrides.get, words, stem_words(words, self.stemmer)))

    @functools.cached_property
    def _term_overrides(self) -> dict[str, str]:
        # Common words are not stemmed: the stem of "does" would make "Doe" a common word.
        return {word: word for word in self.common_words} | dict.fromkeys(self.stop_words, "")


def validate_language(language: object) -> str:
    """Return `language` in lowercase. Raises `ParameterError` if it has no stemmer."""
    supported_languages = Stemmer.algorithms()
    if not isinstance(language, str) or language.lower() not in supported_languages:
        raise ParameterError(
            "{language} has no stemmer for {value!r}. Choose from {choices}. For any other "
            "language, such as Chinese or Japanese, omit {language}.",
            value=language,
            choices=", ".join(supported_languages),
        )
    return language.lower()


def get_stop_words(language: str) -> list[str]:
    """Return the common words of `language`. Raises `ParameterError` if it has no list."""
    if language.lower() not in COMMON_WORDS:
        raise ParameterError(
            "{stop_words} has no built-in list for the language {value!r}. Choose from {choices}, "
            "or pass a list of words, such as [{value!r}].",
            value=language,
            choices=", ".join(COMMON_WORDS),
        )
    return COMMON_WORDS[language.lower()].split()


def stem_words(words: list[str], language: str) -> list[str]:
    """Return the Snowball stem of each of `words`, or the word itself if its stem is empty."""
    # A stemmer is not thread-safe, and its cache (size 0 here) does not help with unique words.
    stems = Stemmer.Stemmer(language, 0).stemWords(words)
    if all(stems):
        return stems
    return [stem or word for stem, word in zip(stems, words, strict=True)]


def build_term_index(terms: list[str]) -> dict[str, int]:
    """Return the map from each of `terms` to its index."""
    return dict(zip(terms, range(len(terms)), strict=True))


def apply_sublinear_scaling(counts: Array) -> None:
    """Replace each count above 1 with 1 + ln(count), so that a repeated term does not dominate."""
    repeated_indices = np.flatnonzero(counts > 1)
    counts[repeated_indices] = 1 + np.log(counts[repeated_indices])


def apply_term_weights(matrix: SparseMatrix, term_weights: Array, norm: float = 1.0) -> None:
    """Apply sublinear scaling and `term_weights` to CSR counts, and scale each row to `norm`."""
    apply_sublinear_scaling(matrix.data)
    token_kernels.apply_term_weights(matrix.indptr, matrix.indices, matrix.data, term_weights, norm)


def _fold_words(words: list[str]) -> frozenset[str]:
    return frozenset(tokenize_texts(words, split_unspaced=False).unique_tokens)


@functools.cache
def _get_common_words(language: str | None) -> frozenset[str]:
    # A single letter keeps its full weight: it may be all that distinguishes two vitamins.
    words = _fold_words(COMMON_WORDS.get(language or "", "").split())
    return frozenset(word for word in words if len(word) > 1)


def _validate_ngram_range(ngrams: Any) -> tuple[int, int]:
    sizes = ngrams if isinstance(ngrams, tuple | list) else (ngrams, ngrams)
    are_integers = all(isinstance(size, Integral) and not isinstance(size, bool) for size in sizes)
    if not (are_integers and len(sizes) == 2 and 1 <= sizes[0] <= sizes[1] <= MAX_NGRAM_SIZE):
        raise ParameterError(
            "{ngrams} must be a character count from 1 to {max_size}, such as 3, or a range, such "
            "as (2, 4); got {value!r}.",
            max_size=MAX_NGRAM_SIZE,
            value=ngrams,
        )
    return int(sizes[0]), int(sizes[1])

"""The cosine that unrelated embeddings have by chance, which differs between models."""

import numpy as np

from costheta._typing import Array
from costheta.encoders.base import Encoder
from costheta.tasks.records.records import Records
from costheta.tasks.records.searching import RecordSearcher
from costheta.vectors.formulas import matrix

_SAMPLE_SIZE = 64
_MIN_SAMPLE_SIZE = 4
_MIN_SUFFICIENT_SAMPLE_SIZE = 16
_CHANCE_QUANTILE = 0.4  # below the median, since some pairs of a small input are related
_MAX_CHANCE_COSINE = 0.95
_UNRELATED_TEXTS = [
    "garden hose",
    "quarterly revenue",
    "violin concerto",
    "railway timetable",
    "tomato soup",
    "marathon training",
]


def estimate_chance_cosine(vectors: Array, encoder: Encoder) -> float:
    """Return the typical cosine of two of the distinct dense `vectors`, but at least 0.

    For few vectors, a pretrained text `encoder` embeds unrelated texts instead. Otherwise too few
    vectors give 0.
    """
    sample = vectors[:: len(vectors) // _SAMPLE_SIZE + 1]
    sample = sample[sample.any(axis=1)]
    is_pretrained = encoder.model is not None and encoder.model.source
    if is_pretrained and len(sample) < _MIN_SUFFICIENT_SAMPLE_SIZE:
        sample = encoder.encode_cells(list(_UNRELATED_TEXTS), "alike", None).vectors
    if len(sample) < _MIN_SAMPLE_SIZE:
        return 0.0
    cosines = matrix(sample.astype(np.float64))
    return _summarize_chance_scores(cosines[np.triu_indices(len(sample), 1)])


def estimate_chance_score(searcher: RecordSearcher, records: Records) -> float:
    """Return the typical score of two of `records`, but at least 0, or 0 if they are too few."""
    rows = np.flatnonzero(records.valid_mask)
    rows = rows[:: len(rows) // _SAMPLE_SIZE + 1]
    if len(rows) < _MIN_SUFFICIENT_SAMPLE_SIZE:
        return 0.0
    pairs = np.triu_indices(len(rows), 1)
    return _summarize_chance_scores(searcher.score_pairs(records.take_rows(rows), *pairs))


def _summarize_chance_scores(scores: Array) -> float:
    # Copies are no evidence of what unrelated rows score.
    scores = scores[scores < 1]
    quantile = np.quantile(scores, _CHANCE_QUANTILE) if len(scores) else 0
    return round(float(np.clip(quantile, 0, _MAX_CHANCE_COSINE)), 4)

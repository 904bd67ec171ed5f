"""The test that a pair agrees in more than chance or common values would explain."""

import math

import numpy as np

from costheta._typing import Array
from costheta.tasks.linkage.comparators import (
    MIN_COMPATIBLE_SIMILARITY,
    UNSEEN_RECORD_COUNT,
    Evidence,
)
from costheta.tasks.linkage.distinct_records import DistinctRecords

# How many unrelated records may be expected to agree as well as a pair does. `match` allows more,
# since it also discounts the score of a pair that has competitors.
_MAX_CHANCE_DUPLICATE_COUNT, _MAX_CHANCE_MATCH_COUNT = 0.25, 2
_MIN_SUFFICIENT_EMAIL_SUPPORT = 3

_IDENTIFYING_TYPES = ("name", "email", "phone", "code")
_MIN_IDENTIFYING_SUPPORT = 0.5
_MIN_TEXT_INFORMATION_RATIO = 1.25  # to the most that a single value can have


def has_sufficient_evidence(
    records: DistinctRecords, evidence: Evidence, trusts_copies: bool
) -> Array:
    """Return whether each pair's agreement is rare, and includes a field that identifies.

    With `trusts_copies`, equal records need no rare value.
    """
    types = np.array([field.type for field in records.fields])
    if records.is_strict:
        min_odds = len(records) / _MAX_CHANCE_DUPLICATE_COUNT
    else:
        min_odds = len(records.table_records[1]) / _MAX_CHANCE_MATCH_COUNT
    is_rare = evidence.information.sum(axis=0) >= math.log(max(min_odds, 1))
    # Several records have one e-mail address because they are duplicates, and not by chance.
    is_rare |= (evidence.support[types == "email"] >= _MIN_SUFFICIENT_EMAIL_SUPPORT).any(axis=0)
    if trusts_copies:
        is_equal = ~(evidence.similarity < 1).any(axis=0)
        has_equal_name = (evidence.similarity[types == "name"] == 1).any(axis=0)
        is_complete = ~np.isnan(evidence.similarity).any(axis=0)
        is_rare |= is_equal & (has_equal_name | is_complete)
    if not np.isin(types, _IDENTIFYING_TYPES).any():
        return is_rare
    return is_rare & _has_identifying_agreement(evidence, types, len(records))


def _has_identifying_agreement(evidence: Evidence, types: Array, record_count: int) -> Array:
    support = evidence.support[np.isin(types, _IDENTIFYING_TYPES)].sum(axis=0)
    # Whether a name that partly agrees may also conflict is left to the balance of the fields.
    has_similar_name = (evidence.similarity[types == "name"] >= MIN_COMPATIBLE_SIMILARITY).any(
        axis=0
    )
    max_information = math.log((record_count + 1) / UNSEEN_RECORD_COUNT)
    text_information = evidence.information[types == "text"].sum(axis=0)
    has_rare_texts = text_information >= _MIN_TEXT_INFORMATION_RATIO * max_information
    return (support >= _MIN_IDENTIFYING_SUPPORT) | has_similar_name | has_rare_texts

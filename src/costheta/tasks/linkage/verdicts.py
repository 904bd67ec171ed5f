"""The tests of a pair's evidence that can reject it, however similar its records are.

A similarity cannot tell a misspelled duplicate from a relative. So each field that agrees adds its
support, each that conflicts adds the logarithm of the rate at which duplicates conflict in it, and
their sum, the balance, is the log odds of one entity against two related ones.
"""

import math

import numpy as np

from costheta._typing import Array
from costheta.tasks.linkage.columns import MISSING_ID
from costheta.tasks.linkage.comparators import (
    MIN_COMPATIBLE_SIMILARITY,
    Evidence,
)
from costheta.tasks.linkage.distinct_records import DistinctRecords, Field
from costheta.tasks.linkage.profiling import FieldType, has_header_hint
from costheta.tasks.linkage.sufficiency import has_sufficient_evidence
from costheta.tasks.linkage.text_comparators import NameComparator, TextComparator

# The verdicts on a pair. Those from ACCEPTED up can be matches.
FORBIDDEN, CONFLICTING, INSUFFICIENT, ACCEPTED, REQUIRED = range(5)

# The rates at which two records of one entity conflict, before any are seen. Each penalty exceeds
# the support of a two-word name, and that of a name exceeds any other field's support.
_PRIOR_CONFLICT_RATES: dict[FieldType, float] = {
    "name": 0.002,
    "date": 0.005,
    "code": 0.03,
    "email": 0.05,
    "number": 0.05,
    "amount": 0.05,
}
_PRIOR_ATTRIBUTE_CONFLICT_RATE = 0.05
_MIN_ACCEPTED_BALANCE, _MIN_UNDECIDED_BALANCE = -0.5, -2.0

# Attributes change together, as when someone moves, so their conflicts count once.
_ATTRIBUTE_TYPES = ("address", "phone", "category", "amount")
_MAX_ATTRIBUTE_WORD_COUNT = 3  # on average, of a column of text
_MIN_VARIANT_FRACTION = 0.5
_MIN_FULL_NAME_SUPPORT, _MIN_PERSONAL_SUPPORT = 2, 2.5
_DISTINGUISHING_TYPES = ("name", "date", "number")
_HOUSEHOLD_TYPES = ("address", "phone")  # they cannot outweigh a conflict between two people

PRIOR_PAIR_COUNT = 10  # the weight of a prior in an estimate
_MIN_IDENTIFIED_BALANCE = 2.5  # more than a two-word name alone
_MAX_FITTED_CONFLICT_RATE = 0.7
_MIN_CONFIRMED_PAIR_COUNT = 30
_MIN_MISSPELLING_RATE, _MIN_MISSPELLING_COUNT = 0.02, 3
_MIN_SYSTEMATIC_CONFLICT_COUNT = 5


class VerdictModel:
    """Judges pairs from their `Evidence`, whose arrays have the shape (field, pair)."""

    def __init__(self, records: DistinctRecords, trusts_copies: bool) -> None:
        self._records = records
        self._trusts_copies = trusts_copies
        fields = records.fields
        self._types = np.array([field.type for field in fields])
        self._name_mask = self._types == "name"
        self._person_mask = np.array(list(map(_may_name_people, fields)))
        self._household_mask = np.isin(self._types, _HOUSEHOLD_TYPES)
        self._spelled_mask = np.isin(self._types, ("name", "address", "email"))
        self._tolerance_mask = np.zeros(len(fields), np.bool_)  # the fields with misspellings
        # Transactions recur with the same date or the same amount, so both must be equal.
        self._transaction_mask = np.array(list(map(_may_describe_transactions, fields)))
        self._transaction_mask &= len(set(self._types[self._transaction_mask])) == 2
        # No support outweighs a conflict in these fields.
        self._decisive_mask = self._transaction_mask & records.is_strict
        self._attribute_mask = np.array(list(map(_is_attribute, fields))) & ~self._transaction_mask
        self._conflict_rates = np.array([_PRIOR_CONFLICT_RATES.get(f.type, 1.0) for f in fields])
        if records.is_strict:
            self._conflict_rates[self._attribute_mask] = 1
        self._attribute_conflict_rate = _PRIOR_ATTRIBUTE_CONFLICT_RATE
        self._has_variants = False

    def fit_conflict_rates(self, evidence: Evidence) -> None:
        """Count each field's conflicts among the similar pairs that the other fields identify."""
        terms = self._compute_balance_terms(evidence)
        balances = terms.sum(axis=0)
        other_balances = balances - terms
        other_balances[self._person_mask] -= terms[self._household_mask].sum(axis=0)
        is_counted = (other_balances >= _MIN_IDENTIFIED_BALANCE) & ~np.isnan(evidence.similarity)
        pair_counts = is_counted.sum(axis=1)
        conflict_counts = np.sum(is_counted & evidence.conflict_mask, axis=1)

        # A field that nearly always conflicts is what distinguishes such rows, as with twins.
        is_fitted = conflict_counts <= _MAX_FITTED_CONFLICT_RATE * pair_counts
        if self._records.is_strict:
            is_systematic = ~is_fitted & (conflict_counts >= _MIN_SYSTEMATIC_CONFLICT_COUNT)
            self._decisive_mask |= is_systematic & np.isin(self._types, _DISTINGUISHING_TYPES)
            self._fit_attribute_conflicts(evidence, balances >= _MIN_IDENTIFIED_BALANCE)
        else:  # but two tables may never agree in a price or a date
            is_fitted |= ~self._name_mask
        is_fitted &= ~self._decisive_mask
        self._fit_tolerances(evidence, is_counted, is_fitted)

        is_sampled = self._select_rate_samples(evidence, is_counted)
        conflict_counts = np.sum(is_sampled & self._find_conflicts(evidence), axis=1)
        rates = smooth_mean(conflict_counts, is_sampled.sum(axis=1), self._conflict_rates)
        # Only between two tables can a field prove to be more reliable than its prior.
        may_decrease = ~self._name_mask & (self._conflict_rates < 1) & (not self._records.is_strict)
        is_fitted &= may_decrease | (rates > self._conflict_rates)
        self._conflict_rates = np.where(is_fitted, rates, self._conflict_rates)

    def _select_rate_samples(self, evidence: Evidence, is_counted: Array) -> Array:
        """Return the pairs of `is_counted` whose conflicts are errors, and not differences."""
        # Relatives agree exactly in what they share, so a pair needs a misspelling elsewhere.
        is_varied = self._find_spelling_variations(evidence)
        is_misspelled = is_counted & (is_varied.sum(axis=0) > is_varied)
        if self._records.is_strict:
            return is_misspelled
        # The best match of a title may be its sequel, so equal names are preferred.
        is_confirmed = is_counted & (evidence.similarity[self._name_mask] == 1).any(axis=0)
        is_ample = is_confirmed.sum(axis=1, keepdims=True) >= _MIN_CONFIRMED_PAIR_COUNT
        is_match = np.where(is_ample, is_confirmed, is_counted)
        return np.where(self._name_mask[:, None], is_misspelled, is_match)

    def _fit_tolerances(self, evidence: Evidence, is_counted: Array, is_fitted: Array) -> None:
        """Find the fields in which duplicates often have nearly equal values."""
        is_near = evidence.conflict_mask & (evidence.similarity >= MIN_COMPATIBLE_SIMILARITY)
        near_counts = np.sum(is_counted & is_near, axis=1)
        min_counts = _MIN_MISSPELLING_RATE * is_counted.sum(axis=1) + _MIN_MISSPELLING_COUNT
        is_eligible = is_fitted & ~np.isin(self._types, ("name", "amount"))
        self._tolerance_mask = is_eligible & (near_counts >= min_counts)

    def _fit_attribute_conflicts(self, evidence: Evidence, is_identified: Array) -> None:
        """Estimate how often duplicates differ in an attribute, unless those rows are variants.

        Duplicates vary in their spelling too. The sizes of a product, or the branches of a company,
        repeat their other cells exactly.
        """
        has_conflict = evidence.conflict_mask[self._attribute_mask].any(axis=0)[is_identified]
        is_varied = self._find_spelling_variations(evidence).any(axis=0)
        is_varied |= evidence.conflict_mask[self._name_mask].any(axis=0)
        variant_count = np.count_nonzero(has_conflict & ~is_varied[is_identified])
        self._has_variants = bool(variant_count > _MIN_VARIANT_FRACTION * len(has_conflict))
        if not self._has_variants:
            self._attribute_conflict_rate = smooth_mean(
                has_conflict.sum(), len(has_conflict), _PRIOR_ATTRIBUTE_CONFLICT_RATE
            )

    def _find_spelling_variations(self, evidence: Evidence) -> Array:
        """Return where a name, an address or an e-mail address differs without a conflict."""
        return (evidence.similarity < 1) & ~evidence.conflict_mask & self._spelled_mask[:, None]

    def judge_pairs(self, left: Array, right: Array, evidence: Evidence) -> Array:
        """Return the verdict on records `left[i]` and `right[i]`."""
        records = self._records
        verdicts = np.full(len(left), ACCEPTED, np.int8)
        if len(records.fields) > 1:
            is_sufficient = has_sufficient_evidence(records, evidence, self._trusts_copies)
            verdicts[~is_sufficient] = INSUFFICIENT

        terms = self._compute_balance_terms(evidence)
        balances = terms.sum(axis=0)
        if self._person_mask.any():  # one person may have two e-mail addresses
            has_conflict = (terms[self._types != "email"] < 0).any(axis=0)
            balances -= has_conflict * terms[self._household_mask].sum(axis=0)
        if records.is_strict:
            has_attribute_conflict = evidence.conflict_mask[self._attribute_mask].any(axis=0)
            balances += math.log(self._attribute_conflict_rate) * has_attribute_conflict
            if self._has_variants:
                balances[has_attribute_conflict & ~self._identifies_person(terms)] = -np.inf
            balances[evidence.conflict_mask[self._decisive_mask].any(axis=0)] = -np.inf
        verdicts[balances < _MIN_ACCEPTED_BALANCE] = INSUFFICIENT
        verdicts[balances < _MIN_UNDECIDED_BALANCE] = CONFLICTING

        for ids in records.rules.sufficient:
            verdicts[(ids[left] == ids[right]) & (ids[left] != MISSING_ID)] = REQUIRED
        for ids in records.rules.must_agree:
            is_present = np.minimum(ids[left], ids[right]) != MISSING_ID
            verdicts[is_present & (ids[left] != ids[right])] = FORBIDDEN
        return verdicts

    def _find_conflicts(self, evidence: Evidence) -> Array:
        """Return `evidence.conflict_mask`, without the near values of fields that tolerate them."""
        is_near = evidence.similarity >= MIN_COMPATIBLE_SIMILARITY
        return evidence.conflict_mask & ~(self._tolerance_mask[:, None] & is_near)

    def _compute_balance_terms(self, evidence: Evidence) -> Array:
        """Return each field's support, or the logarithm of its conflict rate if it conflicts."""
        penalties = np.log(self._conflict_rates, dtype=np.float32)[:, None]
        # A conflicting name keeps the support that its comparator leaves to its other words.
        conflict_terms = penalties + self._name_mask[:, None] * evidence.support
        # Many transactions have one date, so it must not outweigh another amount or payee.
        is_doubtful = evidence.conflict_mask[self._transaction_mask].any(axis=0)
        is_doubtful |= self._records.is_strict
        support = evidence.support * ~(self._transaction_mask[:, None] & is_doubtful)
        # Two similar names have similar e-mail addresses, which then confirm nothing.
        has_name_conflict = evidence.conflict_mask[self._name_mask].any(axis=0)
        is_email = self._types == "email"
        support[is_email] *= ~(has_name_conflict & (evidence.similarity[is_email] < 1))
        return np.where(self._find_conflicts(evidence), conflict_terms, support)

    def _identifies_person(self, terms: Array) -> Array:
        """Return whether a pair shares more than the variants of a product or a company do."""
        personal_support = terms[np.isin(self._types, ("email", "date"))].sum(axis=0)
        has_full_name = terms[self._person_mask].sum(axis=0) >= _MIN_FULL_NAME_SUPPORT
        household_support = has_full_name * terms[self._household_mask].sum(axis=0)
        return personal_support + household_support >= _MIN_PERSONAL_SUPPORT


def smooth_mean[Value: (Array, float)](total: Value, count: Value, prior_mean: Value) -> Value:
    """Return `total / count`, as if `PRIOR_PAIR_COUNT` more values had been `prior_mean`."""
    return (total + PRIOR_PAIR_COUNT * prior_mean) / (count + PRIOR_PAIR_COUNT)


def _is_attribute(field: Field) -> bool:
    if field.type == "text" and isinstance(field.comparator, TextComparator):
        return field.comparator.mean_word_count <= _MAX_ATTRIBUTE_WORD_COUNT
    return field.type in _ATTRIBUTE_TYPES


def _may_name_people(field: Field) -> bool:
    return isinstance(field.comparator, NameComparator) and field.comparator.may_name_people


def _may_describe_transactions(field: Field) -> bool:
    is_birth_date = has_header_hint(field.columns.names[0][0], "birth")
    return field.type == "amount" or (field.type == "date" and not is_birth_date)

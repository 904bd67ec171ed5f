"""The pairing of two tables' columns, by header and then by content."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from costheta._typing import Array
from costheta.tables.columns import normalize_column_name
from costheta.tasks.linkage.columns import ColumnValues
from costheta.tasks.linkage.profiling import FieldType

_MIN_CONTENT_SIMILARITY = 0.3
_MAX_PROFILED_LENGTH = 100  # characters of a cell

# Only columns whose types are in one group can be aligned by content.
_TYPE_GROUPS: dict[FieldType, FieldType] = {
    "name": "text",
    "address": "text",
    "category": "text",
    "phone": "code",
    "id": "code",
    "amount": "number",
}


def align_columns(
    columns: tuple[Sequence[ColumnValues], Sequence[ColumnValues]],
    types: tuple[Sequence[FieldType], Sequence[FieldType]],
) -> list[tuple[int, int]]:
    """Return pairs of indices into the left and the right `columns`."""
    left, right = columns
    if not (left and right):
        return []
    header_scores = _compare_headers(left, right)
    pairs = _find_mutual_best_pairs(header_scores * (header_scores >= 1), 1)
    is_compatible = np.equal.outer(
        *([_TYPE_GROUPS.get(type_name, type_name) for type_name in names] for names in types)
    )
    for left_index, right_index in pairs:
        is_compatible[left_index, :] = is_compatible[:, right_index] = False
    if is_compatible.any():
        scores = is_compatible * _compare_contents(left, right) * (1 + header_scores)
        pairs += _find_mutual_best_pairs(scores, _MIN_CONTENT_SIMILARITY)
    # Tables that share no entity may have no content in common, even in their names.
    left_names, right_names = (
        _find_unaligned_names(types[side], {pair[side] for pair in pairs}) for side in (0, 1)
    )
    if len(left_names) == len(right_names) == 1 and not any(
        types[0][left_index] == "name" for left_index, _ in pairs
    ):
        pairs.append((left_names[0], right_names[0]))
    return pairs


def _find_unaligned_names(types: Sequence[FieldType], aligned_indices: set[int]) -> list[int]:
    """Return the unaligned name columns or, if there are none, the next most likely columns."""
    indices = [index for index in range(len(types)) if index not in aligned_indices]
    for name_types in (("name",), ("text",)):
        if name_indices := [index for index in indices if types[index] in name_types]:
            return name_indices
    return (
        [] if aligned_indices else [index for index in indices if types[index] != "id"] or indices
    )


def _compare_headers(left: Sequence[ColumnValues], right: Sequence[ColumnValues]) -> Array:
    """Return 2 for equal headers, 1 for equal normalized ones, or else their trigram cosine."""
    names = np.array([column.name for column in (*left, *right)], object)
    normalized_names = np.array(list(map(normalize_column_name, names)), object)
    cosines = _compute_cosines([_count_trigrams([name]) for name in normalized_names])
    scores = np.where(np.equal.outer(normalized_names, normalized_names), 1, 0.99 * cosines)
    return (scores + np.equal.outer(names, names))[: len(left), len(left) :]


def _compare_contents(left: Sequence[ColumnValues], right: Sequence[ColumnValues]) -> Array:
    """Return the cosine of the trigram distributions of each left and each right column."""
    profiles = [
        _count_trigrams(column.sample_cells().str.head(_MAX_PROFILED_LENGTH).to_list())
        for column in (*left, *right)
    ]
    return _compute_cosines(profiles)[: len(left), len(left) :]


def _count_trigrams(texts: list[str]) -> Counter[str]:
    padded_texts = (f" {text} " for text in texts)
    return Counter(text[i : i + 3] for text in padded_texts for i in range(len(text) - 2))


def _compute_cosines(profiles: list[Counter[str]]) -> Array:
    """Return the Bhattacharyya coefficients: cosines of the square roots of the counts."""
    terms = sorted(set().union(*profiles))
    vectors = np.sqrt([[profile[term] for term in terms] for profile in profiles])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
    return (vectors @ vectors.T).round(9)


def _find_mutual_best_pairs(scores: Array, min_score: float) -> list[tuple[int, int]]:
    """Greedily pair the rows and columns of `scores`, from the highest score down."""
    scores, pairs = scores.astype(float), []
    while scores.size and scores.max() >= min_score:
        row, column = divmod(int(scores.argmax()), scores.shape[1])
        pairs.append((row, column))
        scores[row, :] = scores[:, column] = 0
    return pairs

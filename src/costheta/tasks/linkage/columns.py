"""A column as integer ids of its distinct values, which do not depend on the order of its rows."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.tables.texts import fold_case, to_text_series

MISSING_ID = -1

_PLACEHOLDER_PATTERN = (
    r"^(?:[\p{P}\p{Z}\p{Sm}\s]*|\\n|[(<\[#]?(?:n[./]?a\.?|nan|nat|nil|none|null|unknown|undefined"
    r"|missing|blank|empty|tb[acd]|not (?:available|applicable|known|provided|specified))[)>\]]?"
    r"|0000-00-00.*|#[a-z/0]+[!?])$"
)
_SAMPLE_SIZE = 2000


class ColumnValues(NamedTuple):
    """A column as indices into its distinct values, whose order does not depend on the rows'."""

    name: str
    values: pl.Series
    value_ids: Array  # (row,), with `MISSING_ID` for a missing cell

    def count_values(self) -> Array:
        """Return the number of cells that have each value."""
        return np.bincount(self.value_ids + 1, minlength=len(self.values) + 1)[1:]

    def sample_cells(self) -> pl.Series:
        """Return cells that are evenly spaced in the order of `values`, in lower case."""
        cell_ends = self.count_values().cumsum()
        cell_count = int(cell_ends[-1]) if len(cell_ends) else 0
        positions = np.linspace(0, cell_count, min(cell_count, _SAMPLE_SIZE), endpoint=False)
        return self.values.gather(cell_ends.searchsorted(positions, "right")).str.to_lowercase()

    def to_cells(self) -> pl.Series:
        """Return the value of each row, or null."""
        return self.values.extend_constant(None, 1).gather(self.value_ids % (len(self.values) + 1))

    def map_values(self, new_values: pl.Series) -> "ColumnValues":
        """Return the column with `new_values[i]`, which may be null, for each `values[i]`."""
        if new_values.equals(self.values):
            return self
        mapped = factorize_texts(self.name, new_values)
        return mapped._replace(value_ids=np.append(mapped.value_ids, MISSING_ID)[self.value_ids])


def factorize_texts(name: str, texts: pl.Series) -> ColumnValues:
    """Return the distinct `texts`, in which a null is missing."""
    texts = texts.alias("")
    valid_mask = texts.is_not_null().to_numpy()
    # Sorting hashes is faster than sorting texts. A second hash detects a collision of the first.
    for seed in itertools.count(step=2):
        value_ids, value_rows = factorize_integers(texts.hash(seed).to_numpy(), valid_mask)
        check_hashes = texts.hash(seed + 1).to_numpy()
        if (check_hashes[value_rows][value_ids[valid_mask]] == check_hashes[valid_mask]).all():
            break
    return ColumnValues(name, texts.gather(value_rows), value_ids)


def factorize_integers(keys: Array, valid_mask: Array) -> tuple[Array, Array]:
    """Return each key's rank among the distinct valid keys or `MISSING_ID`, and a row for each."""
    rows = np.flatnonzero(valid_mask)
    keys = keys[rows]
    row_bit_count = len(valid_mask).bit_length()
    if (
        keys.dtype.kind == "i"
        and len(keys)
        and 0 <= keys.min() <= keys.max() < 1 << 63 - row_bit_count
    ):
        # Sorting values is several times faster than sorting indices.
        packed_keys = np.sort(keys.astype(np.int64) << row_bit_count | rows)
        keys, rows = packed_keys >> row_bit_count, packed_keys & (1 << row_bit_count) - 1
    else:
        order = keys.argsort()
        keys, rows = keys[order], rows[order]
    is_first = np.ones(len(keys), np.bool_)
    is_first[1:] = keys[1:] != keys[:-1]
    ranks = np.full(len(valid_mask), MISSING_ID, np.int32)
    ranks[rows] = is_first.cumsum(dtype=np.int32) - 1
    return ranks, rows[is_first]


def factorize_id_rows(id_columns: Sequence[Array], valid_mask: Array) -> tuple[Array, Array]:
    """Return `factorize_integers` for rows of ids, each at least `MISSING_ID`, in lexical order."""
    keys = np.zeros(len(valid_mask), np.int64)
    for ids in id_columns:
        id_count = int(ids.max(initial=0)) + 2
        if (int(keys.max(initial=0)) + 1) * id_count >= 1 << 62:
            keys = factorize_integers(keys, valid_mask)[0].astype(np.int64)
        keys = keys * id_count + (ids + 1)
    return factorize_integers(keys, valid_mask)


def concatenate_columns(columns: Sequence[ColumnValues]) -> ColumnValues:
    """Return the rows of all `columns`, under the name of the first."""
    if len(columns) == 1:
        return columns[0]
    return factorize_texts(columns[0].name, pl.concat(column.to_cells() for column in columns))


def read_column(column: pl.Series, keep_case: bool) -> ColumnValues:
    """Return the texts of `column` without padding. A placeholder such as N/A is missing."""
    texts = to_text_series(column).str.strip_chars()
    folded_texts = fold_case(texts)
    missing_mask = folded_texts.str.contains(_PLACEHOLDER_PATTERN)
    cells = (texts if keep_case else folded_texts).set(missing_mask, None)
    return factorize_texts(column.name, cells)

"""Column lookup by name, and concatenation of result columns with source columns."""

# Reading a table does not import Numba.
__lazy_modules__ = ["costheta.engine.matches"]

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, cast

import polars as pl

from costheta._typing import Array, ColumnSelector
from costheta.engine.matches import Matches

if TYPE_CHECKING:
    import pyarrow as pa


# A reserved column that lists, for each JSON row, the columns for which its object has no key.
ABSENT_KEYS = "__costheta_absent_keys__"


def find_column(frame: pl.DataFrame, name: str) -> str:
    """Return the column of `frame` that matches `name`, ignoring case, spaces and underscores."""
    if name in frame.columns:
        return name
    candidates = find_matching_columns(frame, str(name))
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise ValueError(
            f"The column name {name!r} is ambiguous: it matches {candidates}. Use the exact name."
        )
    original_names = {normalize_column_name(column): column for column in frame.columns}
    suggestions = difflib.get_close_matches(normalize_column_name(str(name)), original_names, n=1)
    hint = f" Did you mean {original_names[suggestions[0]]!r}?" if suggestions else ""
    raise ValueError(f"There is no column {name!r}.{hint} The columns are {frame.columns}.")


def find_matching_columns(frame: pl.DataFrame, name: str) -> list[str]:
    """Return every column of `frame` that equals `name` after normalization."""
    normalized_name = normalize_column_name(name)
    return [column for column in frame.columns if normalize_column_name(column) == normalized_name]


def list_column_names(selector: ColumnSelector | None) -> list[str]:
    """Return the names in `selector`, without any weights."""
    if selector is None:
        return []
    is_collection = isinstance(selector, Iterable) and not isinstance(selector, str)
    return list(selector) if is_collection else [cast(str, selector)]


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_\u200b\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def append_source_columns(
    results: pl.DataFrame, source: pl.DataFrame, source_first: bool = False
) -> pl.DataFrame:
    """Concatenate `results` and `source` horizontally. The columns of `source` keep their names."""
    if not source.width:
        return results
    results = rename_conflicting_columns(results, source.columns)
    return source.hstack(results) if source_first else results.hstack(source)


def rename_conflicting_columns(results: pl.DataFrame, reserved_names: list[str]) -> pl.DataFrame:
    """Prefix each column of `results` with `ct_` until its name is not in `reserved_names`."""
    new_names = {}
    for name in set(results.columns).intersection(reserved_names):
        new_name = name
        while new_name in reserved_names:
            new_name = f"ct_{new_name}"
        new_names[name] = new_name
    return results.rename(new_names) if new_names else results


def convert_arrow_table(table: "pa.Table | pa.RecordBatch") -> pl.DataFrame:
    """Convert `table` column by column, so that no column keeps the others' buffers alive."""
    return pl.DataFrame({name: pl.Series(table.column(name)) for name in table.column_names})


def build_hits_frame(
    matches: Matches,
    query_columns: Mapping[str, Array | pl.Series] | None = None,
    hit_columns: Mapping[str, Array | pl.Series] | None = None,
) -> pl.DataFrame:
    """Return `query_columns` (by default the index `query`), `rank`, `hit_columns` and `score`."""
    if query_columns is None:
        query_columns = {"query": matches.left}
    columns = {**query_columns, "rank": matches.rank, **(hit_columns or {}), "score": matches.score}
    # Polars builds a frame from a list of series faster than from a dict.
    return pl.DataFrame(list(map(pl.Series, columns, columns.values())))

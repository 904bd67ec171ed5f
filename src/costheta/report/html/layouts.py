"""The data model of a side-by-side report, and its construction from each command's result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.encoders.text.analysis import TextAnalyzer
from costheta.tables.columns import append_source_columns, rename_conflicting_columns
from costheta.tasks.collection.collection import Collection
from costheta.tasks.dedupe import DedupeResult
from costheta.tasks.match import MatchResult


class Noun(NamedTuple):
    """What a report calls the rows of one side."""

    singular: str
    plural: str


@dataclass(frozen=True)
class ReportTable:
    """The table on the left or the right of a report."""

    title: str
    frame: pl.DataFrame
    fields: list[
        list[str]
    ]  # the compared columns; field i corresponds to the other table's field i
    contains_images: bool = False
    row_label: str = "Row"  # precedes the row index, which is omitted if the label is empty
    vector_columns: Sequence[str] = ()  # never displayed
    base_directory: Path | None = None  # for image paths; None is the working directory


@dataclass(frozen=True)
class HtmlReport:
    """Rows of a left table, such as queries, each beside its matching rows of a right table."""

    title: str
    left: ReportTable
    right: ReportTable
    pairs: pl.DataFrame  # `left` and `right` row indices, `score`, and details to show with it
    left_noun: Noun
    right_noun: Noun
    min_score: float | None
    analyzer: TextAnalyzer | None  # defines the shared terms to highlight, if any
    notes: list[str]  # what the command itself omitted
    unmatched_indices: Array = field(default_factory=lambda: np.empty(0, np.int64))  # left rows


def build_query_table(
    queries: pl.DataFrame, collection: Collection | None, source_table: pl.DataFrame
) -> ReportTable:
    """Build the left table of a search.

    The first column of `queries` is the query. A single column named `like` contains ids of rows
    of `source_table` instead, whose indexed columns are then displayed.
    """
    contains_images = collection is not None and collection.holds_photos
    if collection is None or queries.columns != ["like"]:
        return ReportTable("Queries", queries, [queries.columns[:1]], contains_images, "Query")
    if collection.id:
        ids = source_table[collection.id]
    else:
        ids = pl.int_range(len(source_table), eager=True)
    row_indices = pl.Series(map(ids.cast(pl.String).index_of, queries["like"]), dtype=pl.Int64)
    column_names = list(collection.on) if collection.holds_text or contains_images else []
    query_rows = pl.DataFrame([source_table[name].gather(row_indices) for name in column_names])
    frame = append_source_columns(queries, query_rows)
    return ReportTable("Queries", frame, [column_names], contains_images, "Query")


def build_search_report(
    source_name: str,
    queries: ReportTable,
    hits: pl.DataFrame,
    source_columns: list[str],
    collection: Collection | None,
    k: int,
    min_score: float | None,
) -> HtmlReport:
    """Build the report of `search`.

    `source_columns` are the columns of `hits` that come from the source table. `collection` is
    None for a file of vectors.
    """
    result_columns = {
        re.sub("^(ct_)+", "", column.name): column
        for column in hits
        if column.name not in source_columns
    }
    pair_columns = {
        "left": result_columns.pop("query"),
        "right": pl.Series(np.arange(len(hits))),
        "score": result_columns.pop("score"),
    }
    for name, column in result_columns.items():
        if not name.startswith("query_"):
            pair_columns[name] = column
    pairs = pl.DataFrame(pair_columns)
    hit_table = ReportTable(
        "Hits",
        pl.DataFrame([hits[name] for name in source_columns]),
        [list(collection.on)] if collection else [],
        queries.contains_images,
        row_label="",
        base_directory=None if collection is None else collection.base_directory,
    )
    k_note = f"Each query has at most {k:,} hits (-k), so other rows may also reach a threshold."
    return HtmlReport(
        title=f"Search of {source_name}",
        left=queries,
        right=hit_table,
        pairs=pairs,
        left_noun=Noun("query", "queries"),
        right_noun=Noun("hit", "hits"),
        min_score=min_score,
        analyzer=None if collection is None else _create_collection_analyzer(collection),
        notes=[k_note, *_build_min_score_notes(min_score)],
        unmatched_indices=_find_unmatched_indices(len(queries.frame), pairs),
    )


def build_match_report(
    result: MatchResult,
    left: ReportTable,
    right: ReportTable,
    k: int,
    one_to_one: bool,
    keep_unmatched: bool,
) -> HtmlReport:
    min_score = result.summary.plan.min_score
    pairs = result.results.rename({"left_row": "left", "right_row": "right"})
    unmatched_indices = _find_unmatched_indices(len(result.summary.inputs[0].dataset), pairs)
    notes = _build_min_score_notes(min_score)
    if one_to_one:
        notes.append(
            "The slider only filters these pairs. A run at another threshold may pair the rows "
            "differently."
        )
    else:
        notes.append(f"Each left row has at most {k:,} matches (-k).")
    if len(unmatched_indices) and not keep_unmatched:
        notes.append(
            f"Left rows with no match are not shown: {len(unmatched_indices):,} (--keep-unmatched)."
        )
    return HtmlReport(
        title=f"{left.title} matched with {right.title}",
        left=left,
        right=right,
        pairs=pairs.rename(lambda name: name.replace("_", " ")),
        left_noun=Noun("left row", "left rows"),
        right_noun=Noun("match", "matches"),
        min_score=min_score,
        analyzer=_create_english_analyzer() if result.summary.text_field_indices else None,
        notes=notes,
        unmatched_indices=unmatched_indices if keep_unmatched else unmatched_indices[:0],
    )


def build_dedupe_report(result: DedupeResult, table: ReportTable, chain: bool) -> HtmlReport:
    min_score = result.summary.plan.min_score
    duplicates = result.results.with_row_index("right").filter(~pl.col("keep"))
    notes = [] if chain else _build_min_score_notes(min_score)
    notes.append(
        "The slider only filters the rows of these groups. A run at another threshold would "
        "regroup them, so its counts may differ."
    )
    if chain:
        notes.append(
            f"Each link of a chain scores at least {min_score:g} (--min-score). The scores "
            "shown are with the kept row, so they may be lower."
        )
    singleton_count = result.results["keep"].sum() - duplicates["group"].drop_nulls().n_unique()
    if singleton_count:
        notes.append(f"Kept rows with no duplicate are not shown: {singleton_count:,}.")

    kept_table = replace(table, title="Kept")
    left_index = pl.col("group")
    field_scores = pl.col("^score_.*$").name.map(lambda name: name.replace("_", " ", 1))
    if "existing_row" in duplicates:
        kept_table = _append_existing_rows(kept_table, result)
        existing_index = pl.col("existing_row").rank("dense") + len(table.frame) - 1
        left_index = pl.coalesce(left_index, existing_index)
        notes.append(
            f"The cells of {result.summary.inputs[1].dataset.name} are not in the result, so they "
            "are not shown. To see them beside the new rows, use match."
        )
    return HtmlReport(
        title=f"Duplicates in {table.title}",
        left=kept_table,
        right=replace(table, title="Duplicates"),
        pairs=duplicates.select(left_index.alias("left"), "right", "score", field_scores),
        left_noun=Noun("group", "groups"),
        right_noun=Noun("duplicate", "duplicates"),
        min_score=min_score,
        analyzer=_create_english_analyzer() if result.summary.text_field_indices else None,
        notes=notes,
    )


def _append_existing_rows(table: ReportTable, result: DedupeResult) -> ReportTable:
    """Append the index and id of each row of the `against` table that has a duplicate."""
    row_indices = pl.DataFrame({"row": np.arange(len(table.frame))})
    new_rows = append_source_columns(row_indices, table.frame)
    existing_rows = result.results.select("^existing_.*$").drop_nulls("existing_row").unique()
    existing_rows = rename_conflicting_columns(existing_rows.sort("existing_row"), new_rows.columns)
    frame = pl.concat([new_rows, existing_rows], how="diagonal")
    column_order = [*existing_rows.columns, *new_rows.columns]
    return replace(table, frame=pl.DataFrame([frame[name] for name in column_order]), row_label="")


def build_cluster_report(
    results: pl.DataFrame, table: ReportTable, analyzer: TextAnalyzer
) -> HtmlReport:
    assignments = results.with_row_index("right").drop_nulls("cluster")
    topics = assignments.group_by("cluster", "label").len("rows").sort("cluster").drop("cluster")
    notes = ["Each score is the cosine with the topic's centroid. The slider reassigns no rows."]
    if unassigned_count := len(results) - len(assignments):
        notes.append(f"Empty rows have no topic and are not shown: {unassigned_count:,}.")
    compared_columns = [name for column_names in table.fields for name in column_names]
    return HtmlReport(
        title=f"Topics in {table.title}",
        left=ReportTable("Topics", topics, [["label"]], row_label="Topic"),
        right=replace(table, title="Rows", fields=[compared_columns]),
        pairs=assignments.select(pl.col("cluster").alias("left"), "right", "score"),
        left_noun=Noun("topic", "topics"),
        right_noun=Noun("row", "rows"),
        min_score=None,
        analyzer=None if table.contains_images else analyzer,
        notes=notes,
    )


def _build_min_score_notes(min_score: float | None) -> list[str]:
    if min_score is None:
        return []
    return [f"Scores below {min_score!r} are omitted. To see them, rerun with a lower --min-score."]


def _find_unmatched_indices(left_row_count: int, pairs: pl.DataFrame) -> Array:
    return np.flatnonzero(np.bincount(pairs["left"].to_numpy(), minlength=left_row_count) == 0)


def _create_collection_analyzer(collection: Collection) -> TextAnalyzer | None:
    settings = collection.info().get("words")
    if not settings:
        return None
    stop_words = frozenset(settings["stop_words"])
    common_words = frozenset(settings["common_words"])
    return TextAnalyzer(None, settings["stemmer"], stop_words, common_words)


def _create_english_analyzer() -> TextAnalyzer:
    return TextAnalyzer.from_options(language="english", stop_words=None)

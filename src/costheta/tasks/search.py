"""A one-off search of any dataset: by its vectors directly, or through a `Collection`."""

__lazy_modules__ = ["costheta.encoders.registry", "costheta.tasks.collection.collection"]

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from costheta._logging import logger
from costheta._typing import Array, ColumnSelector, ModelLike
from costheta.datasets.dataset import Dataset
from costheta.datasets.loading import LoadOptions, load_dataset
from costheta.datasets.selection import (
    find_image_columns,
    guess_columns,
    select_columns,
    select_vector_column,
)
from costheta.distributed.executor import DaskExecutor, Executor
from costheta.distributed.shards import Shards
from costheta.encoders.base import EncoderOptions
from costheta.encoders.registry import create_encoder
from costheta.engine.progress import ProgressCallback
from costheta.errors import Parameter, ParameterError
from costheta.tables.columns import (
    append_source_columns,
    build_hits_frame,
    find_column,
    find_matching_columns,
)
from costheta.tables.filters import FilterEvaluator
from costheta.tables.texts import to_text_list
from costheta.tables.vectors import VectorColumn, drop_embedding_columns, find_vector_columns
from costheta.tasks.collection.collection import Collection
from costheta.validation.checks import OnZero
from costheta.validation.parameters import Metric, is_dot_metric
from costheta.vectors.backends import SearchOptions, create_backend
from costheta.vectors.sharded import resolve_zero_policy

_QUERY_COLUMN_NAMES = ("query", "queries", "query_text", "question", "questions", "text")


class LiteralQuery(NamedTuple):
    """One typed query. Whether it is text, a vector or an image depends on the dataset."""

    text: str
    resembles_vector: bool
    is_image_file: bool
    parse_vector: Callable[[], list[float]]


@dataclass(frozen=True)
class DatasetSearchOptions:
    """The options of the `search` command. Exactly one of the first three is given."""

    query: LiteralQuery | None
    queries: Any  # a source with a query in each row
    like: list[str] | None
    query_column: str | None
    on: Mapping[str, float] | None
    id: str | None
    where: Any
    k: int
    min_score: float | None
    model: ModelLike | None
    kind: str | None
    text_options: Mapping[str, Any]  # those of `language` and `stop_words` that were given
    meaning: float | None
    typos: bool
    explain: bool
    metric: Metric
    on_zero: OnZero
    encoding: str | None
    device: str | None
    executor: Executor | None  # the one that the dataset was loaded with


@dataclass(frozen=True)
class DatasetSearchResult:
    """The hits, and the statistics for a summary."""

    hits: pl.DataFrame
    queries: pl.DataFrame  # a row for each query
    source_columns: list[str]  # the columns of `hits` that come from the dataset
    searched_columns: list[str]
    missing_row_count: int
    allowed_mask: Array | None  # the rows that satisfy `where`
    collection: "Collection | None" = None


def get_searchable_frame(dataset: Dataset) -> pl.DataFrame:
    """Return the columns that filters test. A collection's stored vectors are not read."""
    if dataset.collection is not None:
        return dataset.collection.to_frame(vectors=False)
    return pl.DataFrame() if dataset.is_vector_only else dataset.frame


def run_search(
    dataset: Dataset, options: DatasetSearchOptions, on_progress: ProgressCallback | None
) -> DatasetSearchResult:
    """Implement the `search` command."""
    if not dataset.has_columns and (options.on or options.id or options.where or options.like):
        raise ParameterError(
            "{name} has no columns, so it takes no {on}, {id}, {where} or {like}.",
            name=dataset.name,
        )
    if dataset.is_vector_only and options.like:
        raise ParameterError(
            "{name} has only vectors, so {like} could not identify its hits. Use {queries}.",
            name=dataset.name,
        )
    if dataset.collection is not None:
        _check_stored_options(dataset, options)
    options = replace(options, kind=_resolve_kind(dataset, options))
    queries = None
    if options.queries is not None:
        load_options = LoadOptions(options.encoding, options.kind or "text")
        queries = load_dataset(options.queries, "queries", load_options)
    frame = get_searchable_frame(dataset)
    if options.id is not None:
        options = replace(options, id=find_column(frame, options.id))
    allowed_mask = FilterEvaluator(frame).compute_mask(options.where) if options.where else None
    if _is_vector_search(dataset, queries, options):
        return _search_vectors(dataset, queries, allowed_mask, options, on_progress)
    return _search_collection(dataset, queries, allowed_mask, options, on_progress)


def _check_stored_options(dataset: Dataset, options: DatasetSearchOptions) -> None:
    is_given = {
        "on": bool(options.on),
        **dict.fromkeys(options.text_options, True),
        "on_zero": options.on_zero != "raise",
        "kind": options.kind is not None and options.kind != (dataset.kind or "text"),
    }
    if name := next((name for name in is_given if is_given[name]), None):
        raise ParameterError(
            "{source} keeps the {parameter} that it was indexed with. Omit it, or index it again.",
            source=dataset.name,
            parameter=Parameter(name),
        )


def _resolve_kind(dataset: Dataset, options: DatasetSearchOptions) -> str | None:
    """Return the kind of the searched cells. In a table of text and images, the query decides."""
    if options.kind not in (None, "text") and not dataset.has_columns:
        raise ParameterError(
            "{name} contains only vectors. Omit {argument}.",
            name=dataset.name,
            argument=Parameter("kind", options.kind),
        )
    if kind := options.kind or dataset.kind:
        return kind
    is_image_query = options.query is not None and options.query.is_image_file
    if is_image_query and dataset.collection is None:
        return "image" if find_image_columns(dataset, dataset.frame) else None
    return None


def _is_vector_search(
    dataset: Dataset, queries: Dataset | None, options: DatasetSearchOptions
) -> bool:
    """Return whether to search a vector column. If there is text too, the queries decide."""
    needs_collection = (
        dataset.collection is not None or options.like or options.kind not in (None, "text")
    )
    if isinstance(options.executor, DaskExecutor):
        if needs_collection:
            raise ParameterError("{scheduler} is only for searching vectors in files. Omit it.")
        return True
    if needs_collection:
        return False
    vector_columns = find_vector_columns(dataset.padded_frame)
    if options.on or not vector_columns:
        return any(name in vector_columns for name in options.on or ())
    if options.model is not None and dataset.deferred_columns:
        return True
    if options.model is None and _are_vector_queries(queries, options):
        return True
    return next(iter(select_columns(dataset, None, ["text", "vector"]))) in vector_columns


def _are_vector_queries(queries: Dataset | None, options: DatasetSearchOptions) -> bool:
    if queries is None:
        return options.query is not None and options.query.resembles_vector
    vector_columns = find_vector_columns(queries.padded_frame)
    if options.query_column is None or not queries.has_columns:
        return bool(vector_columns)
    return find_column(queries.schema_frame, options.query_column) in vector_columns


def _search_vectors(
    dataset: Dataset,
    queries: Dataset | None,
    allowed_mask: Array | None,
    options: DatasetSearchOptions,
    on_progress: ProgressCallback | None,
) -> DatasetSearchResult:
    if options.meaning is not None or options.explain:
        raise ParameterError(
            "{parameter} is for a column of text. Omit it.",
            parameter=Parameter("explain" if options.explain else "meaning"),
        )
    column = select_vector_column(dataset, options.on or None)
    corpus = dataset.get_vectors(column)
    query_vectors = _get_query_vectors(queries, column, options, options.model)
    where = allowed_mask
    if corpus.missing_mask is not None:
        where = ~corpus.missing_mask if where is None else where & ~corpus.missing_mask
    as_dot = is_dot_metric(options.metric)
    on_zero = resolve_zero_policy([query_vectors, corpus], "zero" if as_dot else options.on_zero)
    is_sharded = isinstance(corpus.vectors, Shards) or isinstance(options.executor, DaskExecutor)
    matches = create_backend(
        options.executor if is_sharded else None, options.device
    ).search_corpus(
        query_vectors.vectors,
        corpus.vectors,
        SearchOptions(options.k, options.min_score, on_zero, on_progress, None, where, as_dot),
    )
    if query_vectors.missing_mask is not None:
        matches = matches.where(~query_vectors.missing_mask[matches.left])
    hits = build_hits_frame(matches, hit_columns={"row": matches.right})
    frame = pl.DataFrame([cells for cells in get_searchable_frame(dataset) if cells.name != column])
    return DatasetSearchResult(
        hits=append_source_columns(hits, frame[matches.right]) if frame.width else hits,
        queries=_build_query_frame(options.query, query_vectors.vectors.shape[0]),
        source_columns=frame.columns,
        searched_columns=[column] if dataset.has_columns else [],
        missing_row_count=0 if corpus.missing_mask is None else int(corpus.missing_mask.sum()),
        allowed_mask=allowed_mask,
    )


def _search_collection(
    dataset: Dataset,
    queries: Dataset | None,
    allowed_mask: Array | None,
    options: DatasetSearchOptions,
    on_progress: ProgressCallback | None,
) -> DatasetSearchResult:
    if options.metric != "cosine" or options.device not in (None, "cpu"):
        raise ParameterError(
            "{parameter} is for vector queries on a file. Omit it.",
            parameter=Parameter("metric" if options.metric != "cosine" else "device"),
        )
    collection = dataset.collection
    if collection is None:
        if not (options.on or len(dataset)):
            raise ValueError(f"{dataset.name} has no rows to search.")
        collection = Collection(
            dataset,
            on=options.on or None,
            id=options.id,
            kind=options.kind,
            model=options.model,
            on_zero=options.on_zero,
            progress=on_progress,
            **options.text_options,
        )
    if options.id not in (None, collection.id):
        raise ParameterError(
            "The ids of {name} are not in {value!r}. Omit {id}.",
            name=dataset.name,
            value=options.id,
        )
    hits, query_frame = _query_collection(collection, queries, allowed_mask, options, on_progress)
    frame = get_searchable_frame(dataset)
    source_columns = drop_embedding_columns(frame).columns
    hidden_columns = {*frame.columns, *dataset.deferred_columns, *collection.on} - {*source_columns}
    return DatasetSearchResult(
        hits=hits.drop(hidden_columns),
        queries=query_frame,
        source_columns=source_columns,
        searched_columns=list(collection.on),
        missing_row_count=collection.blank_rows,
        allowed_mask=allowed_mask,
        collection=collection,
    )


def _query_collection(
    collection: "Collection",
    queries: Dataset | None,
    allowed_mask: Array | None,
    options: DatasetSearchOptions,
    on_progress: ProgressCallback | None,
) -> tuple[Any, pl.DataFrame]:
    """Return the hits, and a row for each query."""
    arguments: dict[str, Any] = {
        "k": options.k,
        "min_score": options.min_score,
        "where": allowed_mask,
        "meaning": options.meaning,
        "explain": options.explain,
        "progress": on_progress,
    }
    if options.like:
        ids = [row_id.strip() for row_id in options.like]
        return collection.similar(ids, **arguments), pl.DataFrame({"like": ids})
    if "vectors" in collection.info():
        vectors, _, missing_mask = _get_query_vectors(queries, next(iter(collection.on)), options)
        if missing_mask is not None:  # any non-zero placeholder will do, as its hits are dropped
            vectors = np.where(missing_mask[:, None], 1, vectors)
        hits: Any = collection.search(vectors, **arguments)
        if missing_mask is not None:
            hits = hits.filter(~missing_mask[hits.to_series(0)])
        return hits, _build_query_frame(options.query, vectors.shape[0])
    arguments["typos"] = options.typos
    if queries is None:
        assert options.query is not None
        return collection.search(options.query.text, **arguments), _build_query_frame(options.query)
    query_frame = _read_query_texts(queries, options.query_column, list(collection.on))
    cells = query_frame["query_text"].to_list()
    if collection.holds_photos:
        cells = queries.locate_images(cells)
        if "query_path" not in query_frame:
            query_frame = query_frame.rename({"query_text": "query_path"})
    return _insert_query_columns(collection.search(cells, **arguments), query_frame), query_frame


def _get_query_vectors(
    queries: Dataset | None,
    corpus_column: str,
    options: DatasetSearchOptions,
    model: ModelLike | None = None,
) -> VectorColumn:
    """Return the queries as vectors. With `model`, they are texts for it to embed."""
    if model is not None:
        if queries is None:
            texts = [options.query.text if options.query else ""]
        else:
            texts = _read_query_texts(queries, options.query_column, [])["query_text"].to_list()
        embedded = create_encoder("text", EncoderOptions(model)).encode_cells(texts, "query", None)
        missing_mask = None if embedded.valid_mask.all() else ~embedded.valid_mask
        return VectorColumn(embedded.vectors, "queries", missing_mask)
    if queries is None:
        assert options.query is not None
        return VectorColumn(np.array([options.query.parse_vector()]), "queries")
    on: ColumnSelector | None = options.query_column
    if on is None:  # of several vector columns, the one that is named like the corpus's
        vector_columns = find_vector_columns(queries.padded_frame)
        same_names = find_matching_columns(queries.schema_frame, corpus_column)
        on = [name for name in same_names if name in vector_columns] or None
    return queries.get_vectors(select_vector_column(queries, on, "query_column"))


def _read_query_texts(
    queries: Dataset, query_column: str | None, corpus_columns: list[str]
) -> pl.DataFrame:
    """Return the queries as `query_text`, then their other columns with the same prefix."""
    if not queries.has_columns:
        raise ValueError(f"{queries.name} contains vectors, but the search needs texts or images.")
    frame = drop_embedding_columns(queries.frame)
    column = _select_query_column(queries, frame, query_column, corpus_columns)
    columns = {"query_text": pl.Series(to_text_list(frame[column]), dtype=pl.String)}
    for cells in frame:
        if cells.name != column:
            name = "query_" + cells.name.removeprefix("query_")
            while name in columns:
                name = f"query_{name}"
            columns[name] = cells
    return pl.DataFrame(columns)


def _select_query_column(
    queries: Dataset, frame: pl.DataFrame, query_column: str | None, corpus_columns: list[str]
) -> str:
    if query_column is not None:
        return find_column(frame, query_column)
    if queries.kind is not None and queries.default_columns is not None:
        declared_columns = list(select_columns(queries, None, ["text"]))
        if len(declared_columns) == 1:
            return declared_columns[0]
    name_groups = [*([name] for name in _QUERY_COLUMN_NAMES), corpus_columns]
    if len(columns := guess_columns(frame, name_groups)) == 1:
        return columns[0]
    if frame.width != 1:
        raise ParameterError(
            "{name} has the columns {columns}. Pass the one with the queries as {query_column}, "
            "or put one query on each line of a .txt file.",
            name=queries.name,
            columns=frame.columns,
        )
    logger.info("Took %r for the header of %s.", frame.columns[0], queries.name)
    return frame.columns[0]


def _build_query_frame(query: LiteralQuery | None, query_count: int = 1) -> pl.DataFrame:
    """Return the typed query, or else a null for each vector of a file."""
    text = query and query.text.encode(errors="backslashreplace").decode()
    return pl.repeat(text, query_count, dtype=pl.String, eager=True).to_frame("query_text")


def _insert_query_columns(hits: Any, queries: pl.DataFrame) -> pl.DataFrame:
    """Return `hits` with the columns of `queries` after its first, which is the query's index."""
    query_indices, *other_columns = hits.get_columns()
    query_columns = append_source_columns(queries[query_indices], hits).get_columns()
    return pl.DataFrame([query_indices, *query_columns[: queries.width], *other_columns])

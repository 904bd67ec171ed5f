"""The command `search`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import costheta
from costheta.cli import parsing
from costheta.cli.options import (
    DeviceOption,
    EncodingOption,
    ExplainOption,
    IdOption,
    KindOption,
    LanguageOption,
    ModelOption,
    OnOption,
    OnZeroOption,
    OutputOption,
    SchedulerOption,
    SourceArgument,
    StopWordsOption,
    ThreadsOption,
    create_cluster_executor,
)
from costheta.cli.output import check_paths, format_explanations, write_result

if TYPE_CHECKING:
    from costheta.report.html.layouts import HtmlReport
    from costheta.tasks.search import LiteralQuery


def search(
    context: typer.Context,
    source: SourceArgument,
    query: Annotated[
        str | None, typer.Argument(metavar="[QUERY]", help="A text, an image, or a vector: 1,0.25.")
    ] = None,
    queries: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A file with a query in each row, or a directory."),
    ] = None,
    like: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Use the row with this id as the query.")
    ] = None,
    on: OnOption = None,
    id: IdOption = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION", help='Only rows that meet it: kind=a,b or "price<50" or year=1..5.'
        ),
    ] = None,
    k: Annotated[
        int, typer.Option("-k", metavar="N", help="The maximum number of hits for a query.")
    ] = 10,
    min_score: Annotated[
        float | None, typer.Option(metavar="S", help="The lowest score of a hit.")
    ] = None,
    model: ModelOption = None,
    meaning: Annotated[
        float | None,
        typer.Option(metavar="WEIGHT", help="The model's weight in a text's score. [default: 0.5]"),
    ] = None,
    kind: KindOption = None,
    language: LanguageOption = "english",
    stop_words: StopWordsOption = None,
    typos: Annotated[bool, typer.Option(help="Match an unknown word to the nearest.")] = True,
    explain: ExplainOption = False,
    metric: Annotated[
        Literal["cosine", "dot"], typer.Option(help="Use dot if the vectors' norms are meaningful.")
    ] = "cosine",
    on_zero: OnZeroOption = "raise",
    query_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of --queries to use.")
    ] = None,
    encoding: EncodingOption = None,
    output: OutputOption = None,
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Find the rows most similar to each query.

    \b
    Examples:
      costheta search catalogue.csv "wireless headphones" -k 3
      costheta search catalogue.csv boots --on title=2,description --where "price<150"
      costheta search catalogue.csv --id sku --like 02001
      costheta search notes/ --queries questions.txt -o hits.xlsx
      costheta search corpus.npy 1,0.1,0.25
      costheta search catalogue.csv "keeps tea hot" --model sentence-transformers/all-MiniLM-L6-v2
      costheta search photos/ beach.jpg
    """
    if [query, queries, like].count(None) != 2:
        raise ValueError("Pass exactly one of a query, --queries FILE and --like ID.")
    check_paths(output, [source, queries])

    from costheta.datasets.loading import LoadOptions, load_dataset
    from costheta.distributed.executor import Executor
    from costheta.io.formats import check_writable_columns
    from costheta.report.summaries import summarize_search
    from costheta.report.terminal import show_progress_bar
    from costheta.storage.store import is_saved_directory
    from costheta.tables.vectors import find_vector_columns
    from costheta.tasks.search import DatasetSearchOptions, get_searchable_frame, run_search

    literal_query = None if query is None else _parse_query(query)
    executor = create_cluster_executor(context, scheduler)
    if executor is None and not source.is_file():  # shards are searched without loading them
        executor = Executor()
    opened_source: Any = source
    if is_saved_directory(source):
        opened_source = costheta.Collection.open(source, model=model)
    listing_kind = kind or _infer_listing_kind(source, literal_query)
    dataset = load_dataset(
        opened_source, str(source), LoadOptions(encoding, listing_kind, executor)
    )
    frame = get_searchable_frame(dataset)
    check_writable_columns(frame.drop(find_vector_columns(frame)), output)
    text_options: dict[str, Any] = {}
    if language != "english":
        text_options["language"] = parsing.parse_language(language)
    if stop_words is not None:
        text_options["stop_words"] = parsing.parse_stop_words(stop_words)
    options = DatasetSearchOptions(
        query=literal_query,
        queries=queries,
        like=like,
        query_column=query_column,
        on=parsing.parse_dataset_columns(on, dataset),
        id=id,
        where=parsing.parse_where(where, frame) if where and dataset.has_columns else where,
        k=k,
        min_score=min_score,
        model=model,
        kind=kind,
        text_options=text_options,
        meaning=meaning,
        typos=typos,
        explain=explain,
        metric=metric,
        on_zero=on_zero,
        encoding=encoding,
        device=device,
        executor=executor,
    )
    with costheta.limit_threads(threads), show_progress_bar("Searching") as on_progress:
        result = run_search(dataset, options, on_progress)
    hits = format_explanations(result.hits, output) if explain else result.hits

    def build_report() -> "HtmlReport":
        from costheta.report.html.layouts import build_query_table, build_search_report

        collection, source_columns = result.collection, result.source_columns
        query_table = build_query_table(result.queries, collection, frame)
        return build_search_report(
            dataset.name, query_table, hits, source_columns, collection, k, min_score
        )

    summary_lines = summarize_search(result, len(dataset))
    write_result(hits, result.source_columns, output, summary_lines, build_report)


def _parse_query(text: str) -> "LiteralQuery":
    from costheta.tasks.search import LiteralQuery

    return LiteralQuery(
        text,
        resembles_vector=parsing.is_vector_literal(text, min_dimension_count=2),
        is_image_file=os.path.isfile(text) and parsing.is_image_path(text),  # noqa: PTH113
        parse_vector=lambda: parsing.parse_vector(text),
    )


def _infer_listing_kind(source: Path, query: "LiteralQuery | None") -> str | None:
    """Return whether to list a directory's images or its documents, if the query shows it."""
    if query is None or not source.is_dir():
        return None
    if query.is_image_file:
        return "image"
    return None if parsing.is_image_path(query.text) else "text"

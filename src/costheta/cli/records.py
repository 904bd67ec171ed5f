"""The commands `match`, `dedupe` and `cluster`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import costheta
from costheta.cli.options import (
    DeviceOption,
    EncodingOption,
    ExplainOption,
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
from costheta.cli.parsing import (
    parse_column_types,
    parse_dataset_columns,
    parse_language,
    parse_stop_words,
)

if TYPE_CHECKING:
    import polars as pl

    from costheta.datasets.dataset import Dataset
    from costheta.report.html.layouts import HtmlReport, ReportTable
    from costheta.tasks.linkage.options import LinkageOptions, Scoring
    from costheta.tasks.records.encoding import ComparisonOptions
    from costheta.tasks.records.task_inputs import TaskInput

BlockOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMNS", help="Compare only rows that are equal in these columns."),
]
SameNumbersOption = Annotated[
    bool, typer.Option("--same-numbers", help="Compare only texts that contain the same numbers.")
]
TypesOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=TYPE", help="Replace a type of the plan, such as ref=code."),
]
WeightsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=W", help="Replace a weight of the plan. 0 ignores the column."),
]
MustAgreeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMNS", help="Never pair rows that differ in these columns."),
]
SufficientOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMNS", help="Pair rows that are equal in any of these columns."),
]
ScoringOption = Annotated[
    Literal["auto", "cosine"],
    typer.Option(help="With cosine, average the columns' cosines and use a fixed threshold."),
]


def match(
    context: typer.Context,
    left: Annotated[Path, typer.Argument(metavar="LEFT", help="The rows to find matches for.")],
    right: Annotated[Path, typer.Argument(metavar="RIGHT", help="The rows to search.")],
    on: OnOption = None,
    right_on: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMNS", help="RIGHT's columns, if their names differ."),
    ] = None,
    k: Annotated[
        int, typer.Option("-k", metavar="N", help="The maximum number of matches for a row.")
    ] = 1,
    min_score: Annotated[
        float | None, typer.Option(metavar="S", help="The lowest score of a match [estimated].")
    ] = None,
    one_to_one: Annotated[
        bool, typer.Option("--one-to-one", help="Use each row once, for the best total score.")
    ] = False,
    block: BlockOption = None,
    right_block: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMNS", help="RIGHT's blocking columns, if their names differ."),
    ] = None,
    same_numbers: SameNumbersOption = False,
    keep_unmatched: Annotated[
        bool, typer.Option("--keep-unmatched", help="Include LEFT's rows that have no match.")
    ] = False,
    explain: ExplainOption = False,
    types: TypesOption = None,
    weights: WeightsOption = None,
    must_agree: MustAgreeOption = None,
    sufficient: SufficientOption = None,
    scoring: ScoringOption = "auto",
    model: ModelOption = None,
    kind: KindOption = None,
    on_zero: OnZeroOption = "raise",
    encoding: EncodingOption = None,
    output: OutputOption = None,
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Find each row's best matches in another table.

    \b
    Examples:
      costheta match customers.csv accounts.xlsx -o matches.xlsx
      costheta match a.csv b.csv --on name=2,address --block zip --one-to-one
    """
    from costheta.encoders.base import EncoderOptions
    from costheta.report.summaries import summarize_match
    from costheta.report.terminal import show_progress_bar
    from costheta.tasks.match import MatchOptions, run_match
    from costheta.tasks.records.encoding import ComparisonOptions

    executor = create_cluster_executor(context, scheduler)
    encoder_options = EncoderOptions(model, on_zero)
    comparison = ComparisonOptions(encoder_options, kind, same_numbers, device, executor)
    left_dataset, right_dataset = _load_datasets([left, right], encoding, comparison, output)
    options = MatchOptions(
        comparison,
        _parse_linkage_options(left_dataset, scoring, types, weights, must_agree, sufficient),
        on=parse_dataset_columns(on, left_dataset),
        right_on=parse_dataset_columns(right_on, right_dataset, "--right-on"),
        block=parse_dataset_columns(block, left_dataset, "--block"),
        right_block=parse_dataset_columns(right_block, right_dataset, "--right-block"),
        k=k,
        min_score=min_score,
        one_to_one=one_to_one,
        explain=explain,
    )
    with costheta.limit_threads(threads), show_progress_bar("Matching") as on_progress:
        result = run_match(left_dataset, right_dataset, options, on_progress)
    if explain:
        result = replace(result, results=format_explanations(result.results, output))

    def build_report() -> "HtmlReport":
        from costheta.report.html.layouts import build_match_report

        left_table, right_table = (
            _build_report_table(task_input, result.summary.kind)
            for task_input in result.summary.inputs
        )
        return build_match_report(result, left_table, right_table, k, one_to_one, keep_unmatched)

    inputs_by_prefix = dict(zip(("left_", "right_"), result.summary.inputs, strict=True))
    table = result.to_table(keep_unmatched)
    _write_records(table, inputs_by_prefix, output, summarize_match(result), build_report)


def dedupe(
    context: typer.Context,
    source: SourceArgument,
    on: OnOption = None,
    min_score: Annotated[
        float | None,
        typer.Option(metavar="S", help="The lowest score of a duplicate [estimated]."),
    ] = None,
    keep: Annotated[
        str | None,
        typer.Option(
            metavar="RULE", help="first, last, complete, longest, max:COLUMN or min:COLUMN."
        ),
    ] = None,
    kept_only: Annotated[
        bool, typer.Option("--kept-only", help="Omit the duplicates from the result.")
    ] = False,
    chain: Annotated[
        bool, typer.Option("--chain", help="Group the rows that a chain of duplicates connects.")
    ] = False,
    block: BlockOption = None,
    same_numbers: SameNumbersOption = False,
    against: Annotated[
        Path | None,
        typer.Option(metavar="EXISTING", help="Keep no row that this table or collection has."),
    ] = None,
    against_on: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMNS", help="EXISTING's columns, if their names differ."),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each duplicate's score in each column.")
    ] = False,
    types: TypesOption = None,
    weights: WeightsOption = None,
    must_agree: MustAgreeOption = None,
    sufficient: SufficientOption = None,
    scoring: ScoringOption = "auto",
    model: ModelOption = None,
    kind: KindOption = None,
    on_zero: OnZeroOption = "raise",
    encoding: EncodingOption = None,
    output: OutputOption = None,
    device: DeviceOption = None,
    scheduler: SchedulerOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Group near-duplicate rows or images, and mark the one to keep. No file is changed.

    \b
    Examples:
      costheta dedupe customers.csv -o groups.xlsx
      costheta dedupe customers.csv --must-agree birth_date --sufficient email
      costheta dedupe new.csv --on name --against customers.csv --kept-only
      costheta dedupe corpus.npy --min-score 0.95
      costheta dedupe photos/
    """
    from costheta.encoders.base import EncoderOptions
    from costheta.report.summaries import summarize_dedupe
    from costheta.report.terminal import show_progress_bar
    from costheta.tasks.dedupe import DedupeOptions, run_dedupe
    from costheta.tasks.records.encoding import ComparisonOptions

    executor = create_cluster_executor(context, scheduler)
    encoder_options = EncoderOptions(model, on_zero)
    comparison = ComparisonOptions(encoder_options, kind, same_numbers, device, executor)
    paths = [source] if against is None else [source, against]
    datasets = _load_datasets(paths, encoding, comparison, output)
    dataset, existing = datasets[0], None if against is None else datasets[1]
    options = DedupeOptions(
        comparison,
        _parse_linkage_options(dataset, scoring, types, weights, must_agree, sufficient),
        on=parse_dataset_columns(on, dataset),
        against_on=parse_dataset_columns(against_on, datasets[-1], "--against-on"),
        block=parse_dataset_columns(block, dataset, "--block"),
        min_score=min_score,
        keep=keep,
        chain=chain,
        explain=explain,
    )
    with costheta.limit_threads(threads), show_progress_bar("Grouping") as on_progress:
        result = run_dedupe(dataset, existing, options, on_progress)
        summary_lines = summarize_dedupe(result)

    def build_report() -> "HtmlReport":
        from costheta.report.html.layouts import build_dedupe_report

        return build_dedupe_report(
            result, _build_report_table(result.summary.inputs[0], result.summary.kind), chain
        )

    table, report_builder = result.to_table(kept_only), None if kept_only else build_report
    _write_records(table, {"": result.summary.inputs[0]}, output, summary_lines, report_builder)


def cluster(
    source: SourceArgument,
    on: OnOption = None,
    k: Annotated[
        int | None, typer.Option("-k", metavar="N", help="The number of topics, if you know it.")
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The same seed gives the same topics.")
    ] = 0,
    label_on: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMNS", help="The columns whose words form the labels."),
    ] = None,
    language: LanguageOption = "english",
    stop_words: StopWordsOption = None,
    model: ModelOption = None,
    kind: KindOption = None,
    on_zero: OnZeroOption = "raise",
    encoding: EncodingOption = None,
    output: OutputOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Group related documents, vectors or images into labelled topics.

    \b
    Examples:
      costheta cluster articles.csv --on title,body -o topics.xlsx
      costheta cluster embeddings.parquet -k 50 --label-on title
    """
    from costheta.encoders.base import EncoderOptions
    from costheta.encoders.text.analysis import TextAnalyzer
    from costheta.report.summaries import summarize_cluster
    from costheta.report.terminal import show_progress_bar
    from costheta.tasks.cluster import ClusterOptions, run_cluster
    from costheta.tasks.records.encoding import ComparisonOptions

    comparison = ComparisonOptions(EncoderOptions(model, on_zero), kind)
    (dataset,) = _load_datasets([source], encoding, comparison, output)
    analyzer = TextAnalyzer.from_options(
        language=parse_language(language), stop_words=parse_stop_words(stop_words)
    )
    options = ClusterOptions(
        comparison,
        analyzer,
        on=parse_dataset_columns(on, dataset),
        k=k,
        seed=seed,
        label_on=parse_dataset_columns(label_on, dataset),
    )
    with costheta.limit_threads(threads), show_progress_bar("Clustering") as on_progress:
        result = run_cluster(dataset, options, on_progress)

    def build_report() -> "HtmlReport":
        from costheta.report.html.layouts import build_cluster_report

        report_table = _build_report_table(result.task_input, result.kind)
        return build_cluster_report(result.results, report_table, analyzer)

    summary_lines = summarize_cluster(result, k, has_model=model is not None)
    _write_records(result.to_table(), {"": result.task_input}, output, summary_lines, build_report)


def _parse_linkage_options(
    dataset: "Dataset",
    scoring: "Scoring",
    types: list[str] | None,
    weights: list[str] | None,
    must_agree: list[str] | None,
    sufficient: list[str] | None,
) -> "LinkageOptions":
    from costheta.tasks.linkage.options import LinkageOptions

    return LinkageOptions(
        scoring,
        parse_column_types(types),
        parse_dataset_columns(weights, dataset, "--weights"),
        parse_dataset_columns(must_agree, dataset, "--must-agree"),
        parse_dataset_columns(sufficient, dataset, "--sufficient"),
    )


def _load_datasets(
    paths: list[Path], encoding: str | None, comparison: "ComparisonOptions", output: Path | None
) -> "list[Dataset]":
    """Load `paths`, and check that their columns can be written to `output`."""
    from costheta.datasets.loading import LoadOptions, load_dataset
    from costheta.io.formats import check_writable_columns
    from costheta.tables.vectors import find_vector_columns

    check_paths(output, paths)
    options = LoadOptions(encoding, comparison.kind, comparison.executor)
    datasets = [load_dataset(path, str(path), options) for path in paths]
    for dataset in datasets:
        check_writable_columns(dataset.frame.drop(find_vector_columns(dataset.frame)), output)
    return datasets


def _write_records(
    table: "pl.DataFrame",
    inputs_by_prefix: "dict[str, TaskInput]",
    output: Path | None,
    summary_lines: list[str],
    build_report: "Callable[[], HtmlReport] | None",
) -> None:
    """Write a result that has each input's columns under its prefix."""
    from costheta.io.formats import supports_vectors

    if not supports_vectors(output):
        hidden_columns = {
            prefix + name
            for prefix, task_input in inputs_by_prefix.items()
            for name in _get_hidden_columns(task_input)
        }
        table = table[[name for name in table.columns if name not in hidden_columns]]
    # On a narrow terminal, the compared columns are the last to be omitted.
    sort_keys = [
        (name not in task_input.columns, index, prefix + name)
        for prefix, task_input in inputs_by_prefix.items()
        for index, name in enumerate(task_input.dataset.frame.columns)
    ]
    source_columns = [name for *_, name in sorted(sort_keys) if name in table.columns]
    write_result(table, source_columns, output, summary_lines, build_report)


def _build_report_table(task_input: "TaskInput", kind: str) -> "ReportTable":
    from costheta.report.html.layouts import ReportTable

    dataset = task_input.dataset
    if not dataset.has_columns:
        return ReportTable(dataset.name, dataset.frame.select([]), [])
    contains_images = kind == "image" and not task_input.contains_vectors(0)
    base_directory = None
    if contains_images:
        base_directory = dataset.find_image_base_directory(task_input.get_texts(0))
    return ReportTable(
        dataset.name,
        dataset.frame,
        task_input.fields,
        contains_images,
        vector_columns=_get_hidden_columns(task_input),
        base_directory=base_directory,
    )


def _get_hidden_columns(task_input: "TaskInput") -> list[str]:
    """Return the embeddings and the compared vectors, which would make a grid unreadable."""
    from costheta.tables.vectors import find_embedding_columns, find_vector_columns

    frame = task_input.dataset.frame
    compared_columns = [name for name in find_vector_columns(frame) if name in task_input.columns]
    return find_embedding_columns(frame) + compared_columns

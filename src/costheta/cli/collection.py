"""The commands that build, change and describe a saved collection."""

from pathlib import Path
from typing import Annotated, Any

import typer

import costheta
from costheta.cli import parsing
from costheta.cli.options import (
    EncodingOption,
    IdOption,
    KindOption,
    LanguageOption,
    ModelOption,
    OnOption,
    OnZeroOption,
    SourceArgument,
    StopWordsOption,
    ThreadsOption,
    is_option_given,
)
from costheta.cli.output import print_diagnostic

CollectionArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="The directory of a saved collection.")
]


def index(
    context: typer.Context,
    source: SourceArgument,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="A new or empty directory.")
    ],
    on: OnOption = None,
    id: IdOption = None,
    model: ModelOption = None,
    kind: KindOption = None,
    language: LanguageOption = "english",
    stop_words: StopWordsOption = None,
    on_zero: OnZeroOption = "raise",
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the collection that DIR contains.")
    ] = False,
    encoding: EncodingOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Save a table or images as a collection that opens quickly and accepts changes.

    If SOURCE is a saved collection, the copy has its settings, except for the options given.

    \b
    Examples:
      costheta index catalogue.csv -o shop --on title=2,description --id sku
      costheta search shop "wireless headphones"
      costheta index photos/ -o album --model facebook/dinov2-small
    """
    from costheta.report.summaries import describe_missing_rows, format_count
    from costheta.report.terminal import show_progress_bar
    from costheta.tasks.collection.collection import load_source, run_index

    dataset = load_source(source, encoding, kind)
    all_options: dict[str, Any] = {
        "on": parsing.parse_column_weights(on, dataset.schema_frame) if on else None,
        "kind": kind,
        "model": model,
        "language": parsing.parse_language(language),
        "stop_words": parsing.parse_stop_words(stop_words),
        "on_zero": on_zero,
    }
    options = {name: value for name, value in all_options.items() if is_option_given(context, name)}
    options["id"] = id or dataset.id_column
    with costheta.limit_threads(threads), show_progress_bar("Embedding") as on_progress:
        snapshot = run_index(output, dataset, options, replace, on_progress)[0].snapshot
    settings = snapshot.settings
    summary = (
        f"Saved {format_count(snapshot.live_row_count, 'row')} in {output}, on "
        f"{', '.join(settings.on)}."
    )
    summary += describe_missing_rows(snapshot.missing_row_count, settings.kind == "image")
    if settings.id is None:
        summary += " Without --id, rows cannot be replaced or removed."
    print_diagnostic(summary)


def add(
    directory: CollectionArgument,
    source: SourceArgument,
    model: ModelOption = None,
    encoding: EncodingOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Add rows or images to a collection, replacing those with the same ids.

    A replaced row keeps its cells in the columns that SOURCE lacks.
    """
    from costheta.report.summaries import format_count
    from costheta.report.terminal import show_progress_bar

    with costheta.limit_threads(threads), show_progress_bar("Embedding") as on_progress:
        collection = costheta.Collection.open(directory, model=model)
        counts = collection.upsert(source, encoding=encoding, progress=on_progress)
    print_diagnostic(
        f"Added {format_count(counts.added, 'row')} and replaced {counts.replaced:,}. "
        f"{directory} has {format_count(len(collection), 'row')}."
    )


def remove(
    directory: CollectionArgument,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="The ids.")] = None,
    ids_file: Annotated[
        Path | None,
        typer.Option("--ids", metavar="FILE", help="A table with the id column, or a .txt of ids."),
    ] = None,
    missing_ok: Annotated[
        bool, typer.Option("--missing-ok", help="Ignore ids that no row has.")
    ] = False,
    encoding: EncodingOption = None,
) -> None:
    """Remove rows from a collection, by id."""
    if not (ids or ids_file):
        raise ValueError("Pass the ids to remove, or --ids FILE.")
    from costheta.report.summaries import format_count

    collection = costheta.Collection.open(directory)
    # `main` puts a space before a negative number.
    row_ids = [row_id.strip() if row_id.startswith(" -") else row_id for row_id in ids or []]
    if ids_file is not None and collection.id is not None:
        row_ids += _read_ids(ids_file, collection.id, encoding)
    removed_count = collection.delete(row_ids, missing_ok=missing_ok)
    print_diagnostic(
        f"Removed {format_count(removed_count, 'row')}. "
        f"{directory} has {format_count(len(collection), 'row')}."
    )


def _read_ids(path: Path, id_column: str, encoding: str | None) -> list[str]:
    from costheta.datasets.loading import LoadOptions, load_dataset
    from costheta.tables.columns import find_column, find_matching_columns
    from costheta.tables.texts import to_text_list

    dataset = load_dataset(path, str(path), LoadOptions(encoding))
    if not dataset.has_columns:
        raise ValueError(f"{path} has no columns. Pass a table with the column {id_column!r}.")
    frame = dataset.frame
    if frame.columns == ["text"]:  # plain lines, of which the first may be a header
        lines = frame["text"].str.strip_chars()
        has_header = len(lines) and find_matching_columns(
            frame.rename({"text": lines[0]}), id_column
        )
        ids = lines[1:] if has_header else lines
    else:
        ids = frame[find_column(frame, id_column)]
    return list(filter(None, to_text_list(ids)))


def compact(directory: CollectionArgument, threads: ThreadsOption = None) -> None:
    """Erase a collection's removed rows from the disk, and merge its segments."""
    from costheta.report.summaries import format_count

    collection = costheta.Collection.open(directory)
    with costheta.limit_threads(threads):
        collection.compact()
    size = format_count(collection.info()["bytes"], "byte")
    print_diagnostic(f"{directory} has {format_count(len(collection), 'row')} in {size}.")


def info(
    directory: CollectionArgument,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every file against its checksum.")
    ] = False,
) -> None:
    """Describe a saved collection or recommender."""
    from costheta.report.terminal import escape_control_characters
    from costheta.storage.store import read_saved_kind

    if read_saved_kind(directory) == "recommender":
        properties = costheta.Recommender.open(directory).info()  # opening verifies every file
    else:
        properties = _describe_collection(directory, verify)
    for name, value in properties.items():
        print(escape_control_characters(f"{name.replace('_', ' ')}: {value}"))
    if verify:
        print_diagnostic("Every file matches its checksum.")


def _describe_collection(directory: Path, verify: bool) -> dict[str, Any]:
    collection = costheta.Collection.open(directory)
    if verify:
        collection.verify()
    metadata = collection.info()
    properties = {
        "rows": metadata["rows"],
        "on": ",".join(f"{name}={weight:g}" for name, weight in metadata["on"].items()),
        "id": metadata["id"] or "(none)",
        "columns": ", ".join(f"{name} ({dtype})" for name, dtype in metadata["columns"].items()),
    }
    if analyzer := metadata.get("words"):
        properties["stemmer"] = analyzer["stemmer"] or "(none)"
        properties["stop words"] = ", ".join(analyzer["stop_words"]) or "(none)"
    if model := metadata.get("model"):
        properties["model"], properties["width"] = model["name"], model["width"]
    if vectors := metadata.get("vectors"):
        properties["width"] = ", ".join(map(str, vectors["widths"].values()))
    storage_keys = "segments", "deleted_rows", "bytes", "format"
    return properties | {key: metadata[key] for key in storage_keys}

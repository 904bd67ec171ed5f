"""The command `recommend`."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import costheta
from costheta._logging import logger
from costheta.cli.options import EncodingOption, OutputOption, ThreadsOption
from costheta.cli.output import check_paths, print_diagnostic, write_result
from costheta.cli.parsing import parse_where
from costheta.errors import Parameter, ParameterError

if TYPE_CHECKING:
    import polars as pl

OptionalIds = list[str] | None

# The options that each mode accepts.
_OPTIONS_BY_MODE = {
    "for": ("where", "explain", "predict", "popular"),
    "basket": ("where", "explain"),
    "like": ("where",),
    "all-items": ("where",),
}


def _create_column_option(help_text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=help_text)


def recommend(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SOURCE",
            help="A table of ratings, play counts or events, or a saved recommender's directory.",
        ),
    ],
    for_: Annotated[
        OptionalIds, typer.Option("--for", metavar="USER", help="Recommend only for these users.")
    ] = None,
    basket: Annotated[
        OptionalIds, typer.Option(metavar="ITEMS", help="Recommend for a new user who likes these.")
    ] = None,
    like: Annotated[
        OptionalIds, typer.Option(metavar="ITEM", help="Find the items most similar to these.")
    ] = None,
    like_user: Annotated[
        OptionalIds, typer.Option(metavar="USER", help="Find the users most similar to these.")
    ] = None,
    all_items: Annotated[
        bool, typer.Option("--all-items", help="Find the items most similar to every item.")
    ] = False,
    evaluate: Annotated[
        bool, typer.Option("--evaluate", help="Evaluate the settings on held-out rows.")
    ] = False,
    k: Annotated[
        int, typer.Option("-k", metavar="N", help="The maximum number of results for each.")
    ] = 10,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help='Only items that meet it: kind=a,b or "price<50".'),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add the items that contribute most to each.")
    ] = False,
    predict: Annotated[bool, typer.Option("--predict", help="Add the predicted rating.")] = False,
    popular: Annotated[
        bool, typer.Option("--popular", help="Fall back on popular items for users with none.")
    ] = False,
    user: Annotated[str | None, _create_column_option("The user ids, if not inferred.")] = None,
    item: Annotated[str | None, _create_column_option("The item ids, if not inferred.")] = None,
    rating: Annotated[
        str | None, _create_column_option("The ratings or counts, if not inferred, or none.")
    ] = None,
    time: Annotated[
        str | None, _create_column_option("The times, which order repeated ratings.")
    ] = None,
    scale: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="counts, ratings, or a scale's limits, as in 1..5."),
    ] = None,
    items: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table with a row for each item.")
    ] = None,
    item_id: Annotated[
        str | None, _create_column_option("The ids in --items, if not inferred.")
    ] = None,
    method: Annotated[
        Literal["item", "user"] | None,
        typer.Option(help="Use similar items (the default) or similar users."),
    ] = None,
    weighting: Annotated[
        Literal["liking", "centred", "plain"] | None,
        typer.Option(help="Preferences (the default), mean-centred ratings, or plain values."),
    ] = None,
    neighbors: Annotated[
        int | None, typer.Option(metavar="N", help="The neighborhood size. [default: 30]")
    ] = None,
    shrinkage: Annotated[
        float | None,
        typer.Option(metavar="N", help="The rating count that halves a similarity. [default: 20]"),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the recommender in a new directory.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the recommender that DIR contains.")
    ] = False,
    encoding: EncodingOption = None,
    output: OutputOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Recommend items from a table of ratings, play counts or events.

    \b
    Examples:
      costheta recommend ratings.csv --items movies.csv --for 42 --explain
      costheta recommend ratings.csv --items movies.csv --like 2571
      costheta recommend orders.csv --user customer --item sku --basket 02001,03002
      costheta recommend plays.parquet -o for-everyone.parquet
      costheta recommend ratings.csv --evaluate --neighbors 50
    """
    modes = {
        "for": for_,
        "basket": basket,
        "like": like,
        "like-user": like_user,
        "all-items": all_items,
        "evaluate": evaluate,
    }
    mode_options = {"where": where, "explain": explain, "predict": predict, "popular": popular}
    mode = _select_mode(modes, mode_options)
    check_paths(output, [source, items])

    from costheta.report.summaries import describe_recommender, format_count
    from costheta.report.terminal import show_progress_bar

    fit_options = {
        "user": user,
        "item": item,
        "rating": rating,
        "time": time,
        "scale": _parse_scale(scale),
        "items": items,
        "item_id": item_id,
        "method": method,
        "weighting": weighting,
        "neighbors": neighbors,
        "shrinkage": shrinkage,
    }
    fit_options = {name: value for name, value in fit_options.items() if value is not None}
    with costheta.limit_threads(threads), warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", UserWarning)
        recommender = _open_or_fit(source, encoding, fit_options)
        description = describe_recommender(recommender.info())
        if save is not None:
            recommender.save(save, replace=replace)
            if not (mode or output):
                print_diagnostic(f"Saved in {save}: {description}")
                return
        item_frame: Any = recommender.items
        item_filter = parse_where(where, item_frame) if where else None
        user_ids = _parse_ids(for_ or like_user, recommender.user_ids)
        item_ids = _parse_ids(like or basket, recommender.item_ids)
        table: Any
        with show_progress_bar("Recommending") as on_progress:
            if mode == "evaluate":
                table = recommender.evaluate(k=k, progress=on_progress)
            elif mode == "like-user":
                table = recommender.similar_users(user_ids, k, progress=on_progress)
            elif mode in ("like", "all-items"):
                table = recommender.similar_items(
                    item_ids, k, where=item_filter, progress=on_progress
                )
            elif mode == "basket":
                table = recommender.for_items(item_ids or [], k, where=item_filter, explain=explain)
            else:
                table = recommender.recommend(
                    user_ids,
                    k,
                    where=item_filter,
                    explain=explain,
                    predict=predict,
                    popular=popular,
                    progress=on_progress,
                )
    for warning in caught_warnings:
        logger.warning(*getattr(warning.message, "args", ())[:1])

    if mode == "evaluate":
        outcome = f"Evaluated the top {k} on a fifth of"
    elif mode in (None, "for"):
        requested_count = len(set(user_ids or ())) or len(recommender.user_ids)
        users = format_count(requested_count, "user")
        if (served_count := table[:, 0].n_unique()) < requested_count:
            users = f"{served_count:,} of {users}"
        outcome = f"{format_count(len(table), 'item')} for {users}, from"
    else:
        outcome = f"{format_count(len(table), 'result')} from"
    item_columns = set(item_frame.columns) - {"item"}
    optional_columns = [
        name for name in table.columns if name in item_columns or name.startswith("because")
    ]
    write_result(table, optional_columns, output, [f"{outcome} {description}"])


def _select_mode(modes: dict[str, Any], options: dict[str, Any]) -> str | None:
    """Return the one mode that is set, if any, after checking that it accepts `options`."""
    selected_modes = [name for name, value in modes.items() if value]
    if len(selected_modes) > 1:
        raise ValueError(f"Pass only one of --{selected_modes[0]} and --{selected_modes[1]}.")
    if not selected_modes:
        return None
    (mode,) = selected_modes
    for name, value in options.items():
        if value and name not in _OPTIONS_BY_MODE.get(mode, ()):
            raise ValueError(f"--{name} cannot be combined with --{mode}. Omit it.")
    return mode


def _open_or_fit(
    source: Path, encoding: str | None, options: dict[str, Any]
) -> "costheta.Recommender":
    from costheta.datasets.loading import LoadOptions, load_dataset
    from costheta.report.terminal import show_progress_bar
    from costheta.storage.store import is_saved_directory, read_saved_kind
    from costheta.tables.columns import find_matching_columns

    if is_saved_directory(source) and read_saved_kind(source) == "recommender":
        if options:
            raise ParameterError(
                "{source} keeps the {parameter} that it was saved with. Omit it, or fit the table "
                "again.",
                source=source,
                parameter=Parameter(next(iter(options))),
            )
        return costheta.Recommender.open(source)
    dataset: Any = load_dataset(source, str(source), LoadOptions(encoding))
    is_none = options.get("rating", "").lower() == "none"
    if is_none and not find_matching_columns(dataset.frame, "none"):
        options = options | {"rating": False}
    with show_progress_bar("Fitting") as on_progress:
        return costheta.Recommender(dataset, encoding=encoding, progress=on_progress, **options)


def _parse_scale(text: str | None) -> str | tuple[float, float] | None:
    if text is None or text in ("counts", "ratings"):
        return text
    number_pattern = r"\s*(-?\d+(?:\.\d+)?)\s*"
    match = re.fullmatch(rf"{number_pattern}(?:\.\.|,|-|to){number_pattern}", text)
    if not match or float(match[1]) >= float(match[2]):
        raise ValueError(f"--scale is {text!r}. Pass counts, ratings, or two limits, as in 1..5.")
    return float(match[1]), float(match[2])


def _parse_ids(options: list[str] | None, stored_ids: "pl.Series") -> list[str] | None:
    """Split each option at its commas, unless it is an id as a whole."""
    from costheta.tasks.recommend.ids import normalize_ids

    if not options:
        return None
    texts = [option.strip() for option in options]
    id_texts = normalize_ids(stored_ids) if any("," in text for text in texts) else ()
    id_lists = ([text] if text in id_texts else text.split(",") for text in texts)
    return [item.strip() for items in id_lists for item in items if item.strip()] or texts

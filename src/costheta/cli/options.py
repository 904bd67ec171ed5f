"""The arguments and options that several commands share."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from costheta._optional import import_optional

if TYPE_CHECKING:
    from costheta.distributed.executor import Executor

_SCHEDULER_TIMEOUT_SECONDS = 10

SourceArgument = Annotated[
    Path,
    typer.Argument(
        metavar="SOURCE",
        help="A table (CSV, Excel, JSON, Parquet...), a .npy file, a directory, or - for stdin.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Search vectors on this GPU, such as cuda or cuda:1."),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The encoding of text files. By default it is detected."),
]
ExplainOption = Annotated[
    bool, typer.Option("--explain", help="Add a column with each word's contribution to the score.")
]
IdOption = Annotated[
    str | None, typer.Option("--id", metavar="COLUMN", help="The column that identifies the rows.")
]
KindOption = Annotated[
    str | None,
    typer.Option(metavar="text|image", help="Whether the cells are text or the paths of images."),
]
LanguageOption = Annotated[
    str, typer.Option(metavar="NAME", help="The language of the stemmer, or none.")
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="An embedding model: a name on the Hugging Face hub, or a directory."
    ),
]
OnOption = Annotated[
    list[str] | None,
    typer.Option("--on", metavar="COLUMNS", help="The columns to use, as in title=2,description."),
]
OnZeroOption = Annotated[
    Literal["raise", "skip", "zero"],
    typer.Option(help="Whether an all-zero vector is an error, matches nothing, or scores 0."),
]
OutputOption = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--output",
        metavar="FILE",
        help="Write .csv, .tsv, .json, .jsonl, .parquet, .xlsx or .html.",
    ),
]
SchedulerOption = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on this Dask cluster, as in tcp://127.0.0.1:8786."),
]
StopWordsOption = Annotated[
    str | None,
    typer.Option(
        metavar="WORDS", help="Ignore these words (and,the), or a language's common ones."
    ),
]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Use at most N threads.")
]


def connect_to_scheduler(context: typer.Context, address: str | None) -> object:
    """Return a Dask client that closes when the command ends, or `None` without an `address`."""
    if address is None:
        return None
    distributed = import_optional("distributed", "dask")
    try:
        client = distributed.Client(
            address, set_as_default=False, timeout=_SCHEDULER_TIMEOUT_SECONDS
        )
    except (OSError, ValueError):
        raise OSError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, or omit "
            "--scheduler."
        ) from None
    return context.with_resource(contextlib.closing(client))


def create_cluster_executor(context: typer.Context, address: str | None) -> "Executor | None":
    """Return an executor for the cluster at `address`, or `None` without one."""
    from costheta.distributed.executor import create_executor

    return None if address is None else create_executor(connect_to_scheduler(context, address))


def is_option_given(context: typer.Context, parameter_name: str) -> bool:
    """Return whether the option is on the command line, even with its default value."""
    parameter_source = context.get_parameter_source(parameter_name)
    return parameter_source is not None and parameter_source.name == "COMMANDLINE"

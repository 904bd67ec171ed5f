"""The `costheta` command. Each subcommand imports the library when it runs, so help is fast."""

import atexit
import errno
import functools
import gc
import logging
import os
import re
import sys
from typing import Annotated, Any

import typer

import costheta
from costheta._logging import logger
from costheta.cli import (
    calibrate,
    collection,
    compare,
    identify,
    locate,
    pairs,
    recommend,
    records,
    search,
)
from costheta.cli.output import print_diagnostic
from costheta.errors import (
    Message,
    Parameter,
    TooLargeError,
    format_python_parameter,
    render_message,
)

_MAX_DISPLAYED_MESSAGE_COUNT = 5
_NEGATIVE_VECTOR = re.compile(r"-(\.?\d|inf|nan)([-+\d.,; eE]|inf|nan)*")
_ERROR_STATUS = 2
# Functions that messages recommend, and their equivalents here.
_COMMANDS_BY_FUNCTION = {"write_pairs": "`costheta pairs`"}

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    compare.compare,
    search.search,
    records.match,
    records.dedupe,
    pairs.pairs,
    records.cluster,
    calibrate.calibrate,
    identify.identify,
    locate.locate,
    recommend.recommend,
    collection.index,
    collection.add,
    collection.remove,
    collection.compact,
    collection.info,
):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"costheta {costheta.__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Exact cosine similarity at the speed of approximate search."""


@functools.cache
def get_option_names() -> dict[str, str]:
    """Return the command-line option of each parameter name that any subcommand has."""
    group: Any = typer.main.get_command(app)
    options = (
        max(parameter.opts, key=len)
        for subcommand in group.commands.values()
        for parameter in subcommand.params
    )
    return {name.lstrip("-").replace("-", "_"): name for name in options if name.startswith("-")}


def format_option(parameter: Parameter) -> str:
    """Return `parameter` in command-line syntax, such as `--min-score` or `--on-zero skip`."""
    option = get_option_names().get(parameter.name) or _COMMANDS_BY_FUNCTION.get(parameter.name)
    if option is None:
        return format_python_parameter(parameter)
    if parameter.value is ... or parameter.value is True:
        return option
    is_disabled = parameter.value is None or parameter.value is False
    return f"{option} {'none' if is_disabled else parameter.value}"


class _BufferingHandler(logging.Handler):
    """Collects the library's log records, to be printed after the result."""

    def __init__(self) -> None:
        super().__init__()
        self._messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        is_template = isinstance(record.msg, Message) and not record.args
        message = record.msg if is_template else record.getMessage()
        self._messages.append(render_message(message, format_option))

    def get_displayed_messages(self) -> list[str]:
        messages = self._messages[:_MAX_DISPLAYED_MESSAGE_COUNT]
        if omitted_count := len(self._messages) - len(messages):
            messages.append(f"And {omitted_count:,} more such notes.")
        return messages


def _skip_final_garbage_collection() -> None:
    """Save a fifth of a short command's time, except with extras that would then report leaks."""
    if sys.modules.keys().isdisjoint(("torch", "triton", "matplotlib", "cv2", "distributed")):
        gc.freeze()


def _is_closed_pipe(error: Exception) -> bool:
    """Return whether the reader of stdout has exited. Windows reports that as `EINVAL`."""
    if not isinstance(error, OSError) or error.filename is not None:
        return False
    return error.errno == (errno.EINVAL if sys.platform == "win32" else errno.EPIPE)


def main() -> None:
    """Run the command line, and exit with its status."""
    atexit.register(_skip_final_garbage_collection)
    # Polars would otherwise panic on a Parquet column with a time zone such as +05:30.
    os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")
    handler = _BufferingHandler()
    logger.setLevel(logging.INFO)
    logger.handlers = [handler]
    # A leading space keeps a vector such as -3,0 from being parsed as an option.
    arguments = [f" {word}" if _NEGATIVE_VECTOR.fullmatch(word) else word for word in sys.argv[1:]]
    try:
        status = app(arguments or ["--help"], prog_name="costheta", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        reason = error.format_message().rstrip(".")
        remedy = "Put quotes around a text" if "extra argument" in reason else "See --help"
        error_message = f"{reason}. {remedy}."
    except (ValueError, TypeError, OSError, ImportError, TooLargeError) as error:
        if _is_closed_pipe(error):
            # The interpreter flushes stdout again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        error_message = render_message(error, format_option)
    except MemoryError:
        error_message = "There is not enough memory. Request fewer results, or split the input."
    else:
        for message in handler.get_displayed_messages():
            print_diagnostic(message)
        sys.exit(status)
    print_diagnostic(" ".join(["Error:", error_message, *handler.get_displayed_messages()]))
    sys.exit(_ERROR_STATUS)

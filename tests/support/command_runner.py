"""Run the `costheta` command in the test's own process, and check its result."""

import io
import re
import sys
from typing import NamedTuple

import polars as pl
import pytest

from costheta import cli


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def create_command_runner(monkeypatch, capsys):
    """Return a function that takes the command's arguments and returns a `CommandResult`."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["costheta", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


def set_stdin(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def parse_result_table(result, *, infer_schema=False):
    """Assert that the command succeeded, and return the CSV on its stdout as a frame."""
    assert result.status == 0, result.stderr
    return pl.read_csv(io.StringIO(result.stdout), infer_schema=infer_schema)


def assert_command_error(result, pattern):
    """Assert status 2, an empty stdout, and one line on stderr that matches the regex `pattern`."""
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1), result
    assert re.search(pattern, result.stderr), result.stderr

import shutil
import sys
import warnings

import pytest

from tests.support.command_runner import create_command_runner
from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Run the test in a temporary directory that contains a copy of `examples`."""
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch")
        warnings.filterwarnings("ignore", "builtin type .* has no __module__")  # from faiss
        yield tmp_path
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def run_command(monkeypatch, capsys):
    return create_command_runner(monkeypatch, capsys)

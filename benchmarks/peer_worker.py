"""The client of the worker process that runs, under an older Python, peers with no 3.15 wheel.

Functions are pickled by name, so their modules must be importable in both environments.
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import peer_server

_DEFAULT_ENVIRONMENT = Path.home() / ".cache" / "costheta-benchmarks" / "peer-venv"
DEFAULT_PYTHON = _DEFAULT_ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

_REQUIREMENTS_PATH = Path(__file__).with_name("peer-requirements.txt")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class PeerWorkerError(RuntimeError):
    """The worker process exited before it responded."""


class PeerWorker:
    def __init__(self, process: subprocess.Popen):
        self._process = process
        self.versions: dict[str, str | None] = {}

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, evaluated in the worker process."""
        try:
            peer_server.write_message(self._process.stdin, (function, arguments))
            return peer_server.read_message(self._process.stdout)
        except (BrokenPipeError, EOFError):
            raise PeerWorkerError(
                f"The peer worker exited with status {self._process.wait()} "
                f"during {function.__name__}."
            ) from None

    def create_run(self, prepare_run: Callable[..., Any], *arguments: Any) -> "RemoteRun":
        """Return a run that times the callable returned by `prepare_run(*arguments)`."""
        return RemoteRun(self, prepare_run, arguments)


@dataclass
class RemoteRun:
    """A run in the worker process. Entering sends its inputs, untimed; exiting frees them."""

    worker: PeerWorker
    prepare_run: Callable[..., Any]
    arguments: tuple

    def __enter__(self) -> Self:
        self.worker.call_function(peer_server.load_run, id(self), self.prepare_run, self.arguments)
        return self

    def __exit__(self, error_type, error, traceback) -> None:
        if error is None:  # otherwise the worker may have exited, or may still be busy
            self.worker.call_function(peer_server.unload_run, id(self))

    def apply_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(run, *arguments)`, evaluated in the worker process."""
        return self.worker.call_function(peer_server.apply_to_run, id(self), function, arguments)


def _format_setup_error(python_path: Path, reason: object) -> str:
    commands = [
        ["python3.13", "-m", "venv", _DEFAULT_ENVIRONMENT],
        [DEFAULT_PYTHON, "-m", "pip", "install", "-r", _REQUIREMENTS_PATH],
    ]
    return (
        f"The selected suites have peers that run under --peer-python={python_path}, "
        f"which is not usable: {reason}\nCreate the default environment with:\n"
        + "\n".join(f"  {shlex.join(map(str, command))}" for command in commands)
    )


def _check_versions(worker: PeerWorker, python_path: Path) -> None:
    """Exit unless the pinned releases are installed: an older peer could inflate a ratio."""
    pinned_versions = dict(re.findall(r"^([\w.-]+)==(\S+)", _REQUIREMENTS_PATH.read_text(), re.M))
    try:
        worker.versions = worker.call_function(peer_server.get_versions, list(pinned_versions))
    except PeerWorkerError as error:
        sys.exit(_format_setup_error(python_path, error))
    if mismatches := [
        f"{name}=={version} (installed: {worker.versions[name]})"
        for name, version in pinned_versions.items()
        if worker.versions[name] != version
    ]:
        sys.exit(_format_setup_error(python_path, f"it lacks {', '.join(mismatches)}."))


@contextlib.contextmanager
def start_worker(python_path: Path, thread_count: int) -> Iterator[PeerWorker]:
    """Start the worker, or exit with the commands that create its environment.

    It inherits `os.environ`, and with it the variables that `--avx2` sets.
    """
    try:
        process = subprocess.Popen(
            [python_path, "-E", peer_server.__file__],  # -E ignores this interpreter's PYTHONPATH
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | dict.fromkeys(_THREAD_VARIABLES, str(thread_count)),
        )
    except OSError as error:
        sys.exit(_format_setup_error(python_path, f"{error.strerror}."))
    try:
        worker = PeerWorker(process)
        _check_versions(worker, python_path)
        yield worker
    finally:
        process.kill()
        process.communicate()

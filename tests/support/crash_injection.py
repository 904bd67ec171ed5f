"""For each line of JSON on stdin, start a writer that kills itself at that step of its commit.

A step is one executed line of the storage modules. Each writer is a fork, or on Windows a new
process. Polars cannot fork after it has started its threads, so the parent does no work itself: it
only preloads the modules and kernels that the surviving writers used.
"""

import importlib
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from numba.core.dispatcher import Dispatcher

from costheta import storage
from costheta.storage import filesystem
from tests.support import saved_samples

CAN_FORK = sys.platform == "linux"
KILL_SIGNAL = getattr(signal, "SIGKILL", signal.SIGTERM)  # Windows terminates on any signal


def run_writer(connection, change, path, on, fatal_step):
    """Apply `change`, and send (step count, step of the rename, modules, kernels)."""
    saved_samples.force_stored_screens(setattr)
    step_count, rename_step = 0, None

    def count_step(frame, event, _):
        nonlocal step_count, rename_step
        code = frame.f_code
        is_storage = code.co_filename.startswith((storage.__path__[0], filesystem.__file__))
        if not is_storage or code.co_name.startswith("<"):
            return None
        step_count += 1
        if code is filesystem.replace_durably.__code__ and event == "call":
            rename_step = step_count
        if step_count == fatal_step:
            os.kill(os.getpid(), KILL_SIGNAL)
        return count_step

    collection = saved_samples.open_collection_for_change(change, Path(path), on)
    sys.settrace(count_step)
    saved_samples.apply_change(change, collection, Path(path))
    sys.settrace(None)
    connection.send((step_count, rename_step, *list_loaded_code()))


def list_loaded_code():
    modules = {name: module for name, module in sys.modules.items() if module is not None}
    kernels = [
        (name, key, value.signatures)
        for name, module in modules.items()
        if name.startswith("costheta.kernels")
        for key, value in vars(module).items()
        if isinstance(value, Dispatcher)
    ]
    return [name for name in modules if name.startswith(("pyarrow", "filelock", "scipy"))], kernels


def preload_code(module_names, kernels):
    for name in module_names:
        importlib.import_module(name)
    for name, key, signatures in kernels:
        for signature in signatures:
            getattr(importlib.import_module(name), key).compile(signature)


def main():
    context = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
    for line in sys.stdin:
        receiver, sender = context.Pipe(duplex=False)
        writer = context.Process(target=run_writer, args=(sender, *json.loads(line)))
        writer.start()
        sender.close()
        try:
            step_count, rename_step, *loaded_code = receiver.recv()
        except EOFError:
            step_count = rename_step = None
        else:
            if CAN_FORK:
                preload_code(*loaded_code)
        writer.join()
        was_killed = abs(writer.exitcode) == KILL_SIGNAL
        print(json.dumps([was_killed, step_count, rename_step]), flush=True)


if __name__ == "__main__":
    main()

"""Time and peak memory of a run. The peer worker imports this too, so it has no dependencies."""

import contextlib
import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Run = Callable[[], Any]

_SAMPLE_SECONDS = 0.05
_THREAD_IDLE_SECONDS = 0.15  # BLAS and OpenMP threads spin-wait after a call returns


class RunProfile(NamedTuple):
    result: Any
    peak_megabytes: str  # of the resident set, or "?" on platforms other than Linux
    seconds: float


def time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    """Return the result of one call to `function`, and its duration in seconds."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start_time


def measure_sample(run: Run, estimated_seconds: float) -> float:
    """Return the mean duration of `run`, over as many calls as fit in `_SAMPLE_SECONDS`."""
    call_count = max(1, int(_SAMPLE_SECONDS / estimated_seconds))
    time.sleep(_THREAD_IDLE_SECONDS)
    if estimated_seconds < _SAMPLE_SECONDS:
        run()
    start_time = time.perf_counter()
    for _ in range(call_count):
        run()
    return (time.perf_counter() - start_time) / call_count


def profile_run(run: Run) -> RunProfile:
    """Call `run` once, and return its result, peak memory growth and duration."""
    gc.collect()
    initial_kilobytes = None
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        initial_kilobytes = read_memory_kilobytes("VmRSS")
    result, seconds = time_call(run)
    if initial_kilobytes is None:
        return RunProfile(result, "?", seconds)
    peak_kilobytes = read_memory_kilobytes("VmHWM") - initial_kilobytes
    return RunProfile(result, f"{peak_kilobytes / 1024:.0f}", seconds)


def profile_process(run: Run) -> RunProfile:
    """Like `profile_run`, but the peak is the whole process's, with its inputs and libraries."""
    profile = profile_run(run)
    if profile.peak_megabytes == "?":
        return profile
    return profile._replace(peak_megabytes=f"{read_memory_kilobytes('VmHWM') / 1024:.0f}")


def read_memory_kilobytes(field_name: str, process_id: int | str = "self") -> int:
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(re.findall(rf"{field_name}:\s*(\d+)", status)[0])

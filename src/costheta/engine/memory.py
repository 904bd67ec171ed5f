"""Raise `TooLargeError` for a result that cannot fit, before the OS kills the process."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from costheta import windows
from costheta.errors import Message, TooLargeError

PAIR_BYTES = 48  # two indices and a score, stored twice during concatenation
_MAX_UNCHECKED_BYTES = 1 << 27

# The limit, usage and statistics files of cgroup v2 and v1.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
]
_STREAMING_REMEDY = Message(
    "Raise {min_score}, lower {k}, or stream them with iter_pairs or write_pairs."
)


def get_available_bytes(root_directory: Path = Path("/")) -> float:
    """Return the bytes that this process can still allocate, within its container's limit."""
    available_bytes: float
    if sys.platform == "win32":
        available_bytes = windows.get_available_commit_bytes()
    else:  # macOS compresses and swaps on demand, so its limit is the physical memory
        available_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        kibibytes = _sum_fields(root_directory / "proc/meminfo", "MemAvailable|SwapFree")
        available_bytes = 1024 * kibibytes
    cgroup_directory = root_directory / "sys/fs/cgroup"
    for file_names in _CGROUP_FILES:
        limit_path, usage_path, statistics_path = (cgroup_directory / name for name in file_names)
        with contextlib.suppress(OSError, ValueError):  # a file is missing, or the limit is "max"
            page_cache_bytes = _sum_fields(statistics_path, "active_file|inactive_file")
            unused_bytes = int(limit_path.read_text()) - int(usage_path.read_text())
            available_bytes = min(available_bytes, unused_bytes + page_cache_bytes)
    return available_bytes


def _sum_fields(path: Path, field_pattern: str) -> int:
    values = re.findall(rf"^(?:{field_pattern}):?\s+(\d+)", path.read_text(), re.MULTILINE)
    return sum(map(int, values))


def check_available_memory(
    byte_count: float, description: str, remedy: str, available_bytes: float | None = None
) -> None:
    """Raise `TooLargeError`, with `description` and `remedy`, if `byte_count` bytes do not fit."""
    if byte_count <= _MAX_UNCHECKED_BYTES:
        return
    if available_bytes is None:
        available_bytes = get_available_bytes()
    if byte_count > available_bytes:
        raise TooLargeError(
            Message(
                "{description} would take {required:,.1f} GB, and {available:,.1f} GB is free. "
                "{remedy}",
                description=description,
                required=byte_count / 1e9,
                available=available_bytes / 1e9,
                remedy=remedy,
            )
        )


def check_matrix_memory(row_count: int, column_count: int, itemsize: int) -> None:
    check_available_memory(
        row_count * column_count * itemsize,
        f"A matrix of {row_count:,} by {column_count:,}",
        "Use search or neighbors for each row's top k, or iter_pairs to stream the pairs above a "
        "threshold.",
    )


class HitMemoryGuard:
    """Counts the hits of a growing result, and raises `TooLargeError` if they will not fit.

    Once the result is large, `iter_count_bounds` is called for lower bounds on its final size.
    """

    def __init__(self, iter_count_bounds: Callable[[], Iterable[float]] = tuple) -> None:
        self._iter_count_bounds = iter_count_bounds
        self._hit_count = 0
        self._min_final_count = 0.0
        self._available_bytes: float | None = None
        self._lock = threading.Lock()

    def record_hits(self, hit_count: int) -> None:
        with self._lock:
            self._hit_count += hit_count
            if self._hit_count * PAIR_BYTES <= _MAX_UNCHECKED_BYTES:
                return
            if self._available_bytes is None:  # the lock keeps other threads from allocating
                allocated_bytes = self._hit_count * PAIR_BYTES / 2
                self._available_bytes = get_available_bytes() + allocated_bytes
                for lower_bound in self._iter_count_bounds():
                    self._min_final_count = max(self._min_final_count, lower_bound)
                    self.check_hit_count(self._min_final_count)
            self.check_hit_count(max(self._hit_count, self._min_final_count))

    def check_hit_count(self, hit_count: float) -> None:
        byte_count = hit_count * PAIR_BYTES
        if byte_count > _MAX_UNCHECKED_BYTES:
            description = f"At least {hit_count:,.0f} hits"
            check_available_memory(
                byte_count, description, _STREAMING_REMEDY, self._available_bytes
            )

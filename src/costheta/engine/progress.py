"""Thread-safe progress reporting."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence

# Receives the completed fraction, from 0 to 1.
ProgressCallback = Callable[[float], object]


class ProgressTracker:
    """Accumulates completed work from any thread, and serializes the calls to `on_progress`."""

    def __init__(self, on_progress: ProgressCallback | None, total_work: float) -> None:
        self._on_progress = on_progress
        self._total_work = max(total_work, 1.0)
        self._completed_work = 0.0
        self._lock = threading.Lock()

    def record_work(self, amount: float) -> None:
        if self._on_progress is not None:
            with self._lock:
                self._completed_work = min(self._completed_work + amount, self._total_work)
                self._on_progress(self._completed_work / self._total_work)

    def mark_complete(self) -> None:
        self.record_work(self._total_work)


def split_progress(
    on_progress: ProgressCallback | None, stage_weights: Sequence[float]
) -> list[ProgressCallback | None]:
    """Return one callback per stage. Each covers a part of [0, 1] proportional to its weight."""
    if on_progress is None:
        return [None] * len(stage_weights)
    total_weight = sum(stage_weights) or 1

    def report_stage_progress(offset: float, weight: float, fraction: float) -> None:
        on_progress((offset + weight * fraction) / total_weight)

    offsets = itertools.accumulate(stage_weights, initial=0)
    return [
        functools.partial(report_stage_progress, offset, weight)
        for offset, weight in zip(offsets, stage_weights, strict=False)
    ]

"""Time costheta and its peers on one workload, check their results and print Markdown tables."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from measurement import Run, measure_sample, profile_run
from peer_worker import RemoteRun

_MAX_ROUNDS = 5
_MIN_ROUNDS = 3
_ROUND_BUDGET_SECONDS = 8.0  # after this time, no round beyond _MIN_ROUNDS starts
_MAX_SLOWDOWN_TO_RESAMPLE = 2.0  # a peer this much slower than the fastest peer has one sample


@dataclass
class Comparison:
    """One workload for costheta and for each peer, with all untimed preparation complete."""

    name: str
    costheta_run: Run
    peer_runs: dict[str, Run | RemoteRun]
    # Takes costheta's result and a peer's. Returns a description of the mismatch, or None.
    find_mismatch: Callable[[Any, Any], str | None]
    call_count: int = 1  # the number of times that each run repeats the workload


def skip_result_check(result: Any, peer_result: Any) -> None:
    """Accept any results, for a peer that defines its result differently."""


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*column_names: str) -> None:
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def format_shape(rows: Any) -> str:
    return f"{rows.shape[0]:,} x {rows.shape[1]:,}"


def print_comparison_header() -> None:
    print_header(
        "Workload", "costheta", "Fastest peer", "Ratio", "Peak MB, costheta / peer", "Other peers"
    )


def run_comparison(comparison: Comparison) -> bool:
    """Print the table row of `comparison`, and return whether every peer's result matches."""
    runs = {"costheta": comparison.costheta_run, **comparison.peer_runs}
    with contextlib.ExitStack() as stack:
        for run in runs.values():
            if isinstance(run, RemoteRun):
                stack.enter_context(run)
        comparison.costheta_run()  # compiles or loads the kernels
        results, peak_megabytes, estimated_seconds = {}, {}, {}
        for name, run in runs.items():
            results[name], peak_megabytes[name], estimated_seconds[name] = _apply_function(
                profile_run, run
            )
        mismatches = {
            name: comparison.find_mismatch(results["costheta"], results[name])
            for name in comparison.peer_runs
        }
        results.clear()
        samples = _collect_samples(comparison, runs, estimated_seconds)

    _print_comparison_row(comparison, samples, peak_megabytes)
    for name, mismatch in mismatches.items():
        if mismatch:
            print(f"MISMATCH with {name}: {mismatch}", flush=True)
    return not any(mismatches.values())


def _apply_function(function: Callable[..., Any], run: Run | RemoteRun, *arguments: Any) -> Any:
    """Call `function(run, *arguments)` in the process of `run`, so that no transfer is timed."""
    if isinstance(run, RemoteRun):
        return run.apply_function(function, *arguments)
    return function(run, *arguments)


def _collect_samples(
    comparison: Comparison, runs: dict[str, Run | RemoteRun], estimated_seconds: dict[str, float]
) -> dict[str, list[float]]:
    """Return the durations of each run, measured in interleaved rounds."""

    def measure_run(name: str) -> float:
        return _apply_function(measure_sample, runs[name], estimated_seconds[name])

    samples = {name: [measure_run(name)] for name in runs}
    fastest_peer_seconds = min(samples[name][0] for name in comparison.peer_runs)
    max_seconds = _MAX_SLOWDOWN_TO_RESAMPLE * fastest_peer_seconds
    resampled_peers = [name for name in comparison.peer_runs if samples[name][0] < max_seconds]
    deadline = time.perf_counter() + _ROUND_BUDGET_SECONDS
    for completed_rounds in range(1, _MAX_ROUNDS):
        if completed_rounds >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name in ["costheta", *resampled_peers]:
            samples[name].append(measure_run(name))
    return samples


def _print_comparison_row(
    comparison: Comparison, samples: dict[str, list[float]], peak_megabytes: dict[str, str]
) -> None:
    seconds = {
        name: statistics.median(durations) / comparison.call_count
        for name, durations in samples.items()
    }
    fastest_peer, *other_peers = sorted(comparison.peer_runs, key=seconds.__getitem__)
    print_row(
        comparison.name,
        format_duration(seconds["costheta"]),
        f"{fastest_peer} {format_duration(seconds[fastest_peer])}",
        f"**{seconds[fastest_peer] / seconds['costheta']:.1f}x**",
        f"{peak_megabytes['costheta']} / {peak_megabytes[fastest_peer]}",
        "; ".join(f"{name} {format_duration(seconds[name])}" for name in other_peers),
    )

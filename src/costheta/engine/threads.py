"""Run tasks on a thread pool, with thread limits, cancellation and `fork` safety.

Kernels release the GIL, so Python threads run them in parallel. Numba's own thread pool would kill
forked children, or abort when two threads call it concurrently. BLAS is limited to one thread
inside these tasks, which already use every core.
"""

import contextlib
import contextvars
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

_THREAD_WAKEUP_NANOSECONDS = 100_000  # the round trip to a sleeping thread
MIN_NANOSECONDS_PER_THREAD = 100_000

# The files that contain the CPU quota and its period, in cgroup v2 and v1.
_CGROUP_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

_thread_limit = contextvars.ContextVar[int | None]("thread_limit", default=None)
# A list that the threads of one `run_tasks` call share. It is nonempty once the call is cancelled.
_cancellation_flag = contextvars.ContextVar[Sequence[bool]]("cancellation_flag", default=())


@contextlib.contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Limit the calls made inside a `with` block to `count` threads.

    The limit applies to the current thread or asyncio task only. It overrides `COSTHETA_THREADS`
    and `OMP_NUM_THREADS`.

    Args:
        count: The maximum number of threads, or `None` to keep the current limit.

    Returns:
        A context manager that restores the previous limit on exit.

    Raises:
        ValueError: If `count` is neither `None` nor an integer of at least 1.

    Examples:
        >>> import costheta as ct
        >>> with ct.limit_threads(2):
        ...     ct.thread_count()
        2
    """
    if count is not None and (not isinstance(count, Integral) or count < 1):
        raise ValueError(
            f"The thread limit count must be an integer of at least 1, or None; got {count!r}."
        )
    token = _thread_limit.set(_thread_limit.get() if count is None else int(count))
    try:
        yield
    finally:
        _thread_limit.reset(token)


def thread_count() -> int:
    """Return the number of threads that a large computation would use now.

    Returns:
        The first of these that is set: the count of `limit_threads`, `COSTHETA_THREADS`,
        `OMP_NUM_THREADS` (capped at the available cores), and the number of cores that the CPU
        affinity and the container's quota allow.

    Raises:
        ValueError: If `COSTHETA_THREADS` is not an integer of at least 1.

    Examples:
        >>> import costheta as ct
        >>> with ct.limit_threads(1):
        ...     ct.thread_count()
        1
    """
    return _thread_limit.get() or _read_environment_limit() or _count_available_cores()


def choose_thread_count(nanoseconds: float) -> int:
    """Return the thread count for a computation that takes `nanoseconds` on one thread."""
    useful_count = int(nanoseconds / MIN_NANOSECONDS_PER_THREAD)
    return min(useful_count, thread_count()) if useful_count > 1 else 1


def _read_environment_limit() -> int | None:
    limit = os.environ.get("COSTHETA_THREADS")
    if not limit:
        openmp_limit = os.environ.get("OMP_NUM_THREADS", "")
        if not openmp_limit.isdecimal():
            return None
        return min(int(openmp_limit), _count_available_cores())
    if not limit.isdecimal() or int(limit) < 1:
        raise ValueError(f"COSTHETA_THREADS is {limit!r}. Set it to an integer of at least 1.")
    return int(limit)


def _count_available_cores() -> int:
    get_affinity = getattr(os, "sched_getaffinity", None)
    core_count = len(get_affinity(0)) if get_affinity else os.cpu_count() or 1
    return min(core_count, _read_cgroup_cpu_quota() or core_count)


@functools.cache
def _read_cgroup_cpu_quota(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int | None:
    for file_names in _CGROUP_QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # a file is missing, or the quota is "max"
            text = " ".join((cgroup_directory / name).read_text() for name in file_names)
            quota, period = map(int, text.split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


class _CancelledError(Exception):
    """Stops a task after another task of the same call has failed or been interrupted."""


def check_cancellation() -> None:
    """Stop the current task if it has been cancelled. Tasks call this between chunks."""
    if _cancellation_flag.get():
        raise _CancelledError


def run_tasks[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], worker_count: int
) -> list[Result]:
    """Return `function(task)` for each task, computed on up to `worker_count` threads.

    Tasks start in order. The calling thread is one of the workers.
    """
    worker_count = min(worker_count, len(tasks))
    if worker_count <= 1:
        return [function(task) for task in tasks]

    results: list[Any] = [None] * len(tasks)
    task_indices = iter(range(len(tasks)))
    cancellation_flag: list[bool] = []

    def run_worker() -> None:
        _cancellation_flag.set(cancellation_flag)
        _thread_limit.set(1)
        try:
            for index in task_indices:
                check_cancellation()
                results[index] = function(tasks[index])
        except _CancelledError:
            pass
        except BaseException:
            cancellation_flag.append(True)
            raise

    futures: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start during interpreter shutdown
            for _ in range(worker_count - 1):
                futures.append(_get_executor().submit(contextvars.Context().run, run_worker))
        contextvars.Context().run(run_worker)
        for future in futures:
            if not future.cancel():
                future.result()
    finally:
        cancellation_flag.append(True)
    return results


def run_interruptibly[Result](function: Callable[[], Result]) -> Result:
    """Run a long native call on another thread, so that Ctrl-C interrupts the wait for it."""
    try:
        future = _get_executor().submit(function)
    except RuntimeError:
        return function()
    return future.result()


def split_by_size(count: int, chunk_size: int) -> list[range]:
    """Split `range(count)` into chunks of `chunk_size`. The last may be shorter."""
    if 0 < count <= chunk_size:
        return [range(count)]
    return [range(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


def split_evenly(indices: range, chunk_count: int) -> list[range]:
    """Split `indices` into at most `chunk_count` chunks of about equal size."""
    chunk_size = max(1, math.ceil(len(indices) / chunk_count))
    return [indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size)]


def split_for_threads(
    indices: range, chunk_count: int, nanoseconds: float, alignment: int = 1
) -> list[range]:
    """Split `indices` at multiples of `alignment` into `chunk_count` possibly empty chunks.

    `nanoseconds` is the cost of all the indices. The calling thread takes the first chunk, which is
    longer by the work that it can do during the wake-up latency of the other threads.
    """
    extra_fraction = min(_THREAD_WAKEUP_NANOSECONDS / max(nanoseconds, 1), 0.5)
    boundaries = [0]
    for i in range(1, chunk_count):
        fraction = extra_fraction + (1 - extra_fraction) * i / chunk_count
        boundaries.append(math.ceil(fraction * len(indices) / alignment) * alignment)
    boundaries.append(len(indices))
    return [indices[start:stop] for start, stop in itertools.pairwise(boundaries)]


@functools.cache
def _get_executor() -> ThreadPoolExecutor:
    # A thread starts only when none is idle, so `max_workers` is only a safety limit.
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="costheta")


class _ProcessBlasLimit:
    """The process-wide BLAS limit. In threadpoolctl, only the thread that set it may restore it."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._is_set = False
        self._is_restoring = False
        self._pin_count = 0

    @contextlib.contextmanager
    def acquire_limit(self, controller: "ThreadpoolController", is_pinned: bool) -> Iterator[None]:
        """Set the limit, unless another thread owns it.

        With `is_pinned`, that owner cannot restore the limit until this block exits.
        """
        limiter = contextlib.ExitStack()
        with self._condition:
            self._condition.wait_for(lambda: not self._is_restoring)
            is_owner = not self._is_set
            if is_owner:
                limiter.enter_context(controller.limit(limits=1))
                self._is_set = True
            elif is_pinned:
                self._pin_count += 1
        try:
            yield
        finally:
            if is_owner:
                self._restore_limit(limiter)
            elif is_pinned:
                with self._condition:
                    self._pin_count -= 1
                    self._condition.notify_all()

    def _restore_limit(self, limiter: contextlib.ExitStack) -> None:
        with self._condition:
            self._is_restoring = True
            try:
                with limiter:
                    self._condition.wait_for(lambda: not self._pin_count)
            finally:
                self._is_set = False
                self._is_restoring = False
                self._condition.notify_all()


class _ThreadBlasState(threading.local):
    is_limited = False


_process_blas_limit = _ProcessBlasLimit()
_thread_blas_state = _ThreadBlasState()


def limit_blas_threads(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that limits BLAS to one thread.

    Enter it around `run_tasks` in the calling thread, and again around each BLAS call. Some BLAS
    libraries have a limit per thread. Others have one per process, which a concurrent call may
    restore before this block exits.
    """
    if enabled and not _thread_blas_state.is_limited:
        return _apply_blas_limit(is_pinned=False)
    return contextlib.nullcontext()


def pin_blas_threads() -> contextlib.AbstractContextManager[None]:
    """Return a BLAS limit that no other thread can restore, so the summation order is fixed.

    Another thread may wait for the block, so it must be short, and must not call this function or
    `limit_blas_threads`.
    """
    return _apply_blas_limit(is_pinned=True)


@contextlib.contextmanager
def _apply_blas_limit(is_pinned: bool) -> Iterator[None]:
    thread_controller, process_controller = _get_blas_controllers()
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread_blas_state, "is_limited", _thread_blas_state.is_limited)
        _thread_blas_state.is_limited = True
        if thread_controller:
            stack.enter_context(thread_controller.limit(limits=1))
        stack.enter_context(_process_blas_limit.acquire_limit(process_controller, is_pinned))
        yield


@functools.cache
def _get_blas_controllers() -> "tuple[ThreadpoolController, ThreadpoolController]":
    """Return controllers of the libraries whose limit is per thread, and per process."""
    from threadpoolctl import ThreadpoolController

    controller = ThreadpoolController().select(user_api="blas")
    per_thread_paths: list[str] = []
    per_process_paths: list[str] = []
    for library in controller.info():
        if library["internal_api"] == "mkl" or library.get("threading_layer") == "openmp":
            per_thread_paths.append(library["filepath"])
        else:
            per_process_paths.append(library["filepath"])
    return (
        controller.select(filepath=per_thread_paths),
        controller.select(filepath=per_process_paths),
    )


def _reset_after_fork() -> None:
    global _process_blas_limit
    _get_executor.cache_clear()
    _process_blas_limit = _ProcessBlasLimit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)

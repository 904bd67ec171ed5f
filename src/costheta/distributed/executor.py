"""Task executors. A job is a loop that submits tasks, and is the same locally and on Dask."""

import contextlib
import ctypes
import functools
import os
import platform
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from costheta._typing import DaskClient
from costheta.engine.progress import ProgressCallback, ProgressTracker
from costheta.engine.threads import limit_blas_threads, limit_threads
from costheta.validation.conversion import is_instance

TaskHandle = Any  # a task's result, or a Dask future of it

_MIN_BLOCK_BYTES = 1 << 22
_MAX_BLOCK_BYTES = 1 << 28
_IDLE_WORKER_BYTES = 250e6  # the interpreter and the libraries
_UNLIMITED_MEMORY_BYTES = 1e15
_MAX_BLOCKS_PER_THREAD = 5  # the blocks of two rounds, their screens, and the queries
_SPILL_FRACTION = 0.6  # of the memory limit, above which a Dask worker spills to disk by default
_WORKER_TIMEOUT_SECONDS = 60
_BUFFERED_RESULTS_PER_THREAD = 16

# Parameter numbers of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class ResourceBudget(NamedTuple):
    """The resources that fully determine how a job is partitioned."""

    concurrency: int
    block_bytes: int


class Executor:
    """Runs each task synchronously in this process, where it may use every thread."""

    def __init__(self) -> None:
        self.budget = ResourceBudget(concurrency=1, block_bytes=_MAX_BLOCK_BYTES)
        self.worker_count = 1
        self._progress = ProgressTracker(None, 1)

    def start_progress(self, total_cost: float, on_progress: ProgressCallback | None) -> None:
        """Report the completed fraction of `total_cost` to `on_progress` from now on."""
        self._progress = ProgressTracker(on_progress, total_cost)

    def record_skipped_work(self, cost: float) -> None:
        """Advance the progress by the `cost` of a task that need not run."""
        self._progress.record_work(cost)

    def finish_progress(self) -> None:
        """Report that the job is complete."""
        self._progress.mark_complete()

    def submit_task(
        self,
        task: Callable[..., Any],
        *arguments: Any,
        cost: float = 0,
        worker_hint: int | None = None,
        is_urgent: bool = False,
    ) -> TaskHandle:
        """Schedule `task(*arguments)`, where a handle among `arguments` stands for its result.

        Completion advances the progress by `cost`. On a cluster, tasks with consecutive values of
        `worker_hint` prefer different workers, and `is_urgent` raises the priority.
        """
        result = task(*arguments)
        self._progress.record_work(cost)
        return result

    def upload_data(self, data: Any) -> TaskHandle:
        """Return a handle to `data`, so that many tasks can read one copy."""
        return data

    def get_result(self, handle: TaskHandle) -> Any:
        """Wait for the task of `handle`, and return its result."""
        return handle

    def iter_results(self, handles: Iterable[TaskHandle]) -> Iterator[Any]:
        """Yield results in order. If `handles` submits lazily, few results exist at a time."""
        pending_handles: deque[TaskHandle] = deque()
        for handle in handles:
            pending_handles.append(handle)
            if len(pending_handles) > _BUFFERED_RESULTS_PER_THREAD * (self.budget.concurrency - 1):
                yield self.get_result(pending_handles.popleft())
        while pending_handles:
            yield self.get_result(pending_handles.popleft())


class DaskExecutor(Executor):
    """Submits tasks to a Dask cluster, which places them and reruns those of a lost worker."""

    def __init__(self, client: DaskClient) -> None:
        super().__init__()
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise TimeoutError(
                f"No worker joined the Dask cluster within {_WORKER_TIMEOUT_SECONDS} seconds. "
                "Start one with `dask worker ADDRESS`."
            ) from None
        workers = client.scheduler_info(n_workers=-1)["workers"]
        self.client = client
        self.worker_count = len(workers)
        self.budget = _compute_budget(list(workers.values()))
        self._worker_addresses = list(workers)
        # Backpressure keeps the scheduler's task graph small, however large the job is.
        self._max_pending_count = 16 + 8 * self.budget.concurrency
        self._pending_costs: dict[Any, float] = {}  # by future
        self._completed_futures: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit_task(
        self,
        task: Callable[..., Any],
        *arguments: Any,
        cost: float = 0,
        worker_hint: int | None = None,
        is_urgent: bool = False,
    ) -> TaskHandle:
        """Submit `task(*arguments)`, first waiting if too many tasks are pending."""
        import dask

        self._wait_for_tasks(self._max_pending_count)
        options: dict[str, Any] = {"pure": False, "priority": int(is_urgent)}
        if worker_hint is not None:
            options["workers"] = self._worker_addresses[worker_hint % self.worker_count]
            options["allow_other_workers"] = True
        config = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
        with dask.config.set(config), _translate_cluster_errors():
            future = self.client.submit(_SingleThreadedTask(task), *arguments, **options)
        self._pending_costs[future] = cost
        future.add_done_callback(self._completed_futures.put)
        return future

    def upload_data(self, data: Any) -> TaskHandle:
        """Upload `data` as a task argument, which survives a worker's loss, unlike `scatter`."""
        return self.submit_task(_return_argument, data)

    def get_result(self, handle: TaskHandle) -> Any:
        """Wait for the task of `handle`, raising early if any other task fails."""
        if not is_instance(handle, "distributed", "Future"):
            return handle
        while handle in self._pending_costs:
            self._wait_for_tasks(len(self._pending_costs) - 1)
        with _translate_cluster_errors():
            return handle.result()

    def _wait_for_tasks(self, max_pending_count: int) -> None:
        while len(self._pending_costs) > max_pending_count:
            future = self._completed_futures.get()
            self._progress.record_work(self._pending_costs.pop(future))
            if future.status in ("error", "cancelled"):
                with _translate_cluster_errors():
                    future.result()


def create_executor(client: DaskClient | None) -> Executor:
    """Return an executor for the cluster of `client`, or a local one for `None`."""
    if client is None:
        return Executor()
    if not is_instance(client, "distributed", "Client"):
        raise TypeError(
            f"client must be a dask.distributed.Client; got {type(client).__name__}. "
            "For an address, pass Client(address)."
        )
    return DaskExecutor(client)


def _compute_budget(workers: list[dict[str, Any]]) -> ResourceBudget:
    """Size the blocks so that no worker spills to disk."""
    thread_capacities = []
    for worker in workers:
        memory_limit = worker["memory_limit"] or _UNLIMITED_MEMORY_BYTES
        available_bytes = _SPILL_FRACTION * memory_limit - _IDLE_WORKER_BYTES
        thread_capacities.append(available_bytes / worker["nthreads"])
    block_bytes = min(thread_capacities) / _MAX_BLOCKS_PER_THREAD
    return ResourceBudget(
        concurrency=sum(worker["nthreads"] for worker in workers),
        block_bytes=int(min(max(block_bytes, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)),
    )


@contextlib.contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    """Raise `ConnectionError` for a failure of the cluster itself, as opposed to one of a task."""
    from distributed import KilledWorker
    from distributed.client import ClosedClientError

    try:
        yield
    except (CancelledError, ClosedClientError) as error:
        raise ConnectionError(
            "The connection to the Dask scheduler was lost, or the job was cancelled there. "
            "Check that the scheduler is running, and run the job again."
        ) from error
    except KilledWorker as error:
        raise ConnectionError(
            "Dask workers died repeatedly during one task. Check their logs and memory limits, "
            "and run the job again."
        ) from error


class _SingleThreadedTask:
    """Limits a task to one thread, since Dask already runs one task per worker thread."""

    def __init__(self, task: Callable[..., Any]) -> None:
        self._task = task
        self.__name__ = task.__name__.strip("_")  # Dask derives the task key from this

    def __call__(self, *arguments: Any) -> Any:
        _raise_malloc_thresholds()
        with limit_threads(1), limit_blas_threads():
            return self._task(*arguments)


@functools.cache
def _raise_malloc_thresholds() -> None:
    """Restore the thresholds that glibc's dynamic tuning would reach.

    Dask's nanny sets `MALLOC_TRIM_THRESHOLD_`, which disables that tuning. Every array over 128 KB
    then needs a new `mmap`, at a cost of 20% of a job. Arrays over 32 MB are still unmapped.
    """
    if "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 26)


def _return_argument(data: Any) -> Any:
    return data

"""Resumable output of pairs as a Parquet dataset, with one atomically written part per tile."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from costheta.distributed.blocks import ValidatedShards
from costheta.distributed.executor import Executor, ResourceBudget
from costheta.distributed.jobs import SearchJob, Tile
from costheta.engine.hits import Pairs
from costheta.errors import Parameter, ParameterError
from costheta.io.shards import JOB_FILE_NAME
from costheta.io.writing import TEMPORARY_FILE_PATTERN, write_atomically

# Parquet readers ignore file names that start with an underscore or a dot.
_SUCCESS_FILE_NAME = "_SUCCESS"
_LOCK_FILE_NAME = ".lock"
_FORMAT_VERSION = 1


class Written(NamedTuple):
    """The result of `write_pairs`.

    Attributes:
        folder: The absolute path of the output directory.
        pairs: The number of pairs in all parts.
        parts: The number of Parquet files.
        reused_parts: The number of those files that an earlier run had completed.
    """

    folder: Path
    pairs: int
    parts: int
    reused_parts: int


def write_pair_dataset(
    directory: Path,
    executor: Executor,
    settings: dict[str, Any],
    create_job: Callable[[], SearchJob],
) -> Written:
    """Write the parts that `directory` lacks, if its stored plan matches `settings` and the rows.

    `create_job` is called after the stored budget is restored, which determines the partitions.
    """
    _check_output_directory(directory)
    with _lock_directory(directory):
        stored_plan = _read_plan(directory)
        if stored_plan:
            _check_settings(directory, stored_plan, settings)
            # The tiles must be those of the first run, whatever the current cluster is.
            executor.budget = ResourceBudget(*stored_plan["budget"])
        job = create_job()
        layouts = {"left rows": _get_layout(job.queries), "right rows": _get_layout(job.corpus)}
        if not stored_plan:
            plan = {"format": _FORMAT_VERSION, "budget": executor.budget, **settings, **layouts}
            with write_atomically(directory / JOB_FILE_NAME) as file:
                file.write(json.dumps(plan).encode())
        elif any(stored_plan.get(key) != layout for key, layout in layouts.items()):
            raise ValueError(
                f"{directory} contains a job with different rows, or with the same rows in "
                "different shards. Pass the original input, or a new directory."
            )
        return _write_missing_parts(directory, job)


def _check_output_directory(directory: Path) -> None:
    if not directory.exists() or (directory / JOB_FILE_NAME).exists():
        return
    if directory.is_dir():
        ignored_paths = {directory / _LOCK_FILE_NAME, *directory.glob(TEMPORARY_FILE_PATTERN)}
        if ignored_paths.issuperset(directory.iterdir()):
            return
    raise ValueError(
        f"{directory} already exists, and is not the output of a pair search. "
        "Pass a new or empty directory."
    )


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / _LOCK_FILE_NAME, blocking=False):
            yield
    except Timeout:
        raise ValueError(f"Another job is writing {directory}. Wait for it, or stop it.") from None


def _read_plan(directory: Path) -> dict[str, Any] | None:
    path = directory / JOB_FILE_NAME
    if not path.exists():
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        plan = json.loads(path.read_bytes())
        if plan["format"] == _FORMAT_VERSION:
            return plan
    raise ValueError(f"{path} is damaged, or from a newer costheta. Pass a new directory.")


def _check_settings(directory: Path, stored_plan: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if stored_plan.get(key) != value:
            raise ParameterError(
                "{directory} contains a job with {setting} {stored_value!r}, not {value!r}. "
                "Pass the original settings, or a new directory.",
                directory=directory,
                setting="input count" if key == "inputs" else Parameter(key),
                stored_value=stored_plan.get(key),
                value=value,
            )


def _get_layout(rows: ValidatedShards) -> list[Any]:
    """Return the digest of `rows` and the stop row of each chunk, grouped by block."""
    stop_rows = [[chunk.row_range.stop for chunk in block] for block in rows.split_into_blocks(1)]
    return [rows.digest, stop_rows]


def _get_part_path(directory: Path, query_range: range, corpus_range: range) -> Path:
    return directory / f"pairs-{query_range.start:012}-{corpus_range.start:012}.parquet"


def _write_missing_parts(directory: Path, job: SearchJob) -> Written:
    from pyarrow import ArrowException, parquet

    (directory / _SUCCESS_FILE_NAME).unlink(missing_ok=True)
    reused_pair_counts: list[int] = []

    def reuse_part(tile: Tile) -> bool:
        """Count the tile's part and return true, if the part is complete."""
        path = _get_part_path(directory, tile.queries.row_range, tile.corpus_range)
        try:
            metadata = parquet.read_metadata(path)
        except (FileNotFoundError, ArrowException):  # an interrupted copy may truncate a part
            return False
        reused_pair_counts.append(metadata.num_rows)
        job.executor.record_skipped_work(tile.cost)
        return True

    pair_counts = list(job.map_pair_streams(_write_part, directory, is_done=reuse_part))
    pair_counts += reused_pair_counts
    if not pair_counts:  # readers need one part for the schema
        pair_counts = [_write_part(iter(()), range(0), range(0), directory)]
    for temporary_path in directory.glob(TEMPORARY_FILE_PATTERN):  # left by killed tasks
        temporary_path.unlink(missing_ok=True)
    (directory / _SUCCESS_FILE_NAME).touch()
    return Written(directory, sum(pair_counts), len(pair_counts), len(reused_pair_counts))


def _write_part(
    pair_stream: Iterator[Pairs], query_range: range, corpus_range: range, directory: Path
) -> int:
    """Write the pairs of one tile, and return their count."""
    import pyarrow as pa
    from pyarrow import parquet

    if not (directory / JOB_FILE_NAME).exists():
        raise FileNotFoundError(
            f"A worker cannot access {directory}. "
            "Pass a directory that is mounted at the same path on every worker."
        )
    schema = pa.schema({"left": pa.int64(), "right": pa.int64(), "score": pa.float64()})
    pair_count = 0
    with (
        write_atomically(_get_part_path(directory, query_range, corpus_range)) as file,
        parquet.ParquetWriter(file, schema) as writer,
    ):
        for pairs in pair_stream:
            writer.write_table(pa.table(list(pairs), schema=schema))
            pair_count += len(pairs.score)
    return pair_count

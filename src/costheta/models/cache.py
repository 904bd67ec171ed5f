"""An on-disk cache of embeddings, with one SQLite file for each model, keyed by content digest."""

import contextlib
import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from costheta._logging import package_logger
from costheta._typing import Array
from costheta.engine.progress import ProgressCallback, ProgressTracker
from costheta.storage.filesystem import expand_user

MAX_BYTES_PER_MODEL = 8 << 30  # above this, the oldest embeddings are evicted
_DIGESTS_PER_QUERY = 900
_LOCK_TIMEOUT_SECONDS = 30

# Writes are not synced. The checksum detects a row that a power failure left incomplete.
_SETUP_SCRIPT = """
PRAGMA page_size = 16384;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS embeddings (digest BLOB UNIQUE, checksum INTEGER, vector BLOB);
"""


def embed_with_cache(
    model_key: str | None,
    digests: Sequence[bytes],
    embed_batch: Callable[[list[int]], Array],
    *,
    batch_size: int,
    on_progress: ProgressCallback | None,
) -> Array:
    """Return a float32 row for each of `digests`, or shape (0, 0) if there are none.

    Args:
        model_key: Identifies everything that an embedding depends on, except the content. `None`
            disables the on-disk cache.
        digests: A hash of each item's content.
        embed_batch: Returns the embeddings for an ascending list of indices into `digests`. Each
            uncached digest is requested once. Embeddings that are not finite are not cached.
        batch_size: The maximum number of indices in one call of `embed_batch`.
        on_progress: Receives the completed fraction of the uncached items.
    """
    pending_indices: dict[bytes, int] = {}
    first_indices = np.array(
        [pending_indices.setdefault(digest, i) for i, digest in enumerate(digests)], np.int64
    )
    embeddings = np.empty((len(digests), 0), np.float32)

    def assign_rows(indices: list[int], vectors: Array) -> None:
        nonlocal embeddings
        if not embeddings.shape[1]:
            embeddings = np.empty((len(digests), vectors.shape[1]), np.float32)
        if vectors.shape[1] != embeddings.shape[1]:
            raise ValueError(
                f"The model returned vectors of {embeddings.shape[1]} dimensions, then of "
                f"{vectors.shape[1]}. All its vectors must have the same number of dimensions."
            )
        embeddings[indices] = vectors

    with contextlib.closing(_EmbeddingStore(model_key)) as store:
        for cached_digests, vectors in store.iter_embeddings(list(pending_indices)):
            assign_rows(list(map(pending_indices.pop, cached_digests)), vectors)
        uncached_indices = list(pending_indices.values())
        progress = ProgressTracker(on_progress, len(uncached_indices))
        for start in range(0, len(uncached_indices), batch_size):
            batch_indices = uncached_indices[start : start + batch_size]
            assign_rows(batch_indices, embed_batch(batch_indices))
            store.write_embeddings([digests[i] for i in batch_indices], embeddings[batch_indices])
            progress.record_work(len(batch_indices))
    if not uncached_indices:
        progress.mark_complete()
    duplicate_indices = np.flatnonzero(first_indices != np.arange(len(first_indices)))
    embeddings[duplicate_indices] = embeddings[first_indices[duplicate_indices]]
    return embeddings


def get_cache_directory() -> Path | None:
    """Return the documented cache directory, or `None` if `COSTHETA_CACHE` disables the cache."""
    setting = os.environ.get("COSTHETA_CACHE")
    if setting:
        return None if setting.lower() in ("off", "0") else expand_user(setting)
    # platformdirs would use other directories on macOS and Windows, and orphan existing caches.
    parent = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(parent, "costheta").expanduser()


class _EmbeddingStore:
    """One model's cache file. After any error it logs a warning and becomes a no-op."""

    def __init__(self, model_key: str | None) -> None:
        self._connection: sqlite3.Connection | None = None
        self._path = Path()
        if model_key is not None:
            with self._disable_on_error():
                self._open_database(model_key)

    def iter_embeddings(self, digests: list[bytes]) -> Iterator[tuple[list[bytes], Array]]:
        """Yield batches of the `digests` that have a valid checksum, with their embeddings."""
        for start in range(0, len(digests), _DIGESTS_PER_QUERY):
            if self._connection is None:
                return
            batch_digests = digests[start : start + _DIGESTS_PER_QUERY]
            placeholders = ",".join("?" * len(batch_digests))
            query = f"SELECT * FROM embeddings WHERE digest IN ({placeholders})"
            valid_blobs = {}
            with self._disable_on_error():
                for digest, checksum, blob in self._connection.execute(query, batch_digests):
                    if isinstance(blob, bytes) and checksum == zlib.crc32(digest + blob):
                        valid_blobs[digest] = blob
            if valid_blobs:
                values = np.frombuffer(b"".join(valid_blobs.values()), "<f4")
                yield list(valid_blobs), values.reshape(len(valid_blobs), -1)

    def write_embeddings(self, digests: list[bytes], vectors: Array) -> None:
        """Insert the finite `vectors`, and evict the oldest rows above `MAX_BYTES_PER_MODEL`."""
        connection = self._connection
        if connection is None:
            return
        finite_rows = np.flatnonzero(np.isfinite(vectors).all(axis=1))
        entries = ((digests[row], vectors[row].astype("<f4").tobytes()) for row in finite_rows)
        max_row_count = MAX_BYTES_PER_MODEL // max(1, vectors[0].nbytes)
        with self._disable_on_error(), connection:
            connection.executemany(
                "INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)",
                ((digest, zlib.crc32(digest + blob), blob) for digest, blob in entries),
            )
            connection.execute(
                "DELETE FROM embeddings WHERE rowid <= (SELECT max(rowid) FROM embeddings) - ?",
                [max_row_count],
            )

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _open_database(self, model_key: str) -> None:
        directory = get_cache_directory()
        if directory is None:
            return
        key_digest = hashlib.sha256(model_key.encode(errors="surrogatepass")).hexdigest()[:32]
        self._path = directory / f"embeddings-{key_digest}.sqlite"
        if not self._path.exists():
            # Only the owner has access, because embeddings reveal much of their content.
            directory.mkdir(0o700, parents=True, exist_ok=True)
            self._path.touch(0o600)
        self._connection = sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_SECONDS)
        self._connection.executescript(_SETUP_SCRIPT)

    @contextlib.contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, RuntimeError) as error:  # RuntimeError: no home directory
            self.close()
            if type(error) is sqlite3.DatabaseError:  # the file is corrupt; the next run creates it
                with contextlib.suppress(OSError):
                    self._path.unlink()
            package_logger.warning(
                "Cannot cache new embeddings in %s (%s). Set COSTHETA_CACHE to another directory, "
                "or to off.",
                self._path.parent,
                error,
            )

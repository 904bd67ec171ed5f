"""The encoder of a collection's dense vectors, and the check that its model has not changed."""

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.encoders.base import Encoder, EncoderOptions
from costheta.encoders.registry import create_encoder
from costheta.engine.progress import ProgressCallback
from costheta.errors import ParameterError
from costheta.models.resolution import ModelSource
from costheta.tables.texts import to_text_list

type SampleLoader = Callable[[], tuple[pl.DataFrame, Array]]  # some rows and their stored vectors

# One model's vectors differ by about 1e-6 of their norm between CPUs, and by 1e-3 on a GPU.
_MAX_RELATIVE_ERROR = 0.01
_MAX_PROBE_DIMENSION_COUNT = 1024


@dataclass(frozen=True)
class ModelRecord:
    """What the manifest stores about the encoder and its model."""

    kind: str  # a key of `ENCODERS`
    name: str | None  # with its revision; `None` for a function or a built-in encoder
    key: str | None
    is_function: bool
    instance_id: str  # unique to this collection
    dimension_count: int = 0  # 0 until there has been a vector
    probe_vector: list[float] | None = None  # the first values for the encoder's probe cell

    @property
    def display_name(self) -> str:
        """The model's name in messages."""
        return self.name or ("a function" if self.is_function else "the built-in descriptor")

    def get_reloadable_name(self) -> str | None:
        """Return the `model` argument that loads this model. Raises if it was a function."""
        if self.is_function:
            raise ValueError(
                "The collection's model was a function, which cannot be saved. Pass it again, as "
                "in Collection.open(path, model=function)."
            )
        return self.name

    def to_json(self) -> dict[str, Any]:
        """Return the manifest's `model`."""
        return {
            "kind": self.kind,
            "name": self.name,
            "key": self.key,
            "is_function": self.is_function,
            "stamp": self.instance_id,
            "width": self.dimension_count,
            "probe": self.probe_vector,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the manifest's `model`."""
        return cls(
            kind=stored["kind"],
            name=stored["name"],
            key=stored["key"],
            is_function=stored["is_function"],
            instance_id=stored["stamp"],
            dimension_count=stored["width"],
            probe_vector=stored["probe"],
        )

    def conform_dimensions(self, vectors: Array) -> Array:
        """Return `vectors` with the recorded dimension count, or raise if they have another.

        A function is not called for empty cells alone, so all-zero vectors may have any count.
        """
        if not self.dimension_count or vectors.shape[1] == self.dimension_count:
            return vectors
        if vectors.any():
            raise ValueError(
                f"The model returned vectors of {vectors.shape[1]} dimensions, but the "
                f"collection's have {self.dimension_count}. Use the model that it was built with."
            )
        return np.zeros((len(vectors), self.dimension_count), np.float32)


class Embedder:
    """Embeds a collection's rows and queries. Its model is resolved on first use."""

    def __init__(self, kind: str, model: Any, columns: list[str]) -> None:
        self._kind, self._model, self._columns = kind, model, columns

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return create_encoder(self._kind, EncoderOptions(self._model))

    @property
    def _source(self) -> ModelSource | None:
        model = self._encoder.model
        return None if model is None else model.source

    def create_record(self) -> ModelRecord:
        """Return the record of this model, for a new collection."""
        source = self._source
        is_function = self._model is not None and source is None
        try:
            probe_vectors = self._compute_probe_vectors()
        except Exception:
            if not is_function:  # a function may accept only faces, or only one size
                raise
            probe_vectors = None
        has_probe = probe_vectors is not None and probe_vectors.any()
        return ModelRecord(
            kind=self._kind,
            name=source and source.pinned_name,
            key=source and source.key,
            is_function=is_function,
            instance_id=uuid.uuid4().hex,
            probe_vector=probe_vectors[0].tolist() if has_probe else None,  # type: ignore[index]
        )

    def check_record(self, record: ModelRecord, load_samples: SampleLoader) -> None:
        """Raise unless this model has the recorded files, or reproduces the stored vectors."""
        source = self._source
        if source and source.key == record.key:
            return
        if record.probe_vector:  # the images themselves may have been moved or edited
            computed, stored = self._compute_probe_vectors(), np.array([record.probe_vector])
        else:
            rows, stored = load_samples()
            computed = self.embed_rows(rows, None) if len(rows) else stored
        if (
            computed is None
            or computed.shape != stored.shape
            or _exceeds_tolerance(computed, stored)
        ):
            name = source.pinned_name if source else "this model"
            raise ParameterError(
                "The collection was built with {expected}, and {actual} returns other vectors. "
                "Pass the original as {model}, or build the collection again.",
                expected=record.display_name,
                actual="its present version" if name == record.name else name,
            )

    def embed_rows(
        self,
        rows: pl.DataFrame,
        on_progress: ProgressCallback | None,
        locate_images: Callable[[list[str]], list[Any]] = list,
    ) -> Array:
        """Return a vector for each row. That of an empty or unreadable one is all zeros."""
        columns = [to_text_list(rows[name]) for name in self._columns]
        cells = ["\n".join(filter(str.strip, texts)) for texts in zip(*columns, strict=True)]
        if self._kind == "image":
            cells = locate_images(cells)
        return self._encoder.encode_cells(cells, "document", on_progress).vectors

    def embed_queries(self, queries: Any, on_progress: ProgressCallback | None) -> Array:
        """Return the vectors of one query or of many."""
        return self._encoder.encode_queries(queries, on_progress)

    def _compute_probe_vectors(self) -> Array | None:
        if (cell := self._encoder.create_probe_cell()) is None:
            return None
        vectors = self._encoder.encode_cells([cell], "document", None).vectors
        return vectors[:, :_MAX_PROBE_DIMENSION_COUNT]


class ModelProvider:
    """The caller's `model` argument, if any, and its embedder once that has been verified."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._verified_embedders: dict[str, Embedder] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelProvider, (self.model,)

    def create_record(self, kind: str, column_weights: dict[str, float]) -> ModelRecord:
        """Return the record for a new collection."""
        embedder = Embedder(kind, self.model, list(column_weights))
        record = embedder.create_record()
        self._verified_embedders = {record.instance_id: embedder}
        return record

    def get_embedder(
        self, record: ModelRecord, column_weights: dict[str, float], load_samples: SampleLoader
    ) -> Embedder:
        """Return a verified embedder. A directory may be replaced while open, hence the id."""
        if (embedder := self._verified_embedders.get(record.instance_id)) is None:
            model = record.get_reloadable_name() if self.model is None else self.model
            embedder = Embedder(record.kind, model, list(column_weights))
            embedder.check_record(record, load_samples)
            self._verified_embedders = {record.instance_id: embedder}
        return embedder


def _exceeds_tolerance(computed: Array, stored: Array) -> bool:
    errors = np.linalg.norm((computed - stored).astype(float), axis=1)
    norms = np.linalg.norm(stored.astype(float), axis=1)
    return bool((errors > _MAX_RELATIVE_ERROR * norms).any())

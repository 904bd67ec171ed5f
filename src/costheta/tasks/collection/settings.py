"""What a collection searches, and how. The settings are stored with its rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import polars as pl

from costheta._typing import Array, ColumnSelector
from costheta.datasets.dataset import Dataset
from costheta.datasets.selection import select_columns, select_single_column
from costheta.encoders.text.analysis import TextAnalyzer
from costheta.encoders.vector import VectorColumns
from costheta.errors import ParameterError
from costheta.tables.columns import find_column
from costheta.tables.vectors import find_vector_columns
from costheta.tasks.collection.embedding import ModelProvider, ModelRecord
from costheta.validation.checks import OnZero, check_on_zero


@dataclass(frozen=True)
class CollectionSettings:
    """The searched columns, and how they are encoded.

    Text has an `analyzer` and optionally a `model`, vectors have `vector_columns`, and every other
    kind, such as images, has only a `model`.
    """

    on: dict[str, float]
    id: str | None
    analyzer: TextAnalyzer | None = None
    vector_columns: VectorColumns | None = None
    model: ModelRecord | None = None

    @classmethod
    def from_options(
        cls,
        sample: Dataset,
        *,
        on: ColumnSelector | None,
        id: str | None,
        kind: str,
        analyzer: TextAnalyzer,
        on_zero: OnZero,
        model_provider: ModelProvider,
    ) -> Self:
        """Choose the settings for a source whose first rows are `sample`."""
        check_on_zero(on_zero)
        id_column = None if id is None else find_column(sample.frame, id)
        if kind == "image":
            weights = {select_single_column(sample, on, ["image"]): 1.0}
        else:
            avoided_columns = [] if id_column is None else [id_column]
            weights = select_columns(sample, on, ["text", "vector"], avoided_columns)
        vector_names = find_vector_columns(sample.frame[list(weights)])
        if not vector_names:
            has_model = kind != "text" or model_provider.model is not None
            record = model_provider.create_record(kind, weights) if has_model else None
            return cls(weights, id_column, analyzer if kind == "text" else None, model=record)
        if text_names := [name for name in weights if name not in vector_names]:
            raise ParameterError(
                "{on} has both text ({text_name!r}) and vectors ({vector_name!r}), and no query is "
                "both. Build a collection for each.",
                text_name=text_names[0],
                vector_name=vector_names[0],
            )
        if model_provider.model is not None or kind != "text":
            raise ParameterError(
                "Column {name!r} contains vectors already. Pass another column as {on}, or omit "
                "{model} and {kind}.",
                name=vector_names[0],
            )
        columns = VectorColumns(normalize_weights(weights), dict.fromkeys(weights, 0), on_zero)
        return cls(weights, id_column, vector_columns=columns)

    @property
    def kind(self) -> str | None:
        """The name of the encoder of the searched columns, or `None` for vectors."""
        if self.analyzer is not None:
            return "text"
        return None if self.model is None else self.model.kind

    @property
    def on_zero(self) -> OnZero:
        """The zero policy. An encoder's zero vector is a missing cell, which is skipped."""
        return "skip" if self.vector_columns is None else self.vector_columns.on_zero

    def infer_dimensions(self, frame: pl.DataFrame, embeddings: Array | None) -> Self:
        """Return the settings with any dimension count that this batch is the first to show."""
        if self.vector_columns is not None:
            return replace(self, vector_columns=self.vector_columns.infer_dimension_counts(frame))
        if self.model is None or self.model.dimension_count:
            return self
        if embeddings is None or not embeddings.any():
            return self
        return replace(self, model=replace(self.model, dimension_count=embeddings.shape[1]))

    def has_same_embeddings(self, other: "CollectionSettings") -> bool:
        """Return whether both have a model, and would give a row the same embedding."""
        left, right = self.model, other.model
        if left is None or right is None or list(self.on) != list(other.on):
            return False
        if left.is_function or right.is_function:
            return left.instance_id == right.instance_id
        return (left.kind, left.key) == (right.kind, right.key)

    def to_json(self) -> dict[str, Any]:
        """Return the manifest's `settings`."""
        stored: dict[str, Any] = {"on": self.on, "id": self.id}
        if self.model is not None:
            stored["model"] = self.model.to_json()
        if (columns := self.vector_columns) is not None:
            stored["vectors"] = {"widths": columns.dimension_counts, "on_zero": columns.on_zero}
        if (analyzer := self.analyzer) is not None:
            stored["words"] = {
                "stemmer": analyzer.stemmer,
                "stop_words": sorted(analyzer.stop_words),
                "common_words": sorted(analyzer.common_words),
            }
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the manifest's `settings`."""
        analyzer = vector_columns = model = None
        if words := stored.get("words"):
            word_sets = frozenset(words["stop_words"]), frozenset(words["common_words"])
            analyzer = TextAnalyzer(None, words["stemmer"], *word_sets)
        if vectors := stored.get("vectors"):
            weights = normalize_weights(stored["on"])
            vector_columns = VectorColumns(weights, vectors["widths"], vectors["on_zero"])
        if "model" in stored:
            model = ModelRecord.from_json(stored["model"])
        return cls(stored["on"], stored["id"], analyzer, vector_columns, model)


def normalize_weights(weights: dict[str, float]) -> dict[str, float]:
    """Return `weights` scaled so that the largest is 1."""
    return {name: weight / max(weights.values()) for name, weight in weights.items()}

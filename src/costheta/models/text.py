"""Embedding texts with a model, through the cache."""

import functools
import hashlib
from typing import Any

import numpy as np

from costheta._typing import Array, Role
from costheta.engine.progress import ProgressCallback
from costheta.engine.threads import thread_count
from costheta.models.cache import embed_with_cache
from costheta.models.resolution import ResolvedModel, call_model, resolve_model
from costheta.models.sentence_transformer import SentenceTransformerRunner, get_undeclared_prompts

_FUNCTION_BATCH_SIZE = 256
_BATCH_CHARACTERS_PER_THREAD = 1 << 16  # a second or two of work between writes to the cache
_CACHE_VERSION = 1  # increment when a text would get another vector, as by other chunking

_load_runner = functools.lru_cache(2)(SentenceTransformerRunner.from_source)


class TextModel:
    """A text model, which is loaded only when a text is not in the cache."""

    def __init__(self, model: ResolvedModel) -> None:
        self.model = model
        self._dimension_count = 0

    def embed_texts(
        self, texts: list[str], role: Role, on_progress: ProgressCallback | None = None
    ) -> Array:
        """Return a float32 row for each text. That of an empty text is all zeros."""
        source = self.model.source
        # Sorting by length minimizes the padding in each batch.
        order = [index for index, text in enumerate(texts) if text and not text.isspace()]
        order.sort(key=lambda index: -len(texts[index]))
        if not order:
            if source and not self._dimension_count:
                self.embed_texts(["a"], role)
            return np.zeros((len(texts), self._dimension_count or 1), np.float32)

        def embed_positions(positions: list[int]) -> Array:
            return self._embed_batch([texts[order[position]] for position in positions], role)

        cache_key, batch_size = None, _FUNCTION_BATCH_SIZE
        if source:
            prompts = get_undeclared_prompts(source.name)
            cache_key = f"text {_CACHE_VERSION}, {source.key}, {role}, {prompts}"
            mean_length = sum(map(len, texts)) // len(order)
            batch_size = thread_count() * (1 + _BATCH_CHARACTERS_PER_THREAD // mean_length)
        digests = [
            hashlib.sha256(texts[index].encode(errors="replace")).digest() for index in order
        ]
        sorted_vectors = embed_with_cache(
            cache_key, digests, embed_positions, batch_size=batch_size, on_progress=on_progress
        )
        self._dimension_count = sorted_vectors.shape[1]
        vectors = np.zeros((len(texts), self._dimension_count), np.float32)
        vectors[order] = sorted_vectors
        return vectors

    @functools.cached_property
    def _instance_runner(self) -> SentenceTransformerRunner | None:
        instance = self.model.instance
        if hasattr(instance, "encode_query") and hasattr(instance, "preprocess"):
            return SentenceTransformerRunner(instance)
        return None

    def _embed_batch(self, texts: list[str], role: Role) -> Array:
        source = self.model.source
        runner = _load_runner(source) if source else self._instance_runner
        if runner is None:
            vectors = call_model(self.model.instance, texts)
        else:
            vectors = runner.embed_texts(texts, role)
        for row in np.flatnonzero(~np.isfinite(vectors).all(axis=1)):
            raise ValueError(
                f"The model returned NaN or infinity for the text {texts[row][:60]!r}. Fix the "
                "model, or remove that text."
            )
        return vectors


def resolve_text_model(model: Any) -> TextModel:
    """Return a `TextModel` for a hub name, a directory, a `SentenceTransformer` or a function."""
    return TextModel(resolve_model(model, "text"))

"""Run a sentence-transformers model on texts of any length, without truncation."""

import contextlib
import itertools
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from costheta._optional import import_optional
from costheta._typing import Array, Role
from costheta.engine.threads import thread_count
from costheta.models.resolution import ModelSource, resolve_model, wrap_load_errors

# "alike" is for symmetric comparisons. These strings are part of the cache keys.

_CPU_BATCH_TOKENS = 768  # a batch is fastest while it fits in one core's cache
_GPU_BATCH_TOKENS = 16384
_MAX_WORKER_COUNT = 8  # more threads would contend for the GIL
_MAX_CONTEXT_TOKENS = 8192  # attention over more tokens takes too much memory
_DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus")
_E5_NAME_PATTERN = re.compile(
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?", re.IGNORECASE
)


def get_undeclared_prompts(model_name: str) -> dict[str, str]:
    """Return the prompts that an E5 model was trained with, which its configuration omits."""
    if _E5_NAME_PATTERN.fullmatch(Path(model_name).name):
        return {"query": "query: ", "document": "passage: "}
    return {}


class SentenceTransformerRunner:
    """A `SentenceTransformer`, with its prompt and context length for each role."""

    def __init__(self, model: Any, model_name: str = "") -> None:
        self._model = model.eval()
        self._lock = threading.Lock()  # the tokenizer is not thread-safe
        self._prompts = _select_prompts(model, model_name)
        self._max_token_counts: dict[Role, int | None] = {}

    @classmethod
    def from_source(cls, source: ModelSource) -> "SentenceTransformerRunner":
        """Load the model at `source` in float32, without executing code that it contains."""
        sentence_transformers = import_optional("sentence_transformers", "models")
        torch = import_optional("torch", "models")
        with wrap_load_errors(source):
            model = sentence_transformers.SentenceTransformer(
                source.name, revision=source.revision, trust_remote_code=False
            )
        if resolve_model(source.pinned_name, "text").source != source:
            raise ValueError(f"The model in {source.name} changed while in use. Run again.")
        # In half precision, a text's vector would depend on its batch in the third decimal.
        return cls(model.to(torch.float32), source.name)

    def embed_texts(self, texts: list[str], role: Role) -> Array:
        """Return a float32 row for each of `texts`.

        A text that exceeds the context length is the mean of its chunks, weighted by token count.
        """
        texts = [text.encode(errors="replace").decode() for text in texts]
        with self._lock:
            sorted_chunks = sorted(self._iter_chunks(texts, role), reverse=True)
            token_counts, text_indices, chunks = zip(*sorted_chunks, strict=True)
            chunk_vectors = self._encode_chunks(chunks, token_counts, role)
        chunk_rows = list(text_indices)
        weights = np.maximum(token_counts, 1)
        fractions = weights / np.bincount(chunk_rows, weights)[chunk_rows]
        means = np.zeros((len(texts), chunk_vectors.shape[1]))
        np.add.at(means, chunk_rows, chunk_vectors * fractions[:, None])
        return means.astype(np.float32)

    def _get_preprocess_options(self, role: Role) -> dict[str, str]:
        return {"prompt": self._prompts[role], "task": "query" if role == "query" else "document"}

    def _encode_chunks(
        self, chunks: tuple[str, ...], token_counts: tuple[int, ...], role: Role
    ) -> Array:
        """Embed `chunks`. On a CPU, one batch for each core is faster than all cores on one."""
        torch = import_optional("torch", "models")
        batch_to_device = import_optional("sentence_transformers.util", "models").batch_to_device
        model = self._model
        device = model.device
        options = self._get_preprocess_options(role)

        def embed_batch(features: dict[str, Any]) -> Array:
            with torch.inference_mode():
                output = model(batch_to_device(features, device), task=options["task"])
            return output["sentence_embedding"][:, : model.truncate_dim].float().cpu().numpy()

        is_cpu = device.type == "cpu"
        max_batch_tokens = _CPU_BATCH_TOKENS if is_cpu else _GPU_BATCH_TOKENS
        batches = list(_iter_batches(token_counts, max_batch_tokens))
        batch_features = (model.preprocess(list(chunks[batch]), **options) for batch in batches)
        with limit_torch_threads() as torch_thread_count:
            worker_count = min(torch_thread_count, len(batches), _MAX_WORKER_COUNT) if is_cpu else 1
            if worker_count == 1:
                return np.concatenate(list(map(embed_batch, batch_features)))
            with ThreadPoolExecutor(
                max_workers=worker_count,
                initializer=torch.set_num_threads,
                initargs=(torch_thread_count // worker_count,),
            ) as executor:
                return np.concatenate(list(executor.map(embed_batch, batch_features)))

    def _iter_chunks(self, texts: list[str], role: Role) -> Iterator[tuple[int, int, str]]:
        """Yield (token count, index in `texts`, chunk), for chunks within the context length."""
        if role not in self._max_token_counts:
            self._max_token_counts[role] = self._compute_max_token_count(role)
        max_token_count = self._max_token_counts[role]
        if max_token_count is None:
            for text_index, text in enumerate(texts):
                yield 1 + len(text) // 4, text_index, text  # an estimate suffices for batching
            return
        pending_chunks = list(enumerate(texts))
        while pending_chunks:
            token_counts = self._count_tokens([chunk for _, chunk in pending_chunks])
            split_chunks = []
            for token_count, (text_index, chunk) in zip(token_counts, pending_chunks, strict=True):
                if token_count <= max_token_count or len(chunk) == 1:
                    yield token_count, text_index, chunk
                    continue
                chunk_count = -(-token_count // max_token_count)
                for subchunk in _split_text(chunk, chunk_count):
                    split_chunks.append((text_index, subchunk))
            pending_chunks = split_chunks

    def _count_tokens(self, texts: list[str]) -> list[int]:
        encoding = self._model.tokenizer(texts, add_special_tokens=False, verbose=False)
        return list(map(len, encoding["input_ids"]))

    def _compute_max_token_count(self, role: Role) -> int | None:
        """Return the context length minus prompt and special tokens, or `None` if unlimited."""
        model = self._model
        if not callable(getattr(model, "tokenizer", None)):  # static embeddings
            return None
        options = self._get_preprocess_options(role)
        task_limit = getattr(model[0], f"{options['task']}_length", None)
        context_length = min(filter(None, [model.max_seq_length, task_limit, _MAX_CONTEXT_TOKENS]))
        probe_token_count = int(model.preprocess(["a"], **options)["attention_mask"].sum())
        overhead = probe_token_count - self._count_tokens(["a"])[0]
        return max(1, context_length - overhead)


@contextlib.contextmanager
def limit_torch_threads() -> Iterator[int]:
    """Limit PyTorch to `thread_count()` threads, and yield its resulting thread count."""
    torch = import_optional("torch", "models")
    previous_count = torch.get_num_threads()
    limited_count = min(previous_count, thread_count())
    if limited_count < previous_count:
        torch.set_num_threads(limited_count)
    try:
        yield limited_count
    finally:
        torch.set_num_threads(previous_count)


def _select_prompts(model: Any, model_name: str) -> dict[Role, str]:
    declared_prompts = {name: prompt for name, prompt in model.prompts.items() if prompt}
    prompts = get_undeclared_prompts(model_name) | declared_prompts
    default_prompt = prompts.get(model.default_prompt_name, "")
    query_prompt = prompts.get("query", "")
    document_prompt = next(filter(None, map(prompts.get, _DOCUMENT_PROMPT_NAMES)), "")
    symmetric_prompt = default_prompt or prompts.get("STS", "")
    if document_prompt and not symmetric_prompt:
        # A model with prompts for both roles was never trained on a text without one.
        symmetric_prompt = query_prompt
    if not (query_prompt or document_prompt):
        query_prompt = document_prompt = default_prompt
    return {"query": query_prompt, "document": document_prompt, "alike": symmetric_prompt}


def _iter_batches(token_counts: tuple[int, ...], max_batch_tokens: int) -> Iterator[slice]:
    """Yield batches of the descending `token_counts`. Each is padded to its first element."""
    start = 0
    while start < len(token_counts):
        stop = start + max(1, max_batch_tokens // (token_counts[start] + 2))
        yield slice(start, stop)
        start = stop


def _split_text(text: str, chunk_count: int) -> list[str]:
    """Split `text` into about `chunk_count` chunks of equal length, at whitespace if possible."""
    step = max(1, len(text) // chunk_count)
    boundaries = [0]
    for target in range(step, len(text), step)[: chunk_count - 1]:
        search_start = target - step // 4
        space_index = max(text.rfind(space, search_start, target + 1) for space in " \n")
        boundaries.append(space_index if space_index > boundaries[-1] else target)
    return [text[start:stop] for start, stop in itertools.pairwise([*boundaries, len(text)])]

"""Resolution of a `model` argument to a pinned version, without importing PyTorch."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from costheta._optional import import_optional
from costheta._typing import Array, PathLike
from costheta.errors import Message, ParameterError
from costheta.storage.filesystem import expand_user
from costheta.validation.conversion import to_array

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"

type Modality = Literal["text", "image", "face"]


class ModelSource(NamedTuple):
    """One version of a model's files."""

    name: str  # on the hub, or an absolute directory
    revision: str | None  # the commit on the hub; `None` for a directory
    key: str  # changes whenever the files do

    @property
    def pinned_name(self) -> str:
        """The `model` argument that resolves to this same version."""
        return f"{self.name}@{self.revision}" if self.revision else self.name


class ResolvedModel(NamedTuple):
    """Either the files of a named model, or the caller's own object, which is never cached."""

    source: ModelSource | None
    instance: Any = None


def resolve_model(model: Any, modality: Modality) -> ResolvedModel:
    """Resolve a directory, a hub name with an optional `@revision`, a function or an object.

    A name means the revision that was last downloaded. The hub is queried only if there is none.
    """
    if isinstance(model, ResolvedModel):
        return model
    if isinstance(model, str | os.PathLike):
        return ResolvedModel(_resolve_source(model, modality))
    if not callable(model):
        raise TypeError(
            Message(
                "{model} must be a name on the Hugging Face hub, a directory, or a function from "
                "a list of {items} to an array; got {type}.",
                items="texts" if modality == "text" else "images",
                type=type(model).__name__,
            )
        )
    return ResolvedModel(None, model)


def _resolve_source(model: PathLike, modality: Modality) -> ModelSource:
    text = os.fspath(model)
    path = expand_user(text)
    if text and path.is_dir():
        directory = path.resolve()
        if modality != "face":  # face models are bare ONNX files
            _check_model_directory(directory)
        # The prefix is part of stored keys.
        return ModelSource(str(directory), None, f"folder {_compute_directory_digest(directory)}")
    name, _, revision = text.partition("@")
    if not isinstance(model, str) or name.count("/") > 1 or name[:1] in "./~\\" or path.is_file():
        raise ParameterError(
            "{model} is {value!r}, which is not a directory. Pass a model's directory, or its "
            "name on the Hugging Face hub.",
            value=text,
        )
    hub = import_optional("huggingface_hub", "faces" if modality == "face" else "models")
    repositories = [name] if "/" in name else [f"sentence-transformers/{name}", name]
    last_error = None
    for is_offline in (True, False):
        for repository in repositories:
            try:
                commit = hub.resolve_revision(
                    repository, revision=revision or None, local_files_only=is_offline
                ).resolved
            except Exception as error:  # the hub's client raises many types
                last_error = error
            else:
                return ModelSource(repository, commit, f"{repository}@{commit}")
    raise ParameterError(
        "{model} is {value!r}, which is not a directory and could not be downloaded from the "
        "Hugging Face hub ({reason}). Check the name and the network.",
        value=text,
        reason=_get_first_line(last_error),
    ) from last_error


def _check_model_directory(directory: Path) -> None:
    if not any((directory / name).is_file() for name in ("config.json", "modules.json")):
        raise ValueError(f"{directory} contains no model: it has no config.json or modules.json.")


def _compute_directory_digest(directory: Path) -> str:
    """Return a digest of the files that loading may read. A copy has the same digest."""
    paths = set(directory.iterdir())
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # loading reports it
        for module in json.loads((directory / "modules.json").read_bytes()):
            if module["path"]:
                paths.update((directory / module["path"]).rglob("*"))
    digest = hashlib.sha256()
    for path in sorted(paths):
        if path.is_file() and path.suffix != ".md" and not path.name.startswith("."):
            status = path.stat()
            version = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            digest.update(os.fsencode(path.relative_to(directory).as_posix()))
            digest.update(_compute_file_digest(path, version))
    return digest.hexdigest()[:40]


@functools.lru_cache(256)
def _compute_file_digest(path: Path, _version: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextlib.contextmanager
def wrap_load_errors(source: ModelSource) -> Iterator[None]:
    """Hide transformers' progress bars, and reduce a failure to load to a one-line error."""

    def create_disabled_bar(factory: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return factory(*args, **kwargs | {"disable": True})

    transformers_logging = import_optional("transformers.utils.logging", "models")
    previous_hook = transformers_logging.set_tqdm_hook(create_disabled_bar)
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each file format has its own type
        reason = _get_first_line(error)
        if "trust_remote_code" in str(error):
            reason = "it includes code of its own, which costheta never runs"
        raise ValueError(
            f"The model {source.name!r} could not be loaded: {reason}. Choose another, or load it "
            "yourself and pass a function."
        ) from error
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)


def _get_first_line(error: BaseException | None) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def call_model(function: Callable[[list[Any]], Any], items: list[Any]) -> Array:
    """Return `function(items)` as float32 rows, after checking its shape."""
    result = function(items)
    if isinstance(result, list | tuple):
        result = list(map(_detach_tensor, result))
    else:
        result = _detach_tensor(result)
    vectors = to_array(result.toarray() if hasattr(result, "toarray") else result, "model's result")
    if vectors.ndim != 2 or len(vectors) != len(items) or not vectors.shape[1]:
        raise ValueError(
            f"The model returned an array of shape {vectors.shape} for a list of {len(items)}. "
            "It must return one vector for each item."
        )
    with np.errstate(over="ignore"):
        return vectors.astype(np.float32)


def _detach_tensor(values: Any) -> Any:
    return values.detach().float().cpu() if hasattr(values, "detach") else values

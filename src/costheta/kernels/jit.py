"""The compilation target, the decorators that compile this package, and their on-disk cache."""

import contextlib
import functools
import hashlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba import config
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import get_host_cpu_features
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from costheta._logging import package_logger


def _get_feature_flags() -> str:
    if config.CPU_FEATURES is not None:
        return str(config.CPU_FEATURES)
    # LLVM omits Arm's dot product from the host features. NumPy queries the operating system.
    return get_host_cpu_features() + (",+dotprod" if __cpu_features__.get("ASIMDDP") else "")


# The LLVM names of the features of the CPU that Numba compiles for.
CPU_FEATURES = frozenset(
    flag[1:] for flag in _get_feature_flags().split(",") if flag.startswith("+")
)

# Without a hardware conversion, LLVM calls a library routine that Numba cannot link.
SUPPORTS_FLOAT16 = "f16c" in CPU_FEATURES or platform.machine().lower() in ("arm64", "aarch64")

# Without Numba's runtime (NRT), a kernel cannot allocate and does no atomic reference counting.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call from Python, and cache it on disk if possible."""
    dispatcher = numba.jit(**_JIT_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # raised if no cache directory is writable
        dispatcher._cache = _KernelCache(function)
    dispatcher._compiler.compile = _add_compilation_notice(dispatcher._compiler.compile)
    return cast(Function, dispatcher)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` inline in the kernels that call it."""
    decorator = numba.jit(**_JIT_OPTIONS, no_cpython_wrapper=True, forceinline=True)
    return cast(Function, decorator(function))


def noinline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a large or rarely called `function` for kernels, without forcing it inline."""
    decorator = numba.jit(**_JIT_OPTIONS, no_cpython_wrapper=True)
    return cast(Function, decorator(function))


class _KernelCache(FunctionCache):
    """Numba's cache, with one index file per signature, CPU and digest of this package's source.

    Numba's default key ignores changes to a helper in another file. Its shared index also has a
    race: two processes that compile concurrently can store code under each other's signature.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target = target_context.codegen().magic_tuple()
        cache_key = repr((sig, target, sorted(CPU_FEATURES), _compute_source_digest()))
        key_digest = hashlib.sha256(cache_key.encode()).hexdigest()[:16]
        file_name = f"{self._impl.filename_base}.{key_digest}"
        self._cache_file = IndexDataCacheFile(self._cache_path, file_name, source_stamp=cache_key)
        try:
            # The base method first imports all of Numba's overloads, which outlasts a search.
            return self._load_overload(sig, target_context)
        except Exception:  # unpickling a corrupt file can raise any exception
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # after a failed write, the next process recompiles
            super().save_overload(sig, data)


@functools.cache
def _compute_source_digest() -> str:
    package_directory = Path(__file__).parent
    paths = sorted([*package_directory.glob("*.py"), *package_directory.glob("sparse/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _add_compilation_notice(compile_kernel: Callable[..., Any]) -> Callable[..., Any]:
    def compile_with_notice(*args: Any) -> Any:
        _log_compilation_notice()
        return compile_kernel(*args)

    return compile_with_notice


@functools.cache  # once per process
def _log_compilation_notice() -> None:
    package_logger.warning(
        "costheta is compiling its kernels for this CPU, which takes a few seconds. "
        "Later runs load them from Numba's cache directory."
    )

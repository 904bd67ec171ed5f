"""Imports of optional dependencies."""

import importlib
from typing import Any


def import_optional(module_name: str, extra: str) -> Any:
    """Import `module_name`, or raise an `ImportError` that names the `extra` to install."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This feature requires {error.name or module_name}, which is not installed. "
            f'Run: pip install "costheta[{extra}]"',
            name=error.name,
        ) from error

"""Serialization of object trees as JSON and data files.

Only registered classes are restored, and no stored code is executed.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import polars as pl

from costheta._typing import Array
from costheta.storage.data_files import DataFiles, MappedFile

# For each stored class name: the Python class, and the attribute name of each stored key.
ClassRegistry = Mapping[str, tuple[type, Mapping[str, str]]]


class ObjectWriter:
    """Serializes object trees. An array in `external_arrays` is stored only by name."""

    def __init__(
        self, files: DataFiles, external_arrays: Mapping[str, Array], registry: ClassRegistry
    ) -> None:
        self._files, self._registry = files, registry
        self._class_names = {python_class: name for name, (python_class, _) in registry.items()}
        self._references: dict[tuple[Any, ...], dict[str, Any]] = {
            _get_array_identity(array): {"given": name} for name, array in external_arrays.items()
        }

    def write_value(self, value: Any, label: str = "prepared") -> Any:
        """Write the arrays of the object tree `value` to files, and return the tree as JSON."""
        if isinstance(value, np.ndarray):
            identity = _get_array_identity(value)
            if identity not in self._references:
                name = self._files.write_array(label, value)
                self._references[identity] = {"array": name, "writable": value.flags.writeable}
            return self._references[identity]
        if isinstance(value, pl.Series):
            return {"column": self._files.write_table(label, value.to_frame())}
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value) is tuple:
            return [self.write_value(item, label) for item in value]
        class_name = self._class_names[type(value)]
        _, attribute_names = self._registry[class_name]
        state = {
            key: self.write_value(getattr(value, attribute_name), key.strip("_"))
            for key, attribute_name in attribute_names.items()
        }
        return {"class": class_name, "state": state}


def open_object_files(root: Any, files: DataFiles) -> dict[str, MappedFile]:
    """Map, without reading, every file that the JSON tree `root` refers to."""
    return {
        name: files.open_file(name, writable=writable)
        for name, writable in dict(_iter_file_references(root)).items()
    }


@dataclass
class ObjectReader:
    """Restores what `ObjectWriter` wrote, and calls `on_restore` with each object."""

    mapped_files: Mapping[str, MappedFile]
    external_arrays: Mapping[str, Array]
    registry: ClassRegistry
    on_restore: Callable[[Any], None]

    def read_value(self, value: Any) -> Any:
        """Return the object tree that the JSON tree `value` describes."""
        if isinstance(value, list):
            return tuple(map(self.read_value, value))
        if not isinstance(value, dict):
            return value
        if "given" in value:
            return self.external_arrays[value["given"]]
        if "column" in value:
            return self.mapped_files[value["column"]].read_table().to_series()
        if "array" in value:
            return self.mapped_files[value["array"]].read_array()
        python_class, attribute_names = self.registry[value["class"]]
        attributes = {
            attribute_names[key]: self.read_value(item)
            for key, item in value["state"].items()
            if key in attribute_names or item is not None  # a removed key was always null
        }
        instance = _create_instance(python_class, attributes)
        self.on_restore(instance)
        return instance


def _iter_file_references(value: Any) -> Iterator[tuple[str, bool]]:
    """Yield (file name, whether its array is writable)."""
    if isinstance(value, dict):
        if name := value.get("array") or value.get("column"):
            yield name, value.get("writable", False)
        value = list(value.get("state", {}).values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_file_references(item)


def _get_array_identity(array: Array) -> tuple[Any, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype, array.flags.writeable


def _create_instance(python_class: Any, attributes: dict[str, Any]) -> Any:
    if issubclass(python_class, tuple) or is_dataclass(python_class):
        return python_class(**attributes)
    instance = python_class.__new__(python_class)
    getattr(instance, "__setstate__", vars(instance).update)(attributes)
    return instance

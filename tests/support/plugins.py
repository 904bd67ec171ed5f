"""A file format and an encoder that are not built in, and their registration."""

import contextlib

import numpy as np
import polars as pl
import pytest

from costheta.encoders.base import EncodedColumn, Encoder
from costheta.encoders.registry import ENCODERS
from costheta.io import formats

FEATHER = formats.FileFormat(
    suffixes=(".feather",),
    parse_bytes=lambda data, name, options: pl.read_ipc(data),
    write_table=pl.DataFrame.write_ipc,
    supports_vectors=True,
)


class ColorEncoder(Encoder):
    """Encodes a color such as `#ff8000` as its three channels."""

    def encode_cells(self, cells, role, on_progress):
        channels = [list(bytes.fromhex(cell.lstrip("#") or "000000")) for cell in cells]
        return EncodedColumn.from_vectors(np.array(channels, np.float32).reshape(-1, 3))


@contextlib.contextmanager
def register_plugins():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "FORMATS", [*formats.FORMATS, FEATHER])
        patch.setitem(ENCODERS, "color", ColorEncoder)
        yield

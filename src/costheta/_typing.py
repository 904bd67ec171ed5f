"""Type aliases. They are evaluated lazily, so no optional library is imported at run time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    import torch
    from distributed import Client
    from numpy.typing import ArrayLike
    from PIL.Image import Image
    from scipy.sparse import sparray, spmatrix

    from costheta import Collection, Files

Array = np.ndarray[Any, Any]


class SupportsEncode(Protocol):
    """A model object with an `encode` method, such as a `SentenceTransformer`."""

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        """Return one vector for each input."""


class SupportsFrame(Protocol):
    """A Polars, pandas or Arrow frame."""

    @property
    def columns(self) -> Any:
        """The columns, or their names."""

    def __arrow_c_stream__(self, *args: Any, **kwargs: Any) -> Any: ...


class _SupportsToFrame[Frame](Protocol):  # a series or a `Collection`
    def to_frame(self) -> Frame: ...


class _SupportsToCsr(Protocol):  # a sparse matrix
    def tocsr(self) -> Any: ...


class _SupportsDetach(Protocol):  # a tensor
    def detach(self) -> Any: ...


class _SupportsCompute(Protocol):  # a Dask array or frame
    def compute(self) -> Any: ...


type PathLike = str | os.PathLike[str]
type SparseMatrix = sparray | spmatrix
type DeviceLike = str | torch.device
type DaskClient = Client

# One vector, or one vector in each row.
type VectorsLike = ArrayLike | SparseMatrix | torch.Tensor
type DataFrameLike = pl.DataFrame | pd.DataFrame | pa.Table
type TableLike = (
    PathLike
    | Files
    | DataFrameLike
    | pl.LazyFrame
    | Collection[Any]
    | Iterable[PathLike | DataFrameLike]
)
type ImageLike = PathLike | Image | Array
# Vectors in memory, in a Dask array, in matrix files or in a column of a table.
type VectorSourceLike = VectorsLike | TableLike
# What every task accepts, with the frame type of its results. Optional libraries appear as
# protocols, since their classes are `Any` without stubs, and would then match every argument.
type SourceLike[Frame] = (
    Frame
    | _SupportsToFrame[Frame]
    | PathLike
    | Files
    | pl.LazyFrame
    | Sequence[object]
    | Iterator[object]
    | Array
    | _SupportsToCsr
    | _SupportsDetach
    | _SupportsCompute
)
# Conditions by column, a Polars expression, or a boolean for each row.
type FilterLike = Mapping[str, Any] | pl.Expr | ArrayLike
# Column names, or a mapping from column name to weight.
type ColumnSelector = str | Sequence[str] | Mapping[str, float]
# A model name, a directory, a model object, or a function from a list of inputs to vectors.
type ModelLike = PathLike | SupportsEncode | Callable[[list[Any]], VectorsLike]
# What a text is embedded as. "alike" is for a symmetric comparison. Cache keys contain the value.
type Role = Literal["query", "document", "alike"]

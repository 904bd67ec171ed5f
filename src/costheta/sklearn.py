"""A scikit-learn transformer for the exact cosine nearest-neighbor graph."""

from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from scipy import sparse

from costheta._optional import import_optional
from costheta._typing import Array, SparseMatrix, VectorsLike
from costheta.engine.matches import Matches
from costheta.validation.checks import OnZero
from costheta.vectors.search import neighbors, search

import_optional("sklearn", "sklearn")

from sklearn import get_config  # noqa: E402
from sklearn.base import (  # noqa: E402
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils._param_validation import Interval, StrOptions  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

if TYPE_CHECKING:
    from sklearn.utils import Tags

_DEFAULT_NEIGHBOR_COUNT = 5


class _Edges(NamedTuple):
    """Graph edges, sorted by row and then by distance."""

    rows: Array
    columns: Array
    distances: Array

    def select_edges(self, selector: Array | slice) -> "_Edges":
        return _Edges(self.rows[selector], self.columns[selector], self.distances[selector])


class NeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Transform vectors into a sparse graph of cosine distances, 1 - cosine, to the fitted rows.

    Estimators accept the graph with `metric="precomputed"`. Each row is sorted by distance. In
    `fit_transform`, a row starts with the sample itself, as an explicitly stored zero.

    Args:
        n_neighbors: The number of neighbors of each sample. In "distance" mode, a row has one more
            entry, for the sample itself. The default is 5 if `radius` is `None`, and else no limit.
        radius: The maximum distance of a neighbor, inclusive.
        mode: Whether the graph stores distances ("distance") or ones ("connectivity"). In
            "connectivity" mode, the sample itself counts toward `n_neighbors`.
        symmetric: Whether `fit_transform` adds the reverse of each edge, as UMAP requires.
        on_zero: Whether a zero vector raises ("raise"), has no neighbors ("skip") or is at
            distance 1 from every vector ("zero").

    Attributes:
        n_samples_fit_: The number of fitted rows.
        n_features_in_: The number of dimensions of the fitted rows.

    Examples:
        >>> from sklearn.cluster import DBSCAN
        >>> from sklearn.pipeline import make_pipeline
        >>> from costheta.sklearn import NeighborsTransformer
        >>> pipeline = make_pipeline(
        ...     NeighborsTransformer(radius=0.1), DBSCAN(0.1, min_samples=2, metric="precomputed")
        ... )
        >>> pipeline.fit_predict([[1, 0], [9, 1], [0, 1], [1, 9]]).tolist()
        [0, 0, 1, 1]
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_neighbors": [Interval(Integral, 1, None, closed="left"), None],
        "radius": [Interval(Real, 0, None, closed="both"), None],
        "mode": [StrOptions({"distance", "connectivity"})],
        "symmetric": ["boolean"],
        "on_zero": [StrOptions({"raise", "skip", "zero"})],
    }

    def __init__(
        self,
        *,
        n_neighbors: int | None = None,
        radius: float | None = None,
        mode: Literal["distance", "connectivity"] = "distance",
        symmetric: bool = False,
        on_zero: OnZero = "raise",
    ) -> None:
        """Store the parameters, which `fit` validates."""
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.mode = mode
        self.symmetric = symmetric
        self.on_zero = on_zero

    def fit(self, X: VectorsLike, y: object = None) -> Self:  # noqa: N803
        """Store `X` as the corpus, without copying it.

        Args:
            X: A dense or sparse array with one vector in each row. Zero vectors are detected only
                when the corpus is searched.
            y: Ignored.

        Returns:
            This transformer.

        Raises:
            ValueError: A parameter is invalid, or `X` is not a non-empty 2-D array of finite
                numbers.

        Examples:
            >>> from costheta.sklearn import NeighborsTransformer
            >>> NeighborsTransformer().fit([[1, 0], [3, 4], [0, 1]]).n_samples_fit_
            3
        """
        self._validate_params()
        self._rows = validate_data(self, X, accept_sparse="csr")
        self.n_samples_fit_ = self._n_features_out = self._rows.shape[0]
        return self

    def transform(self, X: VectorsLike) -> SparseMatrix:  # noqa: N803
        """Compute the graph from each row of `X` to its neighbors among the fitted rows.

        Args:
            X: A dense or sparse array with one query vector in each row.

        Returns:
            A float64 CSR matrix of shape (rows of `X`, `n_samples_fit_`).

        Raises:
            NotFittedError: The transformer has not been fitted.
            ZeroVectorError: A query or a fitted row is all zeros, and `on_zero` is "raise".
            ValueError: `X` has a non-finite value, or a dimension count other than the fitted one.

        Examples:
            >>> from costheta.sklearn import NeighborsTransformer
            >>> transformer = NeighborsTransformer(n_neighbors=1).fit([[1, 0], [3, 4], [0, 1]])
            >>> transformer.transform([[4, 3]]).toarray()
            array([[0.2 , 0.04, 0.  ]])
        """
        check_is_fitted(self)
        queries = validate_data(self, X, accept_sparse="csr", reset=False)
        matches = search(
            queries,
            self._rows,
            k=self._get_max_row_entries(),
            min_score=self._get_min_score(),
            on_zero=self.on_zero,
        )
        return self._build_graph(self._to_edges(matches), len(matches))

    def fit_transform(self, X: VectorsLike, y: object = None) -> SparseMatrix:  # noqa: N803
        """Fit `X` and compute the graph among its rows, at about half the cost of `transform`.

        Args:
            X: A dense or sparse array with one vector in each row.
            y: Ignored.

        Returns:
            A square float64 CSR matrix, with one row and one column for each row of `X`.

        Raises:
            ZeroVectorError: A row is all zeros, and `on_zero` is "raise".
            ValueError: A parameter is invalid, or `X` is not a non-empty 2-D array of finite
                numbers.

        Examples:
            >>> from costheta.sklearn import NeighborsTransformer
            >>> transformer = NeighborsTransformer(n_neighbors=1)
            >>> transformer.fit_transform([[1, 0], [3, 4], [0, 1]]).toarray()
            array([[0. , 0.4, 0. ],
                   [0. , 0. , 0.2],
                   [0. , 0.2, 0. ]])
        """
        self.fit(X)
        row_count = self.n_samples_fit_
        max_entries = self._get_max_row_entries()
        # One entry is the sample itself. If it is the only one, the search still validates `X`.
        k = None if max_entries is None else max(max_entries - 1, 1)
        matches = neighbors(self._rows, k=k, min_score=self._get_min_score(), on_zero=self.on_zero)
        edges = self._to_edges(matches)
        if max_entries == 1:
            edges = edges.select_edges(slice(0))
        if self.symmetric:
            edges = _add_reverse_edges(edges, row_count)
        return self._build_graph(_add_self_loops(edges, row_count), row_count)

    def __sklearn_tags__(self) -> "Tags":
        """Declare that sparse input is supported."""
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _get_max_row_entries(self) -> int | None:
        if self.n_neighbors is None and self.radius is not None:
            return None
        neighbor_count = int(self.n_neighbors or _DEFAULT_NEIGHBOR_COUNT)
        return neighbor_count + 1 if self.mode == "distance" else neighbor_count

    def _get_min_score(self) -> float | None:
        if self.radius is None:
            return None
        # The margin covers the rounding of the subtraction. `_to_edges` applies the exact radius.
        return 1 - min(float(self.radius), 2) - 1e-13

    def _to_edges(self, matches: Matches) -> _Edges:
        distances = (1 - matches.score).round(12)  # like scores, so that 1 - 0.7 is within 0.3
        edges = _Edges(matches.left, matches.right, distances)
        return edges if self.radius is None else edges.select_edges(distances <= self.radius)

    def _build_graph(self, edges: _Edges, row_count: int) -> SparseMatrix:
        data = edges.distances if self.mode == "distance" else np.ones(len(edges.rows))
        indptr = edges.rows.searchsorted(np.arange(row_count + 1))
        graph = sparse.csr_matrix((data, edges.columns, indptr), (row_count, self.n_samples_fit_))
        if get_config().get("sparse_interface") == "sparray":
            return sparse.csr_array(graph)
        return graph


def _add_self_loops(edges: _Edges, row_count: int) -> _Edges:
    row_indices = np.arange(row_count)
    row_starts = edges.rows.searchsorted(row_indices)
    return _Edges(
        np.insert(edges.rows, row_starts, row_indices),
        np.insert(edges.columns, row_starts, row_indices),
        np.insert(edges.distances, row_starts, 0.0),
    )


def _add_reverse_edges(edges: _Edges, row_count: int) -> _Edges:
    """Symmetrize `edges`. SciPy would drop the zeros between duplicates, and sort by column."""
    forward_keys = edges.rows * row_count + edges.columns
    reverse_keys = edges.columns * row_count + edges.rows
    keys, first_indices = np.unique(np.concatenate([forward_keys, reverse_keys]), return_index=True)
    rows, columns = np.divmod(keys, row_count)
    distances = np.tile(edges.distances, 2)[first_indices]
    return _Edges(rows, columns, distances).select_edges(np.lexsort((distances, rows)))

"""The result types of vector searches."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, overload

import numpy as np

from costheta._typing import Array

if TYPE_CHECKING:
    import polars
    from scipy.sparse import csr_array

_MAX_REPR_HITS = 6


@dataclass(frozen=True, eq=False)
class Hits:
    """The hits of one query, in descending order of score.

    Iteration and integer indexing return (corpus row index, score). A slice returns `Hits`.

    Attributes:
        left: The query's index, repeated for each hit; int64 of shape (hits,).
        right: The corpus row indices; int64 of shape (hits,).
        score: The scores; float64 of shape (hits,).

    Examples:
        >>> import costheta as ct
        >>> hits = ct.search([1, 0], [[3, 4], [1, 0]])[0]
        >>> list(hits)
        [(1, 1.0), (0, 0.6)]
    """

    left: Array
    right: Array
    score: Array

    def __len__(self) -> int:
        """Return the number of hits."""
        return len(self.right)

    def __iter__(self) -> Iterator[tuple[int, float]]:
        """Iterate over (corpus row index, score)."""
        return zip(self.right.tolist(), self.score.tolist(), strict=True)

    @overload
    def __getitem__(self, index: int) -> tuple[int, float]: ...
    @overload
    def __getitem__(self, index: slice) -> "Hits": ...
    def __getitem__(self, index: int | slice) -> "tuple[int, float] | Hits":
        """Return (corpus row index, score) for an integer, or `Hits` for a slice."""
        if isinstance(index, slice):
            return Hits(self.left[index], self.right[index], self.score[index])
        return int(self.right[index]), float(self.score[index])


class Matches:
    """Scored pairs in three flat arrays, sorted by `left`, descending `score`, then `right`.

    It is also a sequence with one `Hits` per query: `len(matches)` is the number of queries, and
    `matches[i]` contains the hits of query i, which may be empty.

    Attributes:
        left: The query indices; int64 of shape (hits,).
        right: The corpus row indices; int64 of shape (hits,).
        score: The scores; float64 of shape (hits,).
        shape: (number of queries, number of corpus rows).

    Examples:
        >>> import costheta as ct
        >>> matches = ct.search([[1, 0], [0, 1]], [[3, 4], [1, 0]], k=1)
        >>> matches.right.tolist(), matches.score.tolist()
        ([1, 0], [1.0, 0.8])
        >>> list(matches[1])
        [(0, 0.8)]
    """

    __slots__ = ("left", "right", "score", "shape")

    def __init__(self, left: Array, right: Array, score: Array, shape: tuple[int, int]) -> None:
        """Store the arrays, which must already be sorted, without copying them."""
        self.left = left
        self.right = right
        self.score = score
        self.shape = shape

    def __len__(self) -> int:
        """Return the number of queries."""
        return self.shape[0]

    def __getitem__(self, query_index: int) -> Hits:
        """Return the hits of the query at `query_index`, which may be negative."""
        query_count = len(self)
        if not -query_count <= operator.index(query_index) < query_count:
            raise IndexError(
                f"Query index {query_index} is out of range for {query_count} queries."
            )
        query_index %= query_count
        selection = slice(*self.left.searchsorted((query_index, query_index + 1)))
        return Hits(self.left[selection], self.right[selection], self.score[selection])

    def __iter__(self) -> Iterator[Hits]:
        """Iterate over the hits of each query."""
        return (self[query_index] for query_index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        """Return whether `other` has the same shape, pairs and scores."""
        if not isinstance(other, Matches):
            return NotImplemented
        return all(
            np.array_equal(getattr(self, name), getattr(other, name)) for name in self.__slots__
        )

    def __repr__(self) -> str:
        """Return the sizes and a table of the first hits."""
        hit_count = len(self.score)
        lines = [f"Matches(queries={len(self)}, rows={self.shape[1]}, hits={hit_count})"]
        if hit_count:
            lines.append(f"{'left':>8} {'right':>8} {'score':>10}")
        for i in range(min(hit_count, _MAX_REPR_HITS)):
            lines.append(f"{self.left[i]:>8} {self.right[i]:>8} {self.score[i]:>10.6g}")
        if hit_count > _MAX_REPR_HITS:
            lines.append("     ...")
        return "\n".join(lines)

    @property
    def counts(self) -> Array:
        """The number of hits of each query; int64 of shape (queries,)."""
        return np.bincount(self.left, minlength=len(self))

    @property
    def rank(self) -> Array:
        """The 1-based rank of each hit within its query; int64 of shape (hits,)."""
        counts = self.counts
        starts = np.cumsum(counts) - counts
        return np.arange(1, len(self.left) + 1) - starts.repeat(counts)

    def where(self, keep: Array) -> "Matches":
        """Filter the hits with a boolean mask.

        Args:
            keep: A boolean array of shape (hits,) that is true for the hits to keep.

        Returns:
            A new `Matches` with the same `shape`.

        Raises:
            IndexError: If `keep` does not have one element per hit.

        Examples:
            >>> import costheta as ct
            >>> matches = ct.search([1, 0], [[3, 4], [1, 0]])
            >>> matches.where(matches.score < 1).right.tolist()
            [0]
        """
        return Matches(self.left[keep], self.right[keep], self.score[keep], self.shape)

    def to_arrays(self, k: int | None = None, *, fill: float | None = None) -> tuple[Array, Array]:
        """Return the corpus row indices and the scores as two arrays with one row per query.

        Args:
            k: The number of hits to keep per query. By default, the largest count of any query.
            fill: The score that pads a query with fewer than `k` hits. The padded row index is -1.

        Returns:
            The row indices (int64) and the scores (float64), both of shape (queries, k).

        Raises:
            ValueError: If a query has fewer than `k` hits and `fill` is `None`.

        Examples:
            >>> import costheta as ct
            >>> matches = ct.search([[1, 0], [0, 1]], [[3, 4], [1, 0]], min_score=0.5)
            >>> row_indices, scores = matches.to_arrays(fill=0.0)
            >>> row_indices.tolist(), scores.tolist()
            ([[1, 0], [0, -1]], [[1.0, 0.6], [0.8, 0.0]])
        """
        counts = self.counts
        if k is None:
            k = int(counts.max(initial=0))
        if fill is None and (counts < k).any():
            query_index = int(np.argmax(counts < k))
            raise ValueError(
                f"Query {query_index} has {counts[query_index]} hits, fewer than k={k}. "
                "Pass fill=float('nan') to pad the arrays."
            )
        row_indices = np.full((len(self), k), -1)
        scores = np.full((len(self), k), fill or 0.0, np.float64)
        output_mask = np.arange(k) < counts[:, None]
        top_k_mask = self.rank <= k
        row_indices[output_mask] = self.right[top_k_mask]
        scores[output_mask] = self.score[top_k_mask]
        return row_indices, scores

    def to_sparse(self) -> "csr_array":
        """Return the scores as a SciPy CSR array.

        Returns:
            A float64 `csr_array` of shape (queries, corpus rows) with one stored entry per hit. A
            hit with score 0 is an explicit zero.

        Examples:
            >>> import costheta as ct
            >>> matches = ct.search([[1, 0], [0, 1]], [[3, 4], [1, 0]], k=1)
            >>> matches.to_sparse().toarray().tolist()
            [[0.0, 1.0], [0.8, 0.0]]
        """
        from scipy.sparse import csr_array

        return csr_array((self.score, (self.left, self.right)), shape=self.shape)

    def to_frame(self) -> "polars.DataFrame":
        """Return the hits as a Polars frame.

        Returns:
            One row per hit, with the columns `left` (Int64), `right` (Int64) and `score` (Float64).

        Examples:
            >>> import costheta as ct
            >>> ct.search([1, 0], [[3, 4], [1, 0]]).to_frame().rows()
            [(0, 1, 1.0), (0, 0, 0.6)]
        """
        import polars

        return polars.DataFrame({"left": self.left, "right": self.right, "score": self.score})

"""`Encoder`, the interface through which every task turns cells into vectors."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from costheta._typing import Array, ModelLike, Role
from costheta.datasets.fields import Field
from costheta.engine.progress import ProgressCallback
from costheta.validation.checks import OnZero
from costheta.validation.conversion import to_texts

if TYPE_CHECKING:
    from costheta.encoders.image.duplicates import DocumentComparator
    from costheta.encoders.text.vocabulary import Vocabulary
    from costheta.models.resolution import ResolvedModel


@dataclass(frozen=True)
class EncoderOptions:
    """The options of a task that concern its encoders."""

    model: ModelLike | None = None
    on_zero: OnZero = "raise"
    # Fits TF-IDF vectors to texts. If given, text is compared by its terms, however short.
    fit_terms: "Callable[[list[str]], tuple[Any, Vocabulary]] | None" = None


@dataclass(frozen=True)
class EncodedColumn:
    """A vector for each cell. That of a missing or unreadable cell is all zeros."""

    vectors: Any  # a dense or sparse matrix, or `Shards`
    valid_mask: Array
    unreadable_rows: Sequence[int] = ()
    # Returns a rank for each row. Among duplicates, the one to keep has the highest.
    compute_keep_ranks: Callable[[], Array] | None = None
    document_comparator: "DocumentComparator | None" = None  # numbers the rows of all fields
    vocabulary: "Vocabulary | None" = None  # the term of each dimension

    @classmethod
    def from_vectors(cls, vectors: Any) -> Self:
        """Return a column in which each non-zero row of a dense or CSR matrix is valid."""
        if isinstance(vectors, np.ndarray):
            return cls(vectors, np.asarray(vectors.any(axis=1)))
        return cls(vectors, np.diff(vectors.indptr) > 0)

    def slice_rows(self, start: int, stop: int) -> Self:
        """Return the rows from `start` to `stop`."""
        compute_ranks = self.compute_keep_ranks
        return replace(
            self,
            vectors=self.vectors[start:stop],
            valid_mask=self.valid_mask[start:stop],
            unreadable_rows=[row - start for row in self.unreadable_rows if start <= row < stop],
            compute_keep_ranks=compute_ranks and (lambda: compute_ranks()[start:stop]),
        )


class Encoder:
    """Turns cells into vectors. A subclass needs only `encode_cells`, and an entry in `ENCODERS`.

    For use in a `Collection`, it must return dense float32 vectors, each of which depends only on
    its own cell.
    """

    duplicate_min_score = 0.9  # the default threshold of `dedupe`
    is_lexical = False  # whether its vectors are sparse unit vectors of terms
    is_text = False  # whether its cells are natural language, whose numbers and words matter
    finds_copies = False  # whether a lower score than `duplicate_min_score` means nothing
    is_slow = False  # whether encoding takes much longer than searching
    model: "ResolvedModel | None" = None

    def __init__(self, options: EncoderOptions) -> None:
        self.options = options

    def encode_cells(
        self, cells: list[Any], role: Role, on_progress: ProgressCallback | None
    ) -> EncodedColumn:
        """Return the vectors of `cells`. A missing cell is an empty string."""
        raise NotImplementedError

    def read_cells(self, field: Field) -> list[Any]:
        """Return the cells of `field`, as `encode_cells` takes them."""
        return field.get_texts()

    def encode_fields(
        self, fields: Sequence[Field], on_progress: ProgressCallback | None
    ) -> list[EncodedColumn]:
        """Return the vectors of each of `fields`, all in one vector space."""
        cell_lists = [self.read_cells(field) for field in fields]
        cells = list(itertools.chain.from_iterable(cell_lists))
        column = self.encode_cells(cells, "alike", on_progress)
        return split_column(column, [len(cells) for cells in cell_lists])

    def encode_items(self, items: list[Any], role: Role) -> EncodedColumn:
        """Return the vectors of `items` that the user named one by one, so none may be skipped."""
        return self.encode_cells(items, role, None)

    def encode_queries(self, queries: Any, on_progress: ProgressCallback | None) -> Array:
        """Return the vectors of one query or of many."""
        return self.encode_cells(to_texts(queries, "queries"), "query", on_progress).vectors

    def create_probe_cell(self) -> Any:
        """Return a fixed cell whose vector identifies the model, or `None` to use stored rows."""
        return None


def split_column(column: EncodedColumn, row_counts: list[int]) -> list[EncodedColumn]:
    """Return `column` as consecutive parts with `row_counts` rows."""
    if len(row_counts) == 1:
        return [column]
    offsets = itertools.accumulate(row_counts, initial=0)
    return [column.slice_rows(start, stop) for start, stop in itertools.pairwise(offsets)]

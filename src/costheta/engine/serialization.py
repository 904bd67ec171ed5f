"""The names under which a prepared corpus is stored.

Stored names are part of the saved format: a rename changes only the class or attribute that a
stored name maps to.
Increment a layout's version when a key is added, or an array's contents change.
"""

from costheta.engine.join import Corpus
from costheta.engine.rows import DuplicateGroups, Rows
from costheta.engine.screens.blas import BlasScreen, NoScreen
from costheta.engine.screens.int8 import Basis, Int8Screen
from costheta.engine.sparse.csr import SparseRows
from costheta.engine.sparse.inverted_index import InvertedIndex, WeightedRows
from costheta.kernels import int8_tile
from costheta.kernels.int8_codes import ErrorMargins, RowCodes
from costheta.kernels.sparse.inverted_index import Postings
from costheta.kernels.sparse.rows import Csr, RowNorms

DENSE_LAYOUT = f"dense 1, {int8_tile.INSTRUCTION.name if int8_tile.IS_AVAILABLE else 'BLAS'}"
SPARSE_LAYOUT = "sparse 1"

# Stored class name: (Python class, {stored key: attribute name}).
STORED_CLASSES: dict[str, tuple[type, dict[str, str]]] = {
    "Corpus": (
        Corpus,
        {
            "rows": "rows",
            "as_dot": "as_dot",
            "kind": "screen_type",
            "screen": "screen",
            "inverted": "inverted_index",
        },
    ),
    "Rows": (
        Rows,
        {
            "values": "values",
            "longest": "max_norm",
            "has_zeros": "has_zeros",
            "usable": "valid_mask",
            "copies": "duplicate_groups",
            "picked": "row_indices",
            "measures": "statistics",
        },
    ),
    "Copies": (
        DuplicateGroups,
        {
            "_count": "_row_count",
            "_rows": "_member_indices",
            "_sizes": "_group_sizes",
            "_latest": "_mask_cache",
        },
    ),
    "Int8Screen": (
        Int8Screen,
        {
            "_corpus": "_corpus",
            "_unit": "_scale",
            "_stages": "_stage_count",
            "_steps": "_words_per_stage",
            "_ones": "_ones_query",
            "basis": "basis",
            "_margins": "_margins",
            "_codes": "_codes",
        },
    ),
    "Basis": (Basis, {"axis": "axis", "rotation": "rotation"}),
    "Margins": (
        ErrorMargins,
        {"balance": "balance", "whole": "estimate_error", "across": "residual_error"},
    ),
    "RowCodes": (
        RowCodes,
        {"panels": "panels", "scale": "scales", "along": "axis_components", "radius": "radii"},
    ),
    "BlasScreen": (BlasScreen, {"_corpus": "_corpus", "_unit": "_scale"}),
    "NoScreen": (NoScreen, {}),
    "SparseRows": (SparseRows, {"csr": "csr", "shape": "shape"}),
    "Csr": (Csr, {"starts": "indptr", "columns": "indices", "values": "data"}),
    "Measures": (RowNorms, {"squares": "squared_norms", "weights": "weights"}),
    "Inverted": (
        InvertedIndex,
        {
            "corpus": "corpus",
            "scales": "scales",
            "_width": "_column_count",
            "_known": "_source_columns",
            "_counts": "_posting_counts",
            "postings": "postings",
        },
    ),
    "Weighted": (WeightedRows, {"rows": "rows", "measures": "norms"}),
    "Postings": (
        Postings,
        {
            "starts": "indptr",
            "rows": "row_indices",
            "weights": "weights",
            "full_numbers": "dense_indices",
            "full": "dense_columns",
        },
    ),
}

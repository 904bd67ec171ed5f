"""A recommender as a saved directory. docs/reference/storage-format.md gives the format."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from costheta._typing import PathLike
from costheta.engine.sparse.csr import SparseRows
from costheta.storage.data_files import DataFiles
from costheta.storage.store import DirectoryStore, Manifest
from costheta.tasks.recommend.ids import IdIndex, ItemCatalogue
from costheta.tasks.recommend.inputs import RatingColumns, Ratings, RecommenderSettings
from costheta.tasks.recommend.model import NeighborhoodModel

_STORE_KIND = "recommender"


class RecommenderState(NamedTuple):
    """Everything that a saved recommender contains."""

    columns: RatingColumns
    ratings: Ratings
    model: NeighborhoodModel
    catalogue: ItemCatalogue


def save_state(
    state: RecommenderState, directory: PathLike, replace: bool, source_directory: Path | None
) -> None:
    """Write `state` to `directory`. `source_directory` is where it was opened from, if anywhere."""
    columns, ratings, model, catalogue = state
    neighbors = model.item_neighbors
    store = DirectoryStore(directory, _STORE_KIND)
    with store.lock_for_creation(replace, source_directory) as files:
        contents = {
            "columns": columns.to_dict(),
            "settings": model.settings.to_dict(),
            "blank_rows": ratings.skipped_row_count,
            "users": files.write_table("users", ratings.users.values.to_frame()),
            "items": files.write_table("items", ratings.items.values.to_frame()),
            "ratings": _write_matrix(ratings.interactions, files),
            "neighbors": None if neighbors is None else _write_matrix(neighbors, files),
            "catalogue": files.write_table("catalogue", catalogue.frame),
            "catalogue_id": catalogue.id_column,
        }
        store.commit_manifest(contents, files)


def load_state(directory: PathLike) -> RecommenderState:
    return DirectoryStore(directory, _STORE_KIND).load_latest_commit(_read_state)


def _read_state(manifest: Manifest) -> RecommenderState:
    contents, files = manifest.contents, manifest.files
    columns = RatingColumns.from_dict(contents["columns"])
    settings = RecommenderSettings.from_dict(contents["settings"])
    users = IdIndex(files.read_table(contents["users"]).to_series())
    items = IdIndex(files.read_table(contents["items"]).to_series())
    interactions = _read_matrix(contents["ratings"], files, len(items))
    neighbors = None
    if contents["neighbors"] is not None:
        neighbors = _read_matrix(contents["neighbors"], files, len(items))
    return RecommenderState(
        columns,
        Ratings(users, items, interactions, settings.scale, contents["blank_rows"]),
        NeighborhoodModel(interactions, settings, neighbors),
        ItemCatalogue(files.read_table(contents["catalogue"]), contents["catalogue_id"], items),
    )


def _write_matrix(matrix: SparseRows, files: DataFiles) -> dict[str, str]:
    csr = matrix.csr
    arrays = {"starts": csr.indptr, "columns": csr.indices, "values": csr.data}
    return {key: files.write_array(key, array) for key, array in arrays.items()}


def _read_matrix(file_names: dict[str, str], files: DataFiles, column_count: int) -> SparseRows:
    indptr = files.read_array(file_names["starts"])
    indices = files.read_array(file_names["columns"]).view(np.int32)
    data = files.read_array(file_names["values"])
    return SparseRows.from_arrays(indptr, indices, data, column_count)

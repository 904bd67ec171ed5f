"""A feature vector for each patch of an image."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from costheta._typing import Array, PathLike
from costheta.models.image import ImageModel, load_image_model
from costheta.models.resolution import resolve_model

type PatchModel = PathLike | Callable[[list[Image.Image]], Any]

_TILE_SIZE = 36  # in patches; the cost of attention is quadratic in a tile's area
_TILE_OVERLAP = 2
_PROBE_IMAGE_SIZE = 224
_MAX_SAMPLE_COUNT = 4096
_POSITIONAL_AXIS_COUNT = 12
_MIN_LAYER_COUNT_TO_TRUNCATE = 5


@dataclass(frozen=True)
class PatchEncoder:
    """`embed_images` returns an array of shape (images, rows, columns, features)."""

    embed_images: Callable[[list[Image.Image]], Any]
    patch_size: int  # in pixels

    @classmethod
    def from_model(cls, model: PatchModel) -> Self:
        """Load a named model, or measure the patch size of a function."""
        source, function = resolve_model(model, "image")
        if source is not None:
            truncated_model = _truncate_layers(load_image_model(source))
            return cls(truncated_model.embed_patches, truncated_model.patch_size)
        shape = np.shape(function([Image.new("RGB", (_PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE))]))
        if len(shape) != 4 or shape[1] != shape[2] or not 1 < shape[1] <= _PROBE_IMAGE_SIZE:
            raise ValueError(
                f"The model returned an array of shape {shape} for one square image. It must "
                "return images x rows x columns x features."
            )
        return cls(function, _PROBE_IMAGE_SIZE // shape[1])

    def extract_features(
        self,
        image: Image.Image,
        grid: tuple[int, int],
        record_work: Callable[[float], object] = float,
    ) -> Array:
        """Return the features of `image` scaled to `grid` (rows, columns), a tile at a time."""
        patch_width, patch_height = image.width / grid[1], image.height / grid[0]
        features = None
        tiles = itertools.product(*map(_split_into_tiles, grid))
        for (rows, padded_rows), (columns, padded_columns) in tiles:
            size = len(padded_columns) * self.patch_size, len(padded_rows) * self.patch_size
            box = (
                padded_columns.start * patch_width,
                padded_rows.start * patch_height,
                min(padded_columns.stop * patch_width, image.width),
                min(padded_rows.stop * patch_height, image.height),
            )
            tile = image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)
            tile_features = np.asarray(self.embed_images([tile]), np.float32)[0]
            if features is None:
                features = np.empty((*grid, tile_features.shape[-1]), np.float32)
            top, left = rows.start - padded_rows.start, columns.start - padded_columns.start
            interior = tile_features[top : top + len(rows), left : left + len(columns)]
            features[np.ix_(rows, columns)] = interior
            record_work(len(rows) * len(columns))
        return np.asarray(features)

    def compute_positional_axes(self, grid: tuple[int, int]) -> Array:
        """Return the principal axes of a uniform image's patches, which encode only position."""
        uniform_image = Image.new("RGB", grid[::-1], "grey")
        features = self.extract_features(uniform_image, grid).reshape(math.prod(grid), -1)
        centered = features - features.mean(axis=0)
        _, singular_values, axes = np.linalg.svd(centered, full_matrices=False)
        return axes[singular_values > 1e-3 * np.linalg.norm(features)][:_POSITIONAL_AXIS_COUNT]


def fit_whitening_transform(features: Array) -> Callable[[Array], Array]:
    """Return a regularized PCA whitening, which emphasizes what is rare among `features`."""
    rows = features.reshape(-1, features.shape[-1])
    rows = rows[:: math.ceil(len(rows) / _MAX_SAMPLE_COUNT)]
    mean = rows.mean(axis=0)
    eigenvalues, axes = np.linalg.eigh((rows - mean).T @ (rows - mean))
    # Adding the mean eigenvalue avoids amplifying the directions that contain only noise.
    axes /= np.sqrt(np.maximum(eigenvalues, 0) + (eigenvalues.mean() or 1))
    return lambda vectors: (vectors - mean) @ axes


def _split_into_tiles(length: int) -> list[tuple[range, range]]:
    """Return equal ranges that cover `length`, each with the padded range that the model sees."""
    offsets = np.linspace(0, length, math.ceil(length / _TILE_SIZE) + 1).round().astype(int)
    return [
        (
            range(start, stop),
            range(max(start - _TILE_OVERLAP, 0), min(stop + _TILE_OVERLAP, length)),
        )
        for start, stop in itertools.pairwise(offsets.tolist())
    ]


@functools.lru_cache(maxsize=1)
def _truncate_layers(model: ImageModel) -> ImageModel:
    """Return the first half of a transformer. Later layers encode category, not instance.

    The result shares its weights with `model`, which is unchanged.
    """
    import torch

    truncated_model = copy.copy(model)
    shared_weights = {id(weight): weight for weight in model.network.parameters()}
    truncated_model.network = copy.deepcopy(model.network, shared_weights)
    tower = truncated_model.vision_tower
    layer_count = getattr(tower.config, "num_hidden_layers", 0)
    if layer_count >= _MIN_LAYER_COUNT_TO_TRUNCATE:
        for layers in list(tower.modules()):
            if isinstance(layers, torch.nn.ModuleList) and len(layers) == layer_count:
                del layers[layer_count // 2 :]
    return truncated_model

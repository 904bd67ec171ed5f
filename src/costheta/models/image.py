"""A pretrained image model from transformers: a vector for each image, or for each patch."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from costheta._optional import import_optional
from costheta._typing import Array
from costheta.models.resolution import DEFAULT_IMAGE_MODEL, ModelSource, wrap_load_errors
from costheta.models.sentence_transformer import limit_torch_threads

_DEFAULT_INPUT_SIZE = 224
_DEFAULT_PATCH_SIZE = 32  # the total stride of convolutional and hierarchical networks
_MAX_ASPECT_RATIO = 8  # processors scale the short side, so a thin image would exhaust memory


class ImageModel:
    """transformers' `network` and `processor`, for images of about `input_size` pixels."""

    def __init__(self, source: ModelSource) -> None:
        torch = import_optional("torch", "models")
        transformers = import_optional("transformers", "models")
        options = {"revision": source.revision, "trust_remote_code": False}
        with wrap_load_errors(source), _suppress_warnings(transformers.utils.logging):
            self.network, loading_info = transformers.AutoModel.from_pretrained(
                source.name, dtype=torch.float32, output_loading_info=True, **options
            )
            is_image_input = self.vision_tower.main_input_name == "pixel_values"
            if not is_image_input or self.network.config.is_encoder_decoder:
                raise ValueError(f"it is not an image embedding model like {DEFAULT_IMAGE_MODEL}")
            # transformers initializes missing weights, such as ViT's pooler, at random.
            missing_keys = [key for key in loading_info["missing_keys"] if "mask_token" not in key]
            if any("pooler" not in key for key in missing_keys):
                raise ValueError("some of its weights are missing")
            self.processor = transformers.AutoImageProcessor.from_pretrained(source.name, **options)
        self.name = source.name
        self._has_pooler = not missing_keys
        size = dict(getattr(self.processor, "size", None) or {})
        self.input_size = int(
            size.get("shortest_edge") or size.get("height") or _DEFAULT_INPUT_SIZE
        )
        self.network.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    @property
    def vision_tower(self) -> Any:
        """The image half of a joint model such as CLIP, or else the whole network."""
        return getattr(self.network, "vision_model", self.network)

    @property
    def patch_size(self) -> int:
        """The side length of one patch, in pixels."""
        config = getattr(self.network.config, "vision_config", self.network.config)
        if hasattr(config, "depths"):
            return _DEFAULT_PATCH_SIZE
        return getattr(config, "patch_size", _DEFAULT_PATCH_SIZE)

    def __call__(self, images: Sequence[Image.Image]) -> Array:
        """Return a float32 row for each RGB image, preprocessed as the model prescribes."""
        import torch

        inputs = self.processor(images=list(map(_limit_aspect_ratio, images)), return_tensors="pt")
        forward = getattr(self.network, "get_image_features", self.network)
        with torch.inference_mode(), limit_torch_threads():
            output = forward(**inputs.to(self.network.device))
            pooled = getattr(output, "pooler_output", None) if self._has_pooler else None
            if pooled is None:
                states = output.last_hidden_state
                pooled = states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))
            return pooled.flatten(1).cpu().numpy()

    def embed_patches(self, images: Sequence[Image.Image]) -> Array:
        """Return features of shape (images, rows, columns, dimensions), without resizing.

        All `images` have one size, a multiple of `patch_size`.
        """
        import torch

        pixels = np.stack([np.asarray(image, np.float32) for image in images]) / np.float32(255)
        pixels -= np.float32(self.processor.image_mean)
        pixels /= np.float32(self.processor.image_std)
        options = {}
        if "interpolate_pos_encoding" in inspect.signature(self.vision_tower.forward).parameters:
            options["interpolate_pos_encoding"] = True
        with torch.inference_mode(), limit_torch_threads():
            batch = torch.from_numpy(pixels).permute(0, 3, 1, 2).to(self.network.device)
            output = self.vision_tower(pixel_values=batch, **options)
            states = output.last_hidden_state.cpu().numpy()
        if states.ndim == 4:
            return states.transpose(0, 2, 3, 1)
        row_count, column_count = (length // self.patch_size for length in pixels.shape[1:3])
        # Class and register tokens come first.
        patch_states = states[:, -row_count * column_count :]
        return patch_states.reshape(len(images), row_count, column_count, -1)


@functools.lru_cache(maxsize=2)
def load_image_model(source: ModelSource) -> ImageModel:
    """Load the model at `source`. The two most recent stay in memory."""
    return ImageModel(source)


def _limit_aspect_ratio(image: Image.Image) -> Image.Image:
    max_length = _MAX_ASPECT_RATIO * min(image.size)
    return image.resize((min(image.width, max_length), min(image.height, max_length)))


@contextlib.contextmanager
def _suppress_warnings(transformers_logging: Any) -> Iterator[None]:
    """Hide the warning about a classifier's unused head, which reads like an error."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)

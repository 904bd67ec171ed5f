"""The encoder of images: by the built-in descriptor, or by a model."""

__lazy_modules__ = ["costheta.models.cache", "costheta.models.image"]

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from costheta._logging import logger
from costheta._typing import Array, Role
from costheta.datasets.fields import Field
from costheta.encoders.base import EncodedColumn, Encoder, EncoderOptions
from costheta.encoders.image import descriptor
from costheta.encoders.image.decoding import (
    MAX_PIXEL_COUNT,
    DecodedImage,
    ImageReadError,
    compute_content_digest,
    decode_image,
    open_image,
)
from costheta.encoders.image.duplicates import DocumentComparator, is_document, rank_copies
from costheta.engine import threads
from costheta.engine.progress import ProgressCallback, ProgressTracker
from costheta.models.cache import embed_with_cache
from costheta.models.image import load_image_model
from costheta.models.resolution import ResolvedModel, call_model, resolve_model

_MODEL_MIN_SCORE = 0.95
_CACHE_VERSION = 2  # increment when a model would give an image another vector or other metadata
_BATCH_SIZE = 16
_FUNCTION_INPUT_SIZE = 512
_METADATA_COLUMN_COUNT = 6  # see `_extract_metadata`
_MAX_GRAYSCALE_CHANNEL_DIFFERENCE = 4
_PROBE_IMAGE_SIZE = 224


class ImageEncoder(Encoder):
    """Encodes paths, PIL images and pixel arrays."""

    is_slow = True

    def __init__(self, options: EncoderOptions) -> None:
        super().__init__(options)
        if options.model is None:
            self.finds_copies, self.duplicate_min_score = True, descriptor.MIN_SCORE
        else:
            self.model = resolve_model(options.model, "image")
            self.duplicate_min_score = _MODEL_MIN_SCORE

    def read_cells(self, field: Field) -> list[Any]:
        return field.dataset.locate_images(field.get_texts())

    def encode_cells(
        self, cells: list[Any], role: Role, on_progress: ProgressCallback | None
    ) -> EncodedColumn:
        images = embed_images(cells, model=self.model, on_progress=on_progress)
        return EncodedColumn(
            images.vectors,
            np.asarray(images.vectors.any(axis=1)),
            unreadable_rows=list(images.skip_reasons),
            compute_keep_ranks=lambda: rank_copies(cells, images.quality),
            document_comparator=images.document_comparator,
        )

    def encode_items(self, items: list[Any], role: Role) -> EncodedColumn:
        for image in items:
            open_image(image, min_side_length=1)  # raises if it is unreadable
        return self.encode_cells(items, role, None)

    def encode_queries(self, queries: Any, on_progress: ProgressCallback | None) -> Array:
        if hasattr(queries, "columns"):
            raise TypeError("queries is a table. Pass its column of paths.")
        is_pixel_array = getattr(queries, "ndim", 0) in (2, 3)
        if isinstance(queries, str) or is_pixel_array or not isinstance(queries, Iterable):
            return self.encode_items([queries], "query").vectors
        return self.encode_cells(list(queries), "query", on_progress).vectors

    def create_probe_cell(self) -> Array:
        # Saved collections store this image's vector, so it must never change.
        y, x = np.ogrid[:_PROBE_IMAGE_SIZE, :_PROBE_IMAGE_SIZE]
        channels = [y * x // 64, y**2 // 97 + x, y + x**2 // 53]
        return abs(np.dstack(channels) % 510 - 255).astype(np.uint8)


@dataclass(frozen=True)
class ImageEmbeddings:
    """A vector for each image. That of a missing or unreadable one is all zeros."""

    vectors: Array
    skip_reasons: dict[int, str]  # for each unreadable row; missing rows are not listed
    quality: Array  # higher for the better of two copies
    document_comparator: DocumentComparator | None  # only with the built-in descriptor


def embed_images(
    sources: Iterable[Any], *, model: Any = None, on_progress: ProgressCallback | None = None
) -> ImageEmbeddings:
    """Embed paths, PIL images or pixel arrays with `model`, or else the built-in descriptor."""
    if isinstance(sources, str | os.PathLike):
        raise TypeError(f"Expected a list of images; got the single path {os.fspath(sources)!r}.")
    batch = _ImageBatch(list(sources))
    if model is None:
        records = _embed_with_descriptor(batch, on_progress)
    else:
        records = _embed_with_model(batch, resolve_model(model, "image"), on_progress)
    records[list(batch.errors)] = 0
    errors = dict(sorted(batch.errors.items()))
    for error in errors.values():
        logger.warning("Skipped %s: %s.", *error.args)
    return ImageEmbeddings(
        np.ascontiguousarray(records[:, _METADATA_COLUMN_COUNT:]),
        {row: error.reason for row, error in errors.items()},
        _compute_quality(records[:, :_METADATA_COLUMN_COUNT].astype(np.float64)),
        DocumentComparator(batch.sources, batch.document_mask) if model is None else None,
    )


class _ImageBatch:
    """The images of one call, and the error of each that could not be read."""

    def __init__(self, sources: list[Any]) -> None:
        self.sources = sources
        self.non_missing_rows = [
            row for row, source in enumerate(sources) if not is_missing_image(source)
        ]
        self.errors: dict[int, ImageReadError] = {}
        self.document_mask = np.zeros(len(sources), np.bool_)

    def map_sources[Result](
        self, read_image: Callable[[Any], Result], rows: list[int]
    ) -> dict[int, Result]:
        """Return `read_image(source)` for each readable one of `rows`, computed in parallel."""

        def read_row(row: int) -> Result | None:
            threads.check_cancellation()
            try:
                return read_image(self.sources[row])
            except ImageReadError as error:
                # The original's traceback would keep the pixels in memory.
                self.errors[row] = ImageReadError(*error.args)
                return None

        results = threads.run_tasks(read_row, rows, threads.thread_count())
        return {
            row: result for row, result in zip(rows, results, strict=True) if result is not None
        }


def _embed_with_descriptor(batch: _ImageBatch, on_progress: ProgressCallback | None) -> Array:
    """Return each row's metadata followed by its descriptor."""
    column_count = _METADATA_COLUMN_COUNT + descriptor.DIMENSION_COUNT
    records = np.zeros((len(batch.sources), column_count), np.float32)
    progress = ProgressTracker(on_progress, len(batch.non_missing_rows))
    worker_count = threads.thread_count()

    def read_thumbnails(source: Any) -> tuple[list[float], list[Array]]:
        decoded = decode_image(source, descriptor.MIN_DECODE_SIDE_LENGTH, include_later_frames=True)
        thumbnails = list(map(descriptor.create_thumbnail, (decoded.image, *decoded.later_frames)))
        return _extract_metadata(decoded, thumbnails[0]), thumbnails

    def describe_rows(rows: list[int]) -> None:
        if images := batch.map_sources(read_thumbnails, rows):
            first_frames = np.stack([thumbnails[0] for _, thumbnails in images.values()])
            vectors = descriptor.compute_descriptors(first_frames)
            for (row, (metadata, thumbnails)), vector in zip(images.items(), vectors, strict=True):
                if len(thumbnails) > 1:
                    later_vectors = descriptor.compute_descriptors(np.stack(thumbnails[1:]))
                    vector = descriptor.combine_frame_descriptors(vector, later_vectors)
                records[row, :_METADATA_COLUMN_COUNT] = metadata
                records[row, _METADATA_COLUMN_COUNT:] = vector
                batch.document_mask[row] = is_document(thumbnails[0])
        progress.record_work(len(rows))

    # Guided self-scheduling: chunks shrink towards the end, so that the threads finish together.
    chunks, start = [], 0
    while remaining_count := len(batch.non_missing_rows) - start:
        size = min(_BATCH_SIZE, -(-remaining_count // (2 * worker_count)))
        chunks.append(batch.non_missing_rows[start : start + size])
        start += size
    threads.run_tasks(describe_rows, chunks, worker_count)
    progress.mark_complete()
    return records


def _embed_with_model(
    batch: _ImageBatch, model: ResolvedModel, on_progress: ProgressCallback | None
) -> Array:
    """Return each row's metadata followed by its embedding. Caching both avoids decoding."""
    source = model.source
    dimension_count = 0

    def embed_rows(rows: list[int]) -> Array:
        nonlocal dimension_count
        function: Any = load_image_model(source) if source else model.instance
        size = function.input_size if source else _FUNCTION_INPUT_SIZE
        decoded_images = batch.map_sources(lambda image: decode_image(image, size), rows)
        if decoded_images or not dimension_count:  # it is needed even if no image is readable
            images = [decoded.image for decoded in decoded_images.values()]
            vectors = call_model(function, images or [Image.new("RGB", (size, size))])
            dimension_count = vectors.shape[1]
        # A row that remains NaN is not cached.
        block = np.full((len(rows), _METADATA_COLUMN_COUNT + dimension_count), np.nan, np.float32)
        for index, (row, decoded) in enumerate(decoded_images.items()):
            if not np.isfinite(vectors[index]).all():
                raise ValueError(
                    f"The model returned NaN or infinity for the image in row {row}. Fix the "
                    "model, or remove that image."
                )
            metadata = _extract_metadata(decoded, descriptor.create_thumbnail(decoded.image))
            block[rows.index(row)] = np.hstack([metadata, vectors[index]])
        return block

    digests = batch.map_sources(compute_content_digest, batch.non_missing_rows)
    rows = list(digests)
    cached_records = embed_with_cache(
        source and f"photo {_CACHE_VERSION}, {source.key}",  # a stored key
        list(digests.values()),
        lambda positions: embed_rows([rows[position] for position in positions]),
        batch_size=_BATCH_SIZE,
        on_progress=on_progress,
    )
    # Only one of several identical files was decoded, so the others have no error recorded yet.
    failed_rows = [rows[position] for position in np.flatnonzero(np.isnan(cached_records[:, :1]))]
    unreported_rows = [row for row in failed_rows if row not in batch.errors]
    batch.map_sources(lambda image: decode_image(image, 1), unreported_rows)
    if not rows:
        cached_records = embed_rows([])
    records = np.zeros((len(batch.sources), cached_records.shape[1]), np.float32)
    records[rows] = np.nan_to_num(cached_records, copy=False)
    return records


def _extract_metadata(decoded: DecodedImage, thumbnail: Array) -> list[float]:
    """Return the properties that rank copies, as numbers that float32 represents."""
    red, green, blue = thumbnail.astype(np.int16).transpose(2, 0, 1)
    channel_difference = max(abs(red - green).max(), abs(blue - green).max())
    has_color = channel_difference > _MAX_GRAYSCALE_CHANNEL_DIFFERENCE
    return [
        decoded.is_animated,
        *decoded.size,
        has_color,
        decoded.has_camera_make,
        decoded.bytes_per_pixel,
    ]


def _compute_quality(metadata: Array) -> Array:
    """Return one number for each row of `metadata` that orders the rows lexicographically."""
    is_animated, width, height, has_color, has_camera_make, bytes_per_pixel = metadata.T
    pixel_count = is_animated * MAX_PIXEL_COUNT + width * height
    encoding_quality = bytes_per_pixel / (1 + bytes_per_pixel)
    return 4 * pixel_count + 2 * has_color + has_camera_make + encoding_quality


def is_missing_image(source: Any) -> bool:
    """Return whether `source` is `None`, NaN or a string of whitespace."""
    if isinstance(source, float):
        return bool(np.isnan(source))
    return source is None or (isinstance(source, str) and not source.strip())

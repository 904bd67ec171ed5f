"""The built-in image descriptor compared with ImageHash's phash: speed and duplicate detection."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagehash
import numpy as np
from harness import Comparison, print_header, print_row
from PIL import Image

import costheta as ct
from costheta.encoders.image.decoding import open_image
from costheta.encoders.image.descriptor import MIN_SCORE
from costheta.encoders.image.embedding import embed_images

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import image_samples

PHASH_BIT_COUNT = 64
MAX_PHASH_DISTANCE = 10  # the largest Hamming distance that counts as a duplicate
IMAGES_PER_FACTORY = 12
TILE_WIDTH, TILE_HEIGHT = 640, 480
# (image count, (width, height))
SPEED_WORKLOADS = ((12, (4000, 3000)), (200, (640, 480)))
# Every other file in imagededup's test images duplicates one of these.
BASE_IMAGE_PATTERN = "base_images/*"
ORIGINAL_PATTERNS = [
    BASE_IMAGE_PATTERN,
    "*/marbles.pbm",
    "*/copyleft.tiff",
    "*/giphy.gif",
    "*/baboon.pgm",
]


def _compute_phash(path):
    with Image.open(path) as image:
        return imagehash.phash(image)


def _compute_draft_phash(path):
    """Use Pillow's draft mode, which decodes a JPEG at reduced resolution."""
    with Image.open(path) as image:
        image.draft("L", (32, 32))
        return imagehash.phash(image)


def _build_mosaic(tiles, size, seed):
    """Tile images at their own scale, because one upscaled image would be too quick to decode."""
    rng = np.random.default_rng(seed)
    mosaic = Image.new("RGB", size)
    for top in range(-int(rng.integers(TILE_HEIGHT)), mosaic.height, TILE_HEIGHT):
        for left in range(-int(rng.integers(TILE_WIDTH)), mosaic.width, TILE_WIDTH):
            mosaic.paste(tiles[rng.integers(len(tiles))], (left, top))
    return mosaic


def _find_image_count_mismatch(embeddings, hashes):
    encoded_count = np.count_nonzero(embeddings.vectors.any(axis=1))
    if encoded_count == len(hashes):
        return None
    return f"costheta encoded {encoded_count} of {len(hashes)} images"


def _build_comparison(name, paths, peer_thread_count, compute_hash):
    def run_peer():
        with ThreadPoolExecutor(peer_thread_count) as executor:
            return list(executor.map(compute_hash, paths))

    return Comparison(
        name, lambda: embed_images(paths), {"ImageHash": run_peer}, _find_image_count_mismatch
    )


def iter_descriptor_comparisons(photos):
    if photos is None:
        return
    tile_paths = sorted(photos.glob(BASE_IMAGE_PATTERN))
    tiles = [open_image(path).resize((TILE_WIDTH, TILE_HEIGHT)) for path in tile_paths]
    peer_configurations = [
        ("phash as documented", 1, _compute_phash),
        ("phash on all threads", ct.thread_count(), _compute_phash),
        ("phash on all threads, in draft mode", ct.thread_count(), _compute_draft_phash),
    ]
    for image_count, (width, height) in SPEED_WORKLOADS:
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, f"{index}.jpg") for index in range(image_count)]
            for seed, path in enumerate(paths):
                _build_mosaic(tiles, (width, height), seed).save(path, quality=90)
            for peer_name, thread_count, compute_hash in peer_configurations:
                name = f"{image_count} JPEGs of {width:,} x {height:,}, {peer_name}"
                yield _build_comparison(name, paths, thread_count, compute_hash)


def _report_dataset(name, labeled_images):
    """Print the row for (label, image) pairs, each of which is saved unedited and with each edit.

    A true pair is an original and one of its edits. A false pair is any two files whose labels
    differ.
    """
    version_count = 1 + len(image_samples.EDITS)
    with tempfile.TemporaryDirectory() as directory:
        paths = []
        for _, image in labeled_images:
            edited_images = [apply_edit(image) for apply_edit in image_samples.EDITS.values()]
            for version in (image, *edited_images):
                paths.append(Path(directory, f"{len(paths)}.jpg"))
                version.save(paths[-1], quality=90)
        embeddings = embed_images(paths)
        hash_bits = np.array([_compute_phash(path).hash.ravel() for path in paths], np.float32)

    labels = np.repeat([label for label, _ in labeled_images], version_count)
    false_pair_mask = np.triu(labels[:, None] != labels)
    edit_indices = np.flatnonzero(np.arange(len(paths)) % version_count)
    true_pairs = (edit_indices - edit_indices % version_count, edit_indices)
    scores = ct.matrix(embeddings.vectors)
    hash_signs = 2 * hash_bits - 1
    hamming_distances = (PHASH_BIT_COUNT - hash_signs @ hash_signs.T) / 2
    print_row(
        name,
        f"{len(edit_indices):,}",
        f"{np.mean(scores[true_pairs] >= MIN_SCORE):.1%}",
        f"{scores[true_pairs].min():.2f}",
        f"{scores[false_pair_mask].max():.2f}",
        f"{np.sum(scores[false_pair_mask] >= MIN_SCORE):,}",
        f"{np.mean(hamming_distances[true_pairs] <= MAX_PHASH_DISTANCE):.1%}",
        f"{np.sum(hamming_distances[false_pair_mask] <= MAX_PHASH_DISTANCE):,}",
    )


def report_duplicate_detection(photos, orl_faces):
    print_header(
        "Images",
        "Duplicates",
        "Recall",
        "Lowest true score",
        "Highest false score",
        "False pairs",
        "phash: recall",
        "phash: false pairs",
    )
    if photos:
        paths = [path for pattern in ORIGINAL_PATTERNS for path in sorted(photos.glob(pattern))]
        _report_dataset("imagededup's images", [(path.name, open_image(path)) for path in paths])
    if orl_faces:
        paths = sorted(orl_faces.glob("s*/*.pgm"))
        _report_dataset("ORL faces", [(path.parent.name, open_image(path)) for path in paths])
    for draw_image in image_samples.IMAGE_FACTORIES:
        image_type = draw_image.__name__.removeprefix("draw_").replace("_", " ")
        labeled_images = [(seed, draw_image(seed)) for seed in range(IMAGES_PER_FACTORY)]
        _report_dataset(f"Synthetic: {image_type}", labeled_images)

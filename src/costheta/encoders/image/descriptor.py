"""The built-in image descriptor, which is nearly equal for an image and its edited duplicates.

It is computed from the discrete cosine transform (DCT) of a thumbnail, and is invariant to the
eight symmetries of a square. Those only transpose the DCT and negate its odd frequencies, so sums
and differences of transposed terms are invariant, at least up to sign.

No canonical orientation is selected, because that selection is discontinuous for a nearly symmetric
image. Each invariant function here has a Lipschitz constant of at most 2.

Saved collections contain these vectors, so no constant may change within a format version.
"""

import functools
import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from costheta._typing import Array

THUMBNAIL_SIZE = 64
# A fast reduction to fewer pixels would distort the frequencies that the descriptor uses.
MIN_DECODE_SIDE_LENGTH = 96
DIMENSION_COUNT = 512
MIN_SCORE = 0.9

_SQRT_HALF = 0.5**0.5
_FREQUENCY_COUNT = 48
_FOURIER_FEATURE_COUNT = 128
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32
)

_NOISE_LEVEL = 10.0  # smaller DCT terms are mostly compression artifacts
_SYMMETRIC_WEIGHT = 0.4  # symmetric structure, such as a border or a ring, discriminates poorly
_COLOR_BANDWIDTH = 10.0  # the length scale of the coarse color features, in 8-bit levels
_MAX_GRADIENT_ENERGY = 10.0  # the detail energy of a logo is 50, and that of a photograph 150

# Squared norms relative to the detail features. Each suffices to bring a score below MIN_SCORE.
_POLARITY_WEIGHT = 0.06
_CHROMA_WEIGHT = 0.13  # grayscale conversion lowers a score by at most half of this
_LATER_FRAMES_WEIGHT = 0.14  # an animation's score with its first frame loses at most half of this


class _SpectralFilters(NamedTuple):
    whitening_gain: Array  # flattens the spectrum of a natural image
    low_pass_gain: Array  # attenuates the high frequencies, which edits change
    smoothing_matrix: Array  # averages adjacent frequencies


def create_thumbnail(image: Image.Image) -> Array:
    """Return the pixels of `image`, resized to a square of side `THUMBNAIL_SIZE`."""
    return np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.LANCZOS))


def compute_descriptors(thumbnails: Array) -> Array:
    """Return a unit vector for each of the RGB `thumbnails`."""
    channels = _RGB_TO_YCBCR @ thumbnails.astype(np.float32).swapaxes(2, 3)
    dct_matrix = _get_dct_matrix()
    spectra = dct_matrix @ channels.swapaxes(1, 2) @ dct_matrix.T
    luma_spectra = spectra[:, 0]
    detail_features = _compute_detail_features(luma_spectra)
    detail_energy = _compute_squared_norms(detail_features)
    detail_norms = np.sqrt(detail_energy)
    # Only coarse color distinguishes images that have almost no detail.
    color_energy = 2 * _MAX_GRADIENT_ENERGY / (1 + (detail_energy / _MAX_GRADIENT_ENERGY) ** 4)
    features = [
        detail_features,
        _compute_polarity_features(luma_spectra) * detail_norms * _POLARITY_WEIGHT**0.5,
        _compute_chroma_features(spectra) * detail_norms * _CHROMA_WEIGHT**0.5,
        _compute_coarse_color_features(spectra) * np.sqrt(color_energy),
    ]
    return _normalize_rows(_hash_features(np.hstack(features)))


def combine_frame_descriptors(first_descriptor: Array, later_descriptors: Array) -> Array:
    """Return an animation's descriptor.

    It is close to `first_descriptor`, but not to other animations with the same first frame.
    """
    later_mean = _normalize_rows(later_descriptors.sum(axis=0))
    residual = later_mean - (later_mean * first_descriptor).sum() * first_descriptor
    return _normalize_rows(first_descriptor + np.roll(residual, 1) * _LATER_FRAMES_WEIGHT**0.5)


def compute_symmetric_terms(spectra: Array) -> Array:
    """Return the invariant terms of `spectra`, which describe the mean of all eight symmetries."""
    return _sum_transposed_pairs(spectra[:, ::2, ::2])


def compute_asymmetric_terms(spectra: Array) -> Array:
    """Return the other terms of `spectra`, made invariant to sign.

    Together with `compute_symmetric_terms`, they preserve the norm.
    """
    even_terms = spectra[:, ::2, ::2]
    odd_terms = spectra[:, 1::2, 1::2]
    horizontal_terms = _double_angles(spectra[:, ::2, 1::2])
    vertical_terms = _double_angles(spectra.swapaxes(1, 2)[:, ::2, 1::2])
    signed_terms = [
        _subtract_transposed_pairs(even_terms),
        _subtract_transposed_pairs(odd_terms),
        _sum_transposed_pairs(odd_terms),
        (horizontal_terms - vertical_terms) * _SQRT_HALF,
    ]
    unsigned_terms = (horizontal_terms + vertical_terms) * _SQRT_HALF
    return np.hstack([unsigned_terms, *map(_double_angles, signed_terms)])


def _sum_transposed_pairs(matrices: Array) -> Array:
    rows, columns = np.triu_indices(matrices.shape[1], 1)
    sums = (matrices[:, rows, columns] + matrices[:, columns, rows]) * _SQRT_HALF
    return np.hstack([matrices.diagonal(axis1=1, axis2=2), sums])


def _subtract_transposed_pairs(matrices: Array) -> Array:
    rows, columns = np.triu_indices(matrices.shape[1], 1)
    return (matrices[:, rows, columns] - matrices[:, columns, rows]) * _SQRT_HALF


def _double_angles(terms: Array) -> Array:
    """Map each pair of adjacent terms z = x + iy to z^2 / |z|, which is equal for z and -z.

    Absolute values would all be positive, and so would make any two images similar.
    """
    x, y = terms.reshape(len(terms), -1, 2).transpose(2, 0, 1)
    norm = np.sqrt(x * x + y * y + 1e-12)
    return np.hstack([2 * x * y / norm, (x * x - y * y) / norm])


def _compute_detail_features(luma_spectra: Array) -> Array:
    """Apply divisive normalization over adjacent frequencies, so that no term dominates.

    Unrelated pages and screenshots share a few large terms, from their margins, lines and bars.
    """
    whitening_gain, low_pass_gain, smoothing_matrix = _get_spectral_filters()
    terms = luma_spectra * whitening_gain
    local_energy = smoothing_matrix @ (terms * terms) @ smoothing_matrix.T
    terms *= low_pass_gain / np.sqrt(local_energy + _NOISE_LEVEL**2)
    symmetric_terms = compute_symmetric_terms(terms) * _SYMMETRIC_WEIGHT
    return np.hstack([symmetric_terms, compute_asymmetric_terms(terms)])


def _compute_polarity_features(luma_spectra: Array) -> Array:
    """Return features that distinguish an image from its negative, whose detail is nearly equal."""
    terms = compute_symmetric_terms(luma_spectra * _get_spectral_filters().whitening_gain)
    return _normalize_rows(terms, epsilon=10 * _NOISE_LEVEL)


def _compute_chroma_features(spectra: Array) -> Array:
    """Return the chroma layout, whose norm is small if chroma is weak relative to luma contrast."""
    chroma_terms = [compute_symmetric_terms(spectra[:, channel, :24, :24]) for channel in (1, 2)]
    luma_energy = _compute_squared_norms(spectra[:, 0].reshape(len(spectra), -1)[:, 1:])
    epsilon = 0.2 * np.sqrt(luma_energy) + 2 * THUMBNAIL_SIZE
    return _normalize_rows(np.hstack(chroma_terms), epsilon=epsilon)


def _compute_coarse_color_features(spectra: Array) -> Array:
    """Return random Fourier features of the lowest frequencies.

    Their cosine decreases with the Euclidean distance between colors, rather than with the angle.
    """
    coarse_spectra = spectra[:, :, :4, :4].reshape(-1, 4, 4)
    # `_double_angles` requires an even number of terms.
    coarse_spectra = np.pad(coarse_spectra, ((0, 0), (0, 4), (0, 4)))
    terms = np.hstack(
        [compute_symmetric_terms(coarse_spectra), compute_asymmetric_terms(coarse_spectra)]
    )
    terms = terms.reshape(len(spectra), 1, -1)
    projection = _get_fixed_noise(terms.shape[2] * _FOURIER_FEATURE_COUNT)
    projection = projection.reshape(-1, _FOURIER_FEATURE_COUNT)
    phases = (terms @ projection)[:, 0] * (3**0.5 / (THUMBNAIL_SIZE * _COLOR_BANDWIDTH))
    return _normalize_rows(np.hstack([np.cos(phases), np.sin(phases)]))


def _hash_features(features: Array) -> Array:
    """Sum `features` with random signs into `DIMENSION_COUNT` columns (the hashing trick).

    This preserves distances to within 10%.
    """
    features = np.pad(features, ((0, 0), (0, -features.shape[1] % DIMENSION_COUNT)))
    features *= np.sign(_get_fixed_noise(features.shape[1]))
    return features.reshape(len(features), -1, DIMENSION_COUNT).sum(axis=1)


def _compute_squared_norms(rows: Array) -> Array:
    return (rows * rows).sum(axis=-1, keepdims=True)


def _normalize_rows(rows: Array, epsilon: float | Array = 0.0) -> Array:
    return rows / np.sqrt(_compute_squared_norms(rows) + epsilon**2)


@functools.cache
def _get_dct_matrix() -> Array:
    """Return the first `_FREQUENCY_COUNT` rows of the orthonormal DCT-II matrix."""
    pixel_centers = np.arange(THUMBNAIL_SIZE) + 0.5
    angles = np.outer(np.arange(_FREQUENCY_COUNT), pixel_centers) * np.pi / THUMBNAIL_SIZE
    return _normalize_rows(np.cos(angles)).astype(np.float32)


@functools.cache
def _get_spectral_filters() -> _SpectralFilters:
    frequencies = np.arange(_FREQUENCY_COUNT, dtype=np.float32)
    radial_frequency = np.hypot(frequencies, frequencies[:, None])
    distances = abs(frequencies - frequencies[:, None])
    return _SpectralFilters(
        whitening_gain=radial_frequency / 12.5 * np.exp(-0.5 * (radial_frequency / 30) ** 2),
        low_pass_gain=np.exp(-0.5 * (radial_frequency / 18) ** 2),
        smoothing_matrix=np.select([distances == 0, distances == 1], [0.8, 0.1]).astype(np.float32),
    )


@functools.cache
def _get_fixed_noise(value_count: int) -> Array:
    """Return values uniform in (-1, 1) from a hash: NumPy's streams can change between versions."""
    digest = hashlib.shake_128(b"costheta photos").digest(value_count)
    return (np.frombuffer(digest, np.uint8).astype(np.float32) - 127.5) / 128

"""The similarity of two thumbnails, measured on their fine detail after alignment."""

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.imaging.grayscale import GrayImage

FloatImage = NDArray[np.float32]

_ALIGNMENT_ITERATIONS = 8
_MAX_SCALE_CHANGE = 0.25


def compute_similarity(first: GrayImage, second: GrayImage, *, sufficient: float = 0.9) -> float:
    """Return the correlation of local detail, from 0 to 1, maximized over shifts, small scalings and mirroring.

    Scans of different patients can share their outline and layers, but not their speckle and small structures.
    The search stops at the first alignment whose correlation is at least `sufficient`.
    """
    if np.array_equal(first, second):
        return 1.0
    reference = first.astype(np.float32)
    reference_detail = _extract_detail(reference)
    candidates = [second.astype(np.float32), second[:, ::-1].astype(np.float32)]
    max_correlation = 0.0
    for should_align in (False, True):
        for candidate in candidates:
            aligned = _align_scale_and_shift(reference, candidate) if should_align else candidate
            correlation = _correlate_over_shifts(reference_detail, _extract_detail(aligned))
            max_correlation = max(max_correlation, correlation)
            if max_correlation >= sufficient:
                return min(max_correlation, 1.0)
    return max_correlation


def _extract_detail(image: FloatImage) -> FloatImage:
    """High-pass filter, remove horizontal layers, and normalize local contrast so that bright text can't dominate."""
    from scipy import ndimage

    detail = image - ndimage.gaussian_filter(image, 1.5)
    detail -= ndimage.uniform_filter1d(detail, 7, axis=1)
    return np.asarray(detail / (np.sqrt(ndimage.gaussian_filter(detail * detail, 2)) + 0.5))


def _correlate_over_shifts(first: FloatImage, second: FloatImage) -> float:
    """Return the highest normalized cross-correlation at shifts of up to 1/8 of the (square) images' side length."""
    from scipy import fft

    max_shift = len(first) // 8
    shape = (len(first) + max_shift,) * 2
    correlation = fft.irfft2(fft.rfft2(first, shape) * fft.rfft2(second, shape).conj(), shape)
    shifts = np.arange(-max_shift, max_shift + 1)
    norm = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(correlation[np.ix_(shifts, shifts)].max()) / max(norm, 1e-6)


def _align_scale_and_shift(reference: FloatImage, image: FloatImage) -> FloatImage:
    """Warp `image` onto `reference` with a scale and shift per axis (Lucas-Kanade), which undoes a different crop."""
    from scipy import ndimage

    def apply_band_pass(pixels: FloatImage) -> FloatImage:
        filtered = ndimage.gaussian_filter(pixels, 1.5) - ndimage.gaussian_filter(pixels, 5)
        return np.asarray(filtered / (filtered.std() + 1e-6))

    template = apply_band_pass(reference)
    filtered_image = apply_band_pass(image)
    grid = np.indices(template.shape, dtype=np.float32)
    centered = grid - (len(template) - 1) / 2
    gradients = np.array(np.gradient(template))
    # The parameters are the y and x scale changes, and then the y and x shifts.
    jacobian_inverse = np.linalg.pinv(np.concatenate([gradients * centered, gradients]).reshape(4, -1).T)
    parameters = np.zeros((4, 1, 1), dtype=np.float32)

    def warp_image(pixels: FloatImage) -> FloatImage:
        coordinates = grid + parameters[:2] * centered + parameters[2:]
        return np.asarray(ndimage.map_coordinates(pixels, coordinates, order=1, mode="nearest"))

    for _ in range(_ALIGNMENT_ITERATIONS):
        parameters += (jacobian_inverse @ (template - warp_image(filtered_image)).ravel())[:, None, None]
        parameters[:2] = parameters[:2].clip(-_MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE)
    return warp_image(image)

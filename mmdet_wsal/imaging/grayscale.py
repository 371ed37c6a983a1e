"""Conversion of pixel arrays of any dtype to 8 bits."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

GrayImage = NDArray[np.uint8]  # (H, W)
RgbImage = NDArray[np.uint8]  # (H, W, 3)

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], dtype=np.float32)


def convert_to_gray(array: NDArray[np.generic]) -> GrayImage:
    """Convert (H, W) or (H, W, channels) pixels to 8-bit grayscale with Pillow's luma weights, ignoring alpha.

    Other dtypes than uint8 are min-max normalized, because files seldom state how many bits they use.
    Nonnegative data whose maximum is 128 to 255 is treated as 8-bit data in a wider dtype, and isn't rescaled.
    """
    if array.ndim == 3:
        array = array[..., :3] if array.shape[2] >= 3 else array[..., 0]
    if array.dtype != np.uint8:
        values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0) if array.dtype.kind == "f" else array
        low = float(values.min())
        high = float(values.max())
        if not (low >= 0 and 128 <= high <= 255):
            luma = values.astype(np.float32, copy=False) @ _LUMA_WEIGHTS if values.ndim == 3 else values
            return apply_window(luma, low, high)
        array = values.round().astype(np.uint8)
    return np.asarray(Image.fromarray(array).convert("L") if array.ndim == 3 else array, dtype=np.uint8)


def convert_to_rgb(array: NDArray[np.generic]) -> RgbImage | None:
    """Convert (H, W, channels) pixels to 8-bit RGB, or return None if every pixel is gray."""
    if array.ndim == 2 or array.shape[2] < 3 or all(np.array_equal(array[..., 0], array[..., i]) for i in (1, 2)):
        return None
    # Reshaping to (H, 3W) normalizes all channels with the same range.
    return convert_to_gray(array[..., :3].reshape(len(array), -1)).reshape(*array.shape[:2], 3)


def apply_window(values: NDArray[np.generic], low: float, high: float) -> GrayImage:
    """Map [`low`, `high`] linearly to [0, 255], with clipping."""
    scaled = np.subtract(values, low, dtype=np.float32)
    scaled *= 255 / (high - low or 1)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)

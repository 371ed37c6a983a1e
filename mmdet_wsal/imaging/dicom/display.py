"""The DICOM display pipeline: palette or color conversion, modality LUT, VOI transform and inversion."""

from typing import Any, NamedTuple

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi

from mmdet_wsal.imaging.dicom.regions import get_numeric_tag
from mmdet_wsal.imaging.grayscale import GrayImage, RgbImage, apply_window, convert_to_gray, convert_to_rgb

_NEARLY_BLACK_LEVEL = 32


class RenderedFrame(NamedTuple):
    gray: GrayImage
    hash_input: GrayImage
    """Rendered with the header's color space and a linear window. Datasets and models store its hash,
    so it must never change. Apply rendering improvements to `gray` only."""
    rgb: RgbImage | None = None


def render_frame(array: NDArray[Any], photometric: str, header: pydicom.Dataset, *, color: bool) -> RenderedFrame:
    """Convert stored values with the photometric interpretation `photometric` to 8 bits. `color` also sets `rgb`."""
    if photometric == "PALETTE COLOR":
        array = apply_color_lut(array, header)
        # Some files store 8-bit entries in 16-bit words.
        array = (array >> 8 if array.max() > 255 else array).astype(np.uint8)
    if array.ndim == 2:
        gray, hash_input = _apply_grayscale_transforms(array, header)
        if photometric == "MONOCHROME1":
            return RenderedFrame(255 - gray, 255 - hash_input)
        return RenderedFrame(gray, hash_input)
    if not photometric.startswith("YBR"):
        gray = convert_to_gray(array)
        return RenderedFrame(gray, gray, convert_to_rgb(array) if color else None)
    gray = convert_to_gray(array[..., 0])
    hash_input = convert_to_gray(array) if header.PhotometricInterpretation == "RGB" else gray
    if not color or array.dtype != np.uint8:
        return RenderedFrame(gray, hash_input)
    ybr = Image.frombytes("YCbCr", (header.Columns, header.Rows), array.tobytes())
    return RenderedFrame(gray, hash_input, convert_to_rgb(np.asarray(ybr.convert("RGB"))))


def _apply_grayscale_transforms(stored: NDArray[Any], header: pydicom.Dataset) -> tuple[GrayImage, GrayImage]:
    """Apply the modality LUT and the first VOI transform, and return `gray` and `hash_input`."""
    values = stored
    if "ModalityLUTSequence" in header or (header.get("RescaleSlope") or 1) != 1 or header.get("RescaleIntercept"):
        values = apply_modality_lut(stored, header)
    center = get_numeric_tag(header, "WindowCenter")
    width = get_numeric_tag(header, "WindowWidth")
    if voi_luts := header.get("VOILUTSequence"):
        lut_output = apply_voi(values.astype(np.int32), header)
        gray = apply_window(lut_output, 0, 2 ** voi_luts[0].LUTDescriptor[2] - 1)
        hash_input = convert_to_gray(lut_output)
    else:
        low = center - width / 2
        high = center + width / 2
        gray = hash_input = apply_window(values, low, high - 1) if width > 1 else convert_to_gray(values)
        function = header.get("VOILUTFunction") if width > 0 else None
        if function == "SIGMOID":
            gray = apply_window(np.tanh(2 * (values - center) / width), -1, 1)
        elif function == "LINEAR_EXACT":
            gray = apply_window(values, low, high)
    # Ignore a 16-bit identity transform if the data uses far fewer bits: it is a default, not a chosen window.
    if header.BitsAllocated > 8 and gray.max() < _NEARLY_BLACK_LEVEL and (voi_luts or width > 4095):
        gray = hash_input if voi_luts else convert_to_gray(values)
    return gray, hash_input

"""Readers for masks stored as arrays: NIfTI (ITK-SNAP), NRRD (3D Slicer) and `.npy`."""

import gzip
import math
import re
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import MAX_PIXELS
from mmdet_wsal.utils.text import decode_text

MaskLayer = tuple[Image.Image, dict[int, str]]  # a label map, and the segment name of each label value

MaskOrientation = Literal["itk", "flipped", "transposed"]
"""A NIfTI mask's axes. itk: x, then y from the top. flipped: x, then y from the bottom. transposed: y, then x."""

MASK_ARRAY_SUFFIX = re.compile(r"(?i)\.(nii|nii\.gz|nrrd|npy)$")


def is_mask_array(path: Path) -> bool:
    return bool(MASK_ARRAY_SUFFIX.search(path.name))


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def orient_mask(image: Image.Image, orientation: MaskOrientation | None) -> Image.Image:
    """Correct a mask that was read as "itk" but is stored in `orientation`."""
    if orientation == "flipped":
        return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.transpose(Image.Transpose.TRANSPOSE) if orientation == "transposed" else image


def read_mask_array(path: Path, orientation: MaskOrientation | None = None) -> tuple[list[MaskLayer], tuple[int, int]]:
    """Return the layers of a single-slice mask, and the (x, y) offset of their origin in the image.

    The header's patient orientation is ignored: ITK-SNAP and 3D Slicer both keep the source image's pixel order.
    `orientation` applies to NIfTI files only.
    """
    header: dict[str, Any] = {}
    if path.suffix.lower() == ".npy":
        array = np.load(path, mmap_mode="r").T
        _check_array_size(path, array.shape)
    elif path.suffix.lower() == ".nrrd":
        header, array = _read_nrrd(path)
    else:
        import nibabel

        lazy_array = nibabel.Nifti1Image.from_filename(path).dataobj
        _check_array_size(path, lazy_array.shape)
        array = np.asarray(lazy_array)
    # 3D Slicer stores overlapping segments in separate layers.
    layers = [np.squeeze(layer) for layer in (array if header.get("kinds", [""])[0] == "list" else [array])]
    if layers[0].ndim != 2:
        raise InputError(f"{path}: a mask must be one slice; got shape {'×'.join(map(str, array.shape))}.")
    segment_names: list[dict[int, str]] = [{} for _ in layers]
    for key, name in header.items():
        if (match := re.fullmatch(r"(Segment\d+_)Name", key)) and not re.fullmatch(r"Segment_\d+", name):
            layer_index = int(header.get(f"{match[1]}Layer", 0))
            segment_names[layer_index][int(header.get(f"{match[1]}LabelValue", 1))] = name
    x, y, *_ = map(int, header.get("Segmentation_ReferenceImageExtentOffset", "0 0").split())
    images = (Image.fromarray(layer.T.astype(np.int32 if np.all(layer % 1 == 0) else np.float32)) for layer in layers)
    oriented = (orient_mask(image, orientation if is_nifti(path) else None) for image in images)
    return list(zip(oriented, segment_names, strict=True)), (x, y)


def _check_array_size(path: Path, shape: tuple[int, ...]) -> None:
    if math.prod(map(int, shape)) > MAX_PIXELS // 4:
        raise InputError(f"{path}: {'×'.join(map(str, shape))} is over the limit of {MAX_PIXELS // 4:,} values.")


def _read_nrrd(path: Path) -> tuple[dict[str, Any], Any]:
    import nrrd

    with path.open("rb") as file:
        # Given bytes, pynrrd drops the non-ASCII characters of segment names. A blank line ends the header.
        header_lines = takewhile(bytes.strip, file)
        header = nrrd.read_header(decode_text(b"".join(header_lines)).split("\n"))
        _check_array_size(path, header["sizes"])
        if header["encoding"] not in ("raw", "gzip", "gz") or {"data file", "datafile"} & header.keys():
            raise InputError(f"{path}: NRRD data must be raw or gzip, and in the same file. Save it in that form.")
        # Guard against a decompression bomb: pynrrd decompresses everything before it checks the size.
        data_offset = file.tell()
        max_bytes = 8 * int(math.prod(header["sizes"]))
        if header["encoding"] != "raw" and len(gzip.GzipFile(fileobj=file).read(max_bytes + 1)) > max_bytes:
            raise InputError(f"{path}: it decompresses to more than its header says. Save it again.")
        file.seek(data_offset)
        return dict(header), nrrd.read_data(header, file)

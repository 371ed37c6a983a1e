"""Verification of the axis order of NIfTI masks against the images. No header field records it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmdet_wsal.imaging.mask_arrays import MaskOrientation, is_nifti, orient_mask, read_mask_array
from mmdet_wsal.imaging.reading import read_picture, translate_decode_errors
from mmdet_wsal.utils.errors import InputError

_MAX_SAMPLE_COUNT = 40
_WORKING_SIZE = (128, 128)
_SAME_REGION_IOU = 0.8
_MIN_CONTRAST_RATIO = 1.5  # of the best orientation to the second best, for a mask to vote
_MIN_VOTE_FRACTION = 0.7


def check_mask_orientation(pairs: Sequence[tuple[Path, Path]]) -> None:
    """Raise `InputError` unless the NIfTI masks among the (image, mask) `pairs` fit their images as "itk".

    Each mask of a sample votes for the orientation in which its boundary has the highest contrast in the image.
    Unreadable files and masks that are the same in every orientation don't count.
    """
    nifti_pairs = [pair for pair in pairs if is_nifti(pair[1])]
    votes: Counter[MaskOrientation | None] = Counter()
    example = None
    for image_path, mask_path in nifti_pairs[:: len(nifti_pairs) // _MAX_SAMPLE_COUNT + 1]:
        try:
            contrasts = _measure_contrasts(image_path, mask_path)
        except InputError:  # reported when the file is imported
            continue
        if not contrasts or contrasts.keys() == {"itk"}:
            continue
        best, *others = sorted(contrasts, key=lambda orientation: -contrasts[orientation])
        is_decisive = not others or contrasts[best] > _MIN_CONTRAST_RATIO * contrasts[others[0]]
        votes[best if is_decisive else None] += 1
        example = example or mask_path
    decisive_count = votes.total() - votes[None]
    if not votes or votes["itk"] >= max(1, _MIN_VOTE_FRACTION * decisive_count):
        return
    evidence = ", ".join(f"{votes[orientation]} as {orientation}" for orientation in get_args(MaskOrientation))
    raise InputError(
        f"The orientation of the NIfTI masks, such as {example}, can't be confirmed. Of {votes.total()} compared with "
        f"their images, the masks that clearly fit best are {evidence}. Pass --mask-orientation itk (drawn on the "
        "image itself in ITK-SNAP or 3D Slicer), flipped (drawn on dcm2niix's output) or transposed (a row-major "
        "array saved by nibabel), and check the boxes with `wsal-cli inspect`."
    )


def _measure_contrasts(image_path: Path, mask_path: Path) -> dict[MaskOrientation, float]:
    """Return the boundary contrast of each orientation that has the image's aspect ratio and a distinct region."""
    image = Image.fromarray(read_picture(image_path).pixels)
    with translate_decode_errors(mask_path):
        layer = read_mask_array(mask_path)[0][0][0]
    foreground = Image.fromarray(np.asarray(layer) > 0)
    pixels = np.asarray(image.resize(_WORKING_SIZE, Image.Resampling.BOX), dtype=np.float32)
    regions: dict[MaskOrientation, NDArray[np.bool_]] = {}
    for orientation in get_args(MaskOrientation):
        oriented = orient_mask(foreground, orientation)
        region = np.asarray(oriented.resize(_WORKING_SIZE, Image.Resampling.NEAREST))
        has_image_aspect = abs(oriented.width * image.height / (oriented.height * image.width) - 1) < 0.02
        is_distinct = all(
            (region & other).sum() < _SAME_REGION_IOU * (region | other).sum() for other in regions.values()
        )
        if has_image_aspect and is_distinct and region.any() and not region.all():
            regions[orientation] = region
    return {orientation: _compute_boundary_contrast(pixels, region) for orientation, region in regions.items()}


def _compute_boundary_contrast(pixels: NDArray[np.float32], region: NDArray[np.bool_]) -> float:
    """Return the absolute difference between the mean gray levels just inside and just outside `region`."""
    from scipy import ndimage

    inner_band = region & ~ndimage.binary_erosion(region, iterations=3)
    outer_band = ndimage.binary_dilation(region, iterations=3) & ~region
    return abs(float(pixels[inner_band].mean() - pixels[outer_band].mean()))

import nibabel
import nrrd
import numpy as np
import pytest
from PIL import Image
from skimage.measure import grid_points_in_poly

from mmdet_wsal.imaging.mask_orientation import check_mask_orientation
from mmdet_wsal.imaging.masks import read_mask
from mmdet_wsal.utils.errors import InputError

STORED_LAYOUTS = {"itk": np.transpose, "flipped": lambda mask: mask[::-1].T, "transposed": np.asarray}


def make_ellipse(shape=(120, 120)):
    y, x = np.indices(shape)
    return (((x - 80) / 25) ** 2 + ((y - 30) / 15) ** 2 < 1).astype(np.uint8)


def write_nifti_pair(directory, orientation, shape=(120, 120), lesion_contrast=80):
    mask = make_ellipse(shape)
    pixels = np.random.default_rng(0).integers(130, 170, shape) - lesion_contrast * mask
    Image.fromarray(pixels.astype(np.uint8)).save(directory / "a.png")
    nibabel.save(nibabel.Nifti1Image(STORED_LAYOUTS[orientation](mask), np.eye(4)), directory / "a.nii.gz")
    return directory / "a.png", directory / "a.nii.gz"


def test_read_mask_outline_follows_outer_boundary(tmp_path):
    mask = make_ellipse()
    with_hole = mask.copy()
    with_hole[25:35, 75:85] = 0
    Image.fromarray(255 * with_hole).save(tmp_path / "mask.png")
    (component,) = read_mask(tmp_path / "mask.png").components
    outline = np.array(component.outline)
    assert (*outline.min(0), *outline.max(0)) == pytest.approx(component.xyxy, abs=0.5)
    assert (grid_points_in_poly(mask.shape, outline[:, ::-1] - 0.5) != mask).sum() < 0.03 * mask.sum()


@pytest.mark.parametrize("name", ["bösartig", "恶性"])
def test_read_mask_non_ascii_segment_name_is_kept(tmp_path, name):
    path = tmp_path / "a.seg.nrrd"
    nrrd.write(str(path), make_ellipse().T, {"Segment0_Name": "PLACEHOLDER"})
    path.write_bytes(path.read_bytes().replace(b"PLACEHOLDER", name.encode()))
    assert [component.segment_name for component in read_mask(path).components] == [name]


@pytest.mark.parametrize("shape", [(120, 120), (100, 140)])
@pytest.mark.parametrize("orientation", ["flipped", "transposed"])
def test_check_mask_orientation_other_layout_names_a_flag_that_works(tmp_path, orientation, shape):
    pair = write_nifti_pair(tmp_path, orientation, shape)
    with pytest.raises(InputError, match=f"1 as {orientation}.*--mask-orientation"):
        check_mask_orientation([pair])
    assert [component.xyxy for component in read_mask(pair[1], orientation=orientation).components] == [
        (56, 16, 105, 45)
    ]


def test_check_mask_orientation_itk_layout_passes_only_with_evidence(tmp_path):
    image_path, mask_path = write_nifti_pair(tmp_path, "itk")
    check_mask_orientation([(image_path, mask_path)])
    Image.new("L", (120, 120), 90).save(image_path)
    with pytest.raises(InputError, match="can't be confirmed"):
        check_mask_orientation([(image_path, mask_path)])

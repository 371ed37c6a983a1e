import os
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.imaging.file_search import find_images
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.reading import read_frames, read_picture
from mmdet_wsal.utils import limits
from mmdet_wsal.utils.errors import InputError


@pytest.mark.parametrize(
    ("name", "mode"),
    [(f"a.{extension}", mode) for extension in ("PNG", "tiff") for mode in ("L", "LA", "P", "RGB", "RGBA")]
    + [("a.bmp", "RGB")],
)
def test_read_picture_any_mode_gives_same_pixels(study, name, mode):
    pixels = study.make_pixels("a")
    Image.fromarray(pixels).convert(mode).save(study.make_path(name))
    assert np.array_equal(read_picture(study.make_path(name)).pixels, pixels)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("is_color", [False, True])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (4, 0), (16, 0), (16, 1000), (257, 0)])
def test_read_picture_high_bit_depth_is_min_max_normalized(study, name, is_color, scale, offset):
    pixels = study.make_pixels("a")
    high_depth = pixels.astype(np.uint16) * scale + offset
    encode = imagecodecs.png_encode if name == "a.png" else imagecodecs.tiff_encode
    study.make_path(name).write_bytes(encode(np.dstack([high_depth] * 3) if is_color else high_depth))
    assert np.array_equal(read_picture(study.make_path(name)).pixels, pixels)


@pytest.mark.parametrize("name", ["a.JPEG", "a.png", "a.tif"])
def test_read_picture_exif_orientation_is_applied_once(study, name):
    upright, exif = study.make_pixels("a"), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(study.make_path(name), exif=exif)
    frame = read_picture(study.make_path(name))
    assert frame.region == (0, 0, 100, 80)
    assert np.abs(frame.pixels.astype(int) - upright).mean() < 4


def test_read_frames_tiff_pages_are_frames(study):
    pages = [Image.fromarray(study.make_pixels(key)) for key in "abc"]
    pages[0].save(study.make_path("a.tif"), save_all=True, append_images=pages[1:])
    assert [(p.frame_index, p.frame_count) for p in read_frames(study.make_path("a.tif"))] == [(0, 3), (1, 3), (2, 3)]
    assert np.array_equal(read_picture(study.make_path("a.tif"), 2).pixels, study.make_pixels("c"))
    with pytest.raises(InputError, match="no frame 3"):
        read_picture(study.make_path("a.tif"), 3)


def test_make_frame_from_array_accepts_images_and_rejects_other_arrays(study):
    pixels = study.make_pixels("a")
    for array in (pixels, pixels[..., None], np.dstack([pixels] * 4), pixels / 255, pixels.astype(np.int64)):
        assert np.array_equal(make_frame_from_array(array).pixels, pixels)
    for array in (np.zeros((3, 80, 100)), np.zeros(5), np.zeros((0, 4)), np.array([["a"]])):
        with pytest.raises(InputError, match="not an image"):
            make_frame_from_array(array)


def test_prepare_unusual_files_are_read_or_listed_as_failures(study):
    readable_names = ["유방 é/a b#1.png", "p1/a.png", "p1/a.jpg", "p2/a.png"]
    study.write_images(*readable_names)
    study.write_images("tall.png", size=(333, 901))
    study.write_images("tiny.png", size=(16, 16))
    study.write_mask("black.png")
    study.make_path("no-extension").write_bytes(study.make_path("tall.png").read_bytes())
    study.make_path("cut.png").write_bytes(study.make_path("tall.png").read_bytes()[:900])
    for name in ("empty.png", "._a.png", "Thumbs.db", "__MACOSX/a.png"):
        study.make_path(name).write_bytes(b"")
    study.make_path("p1/loop").symlink_to(study.images)
    study.make_path("p1/above").symlink_to(study.folder)
    study.make_path("self").symlink_to("self")
    os.mkfifo(study.make_path("pipe.png"))
    study.write_images(os.fsdecode(b"latin\xe9.png"), like="latin")

    assert study.prepare().keys() == {*readable_names, "tall.png", "tiny.png", "black.png", "no-extension"}
    failures = [line for line in study.log_text.splitlines() if line.startswith("Files that can't be read")]
    assert len(failures) == 4
    for part in (
        "cut.png: it is damaged",
        "empty.png: the file is empty",
        "self: a broken symbolic link",
        "isn't valid UTF-8",
    ):
        assert part in "\n".join(failures)


def test_find_images_separates_masks_from_scans(study):
    scans = ["a.png", "images/b.png", "tumor/c.png", "d_lesion.png", "unmasked.png", "images and masks/e.png"]
    masks = ["a_mask.png", "a_mask_1.png", "aMask.png", "masks/b.png", "GT/b.png", "a_tumor.png", "a_other1.jpg"]
    study.write_images(*scans)
    for name in masks:
        study.write_mask(name, (10, 10, 45, 45))
    result = find_images([study.images])
    assert {file.name for file in result.images} == set(scans)
    assert {file.name for file in result.masks} == set(masks)
    assert len(find_images([study.make_path("a_mask.png")]).images) == 1


def test_read_scan_changed_or_missing_file_raises(study):
    study.write_images("a.png")
    scan = study.prepare()["a.png"]
    study.write_images("a.png", like="b")
    with pytest.raises(InputError, match="has changed"):
        read_scan(study.dataset, scan)
    study.make_path("a.png").unlink()
    with pytest.raises(InputError, match=r"is missing.*moved"):
        read_scan(study.dataset, scan)


@pytest.mark.parametrize("side", [9000, 60000])
def test_read_picture_too_many_pixels_raises_from_header(study, side):
    study.write_images("a.png")
    png = study.make_path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    study.make_path("a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(InputError, match="over the limit"):
        read_picture(study.make_path("a.png"))


def test_read_picture_oversized_file_raises_before_reading(study):
    study.write_images("a.png")
    os.truncate(study.make_path("a.png"), limits.MAX_IMAGE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit"):
        read_picture(study.make_path("a.png"))


@pytest.mark.parametrize("high_depth", [False, True])
def test_read_picture_rgb_is_upright_and_none_for_gray(study, high_depth):
    rgb, exif = np.dstack([study.make_pixels(key) for key in "rgb"]), Image.Exif()
    exif[0x0112] = 6
    if high_depth:
        study.make_path("a.png").write_bytes(imagecodecs.png_encode(rgb.astype(np.uint16) * 16))
    else:
        Image.fromarray(np.rot90(rgb)).save(study.make_path("a.png"), exif=exif)
    assert np.array_equal(read_picture(study.make_path("a.png"), colour=True).rgb, rgb)
    assert read_picture(study.make_path("a.png")).rgb is None
    Image.fromarray(rgb[..., 0]).convert("RGB").save(study.make_path("a.png"))
    assert read_picture(study.make_path("a.png"), colour=True).rgb is None


@pytest.mark.parametrize("big_tiff", [False, True])
@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_read_picture_compressed_tiff_page_decodes_in_any_order(study, dtype, channels, big_tiff):
    pages = np.array([study.make_pixels(key) for key in "abc"], dtype)
    samples = np.stack([pages] * 3, -1) if channels else pages
    photometric = "rgb" if channels else "minisblack"
    data = imagecodecs.tiff_encode(samples, photometric=photometric, compression="lzw", bigtiff=big_tiff)
    study.make_path("a.tif").write_bytes(data)
    for index in (2, 1, 1, 0, 2):
        assert np.array_equal(read_picture(study.make_path("a.tif"), index).pixels, pages[index])
    assert study.make_path("a.tif").read_bytes() == data

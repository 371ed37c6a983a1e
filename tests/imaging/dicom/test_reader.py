import io
import subprocess
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

from mmdet_wsal.imaging.file_search import find_images
from mmdet_wsal.imaging.hashing import hash_pixels
from mmdet_wsal.imaging.reading import read_frames, read_picture
from mmdet_wsal.utils.errors import InputError


@pytest.fixture
def rgb(study):
    return np.dstack([study.make_pixels(key) for key in "rgb"])


def compute_luma(rgb):
    return np.asarray(Image.fromarray(rgb).convert("L"))


def assert_renders_as(path, expected, tolerance=0):
    assert np.abs(read_picture(path).pixels.astype(int) - expected).mean() <= tolerance


def save_compressed(study, pixels, photometric, syntax, streams):
    file = study.write_dicom("a", pixels, "MONOCHROME2" if photometric.startswith("MONO") else "RGB", save=False)
    file.PhotometricInterpretation, file.file_meta.TransferSyntaxUID = photometric, syntax
    file.PixelData = encapsulate(streams)
    file["PixelData"].VR = "OB"
    file.save_as(study.make_path("a"), enforce_file_format=True)
    return study.make_path("a")


def test_read_picture_monochrome_variants_render_equally(study):
    gray = study.make_pixels("a")
    high_depth = gray.astype(np.uint16) * 4
    study.write_dicom("plain", gray)
    study.write_dicom("inverted", 255 - gray, "MONOCHROME1")
    study.write_dicom("deep", high_depth)
    study.write_dicom("deep-inverted", 1020 - high_depth, "MONOCHROME1")
    study.write_dicom("signed", high_depth.astype(np.int16) - 500)
    study.write_dicom(
        "rescaled", high_depth, RescaleSlope=0.25, RescaleIntercept=-100, WindowCenter=[28, 0], WindowWidth=[256, 9]
    )
    for path in study.images.iterdir():
        assert_renders_as(path, gray)
    study.write_dicom("narrow", gray, WindowCenter=64, WindowWidth=128)
    assert_renders_as(study.make_path("narrow"), (gray.astype(int) * 2).clip(max=255), tolerance=1)


@pytest.mark.parametrize(
    ("index_type", "entry_type", "scale"), [("u1", "u1", 1), ("u1", "u2", 257), ("u2", "u2", 257), ("u1", "u2", 1)]
)
def test_read_picture_palette_color_applies_lut(study, index_type, entry_type, scale):
    gray = study.make_pixels("a")
    count = 256 if index_type == "u1" else 65536
    table = ((255 - np.arange(count) * 256 // count) * scale).astype(entry_type)
    file = study.write_dicom("a", (255 - gray).astype(index_type) * (count // 256), "PALETTE COLOR", save=False)
    for channel in ("Red", "Green", "Blue"):
        file.add_new(f"{channel}PaletteColorLookupTableDescriptor", "US", [count % 65536, 0, 8 * table.itemsize])
        file.add_new(f"{channel}PaletteColorLookupTableData", "OW", table.tobytes())
    file.save_as(study.make_path("a"), enforce_file_format=True)
    assert_renders_as(study.make_path("a"), gray)


def test_read_picture_color_encodings_convert_once(study, rgb):
    ybr = np.asarray(Image.fromarray(rgb).convert("YCbCr"))
    study.write_dicom("rgb", rgb, "RGB")
    study.write_dicom("ybr", ybr, "YBR_FULL")
    study.write_dicom("planar", rgb, "RGB", PlanarConfiguration=1, PixelData=np.moveaxis(rgb, 2, 0).tobytes())
    pairs = np.dstack([ybr[:, ::2, 0], ybr[:, 1::2, 0], ybr[:, ::2, 1:]])
    study.write_dicom("422", ybr, "YBR_FULL", PhotometricInterpretation="YBR_FULL_422", PixelData=pairs.tobytes())
    rle = study.write_dicom("rle", ybr, "YBR_FULL", save=False)
    rle.compress(uid.RLELossless)
    rle.save_as(study.make_path("rle"), enforce_file_format=True)
    for path in study.images.iterdir():
        assert_renders_as(path, compute_luma(rgb), tolerance=1)


@pytest.mark.parametrize("photometric", ["YBR_FULL_422", "RGB"])
@pytest.mark.parametrize("stream", ["jfif", "adobe-rgb", "adobe-ycc", "unmarked"])
def test_read_picture_lossy_jpeg_any_markers_decodes_color(study, rgb, photometric, stream):
    # Without markers the header defines the color space, and the encoder mustn't convert them.
    source = Image.fromarray(rgb)
    if stream == "unmarked" and photometric == "RGB":
        source = Image.frombytes("YCbCr", source.size, source.tobytes())
    buffer = io.BytesIO()
    source.save(buffer, "JPEG", quality=95, subsampling=0, keep_rgb=stream == "adobe-rgb")
    jpeg = buffer.getvalue()
    if stream in ("unmarked", "adobe-ycc"):
        jpeg = jpeg[:2] + (b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\1" if stream == "adobe-ycc" else b"") + jpeg[20:]
    assert_renders_as(
        save_compressed(study, rgb, photometric, uid.JPEGBaseline8Bit, [jpeg]), compute_luma(rgb), tolerance=2
    )


@pytest.mark.parametrize("variant", ["gray", "16-bit", "color"])
@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_read_picture_lossless_codec_is_exact_and_detects_truncation(study, rgb, variant, syntax):
    gray = study.make_pixels("a")
    pixels = {"gray": gray, "16-bit": gray.astype(np.uint16) * 16, "color": rgb}[variant]
    if syntax == uid.JPEGLosslessSV1:
        stream = imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=8 * pixels.itemsize)
    elif syntax == uid.JPEGLSLossless:
        stream = imagecodecs.jpegls_encode(pixels)
    else:
        stream = imagecodecs.jpeg2k_encode(pixels, codecformat="J2K", reversible=True)
    path = save_compressed(study, pixels, "RGB" if variant == "color" else "MONOCHROME2", syntax, [bytes(stream)])
    assert_renders_as(path, compute_luma(rgb) if variant == "color" else gray)
    with pytest.raises(InputError, match="damaged"):
        read_picture(save_compressed(study, pixels, "MONOCHROME2", syntax, [bytes(stream[:1000])]))


def test_read_picture_subsampled_jpeg_declared_rgb_decodes_as_ycbcr(study, rgb):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=95, subsampling=1)
    unmarked = buffer.getvalue()[:2] + buffer.getvalue()[20:]
    frame = read_picture(save_compressed(study, rgb, "RGB", uid.JPEGBaseline8Bit, [unmarked]), colour=True)
    assert np.abs(frame.pixels.astype(int) - compute_luma(rgb)).mean() < 2
    assert np.abs(frame.rgb.astype(int) - rgb).mean() < 6
    components = Image.open(buffer)
    components.draft("YCbCr", components.size)
    assert frame.pixel_hash == hash_pixels(
        compute_luma(np.asarray(components))
    )  # the hash that dataset format 1 stored


def test_read_picture_padded_lossless_jpeg_decodes(study):
    gray = study.make_pixels("a")
    stream = bytes(imagecodecs.jpeg8_encode(gray, lossless=True)) + bytes(512)
    assert_renders_as(save_compressed(study, gray, "MONOCHROME2", uid.JPEGLosslessSV1, [stream]), gray)


def replace_transfer_syntax(path, uid_suffix):
    """Replace the HTJ2K UID with one of equal length that pydicom can't write."""
    content = path.read_bytes().replace(uid.HTJ2K.encode(), f"1.2.840.10008.1.2.4.{uid_suffix}".encode())
    path.write_bytes(content)
    return path


def test_read_picture_jpeg_xl_decodes_and_unknown_syntax_raises(study, rgb):
    for pixels, photometric, expected in (
        (rgb, "RGB", compute_luma(rgb)),
        (rgb[..., 0].copy(), "MONOCHROME2", rgb[..., 0]),
    ):
        stream = bytes(imagecodecs.jpegxl_encode(pixels, lossless=True, effort=1))
        assert_renders_as(
            replace_transfer_syntax(save_compressed(study, pixels, photometric, uid.HTJ2K, [stream]), 110), expected
        )
    with pytest.raises(InputError, match=r"syntax 1\.2\.840\.10008\.1\.2\.4\.999 isn't supported"):
        read_picture(replace_transfer_syntax(save_compressed(study, rgb, "RGB", uid.HTJ2K, [stream]), 999))


def test_read_picture_implicit_vr_file_meta_decodes(study):
    gray = study.make_pixels("a")
    file = study.write_dicom("a", gray)
    meta, body = DicomBytesIO(), DicomBytesIO()
    for part, dataset, implicit in ((meta, file.file_meta, True), (body, file, False)):
        part.is_little_endian, part.is_implicit_VR = True, implicit
        write_dataset(part, dataset)
    study.make_path("a").write_bytes(bytes(128) + b"DICM" + meta.getvalue() + body.getvalue())
    assert_renders_as(study.make_path("a"), gray)


def test_read_picture_nonlinear_window_changes_pixels_but_not_hash(study):
    gray = study.make_pixels("a")
    study.write_dicom("linear", gray, WindowCenter=100, WindowWidth=80)
    for function, expected in (
        ("SIGMOID", 255 / (1 + np.exp(-4 * (gray - 100.0) / 80))),
        ("LINEAR_EXACT", (((gray - 100.0) / 80 + 0.5) * 255).clip(0, 255)),
    ):
        study.write_dicom(function, gray, WindowCenter=100, WindowWidth=80, VOILUTFunction=function)
        assert_renders_as(study.make_path(function), expected, tolerance=0.5)
        assert read_picture(study.make_path(function)).pixel_hash == hash_pixels(
            read_picture(study.make_path("linear")).pixels
        )


def test_read_picture_identity_voi_is_ignored(study):
    gray = study.make_pixels("a")
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, 0, 16])
    table.add_new("LUTData", "OW", (np.arange(256, dtype="<u2") * 257).tobytes())
    study.write_dicom("table", gray // 3, VOILUTSequence=[table])
    assert_renders_as(study.make_path("table"), gray // 3)
    study.write_dicom("window", gray.astype(np.uint16) * 16, WindowCenter=32768, WindowWidth=65536)
    assert_renders_as(study.make_path("window"), gray)


def test_read_picture_rgb_is_set_only_on_request(study, rgb):
    study.write_dicom("rgb", rgb, "RGB")
    study.write_dicom("ybr", np.asarray(Image.fromarray(rgb).convert("YCbCr")), "YBR_FULL")
    for path in study.images.iterdir():
        assert read_picture(path).rgb is None
        assert np.abs(read_picture(path, colour=True).rgb.astype(int) - rgb).mean() < 2


@pytest.mark.parametrize(
    ("stored_id", "expected_id"),
    [("NOID", "1.2"), ("No_ID", "1.2"), ("123456", "1.2"), ("000", "1.2"), ("123", "123"), ("ID100", "ID100")],
)
def test_read_picture_placeholder_patient_id_uses_study_uid(study, stored_id, expected_id):
    study.write_dicom("a", study.make_pixels("a"), PatientID=stored_id, StudyInstanceUID="1.2")
    assert read_picture(study.make_path("a")).patient_id == expected_id


@pytest.mark.parametrize(
    ("tags", "expected_rate"),
    [({"FrameTime": 40}, 25), ({"FrameTimeVector": [0, 50]}, 20), ({"CineRate": 9}, 9), ({}, None)],
)
def test_read_picture_timing_tags_set_frame_rate(study, tags, expected_rate):
    study.write_dicom("a", np.stack([study.make_pixels("a")] * 2), **tags)
    assert read_picture(study.make_path("a")).frame_rate == expected_rate


def test_read_frames_truncated_cine_raises_before_first_frame(study):
    study.write_dicom("a", np.stack([study.make_pixels("a")] * 20))
    study.make_path("a").write_bytes(study.make_path("a").read_bytes()[:75_000])
    with pytest.raises(InputError, match="truncated after 9 of 20 frames"):
        next(read_frames(study.make_path("a")))


def test_read_frames_three_gray_frames_are_not_rgb(study, rgb):
    cine = np.moveaxis(rgb, 2, 0).copy()
    study.write_dicom("cine", cine)
    study.write_dicom("color", rgb, "RGB")
    compressed = save_compressed(
        study, cine, "MONOCHROME2", uid.JPEGLSLossless, list(map(imagecodecs.jpegls_encode, cine))
    )
    for path in (study.make_path("cine"), compressed):
        assert np.array_equal([frame.pixels for frame in read_frames(path)], cine)
        assert np.array_equal([read_picture(path, index).pixels for index in (1, 2, 2, 0)], cine[[1, 2, 2, 0]])
    assert [frame.frame_count for frame in read_frames(study.make_path("color"))] == [1]


def test_find_images_detects_dicom_by_content(study):
    gray = study.make_pixels("a")
    for name in ("IM0001", "1.2.840.1.5", "wrong.png"):
        file = study.write_dicom(name, gray)
    del file.file_meta
    file.preamble = None
    file.save_as(study.make_path("bare"), implicit_vr=True, little_endian=True)
    for name, variant in (("DICOMDIR", uid.MediaStorageDirectoryStorage), ("report.dcm", uid.BasicTextSRStorage)):
        other = pydicom.Dataset()
        other.SOPClassUID, other.SOPInstanceUID = variant, uid.generate_uid()
        other.save_as(study.make_path(name), implicit_vr=True, enforce_file_format=True)
    result = find_images([study.images])
    assert {(file.name, file.is_failure) for file in result.skipped} == {("DICOMDIR", False), ("report.dcm", False)}
    assert len(result.images) == 4
    for image in result.images:
        assert_renders_as(image.path, gray)


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        ([(10, 20, 89, 69)], (10, 20, 90, 70)),
        ([(10, 20, 49, 69), (50, 20, 89, 69)], (10, 20, 90, 70)),
        ([(10, 20, 89, 49), (0, 50, 99, 79, 3)], (10, 20, 90, 50)),
        ([(10, 20, 100, 80)], (10, 20, 100, 80)),
        ([(10, 20, 89, 69), (500, 0, 600, 50)], (10, 20, 90, 70)),
        ([(500, 500, 600, 600)], (0, 0, 100, 80)),
    ],
)
def test_read_picture_region_bounds_2d_regions(study, regions, expected):
    study.write_dicom("a", study.make_pixels("a"), regions=regions)
    frame = read_picture(study.make_path("a"))
    assert (frame.region, frame.pixels.shape) == (expected, (80, 100))


def test_read_picture_banner_between_regions_is_masked(study):
    pixels = np.full((80, 100), 9, dtype=np.uint8)
    pixels[:10, 50:] = 255
    study.write_dicom("a", pixels, regions=[(0, 0, 49, 79), (50, 20, 99, 79)])
    assert read_picture(study.make_path("a")).region_pixels.max() == 9


@pytest.mark.parametrize("tags", [{"NumberOfFrames": 10**6}, {"Rows": 60000, "Columns": 60000}])
def test_read_picture_oversized_header_raises(study, tags):
    study.write_dicom("a", study.make_pixels("a"), **tags)
    with pytest.raises(InputError, match="over the limit"):
        read_picture(study.make_path("a"))


@pytest.mark.parametrize("length", [140, 400, 3000])
def test_read_picture_truncated_file_raises(study, length):
    study.write_dicom("a.dcm", study.make_pixels("a"))
    study.make_path("a.dcm").write_bytes(study.make_path("a.dcm").read_bytes()[:length])
    with pytest.raises(InputError, match=r"a\.dcm"):
        read_picture(study.make_path("a.dcm"))


@pytest.mark.slow
def test_read_picture_png_imports_no_optional_decoder(study):
    study.write_images("a.png")
    code = (
        "import sys, pathlib; from mmdet_wsal.imaging import file_search, reading\n"
        "reading.read_picture(file_search.find_images([pathlib.Path(sys.argv[1])]).images[0].path)\n"
        "assert not {'pydicom', 'scipy', 'imagecodecs', 'cv2'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, study.images], check=True)


@pytest.mark.slow
def test_read_frames_real_files_hash_equally_across_encodings(real_data):
    hashes = {
        file.path.stem: [p.pixel_hash for p in read_frames(file.path)]
        for file in find_images([real_data / "dicom"]).images
    }
    assert len(hashes) == 12
    assert hashes["OBXXXX1A"] == hashes["OBXXXX1A_rle"] == hashes["OBXXXX1A_expb"] == hashes["OBXXXX1A_2frame"][:1]
    assert hashes["OBXXXX1A_2frame"] == hashes["OBXXXX1A_rle_2frame"]
    assert hashes["US1_J2KR"] == hashes["US1_UNCR"]
    assert hashes["color-pl"] == hashes["color-px"]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"FrameTimeVector": [0, 2, 100, 100], "FrameTime": 2}, [0.002, 0.1, 0.1, 0.1]),
        ({"FrameTimeVector": [0, 2, 100, 100], "FrameTime": 50, "FrameIncrementPointer": 0x00181063}, [0.05] * 4),
        ({"CineRate": 20}, [0.05] * 4),
        ({}, [0.1] * 4),
    ],
)
def test_read_frames_timing_tags_set_durations(study, tags, expected):
    study.write_dicom("a", np.stack([study.make_pixels("a")] * 4), **tags)
    assert [frame.duration for frame in read_frames(study.make_path("a"))] == pytest.approx(expected)


def test_find_images_own_dicom_output_is_skipped(study):
    study.write_dicom("overlay.dcm", study.make_pixels("a"), Manufacturer="mmdet-wsal")
    study.write_dicom("scan.dcm", study.make_pixels("a"), Manufacturer="Scanner Co")
    assert [file.name for file in find_images([study.images]).images] == ["scan.dcm"]

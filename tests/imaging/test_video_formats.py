"""Codecs, containers, timing and orientation, on videos encoded during the test."""

import errno
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mmdet_wsal.imaging.reading import is_image_file, read_frames, read_picture
from mmdet_wsal.imaging.video_encoding import write_webm
from mmdet_wsal.utils.errors import InputError


def make_image(index, size=(160, 96)):
    """A smooth random pattern that moves 2 pixels per frame."""
    coarse = np.random.default_rng(0).integers(30, 220, (8, 12), dtype=np.uint8)
    gray = np.roll(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC), 2 * index, axis=1)
    return np.dstack([gray] * 3)


def encode_video(path, container_format, codec, *, count=8, size=(160, 96), pix_fmt="yuv420p", **settings):
    timestamps = settings.get("timestamps", range(count))
    with av.open(str(path), "w", container_format) as container:
        stream = container.add_stream(codec, rate=25, options=settings.get("options", {}))
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.pix_fmt = pix_fmt
        if "matrix" in settings:
            stream.set_display_matrix(settings["matrix"])
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(make_image(index, size), format="rgb24")
            frame.pts = timestamp
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def assert_frames_match(frames, size=(160, 96)):
    for frame in frames:
        assert np.abs(frame.pixels.astype(int) - make_image(frame.frame_index, size)[..., 0]).mean() < 3


INTERLACED = {"options": {"flags": "+ildct+ilme", "b": "5M"}}


@pytest.mark.parametrize(
    ("container_format", "codec", "settings"),
    [
        pytest.param("mp4", "libx264", {"size": (149, 141), "pix_fmt": "yuv444p"}, id="odd size"),
        pytest.param("mp4", "libx264", {"pix_fmt": "yuv420p10le"}, id="10-bit"),
        pytest.param("mp4", "libx264", INTERLACED, id="interlaced H.264"),
        pytest.param("vob", "mpeg2video", INTERLACED, id="interlaced program stream"),
        pytest.param("mpeg", "mpeg1video", {"options": {"b": "5M"}}, id="MPEG-1"),
        pytest.param("mpegts", "libx264", {}, id="transport stream"),
        pytest.param("avi", "libx264", {}, id="B-frames in AVI"),
        pytest.param("avi", "dvvideo", {"size": (720, 576), "count": 3}, id="DV in AVI"),
        pytest.param("dv", "dvvideo", {"size": (720, 576), "count": 3}, id="DV"),
        pytest.param("avi", "rawvideo", {"pix_fmt": "bgr24"}, id="uncompressed"),
        pytest.param("avi", "rawvideo", {"pix_fmt": "gray"}, id="uncompressed gray"),
        pytest.param("avi", "mjpeg", {"pix_fmt": "yuvj420p", "options": {"b": "5M"}}, id="full range"),
        pytest.param("asf", "wmv2", {"options": {"b": "5M"}}, id="WMV"),
    ],
)
def test_read_frames_format_without_extension_decodes(tmp_path, container_format, codec, settings):
    path = encode_video(tmp_path / "CLIP", container_format, codec, **settings)
    frames = list(read_frames(path))
    assert is_image_file(path)
    assert [frame.duration for frame in frames] == pytest.approx([0.04] * settings.get("count", 8))
    assert_frames_match(frames, settings.get("size", (160, 96)))


@pytest.mark.parametrize(
    ("container_format", "codec", "options"),
    [
        ("mp4", "libx264", {"x264-params": "intra-refresh=1:keyint=20:scenecut=0"}),
        ("mp4", "libx264", {"x264-params": "open-gop=1:keyint=20:scenecut=0"}),
        ("avi", "libx264", {"g": "20"}),
        ("vob", "mpeg2video", {"g": "12", "bf": "2"}),
    ],
)
def test_read_picture_random_access_equals_sequential(tmp_path, container_format, codec, options):
    path = encode_video(tmp_path / "clip", container_format, codec, count=120, options=options)
    expected = [frame.pixels for frame in read_frames(path)]
    assert len(expected) == 120
    for index in (119, 61, 62, 63, 63, 0, 100, 21, 80, 79):
        assert np.array_equal(read_picture(path, index).pixels, expected[index])


@pytest.mark.parametrize(
    ("linear_part", "transform"),
    [((-1, 0, 0, 1), np.fliplr), ((1, 0, 0, -1), np.flipud), ((0, 1, 1, 0), np.transpose), ((0, -1, 1, 0), np.rot90)],
)
def test_read_picture_display_matrix_is_applied(tmp_path, linear_part, transform):
    a, b, c, d = (65536 * value for value in linear_part)
    path = encode_video(tmp_path / "a.mp4", "mp4", "libx264", matrix=[a, b, 0, c, d, 0, 0, 0, 2**30])
    assert np.abs(read_picture(path).pixels.astype(int) - transform(make_image(0)[..., 0])).mean() < 3


def test_read_frames_frozen_frame_has_long_duration(tmp_path):
    path = encode_video(tmp_path / "a.mkv", "matroska", "libx264", timestamps=[0, 1, 51, 52])
    assert [frame.duration for frame in read_frames(path)] == pytest.approx([0.04, 2, 0.04, 0.04])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.tif", {}, [None] * 3),
        ("a.tif", {"description": "ImageJ=1.54\nframes=3\nfinterval=0.05\n"}, [0.05] * 3),
        ("a.gif", {"duration": [50, 2000, 100]}, [0.05, 2, 0.1]),
    ],
)
def test_read_frames_multi_frame_raster_has_durations_only_if_timed(tmp_path, name, options, expected):
    first, *others = (Image.fromarray(make_image(index)) for index in range(3))
    first.save(tmp_path / name, save_all=True, append_images=others, **options)
    assert [frame.duration for frame in read_frames(tmp_path / name)] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["playlist.mp4", "playlist"])
def test_read_picture_playlist_is_not_followed(tmp_path, name):
    encode_video(tmp_path / "other.mp4", "mp4", "libx264")
    (tmp_path / name).write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="is not an"):
        read_picture(tmp_path / name)


@pytest.mark.slow
def test_read_frames_real_clips_decode_with_tissue(real_data):
    paths = sorted((real_data / "lung-clips").iterdir())
    assert [read_picture(path, 5).has_tissue for path in paths] == [True] * 8


def test_write_webm_durations_and_odd_size_round_trip(tmp_path):
    durations = [0.02, 2, 0.1, 0.5]
    write_webm(tmp_path / "a.webm", ((make_image(index, (149, 141)), time) for index, time in enumerate(durations)))
    frames = list(read_frames(tmp_path / "a.webm"))
    assert [frame.duration for frame in frames] == pytest.approx(durations)
    assert_frames_match(frames, (149, 141))


def test_write_webm_oversized_frame_raises(tmp_path):
    with pytest.raises(InputError, match=r"a\.webm: 66000×40 is over"):
        write_webm(tmp_path / "a.webm", [(np.zeros((40, 66_000, 3), np.uint8), 1)])


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_write_webm_failed_write_names_path_and_leaves_nothing(tmp_path):
    import resource

    noise = np.random.default_rng(0).integers(256, size=(30, 96, 160, 3), dtype=np.uint8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            write_webm(tmp_path / "a.webm", ((image, 0.1) for image in noise))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "a.webm"))
    assert list(tmp_path.iterdir()) == []

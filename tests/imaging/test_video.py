"""counter.mp4 is synthetic: 150 H.264 frames with B-frames, at 30 fps until frame 100 and then at 10 fps."""

import multiprocessing
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from mmdet_wsal.imaging.file_search import find_images
from mmdet_wsal.imaging.reading import read_frames, read_picture
from mmdet_wsal.imaging.video import write_video
from mmdet_wsal.utils.errors import InputError

H264_PATH = Path(__file__).with_name("counter.mp4")


def make_counter_image(number):
    """A red frame, with its number in binary along the top."""
    image = np.full((96, 128, 3), (200, 30, 30), np.uint8)
    image[:16] = np.repeat([255 * (number >> bit & 1) for bit in range(8)], 16)[:, None]
    return image


def read_counter(frame):
    return sum(int(frame.pixels[8, 16 * bit + 8] > 128) << bit for bit in range(8))


def write_counter_video(study, name):
    path = study.make_path(name)
    if path.suffix == ".webm":
        write_video(path, map(make_counter_image, range(20)), 25)
        return path
    codec = cv2.VideoWriter_fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, 25, (128, 96))
    for number in range(20):
        writer.write(make_counter_image(number)[..., ::-1].copy())
    writer.release()
    return path


def write_mpeg_dicom(study, content, frame_count=150, **tags):
    file = study.write_dicom(
        "IM1", make_counter_image(0), "RGB", regions=[(0, 0, 127, 79)], save=False, NumberOfFrames=frame_count, **tags
    )
    file.PhotometricInterpretation, file.file_meta.TransferSyntaxUID = "YBR_PARTIAL_420", uid.MPEG4HP41F
    file.PixelData = encapsulate([content], fragments_per_frame=3, has_bot=False)
    file["PixelData"].VR = "OB"
    file.save_as(study.make_path("IM1"), enforce_file_format=True)
    return study.make_path("IM1")


@pytest.mark.parametrize("name", ["유방 é.mp4", "a.MOV", "a.avi", "a.webm"])
def test_read_frames_video_decodes_and_truncated_copy_raises(study, name, capfd):
    path = write_counter_video(study, name)
    frames = list(read_frames(path, colour=True))
    assert [(read_counter(p), p.frame_index, p.frame_count, p.frame_rate) for p in frames] == [
        (n, n, 20, 25) for n in range(20)
    ]
    assert frames[0].rgb[50, 50].tolist() == pytest.approx((200, 30, 30), abs=8)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="the video is truncated"):
        next(read_frames(path))
    assert capfd.readouterr().err == ""


def test_find_images_detects_video_by_content_and_wmv_raises(study):
    study.make_path("CLIP0001").write_bytes(H264_PATH.read_bytes())
    study.make_path("a.wmv").write_bytes(b"\x30\x26\xb2\x75" * 9)
    assert {file.name for file in find_images([study.images]).images} == {"CLIP0001", "a.wmv"}
    with pytest.raises(InputError, match="not an MP4"):
        read_picture(study.make_path("a.wmv"))


def test_read_picture_variable_frame_rate_supports_random_access():
    order = [149, 0, 120, 3, 3, 2, 140, 99, 100, 60]
    assert [read_counter(read_picture(H264_PATH, index)) for index in order] == order


def test_read_frames_corrupt_middle_raises(study):
    content = bytearray(H264_PATH.read_bytes())
    middle = (content.index(b"mdat") + len(content)) // 2
    content[middle : middle + 300] = bytes(300)
    study.make_path("a.mp4").write_bytes(content)
    with pytest.raises(InputError, match="damaged after"):
        next(read_frames(study.make_path("a.mp4")))


def test_read_picture_rotated_video_is_upright(study):
    upright, rotated = (struct.pack(">5i", a, b, 0, -b, a) for a, b in ((65536, 0), (0, 65536)))
    movie, track, rest = H264_PATH.read_bytes().partition(b"tkhd")
    study.make_path("a.mov").write_bytes(movie + track + rest.replace(upright, rotated, 1))
    assert np.array_equal(
        read_picture(study.make_path("a.mov"), 5).pixels, np.rot90(read_picture(H264_PATH, 5).pixels, -1)
    )


def test_read_frames_mpeg_dicom_decodes_and_invalid_stream_raises(study):
    path = write_mpeg_dicom(study, H264_PATH.read_bytes(), PatientID="P7", FrameTime=40)
    frames = list(read_frames(path))
    assert list(map(read_counter, frames)) == list(range(150))
    assert (frames[9].region, frames[9].patient_id, frames[9].frame_rate) == ((0, 0, 128, 80), "P7", 25)
    assert len({frame.pixel_hash for frame in frames}) == 150
    assert read_picture(write_mpeg_dicom(study, H264_PATH.read_bytes()), 9).pixel_hash == frames[9].pixel_hash
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="truncated"):
        read_picture(path)
    with pytest.raises(InputError, match="after 150 of 300 frames"):
        read_picture(write_mpeg_dicom(study, H264_PATH.read_bytes(), frame_count=300))
    with pytest.raises(InputError, match="not an MPEG stream"):
        read_picture(write_mpeg_dicom(study, b"ffconcat version 1.0\nfile other.mp4\n"))


def test_pixel_hash_video_frame_is_decoder_independent():
    assert read_picture(H264_PATH, 7).pixel_hash == "b6ad29b23cb02ded65115d9baa6b512b"


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_read_picture_in_forked_process_keeps_parent_position():
    read_picture(H264_PATH, 1)
    child = multiprocessing.get_context("fork").Process(target=read_picture, args=(H264_PATH, 90))
    child.start()
    child.join(30)
    assert (child.exitcode, read_counter(read_picture(H264_PATH, 80))) == (0, 80)

"""WebM encoding with PyAV, with a duration per frame."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from pathlib import Path

from mmdet_wsal.imaging.grayscale import RgbImage
from mmdet_wsal.utils.atomic_write import open_atomic_path
from mmdet_wsal.utils.errors import InputError

_TIME_BASE = Fraction(1, 1000)  # WebM's timestamps are in ms
_MAX_SIDE = 16383  # VP8's limit
# Constant quality: `qmax` bounds the loss, and the bit rate is only an upper limit.
_ENCODER_OPTIONS = {"deadline": "realtime", "cpu-used": "-12", "crf": "10", "qmax": "20", "b": "20M", "g": "60"}


def write_webm(path: Path, frames: Iterable[tuple[RgbImage, float]]) -> None:
    """Atomically write (image, duration in seconds) pairs as VP8 WebM. Images are resized to the first one's size."""
    import av
    from av.video.reformatter import VideoReformatter

    frames = iter(frames)
    first = next(frames)
    height, width = first[0].shape[:2]
    if max(width, height) > _MAX_SIDE:
        raise InputError(f"{path}: {width}×{height} is over WebM's limit of {_MAX_SIDE:,} pixels per side.")
    # Writing through a Python file makes a full disk an OSError, to which `open_atomic_path` adds the path.
    with open_atomic_path(path) as temp_path, temp_path.open("wb") as file, av.open(file, "w", "webm") as container:
        stream = container.add_stream("libvpx", rate=round(1 / max(first[1], 0.001)) or 1, options=_ENCODER_OPTIONS)
        stream.codec_context.width = width
        stream.codec_context.height = height
        stream.codec_context.pix_fmt = "yuv420p"
        stream.codec_context.time_base = _TIME_BASE
        stream.codec_context.thread_count = 1  # callers encode several files in parallel
        reformatter = VideoReformatter()
        duration_by_pts: dict[int | None, int] = {}

        def encode_frame(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = duration_by_pts.pop(packet.pts, 0)  # the last frame has no successor to define it
                container.mux(packet)

        end_seconds = 0.0
        pts = 0
        for image, duration in chain([first], frames):
            rgb_frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame = reformatter.reformat(rgb_frame, width, height, "yuv420p", threads=1)
            frame.pts = pts
            frame.time_base = _TIME_BASE
            end_seconds += duration
            duration_by_pts[pts] = max(1, round(end_seconds / _TIME_BASE) - pts)
            pts += duration_by_pts[pts]
            encode_frame(frame)
        encode_frame(None)

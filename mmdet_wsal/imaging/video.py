"""Video decoding with PyAV, which is imported on first use."""

import io
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from mmdet_wsal.imaging.frame import DEFAULT_FRAME_RATE, Frame, FrameSource, sanitize_pixel_aspect
from mmdet_wsal.imaging.grayscale import RgbImage, convert_to_gray, convert_to_rgb
from mmdet_wsal.imaging.hashing import FileState, get_file_state, hash_stream, hash_video_frame
from mmdet_wsal.imaging.video_containers import ALLOWED_DEMUXERS, check_not_truncated
from mmdet_wsal.imaging.video_encoding import write_webm
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import MAX_PIXELS, check_image_shape

if TYPE_CHECKING:
    from av import VideoFrame

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".vob", ".mts", ".m2ts", ".dv"}
)

_MIN_SEEK_DISTANCE = 16  # frames; up to this distance, decoding forward is as fast as seeking


@contextmanager
def open_video(path: Path, stream: io.BufferedIOBase) -> Iterator[FrameSource]:
    """Open the video in `stream`, which comes from `path`. A first pass counts the frames and detects corruption."""
    check_not_truncated(path, stream)
    reader = _VideoReader(path, stream)
    try:
        index = reader.load_index()
        yield FrameSource(len(index.durations), partial(reader.read_frame, index))
    finally:
        reader.container.close()


def write_video(path: Path, frames: Iterable[RgbImage], frame_rate: float) -> None:
    """Write a WebM file at a constant frame rate."""
    write_webm(path, ((frame, 1 / frame_rate) for frame in frames))


@dataclass(frozen=True)
class _VideoIndex:
    """The result of a sequential decoding pass. Frames are in presentation order."""

    content_hash: str
    frame_rate: float | None  # the average
    durations: Sequence[float]  # per frame, in seconds
    checksums: Sequence[int]  # per frame
    keyframes: Sequence[tuple[int, int]]  # (frame index, timestamp); empty if timestamps don't identify frames
    frame_index_by_timestamp: dict[int | None, int]


@lru_cache(64)
def _get_index_slot(file_state: FileState) -> list[_VideoIndex]:
    """Return a shared list that holds the file's index once it is built. Videos are often reopened for one frame."""
    return []


class _VideoReader:
    position: int  # the index of `current_frame`, or -1
    current_frame: "VideoFrame | None"

    def __init__(self, path: Path, stream: io.BufferedIOBase) -> None:
        from av.video.reformatter import VideoReformatter

        self.path = path
        self.stream = stream
        self.reformatter = VideoReformatter()
        self._open_container()

    def load_index(self) -> _VideoIndex:
        slot = _get_index_slot(get_file_state(self.path))
        if not slot:
            slot.append(self._build_index())
            self._restart()
        return slot[0]

    def read_frame(self, index: _VideoIndex, frame_index: int, color: bool) -> Frame:
        decoded = self._decode_at(index, frame_index)
        padded_rgb = self.reformatter.reformat(decoded, format="rgb24", threads=1).to_ndarray()
        rgb = np.ascontiguousarray(padded_rgb, dtype=np.uint8)
        rgb, is_transposed = _apply_display_matrix(rgb, decoded)
        aspect = float(self.video.sample_aspect_ratio or 1)
        frame_count = len(index.durations)
        return Frame(
            convert_to_gray(rgb),
            (0, 0, rgb.shape[1], rgb.shape[0]),
            frame_index,
            frame_count,
            rgb=convert_to_rgb(rgb) if color else None,
            pixel_aspect=sanitize_pixel_aspect(1 / aspect if is_transposed else aspect),
            frame_rate=index.frame_rate,
            duration=index.durations[frame_index] if frame_count > 1 else None,
            compute_hash=partial(hash_video_frame, index.content_hash, frame_index),
        )

    def _decode_at(self, index: _VideoIndex, frame_index: int) -> "VideoFrame":
        """Decode from the current position or a keyframe, and otherwise from the start.

        A keyframe doesn't always reset the decoder (intra refresh, open GOPs), so a frame that follows a seek is
        accepted only if it has the checksum that sequential decoding gave.
        """
        keyframe_count = bisect_right(index.keyframes, frame_index, key=lambda keyframe: keyframe[0])
        nearest_keyframe = index.keyframes[keyframe_count - 1][0] if keyframe_count else 0
        if nearest_keyframe - _MIN_SEEK_DISTANCE <= self.position <= frame_index:
            frame = self._advance_to(index, frame_index)
            if frame is not None:
                return frame
        for keyframe_number in (keyframe_count - 1, keyframe_count - 3):
            if keyframe_number > 0 and self._seek_to(index.keyframes[keyframe_number][1]):
                frame = self._advance_to(index, frame_index)
                if frame is not None:
                    return frame
        self._restart()
        frame = self._advance_to(index, frame_index)
        if frame is None:
            raise InputError(f"{self.path}: frame {frame_index + 1} can't be decoded. Copy or export it again.")
        return frame

    def _advance_to(self, index: _VideoIndex, frame_index: int) -> "VideoFrame | None":
        if self.position < frame_index:
            for frame in self.frames:
                if frame is None:
                    continue
                self.current_frame = frame
                if self.has_seeked:
                    self.position = index.frame_index_by_timestamp.get(frame.pts, self.position)
                else:
                    self.position += 1
                if self.position >= frame_index:
                    break
        if self.position != frame_index or self.current_frame is None:
            return None
        if self.has_seeked and _compute_checksum(self.current_frame) != index.checksums[frame_index]:
            return None
        return self.current_frame

    def _build_index(self) -> _VideoIndex:
        timestamps: list[int | None] = []
        checksums = []
        keyframes = []
        last_duration = 0
        error_count = 0
        for frame in self.frames:
            if frame is None:
                error_count += bool(timestamps)  # a recording may start with packets that precede its first keyframe
                continue
            if error_count:
                break
            check_image_shape(self.path, frame.width, frame.height, len(timestamps) + 1)
            if frame.key_frame and frame.pts is not None:
                keyframes.append((len(timestamps), frame.pts))
            timestamps.append(frame.pts)
            checksums.append(_compute_checksum(frame))
            last_duration = frame.duration
        else:
            error_count = max(0, error_count - 1)  # a recording may also stop within its last packet
        if not timestamps:
            raise InputError(f"{self.path}: its video stream has no decodable frame. Export it as H.264 or MJPEG.")
        if error_count:
            raise InputError(f"{self.path}: it is damaged after {len(timestamps):,} frames. Copy or export it again.")
        frame_index_by_timestamp = {timestamp: index for index, timestamp in enumerate(timestamps)}
        is_seekable = len(frame_index_by_timestamp) == len(timestamps) and None not in frame_index_by_timestamp
        nominal_rate = _to_fraction(self.video.guessed_rate) or _to_fraction(self.video.average_rate)
        durations = _compute_durations(timestamps, last_duration, _to_fraction(self.video.time_base), nominal_rate)
        frame_rate = len(durations) / sum(durations, Fraction())
        if nominal_rate and abs(frame_rate / nominal_rate - 1) < 0.02:  # the difference is timestamp rounding
            frame_rate = nominal_rate
        return _VideoIndex(
            content_hash=hash_stream(self.stream),
            frame_rate=float(frame_rate) if frame_rate < 1000 else None,
            durations=list(map(float, durations)),
            checksums=checksums,
            keyframes=keyframes if is_seekable else [],
            frame_index_by_timestamp=frame_index_by_timestamp,
        )

    def _open_container(self) -> None:
        import av

        self.stream.seek(0)
        options = {"format_whitelist": ALLOWED_DEMUXERS, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
        self.container = av.open(self.stream, "r", options=options)
        best_stream = self.container.streams.best("video")
        if not isinstance(best_stream, av.VideoStream) or best_stream.codec_context is None:
            raise InputError(f"{self.path}: it has no video stream in a supported codec. Export it as H.264 or MJPEG.")
        self.video = best_stream
        decoder = self.video.codec_context
        check_image_shape(self.path, decoder.width, decoder.height, 1)
        decoder.options = {"max_pixels": str(MAX_PIXELS)}
        # One thread: callers already run in parallel, and a forked process would deadlock on FFmpeg's threads.
        decoder.thread_count = 1
        self._reset_position(has_seeked=False)

    def _restart(self) -> None:
        """Reopen the container, because not every format can seek to its first frame."""
        self.container.close()
        self._open_container()

    def _seek_to(self, timestamp: int) -> bool:
        import av

        try:
            self.container.seek(timestamp, stream=self.video)
        except av.FFmpegError:
            return False
        self._reset_position(has_seeked=True)
        return True

    def _reset_position(self, *, has_seeked: bool) -> None:
        self.frames = self._decode_packets()
        self.has_seeked = has_seeked
        self.position = -1
        self.current_frame = None

    def _decode_packets(self) -> Iterator["VideoFrame | None"]:
        """Yield each frame, and None for each packet that fails to decode."""
        import av

        for packet in self.container.demux(self.video):
            try:
                yield from self.video.decode(packet)
            except av.FFmpegError:
                yield None


def _to_fraction(rational: Any) -> Fraction | None:
    """Convert one of FFmpeg's rationals, which is None or 0 if it is unknown."""
    return Fraction(rational.numerator, rational.denominator) if rational and rational.denominator else None


def _compute_durations(
    timestamps: Sequence[int | None], last_duration: int, time_base: Fraction | None, nominal_rate: Fraction | None
) -> list[Fraction]:
    """Return each frame's display time in seconds. `timestamps` and `last_duration` are in units of `time_base`."""
    # Sorted, because AVI stores timestamps in decoding order.
    known = sorted(timestamp for timestamp in timestamps if timestamp is not None)
    intervals = [end - start for start, end in pairwise(known)] + [last_duration or 0]
    if not time_base or len(known) < len(timestamps) or max(intervals) <= 0:
        return [1 / (nominal_rate or Fraction(DEFAULT_FRAME_RATE))] * len(timestamps)
    typical = median(Fraction(interval) for interval in intervals if interval > 0)
    return [(interval if interval > 0 else typical) * time_base for interval in intervals]


def _compute_checksum(frame: "VideoFrame") -> int:
    """Return the CRC-32 of the first plane, without the padding of its rows."""
    plane: Any = frame.planes[0]
    if plane.line_size <= 0:  # bottom-up rows occur only in uncompressed video, which has no decoder state
        return 0
    bytes_per_sample = (frame.format.components[0].bits + 7) // 8
    rows = np.frombuffer(plane, np.uint8, plane.height * plane.line_size).reshape(plane.height, -1)
    return zlib.crc32(np.ascontiguousarray(rows[:, : plane.width * bytes_per_sample]).data)


def _apply_display_matrix(image: RgbImage, frame: "VideoFrame") -> tuple[RgbImage, bool]:
    """Apply the rotation, to the nearest 90°, and the mirroring. Also return whether the axes were swapped."""
    side_data: Any = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return image, False
    # x' = a·x + c·y and y' = b·x + d·y
    a, b, _, c, d = np.frombuffer(side_data, np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    x_sign, y_sign = (c, b) if is_transposed else (a, d)
    image = image.transpose(1, 0, 2) if is_transposed else image
    return np.ascontiguousarray(image[:: -1 if y_sign < 0 else 1, :: -1 if x_sign < 0 else 1]), is_transposed

"""Keep decoded frames from the prediction pass, so that drawing a file's overlays needs no second decode."""

import threading
from collections.abc import Iterable, Iterator

from mmdet_wsal.imaging.frame import Frame

DEFAULT_CAPACITY_BYTES = 2**28


class FrameCache:
    """The frames of the files in flight, within one memory limit. A file that exceeds it is evicted. Thread-safe."""

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY_BYTES) -> None:
        self._free_bytes = capacity_bytes
        self._frames_by_name: dict[str, list[Frame]] = {}
        self._lock = threading.RLock()

    def record_frames(self, name: str, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield `frames`, and store them under `name` until `pop_frames`."""
        self._frames_by_name[name] = []
        for frame in frames:
            with self._lock:
                if name in self._frames_by_name:
                    self._frames_by_name[name].append(frame)
                    self._free_bytes -= _count_bytes(frame)
                    if self._free_bytes < 0:
                        self.pop_frames(name)
            yield frame

    def pop_frames(self, name: str) -> list[Frame]:
        """Remove and return the frames of `name`. The list is empty if the file was evicted."""
        with self._lock:
            frames = self._frames_by_name.pop(name, [])
            self._free_bytes += sum(map(_count_bytes, frames))
        return frames


def _count_bytes(frame: Frame) -> int:
    return frame.pixels.nbytes + (0 if frame.rgb is None else frame.rgb.nbytes)

"""Content hashes of files and frames: SHA-256, truncated to 32 hexadecimal digits."""

import hashlib
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from mmdet_wsal.imaging.grayscale import GrayImage

FileState = tuple[Path, int, int, int]  # absolute path, size, modification time, inode

_HASH_LENGTH = 32


def get_file_state(path: Path) -> FileState:
    """Return a cache key that changes when the file does."""
    status = path.stat()
    return path.absolute(), status.st_size, status.st_mtime_ns, status.st_ino


def hash_file(path: Path) -> str:
    """Hash the file's bytes, which no decoder affects. Cached, so a cine is read once for all of its frames."""
    return _hash_file_cached(get_file_state(path))


@lru_cache(256)
def _hash_file_cached(state: FileState) -> str:
    with state[0].open("rb") as file:
        return hash_stream(file)


def hash_stream(stream: BufferedIOBase) -> str:
    stream.seek(0)
    return hashlib.file_digest(stream, "sha256").hexdigest()[:_HASH_LENGTH]


def hash_pixels(pixels: GrayImage) -> str:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.hexdigest()[:_HASH_LENGTH]


def hash_video_frame(video_hash: str, frame_index: int) -> str:
    """Identify a frame by the encoded video and its index, because video decoders round pixels differently."""
    return hashlib.sha256(f"{video_hash} {frame_index}".encode()).hexdigest()[:_HASH_LENGTH]

"""A per-file cache of decoding results, so that a rerun of `prepare` decodes only new and modified files."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from mmdet_wsal import __version__
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.near_duplicates import THUMBNAIL_SIZE, SimilarityFunction
from mmdet_wsal.utils.atomic_write import write_atomic
from mmdet_wsal.utils.errors import InputError

T = TypeVar("T")

_VERSION = f"{__version__} {THUMBNAIL_SIZE}"

_Key = tuple[str, bytes]  # the kind of result, and the identity of its input


class _CacheFile(msgspec.Struct):
    version: str
    entries: list[tuple[_Key, bytes]]


class FileCache:
    """Results are stored as MessagePack in `path`. A missing, corrupt or outdated cache file counts as empty."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored: dict[_Key, bytes] = {}
        self._used: dict[_Key, bytes] = {}
        with suppress(OSError, msgspec.DecodeError):
            content = msgspec.msgpack.decode(path.read_bytes(), type=_CacheFile)
            self._stored = dict(content.entries) if content.version == _VERSION else {}

    def wrap_reader(self, kind: str, read_file: Callable[[Path], T], result_type: Any) -> Callable[[Path], T]:
        """Return `read_file` with caching. It is thread-safe, and errors are not cached."""
        decoder = msgspec.msgpack.Decoder(result_type, dec_hook=_decode_array)

        def read_cached(path: Path) -> T:
            try:
                stat = path.stat()
            except OSError:
                return read_file(path)
            fingerprint = b"%s %d %d %d" % (os.fsencode(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            return self._get_or_compute((kind, fingerprint), lambda: read_file(path), decoder)

        return read_cached

    def wrap_similarity(self, measure_similarity: SimilarityFunction) -> SimilarityFunction:
        """Return `measure_similarity` with caching by the content of the two thumbnails."""
        decoder = msgspec.msgpack.Decoder(float)

        def measure_cached(first: GrayImage, second: GrayImage) -> float:
            key = ("similarity", hashlib.sha256(first.tobytes() + second.tobytes()).digest())
            return self._get_or_compute(key, lambda: measure_similarity(first, second), decoder)

        return measure_cached

    def _get_or_compute(self, key: _Key, compute_result: Callable[[], T], decoder: "msgspec.msgpack.Decoder[T]") -> T:
        if (encoded := self._used.get(key) or self._stored.get(key)) is not None:
            with suppress(ValueError, TypeError, msgspec.DecodeError):
                cached = decoder.decode(encoded)
                self._used[key] = encoded
                return cached
        result = compute_result()
        with suppress(UnicodeError):  # a string that UTF-8 cannot encode leaves the result uncached
            self._used[key] = msgspec.msgpack.encode(result, enc_hook=_encode_array)
        return result

    def save_entries(self) -> None:
        """Write the entries that this run used. The cache is optional, so a failure to write it is ignored."""
        if self._used != self._stored:
            with suppress(OSError, InputError):
                self._path.parent.mkdir(exist_ok=True)
                write_atomic(self._path, msgspec.msgpack.encode(_CacheFile(_VERSION, list(self._used.items()))))


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value.shape, value.astype(np.uint8, casting="safe").tobytes()


def _decode_array(_: type, value: Any) -> Any:
    shape, data = value
    return np.frombuffer(data, np.uint8).reshape(shape)

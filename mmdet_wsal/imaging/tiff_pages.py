"""Constant-time access to a page of a multi-page TIFF file."""

import io
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self


class _MappedFile(mmap.mmap):
    def fileno(self) -> int:
        raise io.UnsupportedOperation("the file on disk doesn't have this mapping's changes")

    def getvalue(self) -> Self:
        """Pillow passes this buffer to libtiff. Without the method, it would copy the whole file."""
        return self


@contextmanager
def map_tiff_page(path: Path, ifd_offset: int) -> Iterator[mmap.mmap]:
    """Yield a copy-on-write mapping of the file, in which the page at `ifd_offset` is the first.

    libtiff walks the page list from its start on every seek, so decoding all pages would take quadratic time.
    """
    with path.open("rb") as file, _MappedFile(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        offset_size = 8 if b"+" in data[2:4] else 4  # BigTIFF, or classic. The offset's position equals its size.
        data[offset_size : 2 * offset_size] = ifd_offset.to_bytes(offset_size, "little" if data[:2] == b"II" else "big")
        yield data

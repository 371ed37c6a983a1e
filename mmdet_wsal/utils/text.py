"""Decoding of users' text files, whose encoding is unknown."""

import chardet

from mmdet_wsal.utils.errors import InputError


def decode_text(data: bytes) -> str:
    """Decode `data` with the encoding that chardet detects, without the byte order mark.

    The whole input is examined, because the first non-ASCII character may be on the last row.
    Raises `InputError` if chardet classifies `data` as binary.
    """
    encoding = chardet.detect(data, max_bytes=max(1, len(data)))["encoding"]
    if encoding is None:
        raise InputError("The file contains binary data, not text. Save it as UTF-8 text.")
    return data.decode(encoding, "replace")

"""Detect the format of an answers file (review page, Label Studio or CVAT) and parse it."""

import json
import mmap
import zipfile
import zlib
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import ParseError

import msgspec
from defusedxml import DefusedXmlException, ElementTree

from mmdet_wsal.labeling import cvat, label_studio
from mmdet_wsal.labeling.raw_answers import RawAnswer
from mmdet_wsal.labeling.review_page import builder as review_page
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import check_file_size
from mmdet_wsal.utils.text import decode_text

SUPPORTED_FILES_HINT = "Pass the file that the review page saved, Label Studio's JSON export, or CVAT's XML or zip."
MAX_FILE_BYTES = 2**30  # Label Studio's export embeds every image, and CVAT's zip can include them
MAX_TEXT_BYTES = 2**25  # excluding images; parsing takes up to 30 times as much memory


def read_answer_file(path: Path) -> list[RawAnswer]:
    """Parse `path` into at least one raw answer. Every read or parse failure is raised as an `InputError`."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. {SUPPORTED_FILES_HINT}")
    try:
        check_file_size(path, path.stat().st_size, MAX_FILE_BYTES)
        content = _read_cvat_zip(path) if zipfile.is_zipfile(path) else _read_without_data_urls(path)
        raw_answers = _parse_content(content, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}. {SUPPORTED_FILES_HINT}") from error
    except DefusedXmlException as error:
        raise InputError(f"{path} declares XML entities, which are not allowed. Export it from CVAT again.") from error
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}. Fix that entry, or save the file again.") from error
    except KeyError as error:
        raise InputError(f"{path}: an entry is missing the key {error}. Export the file again.") from error
    except (
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        ParseError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
    ) as error:
        raise InputError(f"{path} cannot be parsed as an answers file: {error}. {SUPPORTED_FILES_HINT}") from error
    if not raw_answers:
        raise InputError(f"{path} contains no answers. Save it again after answering at least one query.")
    return raw_answers


def _read_cvat_zip(path: Path) -> bytes:
    """Return the archive's annotations.xml, checking its uncompressed size before extracting it."""
    with zipfile.ZipFile(path) as archive:
        members = [info for info in archive.infolist() if PurePosixPath(info.filename).name == "annotations.xml"]
        if len(members) != 1:
            raise ValueError(f"a CVAT zip must contain exactly one annotations.xml; found {len(members)}")
        check_file_size(path, members[0].file_size, MAX_TEXT_BYTES)
        with archive.open(members[0]) as file:
            return file.read(members[0].file_size)


def _read_without_data_urls(path: Path) -> bytes:
    """Return the file's bytes with each quoted image data URL replaced by an empty string.

    The file is memory-mapped, so the images that a Label Studio export embeds are never copied.
    """
    if not path.stat().st_size:
        return b""
    text = bytearray()
    offset = 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        while (url_start := content.find(b'"data:image', offset, offset + MAX_TEXT_BYTES - len(text))) >= 0:
            text += content[offset : url_start + 1]
            offset = content.find(b'"', url_start + 1)
            if offset < 0:
                raise ValueError("the file is truncated inside a data URL")
        check_file_size(path, len(text) + len(content) - offset, MAX_TEXT_BYTES)
        return bytes(text + content[offset:])


def _parse_content(content: bytes, path: Path) -> list[RawAnswer]:
    if not content.strip():
        raise ValueError("the file is empty")
    modified_at = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    # Of the supported formats, only XML has a "<" before the first "{" or "[".
    if b"<" in content[:200].partition(b"{")[0].partition(b"[")[0]:
        return cvat.parse_raw_answers(ElementTree.fromstring(content.lstrip()), modified_at)
    try:
        document = json.loads(decode_text(content))
    except InputError as error:  # binary data; the caller adds the path
        raise ValueError("the file is not text") from error
    if isinstance(document, dict) and ("answers" in document or document.get("format") == review_page.ANSWERS_FORMAT):
        return review_page.parse_raw_answers(document, path)
    if isinstance(document, list) or (isinstance(document, dict) and "data" in document):
        return label_studio.parse_raw_answers(document, modified_at)
    raise ValueError('the JSON is neither a list of tasks nor an object with an "answers" or "data" key')

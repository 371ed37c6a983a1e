"""Detect an annotation file's format from its content, and dispatch to that format's parser."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree
from PIL.Image import DecompressionBombError

from mmdet_wsal.formats.class_maps import ClassMap
from mmdet_wsal.formats.coco import parse_coco
from mmdet_wsal.formats.coco_schema import EXPORT_INFO
from mmdet_wsal.formats.cvat import parse_cvat
from mmdet_wsal.formats.label_studio import is_task, parse_task
from mmdet_wsal.formats.labelme import parse_labelme
from mmdet_wsal.formats.shapes import ImageRecord
from mmdet_wsal.formats.via import is_via_entry, parse_via_entry
from mmdet_wsal.formats.voc import parse_voc
from mmdet_wsal.formats.yolo import is_yolo, parse_yolo
from mmdet_wsal.imaging.file_search import DiscoveredFile
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import MAX_BOX_FILE_BYTES, MAX_BOX_FILE_VALUES, read_bytes_limited
from mmdet_wsal.utils.text import decode_text

SUPPORTED_FORMATS = "COCO, VOC, YOLO, CVAT, Label Studio, LabelMe or VIA"
OWN_FORMAT = "wsal-cli's own"

ParsedAnnotations = tuple[str, list[ImageRecord]]
"""The format's name, and one record per image."""

_MAX_YOLO_BYTES = 2**24
_NON_XML_SUFFIXES = (".html", ".htm", ".svg", ".md", ".txt")
# Characters that each start one parsed object. Those of larger objects are listed twice, to count double.
_XML_TOKENS = "<<="
_JSON_TOKENS = ",[{{"


def read_annotation_file(
    file: DiscoveredFile, find_class_map: Callable[[Path], ClassMap], encoding: str | None, *, is_explicit: bool
) -> ParsedAnnotations | None:
    """Parse `file`, or return None if it is in no supported format.

    `is_explicit` is True for a file named by --boxes, and False for one found beside the images.
    """
    path = file.path
    suffix = path.suffix.lower()
    with path.open("rb") as stream:
        first_byte = stream.read(200).strip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1]
    try:
        if suffix == ".xml" or (first_byte == b"<" and suffix not in _NON_XML_SUFFIXES):
            root = ElementTree.fromstring(_read_document(path, encoding, _XML_TOKENS).lstrip())
            return parse_xml_annotations(root, file.name)
        if suffix == ".json" or (first_byte == b"{" and not suffix):
            content = json.loads(_read_document(path, encoding, _JSON_TOKENS))
            if _is_own_output(content, is_explicit=is_explicit):
                return OWN_FORMAT, []
            return parse_json_annotations(content, file.name)
        if suffix == ".txt" and first_byte.isdigit() and is_yolo(text := _read_yolo_text(path)):
            return "YOLO", [parse_yolo(text, file.name, find_class_map(path.parent))]
    except DefusedXmlException as error:
        raise InputError(f"{path} defines XML entities, which are not supported. Remove its DOCTYPE.") from error
    except UnicodeError as error:
        raise InputError(f"{path} isn't {encoding or 'UTF-8'}. Pass --encoding, such as gbk or cp1252.") from error
    except KeyError as error:
        raise InputError(f"{path}: an entry lacks the key {error}. Export the file again.") from error
    except (
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        ArithmeticError,
        ParseError,
        RecursionError,
        OSError,
        DecompressionBombError,
    ) as error:
        raise InputError(f"{path}: {error}. Fix the file, or export it again.") from error
    return None


def parse_json_annotations(content: Any, file_name: str = "") -> ParsedAnnotations | None:
    """Parse decoded JSON as Label Studio, COCO, LabelMe or VIA. Return None if it is none of them."""
    tasks = content if isinstance(content, list) else [content]
    if tasks and all(map(is_task, tasks)):
        return "Label Studio", [parse_task(task) for task in tasks]
    if not isinstance(content, dict):
        return None
    if {"images", "annotations"} & content.keys():
        return "COCO", parse_coco(content)
    if {"shapes", "imagePath"} <= content.keys():
        return "LabelMe", [parse_labelme(content, file_name)]
    entries = content.get("_via_img_metadata", content).values()
    if entries and all(map(is_via_entry, entries)):
        return "VIA", [parse_via_entry(entry) for entry in entries]
    return None


def parse_xml_annotations(root: Element, file_name: str) -> ParsedAnnotations | None:
    """Parse an XML tree as Pascal VOC or CVAT. Return None if it is neither."""
    if root.tag == "annotation":
        return "VOC", [parse_voc(root, file_name)]
    if root.tag == "annotations":
        return "CVAT", parse_cvat(root)
    return None


def _is_own_output(content: Any, *, is_explicit: bool) -> bool:
    """Return True for a dataset file, or for an `export-coco` file that the user did not name.

    Importing either would restore boxes that --keep-boxes withheld. A dataset file would also turn pseudo boxes into
    ground truth.
    """
    fields = content if isinstance(content, dict) else {}
    return "wsal" in fields or (fields.get("info") == EXPORT_INFO and not is_explicit)


def _read_yolo_text(path: Path) -> str:
    """Return the file's text, or "" if it is binary."""
    content = read_bytes_limited(path, _MAX_YOLO_BYTES)
    try:
        return decode_text(content)
    except InputError:
        return ""


def _read_document(path: Path, encoding: str | None, tokens: str) -> str:
    """Read JSON or XML as text, after counting `tokens` to bound the memory that parsing will take.

    Both formats specify their encoding, so it is never guessed: a wrong guess would silently corrupt class names.
    """
    content = read_bytes_limited(path, MAX_BOX_FILE_BYTES)
    if sum(content.count(token.encode()) for token in tokens) > MAX_BOX_FILE_VALUES:
        raise InputError(f"{path} is over the limit of {MAX_BOX_FILE_VALUES:,} values. Split the file.")
    if not encoding:
        declaration = re.match(rb"\s*<\?xml[^>]*encoding=.([\w-]+)", content)
        encoding = declaration[1].decode() if declaration else json.detect_encoding(content)
    return content.decode(encoding).lstrip("\ufeff")

"""Parsing of the files that define splits: lists of names, JSON, and training configs that reference either."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdet_wsal.data.records import Split
from mmdet_wsal.data.splits import parse_split
from mmdet_wsal.formats.coco_schema import EXPORT_INFO
from mmdet_wsal.imaging.file_search import DiscoveredFile
from mmdet_wsal.imaging.name_matching import NameIndex, tokenize_camel_case
from mmdet_wsal.importers.path_metadata import infer_split_from_name
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import read_bytes_limited
from mmdet_wsal.utils.text import decode_text

_LIST_SUFFIXES = (".txt", ".lst", ".list")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".data", ".toml", ".ini", ".cfg")
SPLIT_FILE_SUFFIXES = (*_LIST_SUFFIXES, *_CONFIG_SUFFIXES, ".json")

_MAX_FILE_BYTES = 2**26
_SPLIT_FIELDS = ("split", "subset", "set", "partition", "phase")
_AMBIGUOUS_SPLIT_WORDS = ("tr", "dev")  # also common abbreviations, as for "transverse"
_CONFIG_ENTRY_PATTERN = re.compile(r"(?m)^[ \t]*([\w-]+)[ \t]*[:=][ \t]*([^#\n]*(?:\n[ \t]*- [^#\n]*)*)")
_SPLIT_HINT_PATTERN = re.compile(r'(?i)"[\w-]*(train|val(id|idation)?(?![a-z])|test)')


@dataclass(frozen=True)
class SplitList:
    """The images that one file assigns to one split."""

    split: Split
    source: str  # the file's name, for messages
    names: set[str] = field(default_factory=set)  # empty if the file has entries, but none matches an image
    is_exact: bool = True  # False if the split is only one word of a longer file name
    is_annotation: bool = False  # the file's purpose is to hold boxes


def find_split_word(text: str) -> Split | None:
    """Return the split that `text` names or contains as a word, as `breast_val_v2` does. None if it has several."""
    if split := infer_split_from_name(text):
        return split
    splits = {parse_split(token) for token in tokenize_camel_case(text) if token not in _AMBIGUOUS_SPLIT_WORDS} - {None}
    return splits.pop() if len(splits) == 1 else None


@dataclass(frozen=True)
class SplitFileReader:
    image_directory: Path
    image_index: NameIndex
    find_patient_images: Callable[[str], list[str]]

    def read_split_lists(self, file: DiscoveredFile) -> list[SplitList]:
        """Return the splits that the file defines, if any."""
        file_split = find_split_word(file.path.stem)
        entries_by_split = defaultdict(list)
        for split, entry in _read_entries(file.path, file_split):
            entries_by_split[split].append(entry)
        is_exact = file_split is None or bool(infer_split_from_name(file.path.stem))
        split_lists: list[SplitList] = []
        for split, entries in entries_by_split.items():
            names = self._match_entries(entries, file.path, hint=split)
            # A config may use one set for two splits, as in `val: images/val` with `test: images/val`.
            if names and all(names != other.names for other in split_lists):
                split_lists.append(SplitList(split, file.name, names, is_exact))
        is_list_of_names = file.path.suffix.lower() in _LIST_SUFFIXES and file_split and is_exact
        is_json_of_names = (
            file.path.suffix.lower() == ".json"
            and sum(any(entry.is_list_item for entry in entries) for entries in entries_by_split.values()) > 1
        )
        if not split_lists and (is_list_of_names or is_json_of_names):
            return [SplitList(split, file.name) for split in entries_by_split]
        return split_lists

    def read_names(self, path: Path, split: Split) -> set[str]:
        """Return the images that a list or an annotation file names, except those it assigns to other splits."""
        entries = [entry for entry_split, entry in _read_entries(path, split, is_list=True) if entry_split == split]
        return self._match_entries(entries, path, hint=split, follow_references=False)

    def _match_entries(
        self, entries: Sequence["_Entry"], path: Path, *, hint: Split, follow_references: bool = True
    ) -> set[str]:
        """Match each entry as an image name, or else as a path to a list or a directory, or else as a patient id."""
        names = set()
        unmatched = []
        for entry in entries:
            if not entry.text.strip():
                continue
            if follow_references and (referenced := self._follow_reference(entry.text, path.parent, hint)):
                names |= referenced
            elif entry.is_list_item or re.search(r"[^\W\d]", entry.text):  # a lone number may be any setting
                find_matches = self.image_index.find_matches
                matches = find_matches(entry.text, hints=[path.stem, hint]) or find_matches(entry.text.split()[0])
                if len(matches) == 1:
                    names.add(matches[0])
                elif entry.is_list_item:
                    unmatched.append(entry.text)
        return names or {name for text in unmatched for name in self.find_patient_images(text.strip())}

    def _follow_reference(self, text: str, base_directory: Path, split: Split) -> set[str]:
        """Return the images in the list file or directory at `text`, which may be a path on another machine."""
        parts = [part for part in re.split(r"[/\\]", text) if part not in ("", ".", "..")]
        if not parts or Path(parts[-1]).suffix.lower() not in ("", *_LIST_SUFFIXES, ".json") or len(parts) > 20:
            return set()
        for start in range(len(parts)):
            path = base_directory.joinpath(*parts[start:])
            if path.suffix and os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
                return self.read_names(path, split)
            if os.path.isdir(path) and path.is_relative_to(self.image_directory):  # noqa: PTH112
                prefix = f"{path.relative_to(self.image_directory).as_posix()}/"
                return {name for name in self.image_index.names if name.startswith(prefix)}
        return set()


@dataclass(frozen=True, slots=True)
class _Entry:
    text: str  # empty for an integer, which could be an id or an index and so is never matched
    is_list_item: bool


def _read_entries(path: Path, file_split: Split | None, *, is_list: bool = False) -> Iterator[tuple[Split, _Entry]]:
    suffix = path.suffix.lower()
    if suffix not in SPLIT_FILE_SUFFIXES and not is_list:
        return
    try:
        text = decode_text(read_bytes_limited(path, _MAX_FILE_BYTES))
        if suffix == ".json":
            yield from _parse_json(text, file_split)
        elif suffix in _CONFIG_SUFFIXES:
            yield from _parse_config(text)
        else:
            yield from _parse_lines(text, file_split)
    except (InputError, OSError, ValueError, RecursionError):  # binary, oversized or malformed: not a split file
        return


def _parse_lines(text: str, file_split: Split | None) -> Iterator[tuple[Split, _Entry]]:
    """Parse a name per line. A line may end in its own split, as in `a.png train`."""
    for line in filter(None, map(str.strip, text.splitlines())):
        match = re.fullmatch(r"(.+?)[\s,;]+([A-Za-z]+)", line)
        if match and (line_split := parse_split(match[2])):
            yield line_split, _Entry(match[1], is_list_item=True)
        elif file_split:
            yield file_split, _Entry(re.split(r"[,;\t]", line)[0], is_list_item=True)


def _parse_config(text: str) -> Iterator[tuple[Split, _Entry]]:
    """Parse settings such as YOLO's `val: lists/b.txt`, with inline or block lists as values."""
    for key, value in _CONFIG_ENTRY_PATTERN.findall(text):
        if split := find_split_word(key):
            for item in re.split(r"[,\[\]]|\n\s*- ", value):
                yield split, _Entry(item.strip(" \t\r\n'\""), is_list_item=False)


def _parse_json(text: str, file_split: Split | None) -> Iterator[tuple[Split, _Entry]]:
    if not file_split and not _SPLIT_HINT_PATTERN.search(text):
        return
    content = json.loads(text)
    is_own_output = isinstance(content, dict) and ("wsal" in content or content.get("info") == EXPORT_INFO)
    if not is_own_output:
        yield from _walk_json(content, file_split, is_list_item=False)


def _walk_json(value: Any, split: Split | None, *, is_list_item: bool) -> Iterator[tuple[Split, _Entry]]:
    """Yield the strings under `{"train": ...}`, beside `"split": "train"`, and the keys of `{"a.png": "train"}`."""
    if isinstance(value, list):
        for item in value:
            yield from _walk_json(item, split, is_list_item=True)
    elif isinstance(value, dict):
        split = _get_split_field(value) or split
        for key, item in value.items():
            if key.lower() in _SPLIT_FIELDS and isinstance(item, str):
                continue
            if item_split := _get_split_field(item if isinstance(item, dict) else {"split": item}):
                yield item_split, _Entry(key, is_list_item=True)
            key_split = None if "." in key else find_split_word(key)
            yield from _walk_json(item, key_split or split, is_list_item=False)
    elif split and isinstance(value, str):
        yield split, _Entry(value, is_list_item)
    elif split and is_list_item and isinstance(value, int):
        yield split, _Entry("", is_list_item)


def _get_split_field(record: dict[str, Any]) -> Split | None:
    values = (item for key, item in record.items() if key.lower() in _SPLIT_FIELDS and isinstance(item, str))
    return next(filter(None, map(parse_split, values)), None)

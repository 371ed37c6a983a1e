"""Resolution of the splits that the input defines. A split that is ambiguous raises, and is never silently redrawn."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from pathlib import Path
from shlex import quote

from mmdet_wsal.data.records import Split
from mmdet_wsal.data.splits import parse_split
from mmdet_wsal.imaging.file_search import DiscoveredFile, is_ignored
from mmdet_wsal.imaging.name_matching import IMAGE_WORDS, strip_image_suffix, tokenize_camel_case
from mmdet_wsal.importers.annotation_matching import AnnotationIndex
from mmdet_wsal.importers.image_entry import ImageEntry
from mmdet_wsal.importers.import_log import ImportLog, format_truncated_list
from mmdet_wsal.importers.options import ImportOptions
from mmdet_wsal.importers.path_metadata import infer_split_from_path
from mmdet_wsal.importers.split_files import SPLIT_FILE_SUFFIXES, SplitFileReader, SplitList, find_split_word
from mmdet_wsal.importers.unread_annotations import sample_file
from mmdet_wsal.utils.errors import InputError

_SPLIT_DIRECTORY_NAMES = ("imagesets", "splits", "lists")
_MIN_NAMED_FRACTION = 0.05  # of the images; a split word in fewer names is a coincidence
_IGNORE_HINT = "To draw new splits instead, pass --ignore-splits."


def assign_predefined_splits(
    images: Mapping[str, ImageEntry],
    annotations: AnnotationIndex,
    reader: SplitFileReader,
    stored_paths: Set[Path],
    options: ImportOptions,
    log: ImportLog,
) -> None:
    """Set `split` in place. Precedence: --assign-split, a spreadsheet, split files, directories, words in names."""
    splits = {
        name: split for name, image in images.items() if not image.split and (split := infer_split_from_path(name))
    }
    if options.assign_splits:
        splits |= _resolve_split_flags(images, reader, options)
        if "train" not in (*splits.values(), *(image.split for image in images.values())):
            splits |= {name: "train" for name, image in images.items() if not image.split and name not in splits}
    else:
        open_names = {name for name, image in images.items() if not image.split and image.path not in stored_paths}
        split_lists = _collect_split_lists(images, annotations, reader, options)
        splits |= _resolve_split_lists(split_lists, images, splits, open_names)
        splits |= _resolve_split_words(images, splits, open_names)
        if open_names and not splits and not any(image.split for image in images.values()):
            _check_unmatched_lists(split_lists, images)
            _check_unread_sheets(annotations, options)
    has_val = "val" in (splits.get(name, image.split) for name, image in images.items())
    for name, split in splits.items():
        images[name].split = split
        images[name].is_val_eligible = split == "train" and not has_val
    if splits:
        counts = ", ".join(f"{count:,} {split}" for split, count in Counter(splits.values()).items())
        log.messages.append(f"Predefined splits: {counts}. If these aren't splits, pass --ignore-splits")


def _resolve_split_flags(
    images: Mapping[str, ImageEntry], reader: SplitFileReader, options: ImportOptions
) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    for split, source in options.assign_splits:
        flag = f"--assign-split {quote(f'{split}={source}')}"
        names = reader.read_names(Path(source), split) & images.keys()
        names = names or {name for name, image in images.items() if _matches_glob(image.path, name, source)}
        if not names:
            raise InputError(
                f"{flag} matches no image. Pass a file that lists names such as {format_truncated_list(images, 2)}, "
                "or a glob for the end of an image's or a directory's path."
            )
        for name in sorted(names):
            if splits.setdefault(name, split) != split:
                raise InputError(f"{flag} matches {name}, which another --assign-split assigns to {splits[name]}.")
    return splits


def _matches_glob(path: Path, name: str, glob: str) -> bool:
    """Return True if `glob` matches the end of the relative `name` or of one of its directories, or names them."""
    relative_paths = (Path(name), *Path(name).parents[:-1])
    is_inside = not set("*?[") & set(glob) and Path(glob).absolute() in (path, *path.parents[: name.count("/")])
    return is_inside or any(is_ignored(relative_path, glob) for relative_path in relative_paths)


def _collect_split_lists(
    images: Mapping[str, ImageEntry], annotations: AnnotationIndex, reader: SplitFileReader, options: ImportOptions
) -> list[SplitList]:
    split_lists = list(annotations.split_lists.values())
    for file in annotations.split_file_candidates:
        split_lists += reader.read_split_lists(file)
    known_paths = annotations.visited_paths
    for file in _list_nearby_files(reader.image_directory):
        is_excluded = any(_matches_glob(file.path, file.name, glob) for glob in options.ignore)
        if file.path not in known_paths and not is_excluded:
            # A file outside the image directory may belong to another dataset, so it counts only if it matches.
            split_lists += [split_list for split_list in reader.read_split_lists(file) if split_list.names]
    names_by_sheet = defaultdict(set)
    for name, image in images.items():
        for row in filter(None, (image.row, image.box_row)):
            names_by_sheet[row.path].add(name)
    for path, names in names_by_sheet.items():
        if (split := find_split_word(path.stem)) and len(names_by_sheet) > 1:
            split_lists.append(SplitList(split, path.name, names, is_exact=False, is_annotation=True))
    return split_lists


def _list_nearby_files(image_directory: Path) -> Iterator[DiscoveredFile]:
    """Yield the possible split files beside a directory named like `images`, and in `ImageSets` or `splits` there."""
    for base in (image_directory, image_directory.parent):
        if not {*tokenize_camel_case(base.name), base.name.lower()} & (IMAGE_WORDS - {"data"}):
            continue
        for sibling in sorted(base.parent.iterdir()):
            for path in sorted(sibling.rglob("*")) if sibling.name.lower() in _SPLIT_DIRECTORY_NAMES else [sibling]:
                if path.suffix.lower() in SPLIT_FILE_SUFFIXES and not path.name.startswith(".") and path.is_file():
                    yield DiscoveredFile(path, path.relative_to(base.parent).as_posix())


def _resolve_split_lists(
    split_lists: Sequence[SplitList],
    images: Mapping[str, ImageEntry],
    directory_splits: Mapping[str, Split],
    open_names: Set[str],
) -> dict[str, Split]:
    """Return the listed split of each image that has none from a spreadsheet."""
    matched_lists = [split_list for split_list in split_lists if split_list.names & images.keys()]
    if len({split_list.split for split_list in matched_lists}) < 2:
        for split_list in matched_lists:
            _check_single_split_list(split_list, images, directory_splits, open_names)
        return {}
    sources: defaultdict[str, dict[Split, str]] = defaultdict(dict)
    priorities: dict[str, tuple[bool, bool]] = {}
    for split_list in sorted(matched_lists, key=_get_priority, reverse=True):
        priority = _get_priority(split_list)
        for name in split_list.names & images.keys():
            if not images[name].split and priorities.setdefault(name, priority) == priority:
                sources[name][split_list.split] = split_list.source
    for name, source_by_split in sorted(sources.items()):
        if len(source_by_split) > 1 and name in open_names:
            locations = " and ".join(f"{source} ({split})" for split, source in source_by_split.items())
            raise InputError(
                f"{name} is in both {locations}. Fix the lists, exclude one with --ignore, or select the ones to use "
                f"with --assign-split SPLIT=FILE. {_IGNORE_HINT}"
            )
    return {name: next(iter(sources[name])) for name in images if len(sources.get(name, ())) == 1}


def _get_priority(split_list: SplitList) -> tuple[bool, bool]:
    """Rank `trainval.txt`, a union of two splits, lowest, and VOC's per-class `cat_val.txt` below `val.txt`."""
    return "trainval" not in split_list.source, split_list.is_exact


def _check_single_split_list(
    split_list: SplitList, images: Collection[str], directory_splits: Mapping[str, Split], open_names: Set[str]
) -> None:
    """Raise if the only listed split selects some of the images. Tools export an unsplit dataset as "train"."""
    if split_list.names >= set(images) or (split_list.is_annotation and split_list.split == "train"):
        return
    if any(directory_splits.get(name) != split_list.split for name in split_list.names & open_names):
        raise InputError(
            f"{split_list.source} assigns {len(split_list.names):,} of the {len(images):,} images to "
            f"{split_list.split}, but no file defines another split. To use it, pass "
            f"--assign-split {split_list.split}=FILE with its path. {_IGNORE_HINT}"
        )


def _resolve_split_words(
    images: Mapping[str, ImageEntry], splits: Mapping[str, Split], open_names: Set[str]
) -> dict[str, Split]:
    """Use names such as `train_001.png` or `BUS_test/1.png`, if all remaining images have one of two or more splits."""
    remaining = [name for name, image in images.items() if not image.split and name not in splits]
    named = {}
    for name in remaining:
        words = {find_split_word(part) for part in strip_image_suffix(name).split("/")}
        if len(found := [word for word in words if word]) == 1:
            named[name] = found[0]
    if len(named) == len(remaining):
        has_several_splits = len({*named.values(), *splits.values()}) > 1
        return named if has_several_splits else {}
    open_named = [name for name in named if name in open_names]
    if len(open_named) > max(1, _MIN_NAMED_FRACTION * len(images)):
        example = open_named[0]
        raise InputError(
            f"The paths of {len(named):,} of the {len(images):,} images name a split, such as {example}. "
            f"If they define splits, pass a glob for each, as in --assign-split '{named[example]}=GLOB'. {_IGNORE_HINT}"
        )
    return {}


def _check_unmatched_lists(split_lists: Sequence[SplitList], images: Collection[str]) -> None:
    for split_list in split_lists:
        if not split_list.names:
            raise InputError(
                f"{split_list.source} appears to define the {split_list.split} split, but none of its entries is the "
                f"name of an image, such as {format_truncated_list(images, 2)}. Pass lists of image names with "
                f"--assign-split SPLIT=FILE. {_IGNORE_HINT}"
            )


def _check_unread_sheets(annotations: AnnotationIndex, options: ImportOptions) -> None:
    """Raise if spreadsheets that weren't passed name images and two splits, in their cells or their file names."""
    if options.labels is not None and not options.labels:
        return
    splits_by_sheet = {}
    for path in annotations.unread_sheets:
        text = sample_file(DiscoveredFile(path, path.name), annotations.image_index).text
        cells = set(re.split(r'[",;\t\r\n]', text))
        if splits := {find_split_word(path.stem), *map(parse_split, cells)} - {None}:
            splits_by_sheet[path] = splits
    if len(set().union(*splits_by_sheet.values())) > 1:
        flags = " ".join(f"--labels {quote(str(path))}" for path in splits_by_sheet)
        raise InputError(
            f"{format_truncated_list(splits_by_sheet)} appears to define splits, but was not read. "
            f"To use it, add {flags}. {_IGNORE_HINT}"
        )

"""Inferring labels, splits and patient ids from directory and file names.

An image's `name` is its POSIX path relative to the image directory.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial

from mmdet_wsal.data.records import NORMAL, Split
from mmdet_wsal.data.splits import normalize_patient_id, parse_split
from mmdet_wsal.formats.spreadsheets.cell_text import normalize_label
from mmdet_wsal.imaging.name_matching import ROLE_WORDS, strip_image_suffix, tokenize_name
from mmdet_wsal.importers.import_log import ImportLog, format_truncated_list
from mmdet_wsal.importers.label_mapping import DEFAULT_CLASSES, SKIP, LabelMapper
from mmdet_wsal.utils.errors import InputError

_STOP_WORDS = ROLE_WORDS | {"cases", "case", "class", "lesions", "tumors", "tumours", "masses", "set", "dataset"}
_SPLIT_STOP_WORDS = _STOP_WORDS | {"list", "files", "ids", "split", "instances", "coco"}
_QUALIFIER_WORDS = {"non", "not", "no", "probably", "likely", "possibly", "pre", "or", "vs"}  # these void a label
_MAX_CLASS_DIRECTORIES = 10  # more are probably patients, unless the boxes or --classes name them
# Candidate patient ids in a file stem: its first token, its first two tokens, and all but its last token.
_PREFIX_PATTERNS = (
    r"^([^\W_]+)[\W_]+[^\W_]",
    r"^([^\W_]+[\W_]+[^\W_]+)[\W_]+[^\W_]",
    r"^(.*[^\W_])[\W_]+[^\W_]+\W*$",
)
_MAX_PATIENT_FRACTION = 0.4  # of the images; a larger group is not one patient
_MIN_GROUPED_FRACTION = 0.2  # of the images, which must share their inferred id with another image


def infer_split_from_path(name: str) -> Split | None:
    """Return the split of the outermost directory that names one."""
    return next(filter(None, map(infer_split_from_name, name.split("/")[:-1])), None)


@cache
def infer_split_from_name(name: str) -> Split | None:
    """Return the split that a directory or list file names. `train2017` names one; `test_01` may be a patient."""
    tokens = (token for token in tokenize_name(name) if token not in _SPLIT_STOP_WORDS)
    return parse_split(" ".join(token for token in tokens if not re.fullmatch(r"20\d\d", token)))


def infer_labels_from_paths(
    names: Sequence[str], root_name: str, label_mapper: LabelMapper, box_labels: Collection[str], import_log: ImportLog
) -> dict[str, str]:
    """Return the unmapped label text of each image whose path has one.

    The innermost class directory takes precedence, then the file name, then `root_name`, the image directory's name.
    """

    @cache
    def find_known_label(directory: str) -> str | None:
        core = " ".join(token for token in tokenize_name(directory) if token not in _STOP_WORDS and not token.isdigit())
        return next((text for text in (directory, core) if label_mapper.is_known(text)), None)

    labels = {}
    class_parents = set()
    for name in names:
        directories = _get_informative_directories(name)
        if matches := [(depth, label) for depth, label in enumerate(map(find_known_label, directories)) if label]:
            depth, labels[name] = matches[-1]
            class_parents.add(tuple(directories[:depth]))
        elif label := _find_label_in_file_name(name, label_mapper) or find_known_label(root_name):
            labels[name] = label
    unlabeled = {name: _get_informative_directories(name) for name in names if name not in labels}
    # A sibling of a class directory is either another class or a mistake.
    siblings = {
        name: directories[depth]
        for name, directories in unlabeled.items()
        for depth in range(len(directories))
        if tuple(directories[:depth]) in class_parents
    }
    has_lesion_label = any(label_mapper.map_label(label) not in (NORMAL, SKIP) for label in labels.values())
    if not has_lesion_label and not label_mapper.fixed_classes:
        candidates = siblings or _find_first_varying_level(unlabeled)
        return labels | _accept_class_directories(candidates, box_labels, import_log)
    if not label_mapper.fixed_classes:
        return labels | siblings
    excluded = {name: directory for name, directory in siblings.items() if label_mapper.map_label(directory)}
    for directory, count in Counter(excluded.values()).items():
        import_log.add_warning("Directories excluded because they match no class", f"{directory}: {count:,} images")
    return labels | dict.fromkeys(excluded, SKIP)


def extract_patient_ids(names: Sequence[str], pattern: str) -> dict[str, str]:
    """Return each image's patient id: the match of `pattern` in its name, or the pattern's first group."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f'--patient-pattern "{pattern}" is not a regular expression: {error}.') from error
    matches = {name: match[min(1, regex.groups)] for name in names if (match := regex.search(name))}
    return {name: patient_id for name, patient_id in matches.items() if patient_id}


def infer_patient_ids(labels: Mapping[str, str | None], known_ids: Collection[str]) -> dict[str, str]:
    """Infer patient ids from directories (`P07/1.png`), or else name prefixes (`ALWI_003.png`), that group images.

    `labels` has an entry for each image without a patient id, and `known_ids` are the dataset's existing ids.
    A false positive only keeps more images in one split than necessary.
    """
    class_keys = {normalize_label(label) for label in (*labels.values(), *DEFAULT_CLASSES, NORMAL) if label}
    generic_words = _STOP_WORDS | {token for key in class_keys for token in tokenize_name(key)}
    min_group_count = max(5, 2 * len(set(labels.values()) - {None}) + 1)  # fewer groups may just be the classes

    def get_directory_key(depth: int, name: str) -> str:
        directories = [part for part in _get_informative_directories(name) if normalize_label(part) not in class_keys]
        return "/".join(directories[:depth])

    def get_prefix_key(pattern: str, name: str) -> str:
        stem = _get_file_stem(name)
        prefix = next(iter(re.findall(pattern, stem)), "")
        # In `1 Benign` and `1 Malignant`, the number is an index within the class.
        return "" if prefix.isdigit() and class_keys & {*tokenize_name(stem)[1:2]} else prefix

    max_depth = max((name.count("/") for name in labels), default=0)
    key_functions = (  # coarsest first
        *(partial(get_directory_key, depth) for depth in range(1, max_depth + 1)),
        *(partial(get_prefix_key, pattern) for pattern in _PREFIX_PATTERNS),
    )
    known_keys = set(map(normalize_patient_id, known_ids))
    patient_ids: dict[str, str] = {}
    for get_key in key_functions:
        groups = defaultdict(list)
        for name in labels.keys() - patient_ids.keys():
            if not generic_words.issuperset(tokenize_name(key := get_key(name))):
                groups[key].append(name)
        sizes = {key: len(group) for key, group in groups.items() if len(group) <= _MAX_PATIENT_FRACTION * len(labels)}
        grouped_count = sum(size for size in sizes.values() if size > 1)
        is_plausible = len(sizes) >= min_group_count and grouped_count >= _MIN_GROUPED_FRACTION * sum(sizes.values())
        for key, group in groups.items():
            if (is_plausible and key in sizes) or normalize_patient_id(key) in known_keys:
                patient_ids |= dict.fromkeys(group, key)
    return patient_ids


def index_images_by_patient(names: Sequence[str], patient_ids: Mapping[str, str]) -> dict[str, list[str]]:
    """Index images by every candidate patient key: a directory, a file name prefix, or the entry in `patient_ids`."""
    index = defaultdict(list)
    for name in names:
        stem = _get_file_stem(name)
        prefixes = [stem[: separator.start()] for separator in re.finditer(r"[\W_]+|$", stem)]
        candidates = (*_get_informative_directories(name), *prefixes, patient_ids.get(name, ""))
        for key in {normalize_patient_id(text) for text in candidates if text}:
            index[key].append(name)
    return dict(index)


def _get_file_stem(name: str) -> str:
    return strip_image_suffix(name.rpartition("/")[2])


def _get_informative_directories(name: str) -> list[str]:
    """Return the path's directories, except those that only name a split or a kind of file."""
    return [
        directory
        for directory in name.split("/")[:-1]
        if not infer_split_from_name(directory) and not _STOP_WORDS.issuperset(tokenize_name(directory))
    ]


def _find_label_in_file_name(name: str, label_mapper: LabelMapper) -> str | None:
    """Return the file name's label, if it has exactly one and no qualifier such as "not" or "probably"."""
    tokens = set(tokenize_name(_get_file_stem(name)))
    labels = {token for token in tokens if len(token) > 2 and not token.isdigit() and label_mapper.is_known(token)}
    return labels.pop() if len(labels) == 1 and not tokens & _QUALIFIER_WORDS else None


def _find_first_varying_level(directories: Mapping[str, list[str]]) -> dict[str, str]:
    """Return each image's directory at the shallowest depth at which the images' directories differ."""
    for depth in range(max(map(len, directories.values()), default=0)):
        level = {name: parts[depth] for name, parts in directories.items() if len(parts) > depth}
        if len(set(level.values())) > 1:
            return level
    return {}


def _accept_class_directories(
    directories: dict[str, str], box_labels: Collection[str], import_log: ImportLog
) -> dict[str, str]:
    """Return `directories` (by image name) if their names are plausible classes, and otherwise {}."""
    keys = set(map(normalize_label, directories.values()))
    box_keys = set(map(normalize_label, box_labels))
    if keys & box_keys or keys <= {"0", "1", "2"}:
        return directories
    if len(box_keys) > 1 or len(keys) > _MAX_CLASS_DIRECTORIES or any(re.search(r"\d", key) for key in keys):
        import_log.messages.append(
            f"Directories not used as classes: {format_truncated_list(sorted(keys), 3)}. "
            "If they are classes, pass --classes"
        )
        return {}
    return directories

"""Mapping the label text in spreadsheets, paths and annotation files to classes, and resolving the class list."""

import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.formats.spreadsheets.cell_text import MISSING_VALUES, SYNSET_PREFIX, normalize_label
from mmdet_wsal.imaging.name_matching import tokenize_name
from mmdet_wsal.utils.errors import InputError

DEFAULT_CLASSES = ("benign", "malignant")
SKIP = "skip"
"""The --map target that excludes a label's images or boxes."""

_UNLABELED_KEYS = MISSING_VALUES | {"pending", "tbd", "unlabelled", "unlabeled"}
_SYNONYMS = {
    synonym: label
    for label, synonyms in {
        "benign": "benign, benigno, benigna, benigne, bénin, bénigne, gutartig, 양성, 良性",
        "malignant": "malignant, malign, maligno, maligna, maligne, malin, bösartig, 악성, 恶性, 悪性",
        NORMAL: "normal, normale, healthy, no lesion, no mass, no finding, no findings, no tumor, 정상, 正常",
    }.items()
    for synonym in synonyms.split(", ")
}
_CODE_PATTERN = re.compile(r"[-+]?\d+(\.\d+)?[abc]?|yes|no|y|n|true|false|positive|negative|pos|neg|none|\+|bi ?rads.*")
_NON_LESION_PATTERN = re.compile(
    r"\b(call?iper|marker|mark|measure(ment)?|ruler|scale|arrow|cross(hair)?|text|caption|logo|watermark|pictogram"
    r"|overlay|art[ei]fact|background|ignore|probe|needle|clip|nipple|skin|rib|muscle|shadow)s?\b"
)
_TYPO_SIMILARITY = 0.88  # difflib ratio from which two class names are reported as a likely typo


def is_code(text: str) -> bool:
    """Return True for a label such as "1", "yes" or "BI-RADS 4", which names no class without --map."""
    return bool(_CODE_PATTERN.fullmatch(normalize_label(text)))


def is_non_lesion_term(text: str) -> bool:
    """Return True if a category's name suggests an on-screen mark, an artifact or normal anatomy, not a lesion."""
    return bool(_NON_LESION_PATTERN.search(" ".join(tokenize_name(text))))


class LabelMapper:
    """Maps label text to a class, NORMAL, SKIP or None (unlabeled).

    `declared_classes` is --classes, `mapping` is --map, and `stored_classes` are the existing dataset file's.
    """

    def __init__(
        self,
        declared_classes: Sequence[str] = (),
        mapping: Mapping[str, str] | None = None,
        stored_classes: Sequence[str] = (),
    ) -> None:
        mapping = mapping or {}
        lesion_classes = tuple(name for name in map(str.strip, declared_classes) if normalize_label(name) != NORMAL)
        keys = {normalize_label(name) for name in lesion_classes}
        if declared_classes and (not keys or len(keys) < len(lesion_classes) or keys & {*_UNLABELED_KEYS, SKIP}):
            raise InputError(
                "--classes must list each lesion class once, least severe first, as in benign,malignant; "
                f'got "{",".join(declared_classes)}".'
            )
        self._stored_classes = tuple(stored_classes)
        self._known_labels: dict[str, str | None] = dict.fromkeys(_UNLABELED_KEYS) | _SYNONYMS
        for name in (*lesion_classes, *stored_classes):
            self._known_labels[normalize_label(name)] = name
            if (canonical := _SYNONYMS.get(normalize_label(name))) is not None:
                self._known_labels |= {synonym: name for synonym, label in _SYNONYMS.items() if label == canonical}
        self._first_spellings: dict[str, str] = {}
        self.unused_mappings: dict[str, str] = {}  # the --map flags that no label has matched yet, by key
        self.declared_classes = tuple(self.map_label(name) or name for name in lesion_classes)
        self._known_labels |= {
            normalize_label(source): SKIP if normalize_label(target) == SKIP else self.map_label(target)
            for source, target in mapping.items()
        }
        self.unused_mappings = {
            normalize_label(source): f"--map {source}={target}" for source, target in mapping.items()
        }
        self._mapped_keys = set(self.unused_mappings)

    @property
    def fixed_classes(self) -> tuple[str, ...]:
        """The classes set by --classes or by the dataset file; empty if they are to be inferred."""
        return self.declared_classes or self._stored_classes

    def is_known(self, text: str) -> bool:
        """Return True if `text` is a label in any context: a fixed class, a built-in synonym or a --map source."""
        return self._known_labels.get(normalize_label(text)) is not None

    def is_mapped(self, text: str) -> bool:
        return normalize_label(text) in self._mapped_keys

    def map_label(self, text: str) -> str | None:
        """Return a class, NORMAL, SKIP or None. An unknown label maps to the first spelling seen of it."""
        key = normalize_label(text)
        self.unused_mappings.pop(key, None)
        if key in self._known_labels:
            return self._known_labels[key]
        spelling = SYNSET_PREFIX.sub("", unicodedata.normalize("NFC", " ".join(text.split())))
        return self._first_spellings.setdefault(key, spelling)

    def expand_initials(self, cells: Sequence[str]) -> Sequence[str]:
        """Expand B, M and N to benign, malignant and normal, if `cells` contain both B and M and no other label."""
        initials = {"b": "benign", "m": "malignant", "n": NORMAL}
        keys = {normalize_label(text) for text in cells} - _UNLABELED_KEYS
        if {"b", "m"} <= keys <= initials.keys():
            return [text if self.is_known(text) else initials.get(normalize_label(text), text) for text in cells]
        return cells

    def select_most_severe(self, texts: Sequence[str]) -> str:
        """Return the most severe label. If any is not a class, join them with " + ", which validation rejects."""
        classes = self.fixed_classes or DEFAULT_CLASSES
        if len(texts) > 1 and all(self.map_label(text) in classes for text in texts):
            return max(texts, key=lambda text: classes.index(self.map_label(text) or ""))
        return " + ".join(texts)

    def resolve_classes(self, locations: Mapping[str, str], *, used_classes: Collection[str] = ()) -> tuple[str, ...]:
        """Return the class list, least severe first, or raise InputError for a label that is not in it.

        `locations` maps each label to where it first occurred. `used_classes` are those of the stored scans.
        """
        labels = [label for label in locations if label not in (NORMAL, SKIP)]
        if self.declared_classes and (missing := [name for name in used_classes if name not in self.declared_classes]):
            raise InputError(f'--classes lacks "{missing[0]}", which the dataset file uses. Add it to --classes.')
        classes = self.declared_classes or (self._stored_classes if used_classes or not labels else ())
        if not classes and (not labels or set(labels) & set(DEFAULT_CLASSES)):
            classes = DEFAULT_CLASSES
        if not classes:
            classes = tuple(sorted(labels, key=normalize_label))
            _validate_inferred_classes(classes, locations)
        for label in labels:
            if label not in classes:
                allowed = (*classes, NORMAL)
                closest = next(iter(get_close_matches(normalize_label(label), allowed, n=1)), "CLASS")
                raise InputError(
                    f'{locations[label]}: label "{label}" is not one of {", ".join(allowed)}. Fix it, or pass '
                    f"--map {shlex.quote(f'{label}={closest}')} (={SKIP} excludes it). "
                    "If it is a separate class, list all classes in --classes, least severe first. "
                    "If its files are not scans, exclude them with --ignore."
                )
        return classes


def _validate_inferred_classes(classes: Sequence[str], locations: Mapping[str, str]) -> None:
    """Reject codes, joined labels and likely typos, none of which should become a class without confirmation."""
    if codes := list(filter(is_code, classes)):
        flags = " ".join(f"--map {shlex.quote(f'{code}=CLASS')}" for code in codes[:4])
        raise InputError(
            f'{locations[codes[0]]}: label "{codes[0]}" is a code, and could mean either normal or a lesion. '
            f"Pass {flags}, where CLASS is benign, malignant, {NORMAL} or your own class name."
        )
    for index, name in enumerate(classes):
        if " + " in name:
            raise InputError(
                f'{locations[name]}: the image has several labels, "{name}". Fix it or, if all are lesion classes, '
                "give their order of severity with --classes."
            )
        previous = {_strip_numbering(other): other for other in classes[:index]}
        stem = _strip_numbering(name)
        # Equal stems are not typos: "type 1" and "type 2" are distinct classes.
        for similar_stem in set(get_close_matches(stem, previous, cutoff=_TYPO_SIMILARITY)) - {stem}:
            similar_name = previous[similar_stem]
            raise InputError(
                f'{locations[name]}: label "{name}" is nearly identical to "{similar_name}" '
                f"({locations[similar_name]}). Fix the typo, or list both in --classes."
            )


def _strip_numbering(label: str) -> str:
    """Return the label's key without digits, and without a trailing letter or Roman numeral."""
    return re.sub(r"\d| (\w|[ivx]+)$", "", normalize_label(label))

"""Fuzzy matching of the names in spreadsheets, annotation files and mask paths to image paths."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from urllib.parse import unquote

from mmdet_wsal.imaging.reading import DICOM_SUFFIXES, RASTER_SUFFIXES
from mmdet_wsal.imaging.video import VIDEO_SUFFIXES

SCAN_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "original", "originals"})
IMAGE_WORDS = SCAN_WORDS | {"raw", "data", "scans", "png", "jpg", "dicom", "dicoms"}
MASK_WORDS = frozenset(
    {"mask", "masks", "gt", "groundtruth", "ground", "truth", "seg", "segmentation", "segmentations", "label", "labels"}
    | {"anno", "annotation", "annotations", "roi", "contour"}
)
OVERLAY_WORDS = frozenset({"overlay", "overlays", "viz", "vis", "visualization", "visualisation", "preview"})
ANNOTATION_WORDS = (
    MASK_WORDS | OVERLAY_WORDS | {"tumor", "tumour", "lesion", "masked", "annotated", "marked", "outlined", "boxed"}
)
ROLE_WORDS = IMAGE_WORDS | MASK_WORDS  # they describe a directory's file type, not its patient or class

_IMAGE_SUFFIXES = RASTER_SUFFIXES | DICOM_SUFFIXES | VIDEO_SUFFIXES
# Label Studio prefixes an uploaded file's name with 8 hexadecimal digits, and Roboflow appends a hash.
_TOOL_AFFIXES = re.compile(r"^(?=\d*[a-f]|\d{8}\W+\D)[0-9a-f]{8}(-|__)|_[a-z]{3,4}\.rf\.\w+$")

PathKey = tuple[str, ...]  # the directories, then the file name
Normalizer = Callable[[str], str]


def normalize_text(text: str) -> str:
    """Apply NFKC normalization and case folding, and strip whitespace."""
    return unicodedata.normalize("NFKC", text).casefold().strip()


def tokenize_name(text: str) -> list[str]:
    """Split normalized `text` into runs of letters, and numbers without leading zeros."""
    return [token.lstrip("0") or "0" for token in re.findall(r"[^\W\d_]+|\d+", normalize_text(text))]


def tokenize_camel_case(text: str) -> list[str]:
    """Like `tokenize_name`, but also split `SegmentationClass` into two tokens."""
    return tokenize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text))


def strip_image_suffix(name: str) -> str:
    """Remove a known image extension only, so that a name such as `1.2.840.1.5` stays intact."""
    base, dot, suffix = name.rpartition(".")
    return base if dot + suffix.lower() in _IMAGE_SUFFIXES else name


def strip_zero_decimals(name: str) -> str:
    """Convert `7.0` to `7`: pandas writes integer IDs as floats."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", name)


@lru_cache(maxsize=4096)
def make_directory_key(directory: str) -> str:
    """Drop `ROLE_WORDS`, so that `images/benign`, `masks/Benign` and `benign_gt` have the same key."""
    directory = re.sub(r"^(images|labels)(?=T[rs]$)", "", directory)  # nnU-Net's imagesTr and labelsTs
    return " ".join(token for token in tokenize_name(directory) if token not in ROLE_WORDS)


def _get_directory_keys(parts: PathKey) -> PathKey:
    return tuple(filter(None, map(make_directory_key, parts[:-1])))


def _split_path(name: str) -> PathKey:
    return tuple(part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _normalize_stem(file_name: str) -> str:
    return normalize_text(strip_image_suffix(file_name))


def _normalize_tokens(file_name: str) -> str:
    return " ".join(tokenize_name(strip_zero_decimals(strip_image_suffix(file_name))))


def _strip_tool_affixes(file_name: str) -> str:
    return _normalize_tokens(_TOOL_AFFIXES.sub("", strip_image_suffix(unquote(file_name))))


def _strip_image_words(file_name: str) -> str:
    stem = strip_image_suffix(file_name).removesuffix("_0000")  # nnU-Net's channel index
    return " ".join(token for token in tokenize_camel_case(stem) if token not in IMAGE_WORDS) or "*"


def _strip_text_prefix(file_name: str) -> str:
    return re.sub(r"^\D+", "", _normalize_tokens(file_name)) or "*"


@dataclass
class _Matcher:
    """An index of image paths under one file name normalization. A normalizer of None compares paths exactly."""

    names: Sequence[str]
    image_normalizer: Normalizer | None
    query_normalizer: Normalizer | None
    ignored_directories: Container[str] = ()

    def _make_key(self, parts: PathKey, normalizer: Normalizer | None) -> PathKey:
        if not normalizer:
            return parts
        directories = (key for key in _get_directory_keys(parts) if key not in self.ignored_directories)
        return (*directories, normalizer(parts[-1]))

    @cached_property
    def lookup_tables(self) -> tuple[dict[PathKey, list[str]], dict[PathKey, list[str]]]:
        """The image names by full key, and by every suffix of the key."""
        by_key = defaultdict(list)
        by_suffix = defaultdict(list)
        for name in self.names:
            key = self._make_key(_split_path(name), self.image_normalizer)
            if key[-1]:
                by_key[key].append(name)
                for start in range(len(key)):
                    by_suffix[key[start:]].append(name)
        return by_key, by_suffix

    def match_path(self, parts: PathKey, *, allow_foreign_path: bool) -> list[str]:
        by_key, by_suffix = self.lookup_tables
        key = self._make_key(parts, self.query_normalizer)
        if matches := by_key.get(key) or by_suffix.get(key):
            return matches
        for start in range(1, len(key)):
            if matches := by_key.get(key[start:]) or (by_suffix.get(key[start:]) if allow_foreign_path else None):
                return matches
        return []


class NameIndex:
    """Looks up names among the relative paths of images. More than one match means that the name is ambiguous."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._directory_counts = Counter(
            key for name in self.names for key in set(_get_directory_keys(_split_path(name)))
        )
        # Strictest first. The first matcher with any match decides.
        normalizers = (None, normalize_text, _normalize_stem, _normalize_tokens)
        self._matchers = [_Matcher(self.names, normalizer, normalizer) for normalizer in normalizers]
        # Strip tool affixes from one side only. Otherwise one augmented copy would match another.
        self._matchers += [
            _Matcher(self.names, _normalize_tokens, _strip_tool_affixes),
            _Matcher(self.names, _strip_tool_affixes, _normalize_tokens),
        ]
        common_directories = {
            key
            for key, count in self._directory_counts.items()
            if count == len(self.names) and not re.search(r"\d", key)
        }
        # These pair `1 Benign Image` with `1 Benign Mask`, and `bus_0001` with `mask_0001`.
        self._loose_matchers = [
            _Matcher(self.names, normalizer, _strip_image_words, common_directories)
            for normalizer in (_strip_image_words, _strip_text_prefix)
        ]

    def find_matches(
        self, name: str, *, hints: Iterable[str] = (), loose: bool = False, allow_foreign_path: bool = True
    ) -> list[str]:
        """Return the images that `name` may refer to.

        `hints` are directories that may disambiguate it. `loose` also ignores `IMAGE_WORDS` and text prefixes.
        With `allow_foreign_path`, a path from another machine matches even if its directory isn't in the index.
        """
        parts = _split_path(name)
        if not parts:
            return []
        matchers = self._matchers + self._loose_matchers if loose else self._matchers
        matches = _get_first_nonempty(matcher.match_path(parts, allow_foreign_path=False) for matcher in matchers)
        if (
            not matches
            and allow_foreign_path
            and any(parent not in self._directory_counts for parent in _get_directory_keys(parts)[-1:])
        ):
            matches = _get_first_nonempty(matcher.match_path(parts, allow_foreign_path=True) for matcher in matchers)
        if len(matches) > 1:
            hinted = (
                self.find_matches(f"{hint}/{name}", loose=loose, allow_foreign_path=False) for hint in hints if hint
            )
            unique_matches = {candidates[0] for candidates in hinted if len(candidates) == 1}
            if len(unique_matches) == 1:
                return list(unique_matches)
        return matches

    def is_known_directory(self, text: str) -> bool:
        return any(make_directory_key(part) in self._directory_counts for part in _split_path(text))

    def find_all_matches(self, names: Sequence[str], hints: Callable[[int], Iterable[str]]) -> list[list[str]]:
        """Apply `find_matches` to each name. A foreign path never matches an image that a local path has matched."""

        def match_name(index: int, *, allow_foreign_path: bool) -> list[str]:
            matches = self.find_matches(names[index], allow_foreign_path=allow_foreign_path)
            if len(matches) > 1:
                return self.find_matches(names[index], hints=hints(index), allow_foreign_path=allow_foreign_path)
            return matches

        results = [match_name(index, allow_foreign_path=False) for index in range(len(names))]
        locally_matched = {matches[0] for matches in results if len(matches) == 1}
        for index, name in enumerate(names):
            if not results[index] and len(_split_path(name)) > 1:
                matches = match_name(index, allow_foreign_path=True)
                if matches and matches[0] not in locally_matched:
                    results[index] = matches
        return results

    def find_source_images(self, name: str, *, allow_any_suffix: bool = False) -> list[str]:
        """Return the images that an annotation such as `masks/a.png`, `a_mask_1.png` or `mask_a.png` is named after.

        With `allow_any_suffix`, a token that occurs in no image name is treated like `mask`.
        """
        *directories, file_name = _split_path(name)
        # A directory without images describes the file type and is dropped, unless it is numbered like a patient.
        prefix = "".join(
            f"{directory}/"
            for directory in directories
            if make_directory_key(directory) in self._directory_counts or re.search(r"\d", directory)
        )
        if matches := self.find_matches(prefix + file_name):
            return matches
        stem = strip_image_suffix(file_name)
        extension = file_name[len(stem) :]
        tokens = tokenize_camel_case(_TOOL_AFFIXES.sub("", stem))
        known_tokens, max_token_count = self._vocabulary
        delimited_tokens = re.split(r"[\W_]+", normalize_text(stem))  # the b of `12b` belongs to the image name

        def is_extra_token(index: int, token: str) -> bool:
            if token.isdigit():
                return index >= max_token_count
            return token not in known_tokens and (len(token) > 1 or token in delimited_tokens)

        cut_indices = [
            index
            for index, token in enumerate(tokens)
            if token in ANNOTATION_WORDS or (allow_any_suffix and is_extra_token(index, token))
        ]
        # A short trailing number is a mask index: `a_mask_1` belongs to `a`, even if `a_1` exists.
        candidates = [tokens[:index] for index in reversed(cut_indices) if index]
        without_keywords = [token for token in tokens if token not in ANNOTATION_WORDS]
        candidates.insert(0 if re.search(r"\d{3}$", stem) else len(candidates), without_keywords)
        matches = _get_first_nonempty(
            self.find_matches(f"{prefix}{' '.join(candidate) or 'image'}{extension}", loose=True)
            for candidate in candidates
        )
        if not matches and 0 in cut_indices and tokens[0] in delimited_tokens:
            return self.find_matches(prefix + " ".join(tokens[1:]) + extension)
        return matches

    @cached_property
    def _vocabulary(self) -> tuple[set[str], int]:
        """The tokens of all image file names, and the largest token count of any one."""
        tokenized = [tokenize_camel_case(strip_image_suffix(_split_path(name)[-1])) for name in self.names]
        return {token for tokens in tokenized for token in tokens}, max(map(len, tokenized), default=0)


def _get_first_nonempty(results: Iterable[list[str]]) -> list[str]:
    return next(filter(None, results), [])

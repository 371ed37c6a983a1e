"""Normalizing a cell's text, so that different spellings of a label compare equal."""

import re
from functools import lru_cache

from mmdet_wsal.imaging.name_matching import normalize_text, strip_zero_decimals

MISSING_VALUES = frozenset(
    {"", "-", "--", "–", "—", "?", "na", "n/a", "n.a", "#n/a", "#ref!", "#value!", "nan", "null", "unknown"}
)
SYNSET_PREFIX = re.compile(r"^n\d{8}-")  # a WordNet id, as in Stanford Dogs' n02088466-bloodhound


@lru_cache(maxsize=4096)
def normalize_label(text: str) -> str:
    """Return a comparison key that ignores case, word separators, a synset prefix and a trailing period or ".0"."""
    key = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", SYNSET_PREFIX.sub("", normalize_text(text))).rstrip(". ")
    return strip_zero_decimals(key)


def is_blank(text: str) -> bool:
    return normalize_label(text) in MISSING_VALUES

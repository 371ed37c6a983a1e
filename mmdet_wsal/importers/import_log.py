"""The log of one `prepare` run: how the input was interpreted, and what was skipped or looks wrong."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from mmdet_wsal.data.records import EXCLUDED_FILES_HEADING

UNREADABLE_FILES_HEADING = "Files that can't be read"


@dataclass(frozen=True)
class ImportLog:
    messages: list[str] = field(default_factory=list)  # informational lines, without a final period
    warnings: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # heading -> details
    transient_headings: set[str] = field(default_factory=set)  # printed, but not stored in `Dataset.notes`
    excluded_files: list[str] = field(default_factory=list)  # stored in `Dataset.excluded_files`

    def add_warning(self, heading: str, detail: str, *, transient: bool = False) -> None:
        """Append `detail` under `heading`, escaping the surrogates of non-UTF-8 file names so that it serializes."""
        self.warnings[heading].append(detail.encode(errors="backslashreplace").decode())
        if transient:
            self.transient_headings.add(heading)

    def add_excluded_file(self, image_name: str) -> None:
        """Record an image that has no spreadsheet row, so that a later run without the spreadsheet excludes it too."""
        self.excluded_files.append(image_name)
        self.add_warning(EXCLUDED_FILES_HEADING, image_name)


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items and count the remainder: "a, b and 3 more"."""
    texts = list(map(str, items))
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")

"""The DICOM node's queues on disk. Every change is an atomic rename, so a kill at any moment loses no image."""

import os
import secrets
import shutil
import sys
import time
from pathlib import Path

from mmdet_wsal.imaging.file_search import mark_generated_directory
from mmdet_wsal.utils.atomic_write import open_atomic_path, remove_stale_temp_files, write_atomic

ATTEMPT_SEPARATOR = ".attempt-"
MAX_ATTEMPT_COUNT = 3  # an image that crashes the process must not do so at every restart


class Spool:
    """`inbox` holds acknowledged images, `outbox` unsent results, and `failed` the images that have no result."""

    def __init__(self, directory: Path) -> None:
        self.inbox = directory / "inbox"
        self.outbox = directory / "outbox"
        self.failed = directory / "failed"
        for queue in (self.inbox, self.outbox, self.failed):
            queue.mkdir(mode=0o700, parents=True, exist_ok=True)  # the files identify patients
            remove_stale_temp_files(queue / "*")
        mark_generated_directory(self.outbox)

    def add_image(self, received: Path) -> None:
        """Copy `received` durably into the inbox, under a name that sorts by arrival."""
        with open_atomic_path(self.inbox / f"{time.time_ns()}-{secrets.token_hex(4)}.dcm") as temp_path:
            shutil.copyfile(received, temp_path)
        _sync_directory(self.inbox)

    def list_images(self) -> list[Path]:
        return sorted(self.inbox.glob("*.dcm"))

    def list_results(self) -> list[Path]:
        return sorted(self.outbox.glob("*.dcm"))

    def start_attempt(self, image: Path) -> Path | None:
        """Increment the attempt count of `image`, and return its new path, or None if it has no attempt left."""
        name, attempt_count = _parse_name(image)
        if attempt_count >= MAX_ATTEMPT_COUNT:
            self.mark_failed(image, f"The server stopped {attempt_count} times while it processed this image.")
            return None
        return image.replace(image.with_name(f"{name}{ATTEMPT_SEPARATOR}{attempt_count + 1}.dcm"))

    def cancel_attempt(self, image: Path) -> None:
        """Reset the attempt count of `image` after a failure, such as a full disk, that the image did not cause."""
        image.replace(image.with_name(f"{_parse_name(image)[0]}.dcm"))

    def mark_processed(self, image: Path) -> None:
        _sync_directory(self.outbox)
        image.unlink()

    def mark_failed(self, image: Path, reason: str) -> None:
        name, _ = _parse_name(image)
        write_atomic(self.failed / f"{name}.txt", reason.encode())
        image.replace(self.failed / f"{name}.dcm")


def _parse_name(image: Path) -> tuple[str, int]:
    """Return the image's name in the spool, and how many attempts have started."""
    name, _, attempt_count = image.stem.partition(ATTEMPT_SEPARATOR)
    return name, int(attempt_count or 0)


def _sync_directory(directory: Path) -> None:
    """Make a rename survive a power cut. Windows cannot open a directory, and NTFS journals its renames."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

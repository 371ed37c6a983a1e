"""File names in the output directory of `infer`, relative to that directory."""

import hashlib

from mmdet_wsal.utils.output_directory import INFERENCE_MARKER_FILE

PREDICTIONS = "predictions.jsonl"
IMAGES = "images.csv"
FILES = "files.csv"
LESIONS = "lesions.csv"
PATIENTS = "patients.csv"
SKIPPED = "skipped.csv"
GALLERY = "gallery.html"
COCO_RESULTS = "coco-results.json"
COCO_IMAGES = "coco-images.json"
OVERLAYS = "overlays"
THUMBNAILS = "gallery"
DICOM = "dicom"
RUN = "run.json"
JOURNAL = INFERENCE_MARKER_FILE
MANIFEST = ".written.json"
LOCK = ".infer.lock"

# Derived from the predictions at the end of a run.
SUMMARIES = (FILES, PATIENTS, LESIONS, IMAGES, SKIPPED, GALLERY, COCO_RESULTS, COCO_IMAGES)

MAX_THUMBNAIL_COUNT = 1000
_MAX_BASENAME_BYTES = 230  # leaves room for a suffix within the file system's limit of 255


def is_output_name(name: str) -> bool:
    return name in (PREDICTIONS, OVERLAYS, THUMBNAILS, DICOM, RUN, JOURNAL, MANIFEST, LOCK, *SUMMARIES)


def get_overlay_name(image: str, suffix: str = ".jpg") -> str:
    """Return the overlay's relative path. It keeps the image's extension, so that a.png and a.jpg do not collide."""
    directory, separator, basename = image.rpartition("/")
    if len(basename.encode()) > _MAX_BASENAME_BYTES:
        basename = f"{basename[:40]}-{hashlib.sha256(basename.encode()).hexdigest()[:16]}"
    return f"{OVERLAYS}/{directory}{separator}{basename}{suffix}"


def get_video_name(image: str) -> str:
    return get_overlay_name(image, ".webm")


def get_thumbnail_name(rank: int) -> str:
    return f"{THUMBNAILS}/{rank:04}.jpg"

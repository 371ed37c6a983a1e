"""Write a batch directory: the reader's images, the import files of each labeling tool, and the manifest."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.imaging.file_search import mark_generated_directory
from mmdet_wsal.labeling import cvat, label_studio
from mmdet_wsal.labeling.manifest import MANIFEST_FILE_NAME, Manifest, build_manifest
from mmdet_wsal.labeling.query_log import create_batch
from mmdet_wsal.labeling.review_images import write_review_images
from mmdet_wsal.labeling.review_page import builder as review_page
from mmdet_wsal.labeling.selected_query import SelectedQuery
from mmdet_wsal.utils.atomic_write import write_atomic, write_csv
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress


def write_batch_directory(
    directory: Path,
    dataset: Dataset,
    selected_queries: Sequence[SelectedQuery],
    *,
    reader: str,
    minutes: float | None = None,
    progress: ProgressCallback = ignore_progress,
) -> tuple[Dataset, str, dict[str, str]]:
    """Create `directory`. Return the dataset with the new queries, the batch id, and warnings by image path."""
    image_directory = directory / "reader" / "images"
    image_directory.mkdir(parents=True)
    mark_generated_directory(image_directory.parent)
    scans = [selected.scan for selected in selected_queries]
    images = write_review_images(image_directory.parent, dataset, scans, progress)
    geometries = {scan_id: image.geometry for scan_id, image in images.items()}
    dataset, batch = create_batch(dataset, selected_queries, reader=reader, geometries=geometries)
    manifest = build_manifest(dataset, batch, minutes)
    ordered_images = [images[scan.id] for scan in scans]
    for image, entry in zip(ordered_images, manifest.queries, strict=True):
        image.path = image.path.rename(image_directory / entry.file_name)
    review_page.write_review_page(image_directory.with_name("index.html"), manifest, ordered_images)
    label_studio.write_import_files(image_directory.with_name("label-studio"), manifest, image_directory)
    cvat.write_import_files(image_directory.with_name("cvat"), manifest)
    _write_queries_csv(directory / "queries.csv", manifest, selected_queries)
    write_atomic(directory / MANIFEST_FILE_NAME, msgspec.json.format(msgspec.json.encode(manifest)))
    return dataset, batch, {scan.path: images[scan.id].warning for scan in scans if images[scan.id].warning}


def _write_queries_csv(path: Path, manifest: Manifest, selected_queries: Sequence[SelectedQuery]) -> None:
    term_names = list(selected_queries[0].score_terms)
    rows = []
    for entry, selected in zip(manifest.queries, selected_queries, strict=True):
        term_values = [round(float(selected.score_terms[name]), 6) for name in term_names]
        rows.append((entry.id, selected.scan.path, *term_values, selected.scan.frame))
    write_csv(path, ("query_id", "image", *term_names, "frame"), rows)

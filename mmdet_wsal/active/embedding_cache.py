"""Per-scan model outputs for query selection, cached in SQLite by model and pixel hash.

The outputs are uncalibrated, so recalibrating a model changes neither its cache nor its selections.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmdet_wsal.active.appearance import APPEARANCE_FEATURE_COUNT, compute_appearance_features, crop_patch
from mmdet_wsal.active.models.logistic_regression import FloatArray
from mmdet_wsal.active.pseudo_labeling import find_double_prediction_box
from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.scans import read_scan, sort_by_file
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.letterbox import split_into_views
from mmdet_wsal.runtime.metadata import Calibration, ModelMetadata
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.postprocessing import postprocess_proposals
from mmdet_wsal.runtime.proposals import Proposals
from mmdet_wsal.utils.box_ops import compute_iou
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import WorkerPool
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

CACHE_FILE = "embeddings-3.sqlite"  # increment the version whenever the record format changes
RECORDS_PER_TRANSACTION = 256
DETECTION_COUNT = 4


@dataclass(frozen=True)
class ScanEmbeddings:
    """The top-1 box of each of N scans. A scan with no proposal gets its whole first view, with a score of 0."""

    boxes: FloatArray  # (N, 4)
    relative_sizes: FloatArray  # (N, 2): width and height, as fractions of the view that contains the box
    labels: FloatArray  # (N,): an index into the model's classes
    scores: FloatArray  # (N,)
    p_lesion: FloatArray  # (N,): the image-level lesion probability
    appearance: FloatArray  # (N, APPEARANCE_FEATURE_COUNT)
    detections: FloatArray  # (N, DETECTION_COUNT, 6): xyxy, class index and score, best first; padded with zeros
    double_predictions: FloatArray  # (N, C, 4): each class's double-predicted box, or zeros
    embeddings: FloatArray  # (N, D)

    @classmethod
    def from_records(cls, records: FloatArray, class_count: int) -> "ScanEmbeddings":
        widths = [4, 2, 3, APPEARANCE_FEATURE_COUNT, DETECTION_COUNT * 6, class_count * 4]
        boxes, relative_sizes, scalars, appearance, detections, double_predictions, embeddings = np.split(
            records, np.cumsum(widths), axis=1
        )
        labels, scores, p_lesion = scalars.T
        return cls(
            boxes,
            relative_sizes,
            labels,
            scores,
            p_lesion,
            appearance,
            detections.reshape(-1, DETECTION_COUNT, 6),
            double_predictions.reshape(-1, class_count, 4),
            embeddings,
        )


def embed_scans(
    model: Model,
    dataset: Dataset,
    scans: Sequence[Scan],
    *,
    cache_directory: Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ScanEmbeddings:
    """Return embeddings in the order of `scans` (not empty), running the model only on cache misses."""
    key = get_cache_key(model)
    try:
        with closing(open_cache(cache_directory)) as connection, WorkerPool() as workers:
            records = dict(connection.execute("SELECT pixels, record FROM embeddings WHERE model = ?", [key]))
            missing = sort_by_file({scan.pixel_hash: scan for scan in scans if scan.pixel_hash not in records}.values())
            frames = workers.map(lambda scan: (scan, read_scan(dataset, scan)), missing)
            unsaved = []
            for done_count, ((scan, frame), proposals) in enumerate(
                model.stream_proposals(workers, frames, lambda item: item[1]), 1
            ):
                records[scan.pixel_hash] = _build_record(model.card, frame, proposals).tobytes()
                unsaved.append((key, scan.pixel_hash, records[scan.pixel_hash]))
                # Short transactions preserve the work of an interrupted run, and allow concurrent writers.
                if len(unsaved) == RECORDS_PER_TRANSACTION or done_count == len(missing):
                    save_records(connection, unsaved)
                    unsaved = []
                progress(done_count, len(missing))
    except sqlite3.Error as error:
        raise InputError(
            f"{cache_directory}: cannot use the embedding cache ({error}). "
            "Free some disk space, or delete that directory."
        ) from error
    record_bytes = b"".join(records[scan.pixel_hash] for scan in scans)
    return ScanEmbeddings.from_records(
        np.frombuffer(record_bytes, np.float32).reshape(len(scans), -1), len(model.card.classes)
    )


def get_cache_key(model: Model) -> str:
    """Return a key made of everything that determines the model's raw outputs."""
    return f"{model.card.id} {model.precision} {model.card.framing} {model.card.canvas}"


def open_cache(directory: Path | None) -> sqlite3.Connection:
    """Open the cache in `directory`, or an in-memory one if that is None."""
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(directory / CACHE_FILE if directory else ":memory:", timeout=60)
    connection.execute("CREATE TABLE IF NOT EXISTS embeddings (model, pixels, record, PRIMARY KEY (model, pixels))")
    return connection


def save_records(connection: sqlite3.Connection, rows: Sequence[tuple[str, str, bytes]]) -> None:
    with connection:
        connection.executemany("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)", rows)


def _build_record(metadata: ModelMetadata, frame: Frame, proposals: Proposals) -> FloatArray:
    """Pack one scan's outputs into a float32 row, in the layout that `ScanEmbeddings.from_records` reads."""
    views = split_into_views(frame, metadata.framing)
    box = np.array(views[0].region, np.float32)
    label_and_score = [0.0, 0.0]
    embedding = np.zeros(proposals.embeddings.shape[1])
    top_detections = np.zeros((DETECTION_COUNT, 6))
    double_predictions = np.zeros((len(metadata.classes), 4))
    uncalibrated = postprocess_proposals(proposals, Calibration())
    if len(proposals.boxes):
        detections = uncalibrated.detections
        box = detections.boxes[0]
        embedding = proposals.embeddings[detections.proposal_indices[0]]
        label_and_score = [detections.labels[0], detections.scores[0]]
        rows = np.column_stack([detections.boxes, detections.labels, detections.scores])[:DETECTION_COUNT]
        top_detections[: len(rows)] = rows
        for label in range(len(metadata.classes)):
            double_predictions[label] = find_double_prediction_box(proposals, label) or 0
    view = views[compute_iou(box, [view.region for view in views]).argmax()]
    relative_size = (box[2:] - box[:2]) / view.region_pixels.shape[::-1]
    appearance = compute_appearance_features(crop_patch(view, box.tolist()))
    return np.concatenate(
        [
            box,
            relative_size,
            label_and_score,
            [1 - uncalibrated.scores[-1]],
            appearance,
            top_detections.ravel(),
            double_predictions.ravel(),
            embedding,
        ],
        dtype=np.float32,
    )

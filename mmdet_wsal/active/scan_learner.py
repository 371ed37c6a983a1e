"""Maps a dataset to an active learning problem.

An instance is a scan's top-1 box, and its label is a lesion class or background. On a weak image only the image's class
and background are possible, which gives the binary question of Zhang et al.: is this box a mass?
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from mmdet_wsal.active.embedding_cache import ScanEmbeddings
from mmdet_wsal.active.learner import Learner
from mmdet_wsal.active.models.abstention import standardize_columns
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray
from mmdet_wsal.active.pool import Pool
from mmdet_wsal.active.state import Strategy
from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.supervision import Supervision, get_active_answers
from mmdet_wsal.labeling.query_log import get_open_queries, is_answered_by
from mmdet_wsal.utils.box_ops import compute_iou

PCA_DIMENSIONS = 32  # with many more, distances concentrate and the kernel favors the pool's centroid
BOX_SIZE_WEIGHT = 0.5  # weight of the box's width and height, relative to the embedding
MAX_NORMAL_SCANS = 500  # used as background examples


def get_relevant_scans(dataset: Dataset, supervision: Mapping[int, Supervision]) -> list[Scan]:
    """Return the train scans, keeping at most MAX_NORMAL_SCANS of the normal ones that were never queried."""
    queried_ids = {query.scan for query in dataset.queries}
    scans = dataset.split("train")
    normal_scans = [scan for scan in scans if supervision[scan.id].state == "normal" and scan.id not in queried_ids]
    excluded_ids = {scan.id for scan in sorted(normal_scans, key=lambda scan: scan.pixel_hash)[MAX_NORMAL_SCANS:]}
    return [scan for scan in scans if scan.id not in excluded_ids]


def compute_lesion_probabilities(supervisions: Sequence[Supervision], predicted: FloatArray) -> FloatArray:
    """Return each scan's probability (N,) of showing a lesion: 0 or 1 if it is labeled, and otherwise `predicted`.

    A bag is known to contain a lesion, so its frames' probabilities are rescaled to a maximum of 1.
    """
    is_unlabeled = [target.state == "unlabelled" for target in supervisions]
    probabilities = np.where(is_unlabeled, predicted, [target.state != "normal" for target in supervisions])
    indices_by_bag = defaultdict(list)
    for index, target in enumerate(supervisions):
        if target.bag:
            indices_by_bag[target.bag].append(index)
    for indices in indices_by_bag.values():
        clipped = probabilities[indices].clip(min=1e-6)
        probabilities[indices] = clipped / clipped.max()
    return probabilities


def build_scan_learner(
    dataset: Dataset,
    supervision: Mapping[int, Supervision],
    scans: Sequence[Scan],
    scan_embeddings: ScanEmbeddings,
    predicted_classes: IndexArray,
    *,
    reader: str,
    strategy: Strategy,
    seed: int,
) -> Learner:
    """Build a `Learner` over `scans`, initialized with the boxes, `reader`'s answers and the open queries.

    `predicted_classes` (N,) holds each top-1 box's class, as an index into `dataset.classes`.
    """
    background_index = len(dataset.classes)
    scan_supervisions = [supervision[scan.id] for scan in scans]
    class_indices = {name: index for index, name in enumerate(dataset.classes)}
    image_classes = np.array(
        [class_indices.get(target.label or target.bag_label or "", background_index) for target in scan_supervisions]
    )
    is_unlabeled = np.array([target.state == "unlabelled" for target in scan_supervisions])
    is_weak = np.array([target.state == "weak" or target.is_pseudo for target in scan_supervisions])

    possible = np.ones((len(scans), background_index + 1), bool)
    possible[is_weak, :background_index] = image_classes[is_weak, None] == np.arange(background_index)
    # A bag's label is that of its most severe lesion, so it rules out only the more severe classes.
    possible[is_unlabeled, :background_index] = image_classes[is_unlabeled, None] >= np.arange(background_index)
    p_lesion = compute_lesion_probabilities(scan_supervisions, scan_embeddings.p_lesion)
    pool = Pool(
        _build_features(scan_embeddings),
        classes=background_index + 1,
        dimensions=PCA_DIMENSIONS,
        appearance=np.column_stack([scan_embeddings.appearance, scan_embeddings.scores]),
        possible=possible,
        # Not uncertainty: with few boxes, typical images improve the detector more than the hardest ones.
        need=p_lesion,
        groups=np.where(
            [not (target.label or target.bag_label) for target in scan_supervisions], predicted_classes, image_classes
        ),
    )

    learner = Learner(pool, strategy, seed=seed)
    answers = get_active_answers(dataset)
    pending_ids = {query.scan for query in get_open_queries(dataset)}
    for index, (scan, target) in enumerate(zip(scans, scan_supervisions, strict=True)):
        if not (is_weak[index] or is_unlabeled[index]):
            ious = compute_iou(scan_embeddings.boxes[index], [box.xyxy for box in target.boxes])[0]
            if ious.max(initial=0) <= 0.5:
                learner.add_label(index, background_index)
            else:  # a box without a class gets the predicted class
                learner.add_label(
                    index, class_indices.get(target.boxes[ious.argmax()].label or "", predicted_classes[index])
                )
        if reader_answers := [answer for answer in answers.get(scan.id, ()) if is_answered_by(answer, reader)]:
            learner.state.add_response(index, reader_answers[-1].verdict != "unknown")
            # A rejection leaves the image open for drawing.
            learner.state.is_available[index] = reader_answers[-1].verdict == "rejected"
        if scan.id in pending_ids:
            learner.state.add_pending(index)
    return learner


def _build_features(scan_embeddings: ScanEmbeddings) -> FloatArray:
    """Concatenate the normalized embedding with the box's log width and height, which RoIAlign discards."""
    embeddings = scan_embeddings.embeddings - scan_embeddings.embeddings.mean(0)
    embeddings /= np.linalg.norm(embeddings) / len(embeddings) ** 0.5 + 1e-12
    return np.column_stack(
        [embeddings, BOX_SIZE_WEIGHT * standardize_columns(np.log(scan_embeddings.relative_sizes + 1e-3))]
    )

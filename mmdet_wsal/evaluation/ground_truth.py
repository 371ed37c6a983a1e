"""Which annotations are ground truth. A box that a model predicted never is, even if a reader accepted it."""

from msgspec.structs import replace

from mmdet_wsal.data.records import Box, Dataset
from mmdet_wsal.data.supervision import Supervision, supervise


def get_gt_boxes(supervision: Supervision) -> tuple[Box, ...]:
    """Return the annotated boxes, or none if any is a pseudo or a verified box, since the rest would be incomplete."""
    return () if supervision.is_pseudo or supervision.is_verified else supervision.boxes


def derive_ground_truth(dataset: Dataset) -> dict[int, Supervision]:
    """Return `supervise(dataset)`, without the image labels whose only source is a verified box's predicted class."""
    supervisions = supervise(dataset)
    for scan in dataset.scans:
        if supervisions[scan.id].is_verified and (scan.label is None or scan.has_bag_label):
            supervisions[scan.id] = replace(supervisions[scan.id], label=None)
    return supervisions

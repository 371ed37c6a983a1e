"""Integrity checks run on load, so that a bad manual edit fails at once instead of corrupting a metric later."""

from collections import Counter
from collections.abc import Iterator

from mmdet_wsal.data.records import NORMAL, Box, Dataset, Scan


def find_integrity_errors(dataset: Dataset) -> Iterator[str]:
    """Yield a message for each duplicate id, dangling reference, unknown label, and invalid size or box."""
    for kind, records in (("images", dataset.scans), ("queries", dataset.queries)):
        for record_id, count in Counter(record.id for record in records).items():
            if count > 1:
                yield f"{count} {kind} have the id {record_id}"
    if NORMAL in dataset.classes:
        yield f'"{NORMAL}" is reserved for images with no lesion, and can\'t be a category'
    if dataset.flag_classes and dataset.flag_classes != dataset.classes[-dataset.flag_class_count :]:
        yield f"flag_classes {list(dataset.flag_classes)} are not the last of the categories {list(dataset.classes)}"
    for scan in dataset.scans:
        for error in _find_scan_errors(scan, dataset):
            yield f"image {scan.id} ({scan.path}) {error}"
    scans_by_id = {scan.id: scan for scan in dataset.scans}
    scans_by_query = {query.id: scans_by_id.get(query.scan) for query in dataset.queries}
    for query in dataset.queries:
        if query.scan not in scans_by_id:
            yield f'query {query.id} refers to the unknown image "{query.scan}"'
    for answer in dataset.answers:
        if (queried_scan := scans_by_query.get(answer.query)) is None:
            yield f'an answer refers to the unknown query "{answer.query}"'
            continue
        for box in answer.boxes:
            for error in _find_box_errors(box, queried_scan, dataset):
                yield f"the answer to query {answer.query} {error}"


def _find_scan_errors(scan: Scan, dataset: Dataset) -> Iterator[str]:
    if scan.label not in (None, NORMAL) and scan.label not in dataset.classes:
        yield f'has the unknown label "{scan.label}"'
    if scan.width < 1 or scan.height < 1:
        yield f"has the size {scan.width}×{scan.height}"
    if not 0 <= scan.frame < scan.frames:
        yield f"has frame {scan.frame}, outside the range 0 to {scan.frames - 1}"
    for box in scan.boxes:
        yield from _find_box_errors(box, scan, dataset)


def _find_box_errors(box: Box, scan: Scan, dataset: Dataset) -> Iterator[str]:
    x1, y1, x2, y2 = box.xyxy
    if box.label is not None and box.label not in dataset.classes:
        yield f'has a box with the unknown label "{box.label}"'
    if box.source == "double-prediction" and x1 <= x2 and y1 <= y2:
        return  # clipping to the image can leave a pseudo box with zero area, which is not a user error
    if x2 <= x1 or y2 <= y1:
        yield f"has a box of width {x2 - x1:g} and height {y2 - y1:g}"
    elif x2 <= 0 or y2 <= 0 or x1 >= scan.width or y1 >= scan.height:
        yield f"has a box at ({x1:g}, {y1:g}), outside its {scan.width}×{scan.height} pixels"

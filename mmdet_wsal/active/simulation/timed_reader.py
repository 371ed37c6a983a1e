"""A simulated reader who answers a dataset's open queries from ground truth, and spends time on each question."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from mmdet_wsal.active.appearance import crop_patch
from mmdet_wsal.active.simulation.reader import AbstentionRule, compute_abstention_mask, compute_rms_contrast
from mmdet_wsal.data.records import NORMAL, Answer, Box, Dataset, Query, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.labeling.query_log import format_timestamp, get_open_queries, merge_answers
from mmdet_wsal.utils.box_ops import compute_iou

SIMULATED_READER = "simulated reader"
VERIFY_SECONDS = 2.0
DRAW_SECONDS = 15.0
ACCEPTANCE_IOU = 0.55
IOU_NOISE_STD = 0.07


def answer_open_queries(
    dataset: Dataset,
    gt_dataset: Dataset,
    *,
    minutes: float | None = None,
    abstention_rule: AbstentionRule = "contrast",
    verify_seconds: float = VERIFY_SECONDS,
    draw_seconds: float = DRAW_SECONDS,
    seed: int = 0,
) -> Dataset:
    """Return `dataset` with simulated answers to its open queries. `gt_dataset` has the same scans, with all boxes.

    The reader first verifies every "verify" query. Then, in the batch's order, she draws on the "draw" queries and the
    rejected ones, after one look at a rejected query's alternatives. A look or an abstention takes `verify_seconds`.
    She stops before the first action that would exceed `minutes`, and the queries that she never saw stay open.
    """
    gt_scans = {scan.id: scan for scan in gt_dataset.scans}
    reader = _Reader(_find_abstentions(gt_dataset, abstention_rule, seed), verify_seconds, draw_seconds, seed)
    queries = get_open_queries(dataset)
    remaining_seconds = math.inf if minutes is None else 60 * minutes + 1e-6
    answers: dict[str, Answer] = {}
    for query in queries:
        if query.question == "verify" and remaining_seconds >= verify_seconds:
            answers[query.id] = reader.verify_suggestion(query, gt_scans[query.scan])
            remaining_seconds -= verify_seconds
    for query in queries:
        previous = answers.get(query.id)
        if query.question == "verify" and not (previous and previous.verdict == "rejected"):
            continue
        answer = reader.annotate_image(query, gt_scans[query.scan], previous)
        remaining_seconds -= get_answer_seconds(answer) - (get_answer_seconds(previous) if previous else 0)
        if remaining_seconds < 0:
            break
        answers[query.id] = answer
    return merge_answers(dataset, answers.values())


def get_answer_seconds(answer: Answer) -> float:
    return (answer.verify_seconds or 0) + (answer.draw_seconds or 0)


@dataclass(frozen=True)
class _Reader:
    abstained_ids: set[int]
    verify_seconds: float
    draw_seconds: float
    seed: int

    def verify_suggestion(self, query: Query, gt_scan: Scan) -> Answer:
        answer = replace(_make_abstention(query), verify_seconds=self.verify_seconds)
        if gt_scan.id in self.abstained_ids or query.suggestion is None:
            return answer
        if box := self._accept_box(query.suggestion, gt_scan):
            return replace(answer, verdict="lesion", boxes=(box,))
        return replace(answer, verdict="rejected", rejected=(query.suggestion.xyxy,))

    def annotate_image(self, query: Query, gt_scan: Scan, rejection: Answer | None) -> Answer:
        answer = rejection or _make_abstention(query)
        if gt_scan.id in self.abstained_ids or not (gt_scan.boxes or gt_scan.label == NORMAL):
            return replace(answer, draw_seconds=self.verify_seconds)
        alternatives = query.alternatives if rejection else ()
        look_seconds = self.verify_seconds if alternatives else 0
        for alternative in alternatives:
            if box := self._accept_box(alternative, gt_scan):
                return replace(answer, verdict="lesion", boxes=(box,), draw_seconds=look_seconds)
            answer = replace(answer, rejected=(*answer.rejected, alternative.xyxy))
        boxes = tuple(Box(box.xyxy, box.label, "reader", SIMULATED_READER) for box in gt_scan.boxes)
        return replace(
            answer,
            verdict="lesion" if boxes else "no-lesion",
            boxes=boxes,
            draw_seconds=look_seconds + self.draw_seconds,
        )

    def _accept_box(self, suggestion: Box, gt_scan: Scan) -> Box | None:
        """Return `suggestion` as a verified box if its noisy IoU with a lesion exceeds ACCEPTANCE_IOU."""
        if not gt_scan.boxes:
            return None
        ious = compute_iou(suggestion.xyxy, [box.xyxy for box in gt_scan.boxes])[0]
        # Seeded by the box, so that every strategy gets the same answer to the same question.
        rng = np.random.default_rng([self.seed, gt_scan.id, *(abs(round(10 * value)) for value in suggestion.xyxy)])
        if ious.max() + rng.normal(0, IOU_NOISE_STD) <= ACCEPTANCE_IOU:
            return None
        return Box(suggestion.xyxy, gt_scan.boxes[ious.argmax()].label, "verified", SIMULATED_READER)


def _make_abstention(query: Query) -> Answer:
    return Answer(query=query.id, reader=query.reader, answered_at=format_timestamp(), verdict="unknown")


def _find_abstentions(gt_dataset: Dataset, rule: AbstentionRule, seed: int) -> set[int]:
    """Return the ids of the boxed train scans on which the reader abstains, by their lowest lesion contrast."""
    scans = [scan for scan in gt_dataset.split("train") if scan.boxes]
    contrasts = [_compute_min_contrast(gt_dataset, scan) if rule == "contrast" else 0.0 for scan in scans]
    abstention_mask = compute_abstention_mask(contrasts, rule, seed)
    return {scan.id for scan, abstains in zip(scans, abstention_mask, strict=True) if abstains}


def _compute_min_contrast(gt_dataset: Dataset, scan: Scan) -> float:
    frame = read_scan(gt_dataset, scan)
    return min(compute_rms_contrast(crop_patch(frame, box.xyxy)) for box in scan.boxes)

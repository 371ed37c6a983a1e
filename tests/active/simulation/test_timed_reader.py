from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.stats import norm

from mmdet_wsal.active.simulation.timed_reader import answer_open_queries, get_answer_seconds
from mmdet_wsal.data.records import Box, Dataset, Query, Scan
from mmdet_wsal.labeling.query_log import get_open_queries

LESION = (0, 0, 100, 100)
MISS = (200, 200, 300, 300)


def answer_queries(query_fields, **options):
    """Answer one query per entry of `query_fields`, each about a scan whose only lesion is LESION."""
    scan = Scan(id=0, path="", width=400, height=400, pixel_hash="", patient="p", split="train", label="benign")
    scans = [replace(scan, id=index, boxes=(Box(LESION, "benign", "given"),)) for index in range(len(query_fields))]
    gt_dataset = Dataset(id="d", root=Path(), classes=("benign",), scans=tuple(scans))
    queries = tuple(
        Query(id=str(index), batch="b", scan=index, reader="r", asked_at="", **fields)
        for index, fields in enumerate(query_fields)
    )
    options = {"abstention_rule": "none", **options}
    dataset = answer_open_queries(replace(gt_dataset, queries=queries), gt_dataset, **options)
    return sorted(dataset.answers, key=lambda answer: int(answer.query)), get_open_queries(dataset)


def make_verification(xyxy, *alternatives):
    suggestion, *others = (Box(box, "benign", "suggestion") for box in (xyxy, *alternatives))
    return {"question": "verify", "suggestion": suggestion, "alternatives": tuple(others)}


def test_answer_open_queries_each_outcome_records_source_rejections_and_time():
    answers, _ = answer_queries(
        [make_verification(LESION), make_verification(MISS), make_verification(MISS, LESION), {}]
    )
    assert [(answer.boxes[0].source, answer.rejected, get_answer_seconds(answer)) for answer in answers] == [
        ("verified", (), 2),
        ("reader", (MISS,), 17),
        ("verified", (MISS,), 4),
        ("reader", (), 15),
    ]


def test_answer_open_queries_time_limit_verifies_all_then_draws_in_order():
    answers, open_queries = answer_queries([make_verification(MISS)] * 5 + [{}], minutes=0.75)
    assert [answer.verdict for answer in answers] == ["lesion"] * 2 + ["rejected"] * 3
    assert [query.id for query in open_queries] == ["5"]


@pytest.mark.parametrize("iou", [0.45, 0.55, 0.62])
def test_answer_open_queries_acceptance_rate_follows_noisy_iou_threshold(iou):
    answers, _ = answer_queries([make_verification((0, 0, 100, 100 * iou))] * 400)
    rate = np.mean([answer.boxes[0].source == "verified" for answer in answers])
    assert rate == pytest.approx(norm.cdf(iou, 0.55, 0.07), abs=0.06)


@pytest.mark.parametrize("fields", [{}, make_verification(LESION)], ids=["draw", "verify"])
def test_answer_open_queries_abstention_takes_the_verification_time(fields):
    answers, _ = answer_queries([fields] * 10, abstention_rule="random")
    assert [get_answer_seconds(answer) for answer in answers if answer.verdict == "unknown"] == [2] * 3

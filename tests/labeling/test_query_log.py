from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from mmdet_wsal.data.records import Answer, Box, Dataset, Scan
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.labeling import query_log, status
from mmdet_wsal.labeling.selected_query import SelectedQuery
from mmdet_wsal.utils.errors import InputError

XYXY = (1.0, 2.0, 8.0, 9.0)


def make_scan(index, label="benign", split="train", source=None):
    boxes = (Box(XYXY, label, source),) if source else ()
    fields = {"path": f"{index}.png", "pixel_hash": str(index), "patient": str(index)}
    return Scan(id=index, width=10, height=10, split=split, label=label, boxes=boxes, **fields)


def make_dataset(*scans):
    return Dataset(id="d", root=Path(), classes=("benign", "malignant"), scans=scans)


def query_all_scans(dataset, suggestion=None):
    return query_log.create_batch(dataset, [SelectedQuery(scan, suggestion, {}) for scan in dataset.scans], reader="a")[
        0
    ]


def get_candidate_ids(dataset, reader="a", split="train"):
    return [scan.id for scan in query_log.get_query_candidates(dataset, reader=reader, split=split)]


QUERIED_DATASET = query_all_scans(make_dataset(make_scan(0), make_scan(1, None), make_scan(2, "malignant")))
QUERY_IDS = [query.id for query in QUERIED_DATASET.queries]


def make_answer(index, response, *, reader="a", time=0):
    """Answer query `index`. `response` is a class name, for one box of that class, or a verdict."""
    boxes = (Box(XYXY, response, "reader", reader),) if response in QUERIED_DATASET.classes else ()
    verdict = "lesion" if boxes else response
    return Answer(query=QUERY_IDS[index], reader=reader, answered_at=f"{time:04}", verdict=verdict, boxes=boxes)


def get_active_set(dataset):
    return {answer for answer in dataset.answers if answer.retracted_at is None}


def test_query_candidates_are_weak_unlabeled_and_pseudo_boxed_scans_of_split():
    boxed_scans = (make_scan(2, source="double-prediction"), make_scan(3, source="given"))
    dataset = make_dataset(
        make_scan(0), make_scan(1, None), *boxed_scans, make_scan(4, "normal"), make_scan(5, split="test")
    )
    assert get_candidate_ids(dataset) == [0, 1, 2]
    assert get_candidate_ids(dataset, split="test") == [5]


def test_query_candidates_exclude_open_batch_until_cancelled():
    assert get_candidate_ids(QUERIED_DATASET) == get_candidate_ids(QUERIED_DATASET, "b") == []
    partly_answered = query_log.merge_answers(QUERIED_DATASET, [make_answer(0, "benign")])
    cancelled = query_log.cancel_batch(partly_answered, "round-1")
    assert get_candidate_ids(cancelled) == [1, 2]
    assert status.summarize_rounds(cancelled)[0].outcome_counts == {"boxed": 1, "cancelled": 2}
    assert get_candidate_ids(query_log.merge_answers(cancelled, [make_answer(1, "benign")])) == [2]


def test_query_candidates_exclude_own_abstentions_and_conflicts():
    merged = query_log.merge_answers(QUERIED_DATASET, [make_answer(0, "unknown"), make_answer(2, "no-lesion")])
    assert (get_candidate_ids(merged), get_candidate_ids(merged, "b")) == ([], [0])


def test_merge_answers_later_abstention_removes_box():
    merged = query_log.merge_answers(QUERIED_DATASET, [make_answer(0, "benign"), make_answer(0, "unknown", time=1)])
    assert supervise(merged)[0].state == "weak"
    assert len(merged.answers) == 2


def test_retract_answers_returns_scan_to_pool_and_is_reversible():
    merged = query_log.merge_answers(QUERIED_DATASET, [make_answer(0, "malignant"), make_answer(0, "benign", time=1)])
    retracted = query_log.retract_answers(merged, QUERY_IDS)
    assert get_candidate_ids(retracted) == [0]
    assert query_log.restore_answers(retracted, QUERY_IDS) == merged
    assert query_log.retract_answers(merged, QUERY_IDS, reader="b") == merged


def test_create_batch_suggests_pathology_label_only_for_train():
    dataset = make_dataset(
        make_scan(0, "malignant"), make_scan(1, None), make_scan(2, split="val"), make_scan(3, split="test")
    )
    queries = query_all_scans(dataset, Box(XYXY, "benign", "double-prediction")).queries
    assert [query.suggestion and query.suggestion.label for query in queries] == ["malignant", "benign", None, None]


@pytest.mark.parametrize(
    ("second_response", "is_conflict"),
    [("benign", False), ("unknown", False), ("malignant", True), ("no-lesion", True)],
)
def test_find_conflicts_reports_disagreeing_readers(second_response, is_conflict):
    merged = query_log.merge_answers(
        QUERIED_DATASET, [make_answer(1, "benign"), make_answer(1, second_response, reader="b", time=1)]
    )
    assert [conflict.cause for conflict in status.find_conflicts(merged)] == [
        "the answers of a and b differ, and the latest is used"
    ] * is_conflict


def test_query_log_unknown_batch_or_query_raises():
    with pytest.raises(InputError, match="Its batches: round-1"):
        query_log.cancel_batch(QUERIED_DATASET, "round-2")
    with pytest.raises(InputError, match='has no query "other"'):
        query_log.merge_answers(QUERIED_DATASET, [replace(make_answer(0, "unknown"), query="other")])


ANSWER_LISTS = st.lists(
    st.builds(
        make_answer,
        st.integers(0, 2),
        st.sampled_from(["benign", "malignant", "no-lesion", "unknown"]),
        reader=st.sampled_from("ab"),
        time=st.integers(0, 99),
    ),
    unique_by=lambda answer: answer.answered_at,
    max_size=12,
)


@given(ANSWER_LISTS, st.data())
def test_merge_answers_is_independent_of_order_and_grouping(answers, data):
    shuffled = data.draw(st.permutations(answers))
    split_index = data.draw(st.integers(0, len(answers)))
    single_merge = query_log.merge_answers(QUERIED_DATASET, answers)
    overlapping_merges = query_log.merge_answers(
        query_log.merge_answers(QUERIED_DATASET, shuffled[:split_index]), shuffled[max(0, split_index - 2) :]
    )
    latest = {
        (answer.query, answer.reader): answer for answer in sorted(answers, key=lambda answer: answer.answered_at)
    }
    assert get_active_set(single_merge) == get_active_set(overlapping_merges) == set(latest.values())
    assert supervise(single_merge) == supervise(overlapping_merges)


@given(ANSWER_LISTS)
def test_merge_answers_is_lossless_and_idempotent(answers):
    merged = query_log.merge_answers(QUERIED_DATASET, answers)
    assert set(map(query_log.get_deduplication_key, merged.answers)) == set(answers)
    assert query_log.merge_answers(merged, answers) == merged
    assert (supervise(merged)[0].label, supervise(merged)[2].label) == ("benign", "malignant")


@given(ANSWER_LISTS)
def test_retract_answers_all_restores_supervision_despite_reimport(answers):
    retracted = query_log.retract_answers(query_log.merge_answers(QUERIED_DATASET, answers), QUERY_IDS)
    assert supervise(query_log.merge_answers(retracted, answers)) == supervise(QUERIED_DATASET)

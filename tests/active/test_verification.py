import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from mmdet_wsal.active import ranking
from mmdet_wsal.active.embedding_cache import embed_scans
from mmdet_wsal.active.selection import select_scans
from mmdet_wsal.active.suggestions import rank_suggestions
from mmdet_wsal.active.time_budget import TimeBudget
from mmdet_wsal.data.records import Answer, Box
from mmdet_wsal.data.splits import subsample_boxes
from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.labeling.query_log import create_batch, format_timestamp, get_query_candidates, merge_answers
from mmdet_wsal.labeling.reader_pace import PRIOR_PACE, ReaderPace
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.proposals import Proposals


@pytest.fixture
def dataset(full_dataset):
    return subsample_boxes(full_dataset, 4, seed=0)


def get_questions(queries):
    return [query.question for query in queries]


def reject_suggestions(dataset, queries):
    dataset, _ = create_batch(dataset, queries, reader="a")
    answers = [
        Answer(
            query=query.id,
            reader="a",
            answered_at=format_timestamp(),
            verdict="rejected",
            rejected=(query.suggestion.xyxy,),
        )
        for query in dataset.queries
    ]
    return merge_answers(dataset, answers)


def test_time_budget_prior_pace_fits_300_verifications_or_60_drawings():
    budget = TimeBudget(15, PRIOR_PACE)
    assert (budget.verify_count, budget.random_count, budget.draw_count) == (300, 30, 60)
    assert budget.is_filled(["draw"] * 60)
    assert not budget.is_filled(["draw"] * 59)
    assert budget.is_filled(["verify"] * 95)  # each takes 2 s, plus 15 s half of the time
    assert not budget.is_filled(["verify"] * 94)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [None, "paper", "random"])
def test_select_scans_time_budget_verifies_distinct_scans_with_a_random_part(toy_model, dataset, strategy):
    queries = select_scans(toy_model, dataset, TimeBudget(1, PRIOR_PACE), reader="a", strategy=strategy)
    assert get_questions(queries) == ["verify"] * 20
    assert len({query.scan.id for query in queries}) == 20
    assert sum(query.is_random for query in queries) == 2
    assert all(query.suggestion and query.model == toy_model.card.id for query in queries)
    assert len({tuple(query.score_terms) for query in queries}) == 1


@pytest.mark.slow
def test_select_scans_slower_reader_gets_fewer_verifications(toy_model, dataset):
    assert len(select_scans(toy_model, dataset, TimeBudget(1, ReaderPace(4, 15, 0.5)), reader="a")) == 10


@pytest.mark.slow
def test_select_scans_low_acceptance_rate_verifies_only_the_random_part(toy_model, dataset):
    queries = select_scans(toy_model, dataset, TimeBudget(1, ReaderPace(2, 15, 0.1)), reader="a")
    assert (
        sorted((query.question, query.is_random) for query in queries) == [("draw", False)] * 2 + [("verify", True)] * 2
    )


@pytest.mark.slow
def test_select_scans_explicit_patient_limit_includes_the_random_part(toy_model, dataset):
    dataset = replace(dataset, scans=tuple(replace(scan, patient="p") for scan in dataset.scans))
    queries = select_scans(toy_model, dataset, TimeBudget(1, PRIOR_PACE), reader="a", max_per_patient=5)
    assert (len(queries), sum(query.is_random for query in queries)) == (5, 2)


@pytest.mark.slow
def test_select_scans_label_only_model_seeds_drawings(toy_model, dataset):
    model = Model(replace(toy_model.card, has_box_supervision=False), toy_model.session)
    queries = select_scans(model, subsample_boxes(dataset, 0, seed=0), TimeBudget(1, PRIOR_PACE), reader="a")
    assert get_questions(queries) == ["draw"] * 4
    assert all(query.suggestion for query in queries)


def test_select_scans_time_budget_without_model_asks_for_drawings(dataset):
    assert get_questions(select_scans(None, dataset, TimeBudget(1, PRIOR_PACE), reader="a")) == ["draw"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, TimeBudget(30, PRIOR_PACE)], ids=["count", "minutes"])
def test_select_scans_rejected_scan_is_queried_for_drawing_without_that_box(toy_model, dataset, size):
    rejected = select_scans(toy_model, dataset, 3, reader="a")
    queries = select_scans(toy_model, reject_suggestions(dataset, rejected), size, reader="a")
    queries_by_scan = {query.scan.id: query for query in queries}
    for previous in rejected:
        query = queries_by_scan[previous.scan.id]
        assert query.question == "draw"
        assert previous.suggestion.xyxy not in [box.xyxy for box in (query.suggestion, *query.alternatives) if box]


def test_rank_suggestions_double_prediction_comes_first_and_rejected_boxes_are_dropped(toy_model, dataset, monkeypatch):
    top, benign, malignant = (100, 0, 120, 20), (0, 0, 20, 20), (0, 0, 20, 24)
    proposals = Proposals(
        np.float32([top, benign, malignant]),
        np.float32([[0.95, 0, 0.05], [0.7, 0.2, 0.1], [0.2, 0.6, 0.2]]),
        np.zeros((3, 1), np.float32),
        np.zeros(3, np.float32),
    )
    monkeypatch.setattr(
        Model, "stream_proposals", lambda self, workers, items, _: ((item, proposals) for item in items)
    )
    pseudo_box = Box((50, 50, 70, 70), "malignant", "double-prediction", "older")
    scan = replace(dataset.scans[0], label="malignant", boxes=(pseudo_box,))
    scan_embeddings = embed_scans(toy_model, dataset, [scan])

    def get_suggested_boxes(*rejected_boxes):
        supervision = Supervision("weak", "malignant", rejected_boxes=rejected_boxes)
        return [box.xyxy for box in rank_suggestions(scan, supervision, scan_embeddings, 0, toy_model.card)]

    assert get_suggested_boxes() == [malignant, top, pseudo_box.xyxy]
    assert get_suggested_boxes((1, 0, 20, 23)) == [top, pseudo_box.xyxy]


@pytest.mark.slow
def test_select_scans_labeled_patient_selects_only_images_with_a_likely_lesion(toy_model, full_dataset, monkeypatch):
    scans = full_dataset.split("train")[:4]
    bag = tuple(replace(scan, label="malignant", label_scope="patient", patient="p", boxes=()) for scan in scans)
    scan_embeddings = embed_scans(toy_model, full_dataset, bag)
    scan_embeddings = dataclasses.replace(scan_embeddings, p_lesion=np.array([0.05, 0.3, 0.1, 0.2]))
    monkeypatch.setattr(ranking, "embed_scans", lambda *args, **kwargs: scan_embeddings)
    queries = select_scans(toy_model, replace(full_dataset, scans=bag), 4, reader="a")
    assert {query.scan.id for query in queries} == {bag[1].id, bag[3].id}


@pytest.mark.slow
@pytest.mark.parametrize(("split", "has_model"), [("train", True), ("train", False), ("test", False)])
def test_select_scans_frame_without_tissue_is_never_selected(toy_model, dataset, tmp_path, split, has_model):
    scan = get_query_candidates(dataset, reader="a")[0]
    Image.new("L", (scan.width, scan.height)).save(tmp_path / "blank.png")
    pixel_hash = read_picture(tmp_path / "blank.png").pixel_hash
    blank = replace(scan, id=999, path=str(tmp_path / "blank.png"), pixel_hash=pixel_hash, patient="other", split=split)
    dataset = replace(dataset, scans=(*dataset.scans, blank))
    assert blank in get_query_candidates(dataset, reader="a", split=split)
    queries = select_scans(toy_model if has_model else None, dataset, 100, reader="a", split=split)
    assert 999 not in [query.scan.id for query in queries]

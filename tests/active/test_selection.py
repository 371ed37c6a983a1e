from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from toy_model import write_toy_model

from mmdet_wsal.active import embedding_cache
from mmdet_wsal.active.selection import select_scans
from mmdet_wsal.active.strategies import STRATEGIES
from mmdet_wsal.data.records import Answer
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.splits import subsample_boxes
from mmdet_wsal.imaging.reading import read_frames, read_picture
from mmdet_wsal.labeling.query_log import create_batch, format_timestamp, get_query_candidates, merge_answers
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.proposals import merge_proposals
from mmdet_wsal.utils.errors import InputError


@pytest.fixture
def dataset(full_dataset):
    return subsample_boxes(full_dataset, 4, seed=0)


@pytest.fixture(params=["coverage", "random", "no model"])
def select_batch(request, toy_model):
    model, strategy = (None, None) if request.param == "no model" else (toy_model, request.param)
    return lambda dataset, n, **options: select_scans(model, dataset, n, reader="a", strategy=strategy, **options)


def get_scan_ids(queries):
    return [query.scan.id for query in queries]


def map_scans(dataset, transform_scan):
    return replace(dataset, scans=tuple(map(transform_scan, dataset.scans)))


def add_abstentions(dataset, queries, reader):
    dataset, _ = create_batch(dataset, queries, reader=reader)
    new_queries = dataset.queries[-len(queries) :]
    answers = [
        Answer(query=query.id, reader=reader, answered_at=format_timestamp(), verdict="unknown")
        for query in new_queries
    ]
    return merge_answers(dataset, answers)


def add_near_duplicate(dataset, scan, path):
    """Add a rescaled JPEG copy of `scan`, with id 999 and a different patient."""
    Image.fromarray(read_scan(dataset, scan).pixels).resize((300, 240)).save(path, quality=70)
    fields = dict(path=str(path), width=300, height=240, pixel_hash=read_picture(path).pixel_hash)
    return replace(dataset, scans=(*dataset.scans, replace(scan, id=999, patient="other", boxes=(), **fields)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_select_scans_any_strategy_returns_candidates_with_top1_box(toy_model, dataset, strategy):
    dataset = map_scans(dataset, lambda scan: replace(scan, label=None) if scan.id % 4 == 0 else scan)
    queries = select_scans(toy_model, dataset, 5, reader="a", strategy=strategy)
    assert len(set(get_scan_ids(queries)) & {scan.id for scan in get_query_candidates(dataset, reader="a")}) == 5
    assert all(
        query.score_terms and ("random_draw" in query.score_terms) == (strategy == "random") for query in queries
    )
    for query, proposals in zip(
        queries, toy_model.propose_scans(dataset, [query.scan for query in queries]), strict=True
    ):
        assert query.suggestion.xyxy == pytest.approx(merge_proposals(proposals).boxes[0], abs=0.06)


@pytest.mark.slow
def test_select_scans_same_seed_returns_same_batch(select_batch, dataset):
    assert select_batch(dataset, 5, seed=1) == select_batch(dataset, 5, seed=1)


@pytest.mark.slow
def test_select_scans_few_patients_respects_max_per_patient(select_batch, dataset):
    queries = select_batch(
        map_scans(dataset, lambda scan: replace(scan, patient=str(scan.id % 3))), 20, max_per_patient=2
    )
    assert Counter(query.scan.patient for query in queries) == {"0": 2, "1": 2, "2": 2}


@pytest.mark.slow
def test_select_scans_successive_batches_exhaust_pool_without_repeats(select_batch, dataset):
    pool = {scan.id for scan in get_query_candidates(dataset, reader="a")}
    abstained = select_batch(dataset, 5)
    dataset = add_abstentions(dataset, abstained, "a")
    pending = select_batch(dataset, 5)
    dataset, _ = create_batch(dataset, pending, reader="b")
    remaining = select_batch(dataset, 100)
    assert sorted(get_scan_ids(abstained + pending + remaining)) == sorted(pool)
    assert select_batch(create_batch(dataset, remaining, reader="a")[0], 5) == []


@pytest.mark.slow
def test_select_scans_near_duplicate_pair_selects_only_one(select_batch, dataset, tmp_path):
    original = get_query_candidates(dataset, reader="a")[0]
    dataset = add_near_duplicate(dataset, original, tmp_path / "copy.jpg")
    duplicates = [query for query in select_batch(dataset, 100) if query.scan.id in (original.id, 999)]
    assert len(duplicates) == 1
    assert not {original.id, 999} & set(get_scan_ids(select_batch(add_abstentions(dataset, duplicates, "a"), 100)))


@pytest.mark.slow
def test_select_scans_near_duplicate_of_boxed_scan_is_excluded(select_batch, dataset, tmp_path):
    boxed = next(scan for scan in dataset.split("train") if scan.boxes)
    assert 999 not in get_scan_ids(select_batch(add_near_duplicate(dataset, boxed, tmp_path / "copy.jpg"), 100))


@pytest.mark.slow
def test_select_scans_static_clip_selects_one_frame(select_batch, dataset, tmp_path):
    first = get_query_candidates(dataset, reader="a")[0]
    noise = np.random.default_rng(0).integers(0, 2, (20, first.height, first.width), np.uint8)
    pages = [Image.fromarray(read_scan(dataset, first).pixels ^ page_noise) for page_noise in noise]
    pages[0].save(tmp_path / "clip.tif", save_all=True, append_images=pages[1:])
    clip_scans = [
        replace(
            first,
            id=900 + frame.frame_index,
            path=str(tmp_path / "clip.tif"),
            frame=frame.frame_index,
            frames=20,
            pixel_hash=frame.pixel_hash,
        )
        for frame in read_frames(tmp_path / "clip.tif")
    ]
    others = [scan for scan in dataset.scans if scan.patient != first.patient]
    assert (
        sum(query.scan.frames > 1 for query in select_batch(replace(dataset, scans=(*others, *clip_scans)), 100)) == 1
    )


@pytest.mark.slow
def test_select_scans_abstentions_affect_only_same_reader(toy_model, dataset):
    abstained = select_scans(toy_model, dataset, 5, reader="a")
    dataset = add_abstentions(dataset, abstained, "a")
    assert select_scans(toy_model, dataset, 5, reader="b") == abstained
    assert all(query.score_terms["p_known"] < 0.5 for query in select_scans(toy_model, dataset, 5, reader="a"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_select_scans_small_coverage_batch_contains_both_classes(toy_model, full_dataset, seed):
    queries = select_scans(toy_model, subsample_boxes(full_dataset, 4, seed=seed), 6, reader="a", strategy="coverage")
    assert {query.scan.label for query in queries} == {"benign", "malignant"}


def test_select_scans_without_model_stratifies_by_class_and_patient(full_dataset):
    def transform_scan(scan):
        label = (None, "benign", "benign", "malignant")[scan.id % 4]
        return replace(scan, boxes=(), label=label, patient="big" if scan.id % 5 < 3 else str(scan.id))

    queries = select_scans(None, map_scans(full_dataset, transform_scan), 6, reader="a")
    assert Counter(query.scan.label for query in queries) == {"benign": 3, "malignant": 3}
    assert len({query.scan.patient for query in queries}) == 6
    assert all(query.suggestion is None for query in queries)


@pytest.mark.parametrize("split", ["val", "test"])
def test_select_scans_held_out_split_ignores_model(toy_model, dataset, split):
    dataset = map_scans(dataset, lambda scan: replace(scan, boxes=(), patient=scan.split))
    queries = select_scans(toy_model, dataset, 5, reader="a", split=split)
    assert queries == select_scans(None, dataset, 5, reader="a", split=split, strategy="random")
    assert [(query.scan.split, query.suggestion, query.score_terms) for query in queries] == [(split, None, {})] * 5
    assert queries != select_scans(toy_model, dataset, 5, reader="a", split=split, seed=1)


@pytest.mark.slow
def test_select_scans_reordered_model_classes_matches_by_name(toy_model, dataset, tmp_path):
    swapped = Model.load(write_toy_model(tmp_path / "swapped.onnx", classes=("malignant", "benign")))
    original_queries, swapped_queries = (
        select_scans(model, dataset, 4, reader="a", strategy="random") for model in (toy_model, swapped)
    )
    assert all(a.suggestion.label != b.suggestion.label for a, b in zip(original_queries, swapped_queries, strict=True))
    with pytest.raises(InputError, match="classes"):
        select_scans(Model.load(write_toy_model(tmp_path / "dogs.onnx", classes=("a", "b"))), dataset, 4, reader="a")


def test_embed_scans_same_model_and_pixels_hits_cache(toy_model, dataset, tmp_path):
    def count_computed(model, scans):
        progress_calls = []
        scan_embeddings = embedding_cache.embed_scans(
            model,
            dataset,
            scans,
            cache_directory=tmp_path,
            progress=lambda *arguments: progress_calls.append(arguments),
        )
        assert np.array_equal(scan_embeddings.embeddings, embedding_cache.embed_scans(model, dataset, scans).embeddings)
        return len(progress_calls)

    scans = dataset.scans[:6]
    assert count_computed(toy_model, scans[:4]) == 4
    assert count_computed(toy_model, [replace(scan, id=-scan.id) for scan in reversed(scans)]) == 2
    assert count_computed(Model.load(write_toy_model(tmp_path / "later.onnx", trained_on=("x",))), scans) == 6


def test_embed_scans_cache_survives_calibration_but_not_framing_change(toy_model, dataset, tmp_path):
    def embed_with_metadata(cache_directory, **changes):
        progress_calls = []
        model = Model(replace(toy_model.card, **changes), toy_model.session)
        scan_embeddings = embedding_cache.embed_scans(
            model,
            dataset,
            dataset.scans[:4],
            cache_directory=cache_directory,
            progress=lambda *arguments: progress_calls.append(arguments),
        )
        return scan_embeddings.p_lesion.tolist(), len(progress_calls)

    calibration = replace(toy_model.card.calibration, temperature=5.0)
    before, _ = embed_with_metadata(tmp_path)
    after, computed_count = embed_with_metadata(tmp_path, calibration=calibration)
    assert before == after == embed_with_metadata(None, calibration=calibration)[0]
    assert computed_count == 0
    assert embed_with_metadata(tmp_path, framing="panes" if toy_model.card.framing == "region" else "region")[1] == 4


def test_select_scans_corrupt_cache_raises(toy_model, dataset, tmp_path):
    (tmp_path / embedding_cache.CACHE_FILE).write_text("not a database, though long enough to be read as one")
    with pytest.raises(InputError, match="delete that directory"):
        select_scans(toy_model, dataset, 4, reader="a", cache_directory=tmp_path)

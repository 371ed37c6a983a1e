import pytest
from msgspec.structs import replace

from mmdet_wsal.data.records import Box
from mmdet_wsal.data.store import save_dataset
from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.query_log import get_open_queries, get_query_candidates
from mmdet_wsal.labeling.retraction import cancel_batch_in_file, retract_answers_in_file
from mmdet_wsal.utils.errors import InputError

BOX = (10, 20, 50, 60)
LATER_TIMESTAMP = "2030-01-02T10:00:00Z"


def test_add_answers_partial_and_repeated_imports_are_idempotent(study):
    partial_path = study.write_answers({0: [(BOX, "benign")], 2: "no-lesion", 4: "unknown"})
    assert add_answers(study.dataset_path, partial_path).added_counts == {"boxed": 1, "no mass": 1, "don't know": 1}
    assert [query.scan for query in get_open_queries(study.dataset)] == [1, 3, 5]
    assert study.get_supervision(0).boxes == (Box(BOX, "benign", "reader", "first"),)
    assert {(answer.reader, answer.answered_at) for answer in study.dataset.answers} == {
        ("first", "2030-01-01T10:00:00.000+00:00")
    }

    original_content = study.dataset_path.read_bytes()
    assert add_answers(study.dataset_path, partial_path).duplicate_count == 3
    assert study.dataset_path.read_bytes() == original_content

    result = add_answers(
        study.dataset_path, study.write_answers({0: [(BOX, "benign")], 1: "unknown", 3: "unknown", 5: "unknown"})
    )
    assert (result.duplicate_count, result.added_counts.total(), get_open_queries(study.dataset)) == (1, 3, [])


def test_add_answers_older_file_does_not_supersede_newer_answer(study):
    add_answers(study.dataset_path, study.write_answers({2: [(BOX, "malignant")]}, answered_at=LATER_TIMESTAMP))
    result = add_answers(study.dataset_path, study.write_answers({2: "no-lesion"}))
    assert (result.outdated_count, study.get_supervision(2).label) == (1, "malignant")


@pytest.mark.parametrize("order", [1, -1])
def test_add_answers_two_accounts_are_separate_readers(study, order):
    answers_paths = [
        study.write_answers({0: [(BOX, None)], 2: [(BOX, "malignant")], 3: "unknown"}, "ann.json", account="Ann"),
        study.write_answers(
            {0: [(BOX, "benign")], 2: "no-lesion"}, "bea.json", account="Bea", answered_at=LATER_TIMESTAMP
        ),
    ]
    first, second = (add_answers(study.dataset_path, path) for path in answers_paths[::order])
    assert (first.revised_count, second.revised_count, second.outdated_count) == (0, 0, 0)
    assert [(conflict.scan.id, conflict.cause) for conflict in second.conflicts] == [
        (2, "the answers of first (Ann) and first (Bea) differ, and the latest is used")
    ]
    cancel_batch_in_file(study.dataset_path, "round-1")
    is_candidate = {
        name: 3 in [scan.id for scan in get_query_candidates(study.dataset, reader=name)]
        for name in ("first", "ann", "Bea")
    }
    assert is_candidate == {"first": False, "ann": False, "Bea": True}
    assert retract_answers_in_file(study.dataset_path, ["round-1"], reader="Bea") == 2
    assert study.get_supervision(2).label == "malignant"


def test_add_answers_added_or_respelled_account_creates_no_duplicate(study):
    add_answers(study.dataset_path, study.write_answers({0: "unknown"}))
    assert (
        add_answers(
            study.dataset_path, study.write_answers({0: "unknown", 2: "unknown"}, account="Ann")
        ).duplicate_count
        == 1
    )
    assert (
        add_answers(
            study.dataset_path, study.write_answers({2: "no-lesion"}, account=" ANN", answered_at=LATER_TIMESTAMP)
        ).revised_count
        == 1
    )


def test_add_answers_foreign_batch_raises(study, make_study):
    other_study = make_study(name="other").export_batch()
    original_content = study.dataset_path.read_bytes()
    with pytest.raises(InputError, match="not from a batch of this dataset"):
        add_answers(study.dataset_path, other_study.write_answers({0: "unknown"}))
    with pytest.raises(InputError, match="another dataset's batch"):
        cancel_batch_in_file(study.dataset_path, str(other_study.batch_directory))
    assert study.dataset_path.read_bytes() == original_content


@pytest.mark.slow
def test_add_answers_contradicting_pathology_keeps_label_and_reports_conflict(study, cli):
    import_output = cli(
        "add-answers", study.dataset_path, study.write_answers({0: "no-lesion", 1: [(BOX, "benign")]})
    ).stdout
    assert study.get_supervision(0).state == "weak"
    assert study.get_supervision(1).boxes == (Box(BOX, "malignant", "reader", "first"),)
    status_output = cli("status", study.dataset_path).stdout
    for text in (import_output, status_output):
        assert f"images/patient.0.png ({study.query_ids[0]}): first saw no mass, but the pathology is benign" in text
        assert "the most severe box is benign, but the pathology is malignant. Counts as strong, malignant." in text
        assert "1 boxed, 1 no mass, 4 open." in text
    table = [line.split() for line in status_output.splitlines()]
    assert ["train", "benign", "0", "0", "3", "0", "3"] in table
    assert ["train", "malignant", "0", "1", "0", "0", "1"] in table


@pytest.mark.parametrize(
    ("labeled_box", "cause"),
    [
        ((BOX, "cyst"), "class 'cyst' is not one of benign, malignant"),
        (((300, 20, 350, 60), "benign"), "outside the 200×100 image"),
        (((50, 20, 50, 60), "benign"), "is empty"),
        (((0.1, 0.2, 0.5, 0.6), "benign"), "is empty"),
        (((float("nan"), 20, 50, 60), "benign"), "is empty"),
    ],
)
def test_add_answers_invalid_box_adds_nothing_unless_skipped(study, labeled_box, cause):
    answers_path = study.write_answers({0: "unknown", 1: [labeled_box]})
    with pytest.raises(InputError, match=f"query {study.query_ids[1]}: .*{cause}.*--skip"):
        add_answers(study.dataset_path, answers_path)
    assert study.dataset.answers == ()
    assert add_answers(study.dataset_path, answers_path, skip=[study.query_ids[1]]).added_counts == {"don't know": 1}


def test_add_answers_over_100_boxes_raises(study):
    with pytest.raises(InputError, match="101 boxes exceed the limit"):
        add_answers(study.dataset_path, study.write_answers({0: [(BOX, "benign")] * 101}))


def test_add_answers_clips_box_and_normalizes_class(study):
    add_answers(study.dataset_path, study.write_answers({2: [((-2, 20, 50, 101), "Malignant ")]}))
    assert study.get_supervision(2).boxes == (Box((0, 20, 50, 100), "malignant", "reader", "first"),)


def test_add_answers_normalizes_and_validates_verdict(study):
    assert add_answers(study.dataset_path, study.write_answers({2: " No-Lesion"})).added_counts == {"no mass": 1}
    with pytest.raises(InputError, match="'maybe' is not one of lesion, no-lesion, unknown"):
        add_answers(study.dataset_path, study.write_answers({3: "maybe"}))


@pytest.mark.parametrize(("name", "is_same"), [("Dr. Ana Ruiz", True), ("RUIZ, Ana MD", True), ("Ana Ruiz Gil", False)])
def test_add_answers_title_and_word_order_do_not_create_reader(study, name, is_same):
    add_answers(study.dataset_path, study.write_answers({2: "no-lesion"}, account="Ana Ruiz"))
    later_path = study.write_answers({2: [(BOX, "benign")]}, account=name, answered_at=LATER_TIMESTAMP)
    result = add_answers(study.dataset_path, later_path)
    assert (result.revised_count, len(result.conflicts)) == ((1, 0) if is_same else (0, 1))


def test_add_answers_rejection_keeps_scan_in_pool_until_drawn(study):
    rejection = {"verdict": "rejected", "rejected": [(40, 30, 100, 60)]}
    add_answers(study.dataset_path, study.write_entries({0: rejection}))
    assert (study.get_supervision(0).state, study.get_supervision(0).rejected_boxes) == ("weak", ((40, 30, 100, 60),))
    assert [scan.id for scan in get_query_candidates(study.dataset, reader="first")] == [0]

    # A drawn box that nearly equals the rejected one cancels the hard negative.
    drawn = {"verdict": "lesion", "boxes": [{"box": (42, 30, 104, 60), "label": None}], "answered_at": LATER_TIMESTAMP}
    add_answers(study.dataset_path, study.write_entries({0: rejection | drawn}))
    assert (study.get_supervision(0).boxes[0].source, study.get_supervision(0).rejected_boxes) == ("reader", ())


@pytest.mark.parametrize("fields", [{"draw_seconds": -1}, {"verify_seconds": 1e9}, {"rejected": [(0, 0, 0, 0)]}])
def test_add_answers_invalid_time_or_rejection_raises(study, fields):
    with pytest.raises(InputError, match=r"answers\.json"):
        add_answers(study.dataset_path, study.write_entries({0: {"verdict": "unknown"} | fields}))


def test_add_answers_acceptance_logged_by_older_release_is_duplicate(study):
    answers_path = study.write_answers({0: [((40, 30, 100, 60), "benign")]})
    add_answers(study.dataset_path, answers_path)
    (answer,) = study.dataset.answers
    assert answer.boxes[0].source == "verified"
    old_answer = replace(answer, boxes=(replace(answer.boxes[0], source="reader"),))
    save_dataset(replace(study.dataset, answers=(old_answer,)), study.dataset_path)
    assert add_answers(study.dataset_path, answers_path).duplicate_count == len(study.dataset.answers) == 1

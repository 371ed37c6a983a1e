import pytest

from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.retraction import retract_answers_in_file
from mmdet_wsal.utils.errors import InputError

BOX = (10, 20, 50, 60)


@pytest.mark.slow
def test_retract_answers_resolves_query_image_and_batch_targets(study, cli):
    answers_path = study.write_answers(dict.fromkeys(range(6), ((BOX, "benign"),)))
    add_answers(study.dataset_path, answers_path)
    assert (
        "retracted: 2" in cli("retract-answers", study.dataset_path, study.query_ids[0], "images/patient.2.png").stdout
    )
    assert retract_answers_in_file(study.dataset_path, [str(study.directory / "images/patient.3.png")]) == 1
    assert add_answers(study.dataset_path, answers_path).retracted_count == 3
    assert [study.get_supervision(scan_id).state for scan_id in (0, 1, 2)] == ["weak", "strong", "unlabelled"]
    assert retract_answers_in_file(study.dataset_path, ["round-1"]) == 3
    assert retract_answers_in_file(study.dataset_path, [str(study.batch_directory)], undo=True) == 6
    with pytest.raises(InputError, match="not a batch, query id or queried image"):
        retract_answers_in_file(study.dataset_path, ["round-9"])
    with pytest.raises(InputError, match="Its readers: first"):
        retract_answers_in_file(study.dataset_path, ["round-1"], reader="frist")

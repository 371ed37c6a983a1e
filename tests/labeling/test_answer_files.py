import json

import pytest

from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.utils.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_answer_file_reencoded_json_is_accepted(study, encoding):
    answers_path = study.write_answers({0: "unknown"})
    answers_path.write_text(
        json.dumps(json.loads(answers_path.read_text()), indent=4), encoding=encoding, newline="\r\n"
    )
    assert add_answers(study.dataset_path, answers_path).added_counts == {"don't know": 1}


@pytest.mark.parametrize(
    "text",
    ["", "{", "null", "[1]", "{}", "<html/>", "<a", "query_id,image\n", "PK\x03\x04", "[" * 10**5],
    ids=range(10),
)
def test_read_answer_file_unsupported_content_raises_with_path(study, text):
    with pytest.raises(InputError, match=r"wrong\.txt"):
        add_answers(study.dataset_path, study.write_text("wrong.txt", text))

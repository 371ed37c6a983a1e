import json

import pytest

from mmdet_wsal.utils.errors import InputError

CODES = {"0": "normal", "1": "malignant"}
MIAS_SHEET = """REFNUM BG CLASS SEVERITY X Y RADIUS
mdb_a G CIRC B 25 60 10
mdb_b H NORM 
mdb_c H NORM
mdb_d H MISC B 20 20 8
mdb_d H SPIC M 70 50 9
mdb_e G NORM
mdb_f G NORM
"""  # noqa: W291


@pytest.fixture(autouse=True)
def images(study):
    study.write_images(*(f"{name}.png" for name in "abcdef"))


def make_sheet(**columns):
    """Each column is a string of one value per image, separated by spaces."""
    rows = zip("abcdef", *(values.split() for values in columns.values()), strict=True)
    return "".join(",".join(row) + "\n" for row in (("image", *columns), *rows))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"cancer": "1 0 0 1 0 0", "biopsy": "1 1 0 1 1 0"}, r'"biopsy" \(1, 0\) and "cancer" \(0, 1\)'),
        ({"cancer_status": "1 0 0 1 0 0", "type": "1 1 0 1 1 0"}, '"type" .* and "cancer_status"'),
        ({"cancer_status": "1 0 0 1 0 0"}, "may or may not be the label column"),
        ({"outcome_2y": "1 0 0 1 0 0", "biopsy": "1 1 0 1 1 0"}, "procedure was performed"),
    ],
)
def test_prepare_with_competing_coded_label_columns_requires_flag(study, columns, message):
    study.assert_prepare_raises(
        f"--label-column.*{message}|{message}.*--label-column", make_sheet(**columns), mapping=CODES
    )
    labels = study.import_labels(make_sheet(**columns), mapping=CODES, columns={"label": next(iter(columns))})
    assert list(labels.values()) == ["malignant", "normal", "normal"] * 2


def test_prepare_with_identical_coded_label_columns_succeeds(study):
    labels = study.import_labels(make_sheet(label="1 0 0 1 0 0", cancer="1 0 0 1 0 0"), mapping=CODES)
    assert list(labels.values()) == ["malignant", "normal", "normal"] * 2


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_id": "1 1 2 2 3 3", "pT": "x x x x y y"},
        {"patient_uid": "1 1 2 2 3 3", "subject": "1 2 3 4 5 6"},
        {"mrn": "1 1 2 2 3 3", "case": "0 1 0 1 0 1"},
        {"who": "1 1 2 2 3 3", "case": "0 1 0 1 0 1"},
    ],
)
def test_prepare_with_competing_patient_columns_requires_flag(study, columns):
    study.assert_prepare_raises("the patient column.*--patient-column", make_sheet(**columns))
    scans = study.prepare(make_sheet(**columns), columns={"patient": next(iter(columns)), "label": "none"})
    assert [scan.patient for scan in scans.values()] == list("112233")


def test_prepare_with_nested_patient_and_study_columns_uses_patient(study):
    sheet = make_sheet(study_id="1 2 3 4 5 6", patient_uid="1 1 2 2 3 3", label="B M B M B M")
    assert [scan.patient for scan in study.prepare(sheet).values()] == list("112233")


@pytest.mark.parametrize("names", [("lesion_mask", "breast_mask"), ("mask_reader1", "mask_reader2")])
def test_prepare_with_competing_mask_columns_requires_flag(study, names):
    study.write_mask("../x/1.png", (10, 10, 30, 30))
    study.write_mask("../x/2.png", (50, 10, 70, 30))
    sheet = f"image,label,{','.join(names)}\na,benign,x/1.png,x/2.png\n"
    study.assert_prepare_raises("could each be the mask column.*--mask-column", sheet)
    assert study.import_boxes(sheet, columns={"mask": names[0]}) == {"a.png": [(10, 10, 30, 30, "benign")]}


@pytest.mark.parametrize(
    ("header", "size", "expected"),
    [
        ("width,height", "200,160", [(10, 20, 30, 35, "benign")]),
        ("img_w,img_h", "200,80", [(10, 40, 30, 70, "benign")]),
        ("width,height", "40,30", [(20, 40, 60, 70, "benign")]),  # the box's own size
        ("width,height", "12.5,9", [(20, 40, 60, 70, "benign")]),  # millimeters
        ("width,height", ",", [(20, 40, 60, 70, "benign")]),
        ("width,height", "80,100", []),  # rotated
    ],
)
def test_prepare_with_image_size_columns_scales_boxes(study, header, size, expected):
    assert study.import_boxes(f"image,label,{header},xmin,ymin,xmax,ymax\na,benign,{size},20,40,60,70\n") == {
        "a.png": expected
    }


@pytest.mark.parametrize(("cells", "box_columns"), [("10,20,40,60", "2,3,4,5"), ("10 20 40 60", "2")])
def test_prepare_with_headerless_boxes_requires_flag(study, cells, box_columns):
    sheet = f"a.png,{cells},benign\nb.png,{cells},malignant\n"
    study.assert_prepare_raises("columns 2.*--box-column", sheet)
    options = {"columns": {"box": box_columns}, "box_format": "xyxy"}
    expected = {"a.png": [(10, 20, 40, 60, "benign")], "b.png": [(10, 20, 40, 60, "malignant")]}
    assert study.import_boxes(sheet, **options) == expected
    box_sheet = study.write_sheet(f"a.png,{cells}\nb.png,{cells}\n", "boxes.csv")
    labels = "image,label\na,benign\nb,malignant\n"
    with pytest.raises(InputError, match=r"boxes\.csv: can't identify the box columns.*--box-column"):
        study.prepare(labels, boxes=box_sheet, overwrite=True)
    assert study.import_boxes(labels, boxes=box_sheet, overwrite=True, **options) == expected


def rename_images_for_mias(study):
    """Otherwise the severity B would match b.png."""
    for path in list(study.images.iterdir()):
        path.rename(path.with_name(f"mdb_{path.name}"))


def test_prepare_with_mias_sheet_succeeds_with_the_flags_that_errors_name(study):
    rename_images_for_mias(study)
    sheet = study.write_sheet(MIAS_SHEET, "Info.txt")
    study.assert_prepare_raises("empty in 4 of 7 rows.*--label-column SEVERITY,CLASS --map NORM=normal", sheet)
    options = {"mapping": {"NORM": "normal"}, "columns": {"label": "SEVERITY,CLASS"}}
    study.assert_prepare_raises("X, Y, RADIUS.*--box-column", sheet, **options)
    options["columns"]["box"] = "X,Y,RADIUS"
    study.assert_prepare_raises("--y-origin bottom", sheet, **options)
    boxes = study.import_boxes(sheet, y_origin="bottom", **options)
    assert boxes["mdb_a.png"] == [(15, 10, 35, 30, "benign")]
    assert boxes["mdb_d.png"] == [(12, 52, 28, 68, "benign"), (61, 21, 79, 39, "malignant")]
    assert [scan.label for scan in study.dataset.scans].count("normal") == 4
    assert study.import_boxes(sheet, y_origin="top", overwrite=True, **options)["mdb_a.png"] == [
        (15, 50, 35, 70, "benign")
    ]


def test_prepare_with_lesion_rows_and_no_boxes_takes_most_severe_label(study):
    rename_images_for_mias(study)
    labels = study.import_labels(
        study.write_sheet(MIAS_SHEET, "Info.txt"), columns={"label": "SEVERITY", "box": "none"}
    )
    assert (labels["mdb_d.png"], labels["mdb_b.png"]) == ("malignant", None)
    assert '"SEVERITY" is empty in 4 of 7 rows' in study.log_text


def test_prepare_with_id_prefixes_matches_only_unambiguous_ones(study):
    study.write_images("D1_left.png", "D2_right.png")
    sheet = "ID1,label\nD1,benign\nD2,malignant\n"
    assert study.import_labels(sheet) == {"D1_left.png": "benign", "D2_right.png": "malignant"}
    study.write_images("D1_right.png")
    with pytest.raises(InputError, match=r'"ID1" names patients.*--label-per-patient'):
        study.prepare(sheet, overwrite=True)


@pytest.mark.parametrize("category", ["calipers", "Measurement_Mark"])
def test_prepare_with_caliper_category_requires_map(study, category):
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 40]}],
        "categories": [{"id": 1, "name": category}],
    }
    study.write_file("c.json", json.dumps(content))
    sheet = "image,label\na,benign\n"
    study.assert_prepare_raises(f"--map {category}=skip.*--map {category}=unknown", sheet)
    assert study.import_boxes(sheet, mapping={category: "skip"}) == {"a.png": []}
    assert study.import_boxes(sheet, mapping={category: "unknown"}, overwrite=True) == {
        "a.png": [(10, 20, 40, 60, "benign")]
    }

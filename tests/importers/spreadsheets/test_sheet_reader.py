import csv
import re
import zipfile

import openpyxl
import pytest

from mmdet_wsal.utils.errors import InputError

REFERENCE_CSV = "image,patient,label,site\na.png,P1,benign,Köln\nniño.png,P1,malignant,Köln\nc.png,P2,normal,Lyon\n"
LABELS = {"a.png": "benign", "niño.png": "malignant", "c.png": "normal"}


@pytest.fixture
def small_study(study):
    """A study with the three images in LABELS."""
    study.write_images(*LABELS)
    return study


def assert_reference_rows(study, sheet):
    scans = study.prepare(sheet)
    assert {name: scan.label for name, scan in scans.items()} == LABELS
    assert [(scans[name].patient, *scans[name].columns.values()) for name in LABELS] == [
        ("P1", "Köln"),
        ("P1", "Köln"),
        ("P2", "Lyon"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        REFERENCE_CSV.replace(",", ";"),
        REFERENCE_CSV.replace(",", "\t"),
        REFERENCE_CSV.replace(",", ", "),
        REFERENCE_CSV.replace("\n", "\r"),
        REFERENCE_CSV.replace("\n", ",\r\n"),
        "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
        "Breast study, 2024\n\n" + REFERENCE_CSV,
        "Patient,all\nExported,today\n,,,\nScan,,Findings,\n" + REFERENCE_CSV,
        REFERENCE_CSV.replace("\nc", "\n,,,\n\n \nc") + ",,,\n",
        REFERENCE_CSV.replace("\nc", "\nimage,patient,label,site\nc"),
        REFERENCE_CSV.replace("malignant", "Malignant ").replace("benign", "BENIGN."),
        REFERENCE_CSV.replace("malignant", "M").replace("benign", "B").replace("normal", "N"),
        REFERENCE_CSV.replace("image,patient,label,site", "Archivo,Patient ID,Resultado,Centro"),
        REFERENCE_CSV.replace(".png", ""),
        REFERENCE_CSV.replace(".png", ".JPG"),
        REFERENCE_CSV.replace("ñ", "n\u0303"),
        re.sub(r"(\w+\.png)", r"D:\\export\\scans\\\1", REFERENCE_CSV),
    ],
)
def test_prepare_with_csv_variants_reads_same_rows(small_study, text):
    assert_reference_rows(small_study, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_prepare_with_non_utf8_csv_detects_encoding(small_study, encoding):
    assert_reference_rows(small_study, small_study.write_sheet(REFERENCE_CSV, encoding=encoding))


def test_prepare_with_cover_tab_title_and_merged_cells_reads_rows(small_study):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    tab = workbook.create_sheet("Cases")
    for row in [["Breast study"], [], *csv.reader(REFERENCE_CSV.splitlines())]:
        tab.append(row)
    tab.merge_cells("A1:D1")
    tab.merge_cells("B4:B5")
    workbook.save(small_study.folder / "labels.xlsx")
    assert_reference_rows(small_study, small_study.folder / "labels.xlsx")


def test_prepare_with_headerless_sheet_reads_labels(small_study):
    assert small_study.import_labels("".join(f"{name},{label}\n" for name, label in LABELS.items())) == LABELS


def test_prepare_with_numeric_ids_ignores_leading_zeros_and_other_columns(study):
    study.write_images("001.png", "002.png", "010.png")
    sheet = "Row,ID,Lesions,Type\n1,10,1,benign\n2,1.0,2,malignant\n3,2,1,normal\n"
    assert study.import_labels(sheet) == {"010.png": "benign", "001.png": "malignant", "002.png": "normal"}


def test_prepare_with_repeated_file_name_uses_directory_column(study):
    study.write_images("P1/IM1.png", "P2/IM1.png")
    assert study.import_labels("patient,file,label\nP2,IM1,benign\nP1,IM1,normal\n") == {
        "P1/IM1.png": "normal",
        "P2/IM1.png": "benign",
    }


def test_prepare_with_wrong_directory_in_row_matches_no_image(study):
    study.write_images("P1/1.png", "P2/2.png")
    sheet = "image,label\nP1/1.png,benign\nP9/1.png,malignant\nP1/2.png,malignant\n"
    assert study.import_labels(sheet) == {"P1/1.png": "benign"}
    assert "row 3" in study.log_text
    assert "row 4" in study.log_text


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("image,label\na,benign\n", r'row 2: "a" could be a\.jpg, a\.png'),
        ("image,label\nc.png,benign\n\nc.png,normal\n", r'row 4 gives c\.png the label "normal", but .*row 2'),
        ("image,patient\nc.png,1\nc.png,2\n", "the patient"),
        ("image,label\na.png,malignant\nc.png,bening\n", r'row 3: label "bening".*--map bening=benign'),
        ("image,label\na.png,0\nc.png,1\n", "is a code.*--map 0=CLASS"),
        ("image,label\na.png,fibroadenoma\nc.png,fibroadenma\n", "is nearly"),
        ("image,label,class\nc.png,benign,malignant\n", "--label-column"),
        ("image,outcome at 2y\na.png,good\nc.png,bad\n", "--label-column"),
        ("image,label,split\nc.png,benign,tset\n", 'row 2: split "tset"'),
        ("image,label\nz.png,benign\n", "no column names any of the images"),
        ('image,label,note\na.png,benign,"big\nc.png,benign,x\n', "row 2: a quote is never closed"),
        ("image,note,label\na.png,x,benign\nc.png,big, round,benign\na.jpg,x,benign\n", "row 3: it has 4 cells"),
        ("image,label,x,y,w,h\nc.png,benign,#DIV/0!,5,9,9\n", "row 2: box .* is not four numbers"),
        ("image,label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_prepare_with_ambiguous_sheet_raises_with_cause(study, sheet, message):
    study.write_images("a.png", "a.jpg", "c.png")
    with pytest.raises(InputError, match=message):
        study.prepare(sheet)
    assert not study.out.exists()


def test_prepare_with_blank_and_unmatched_rows_reports_them(small_study):
    sheet = "image,label\na.png,\nz.png,benign\nc.png,benign\nc.png,Benign\n"
    assert small_study.import_labels(sheet) == {"a.png": None, "c.png": "benign"}
    assert re.search(r'match no image: .*row 3: "z\.png"', small_study.log_text)
    assert "has no row for them: niño.png" in small_study.log_text


def test_prepare_with_column_flags_overrides_detection(small_study):
    sheet = "f,label,truth,who\na.png,x,0,1\nniño.png,y,1,1\nc.png,z,2,2\n"
    columns = {"image": "f", "label": "Truth", "patient": "who"}
    scans = small_study.prepare(sheet, columns=columns, mapping={"0": "Normal", "1": "malignant", "2": "skip"})
    assert {name: (scan.label, scan.patient) for name, scan in scans.items()} == {
        "a.png": ("normal", "1"),
        "niño.png": ("malignant", "1"),
    }
    with pytest.raises(InputError, match=r'no column "nope".*f, label, truth, who'):
        small_study.prepare(sheet, columns={"label": "nope"})


def test_prepare_with_several_label_columns_prefers_pathology(small_study):
    sheet = "image,Histology,reader,Pathology\na.png,cyst,malignant,benign\nc.png,IDC,benign,malignant\n"
    assert small_study.import_labels(sheet) == {"a.png": "benign", "c.png": "malignant"}


def test_prepare_with_declared_classes_uses_their_spelling_and_order(small_study):
    sheet = "image,diagnosis\na.png,Cyst\nniño.png,carcinoma\nc.png,cyst\n"
    assert small_study.import_labels(sheet, classes=["cyst", "carcinoma"]) == {
        "a.png": "cyst",
        "niño.png": "carcinoma",
        "c.png": "cyst",
    }
    assert small_study.dataset.classes == ("cyst", "carcinoma")


@pytest.mark.parametrize(
    "names", [("P1/left.png", "P1/right.png", "P2/left.png"), ("P1_L.png", "P1_R.png", "P2_L.png")]
)
def test_prepare_with_patient_level_sheet_requires_flag(study, names):
    study.write_images(*names)
    sheet = "patient,label\nP1,malignant\nP2,benign\n"
    with pytest.raises(InputError, match="--label-per-patient"):
        study.prepare(sheet)
    assert list(study.import_labels(sheet, label_per_patient=True).values()) == ["malignant", "malignant", "benign"]


def test_prepare_with_label_per_patient_matches_dicom_id(study):
    study.write_dicom("IM1", study.make_pixels("a"), PatientID="0042")
    study.write_dicom("IM2", study.make_pixels("b"), PatientID="0043")
    assert study.import_labels("MRN,label\n42,benign\n", label_per_patient=True) == {"IM1": "benign"}


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("BBOX", '"[40,30,20,10]"', '"[5,5,50,50]"'),
        ("bbox_xyxy", "40 30 60 40", "5 5 55 55"),
        ("xmin,ymin,xmax,ymax", "40,30,60,40", "5,5,55,55"),
        ("width,height,x,y,w,h", "100,80,40,30,20,10", "100,80,5,5,50,50"),
    ],
)
def test_prepare_with_box_columns_imports_boxes(small_study, header, first, second):
    boxes = small_study.import_boxes(f"image,label,{header}\na.png,benign,{first}\nc.png,benign,{second}\n")
    assert boxes == {"a.png": [(40, 30, 60, 40, "benign")], "c.png": [(5, 5, 55, 55, "benign")]}


def test_prepare_with_unspecified_box_format_infers_it_from_image_size(small_study):
    assert small_study.import_boxes("image,label,bbox\na.png,benign,60 50 90 70\n") == {
        "a.png": [(60, 50, 90, 70, "benign")]
    }


def test_prepare_with_ambiguous_box_format_requires_flag(small_study):
    sheet = 'image,label,bbox\na.png,benign,"[5,5,30,30]"\na.png,malignant,"[40,10,50,50]"\n'
    with pytest.raises(InputError, match="--box-format"):
        small_study.prepare(sheet)
    assert small_study.import_boxes(sheet, box_format="xywh") == {
        "a.png": [(5, 5, 35, 35, "benign"), (40, 10, 90, 60, "malignant")]
    }


def test_prepare_with_mask_columns_imports_boxes(study):
    study.write_images("case1.png")
    study.write_mask("x1.png", (10, 10, 30, 30))
    study.write_mask("x2.png", (40, 10, 60, 30))
    study.write_mask("../drawn/x3.png", (70, 10, 90, 30))
    sheet = (
        "CaseID,Image_filename,Mask_tumor,Mask_other,Classification\n1,case1.png,x1.png,x2.png&drawn/x3.png,benign\n"
    )
    assert [box[0] for box in study.import_boxes(sheet)["case1.png"]] == [10, 40, 70]
    assert "excluded" not in study.log_text


def test_prepare_with_oversized_workbook_raises(small_study):
    path = small_study.folder / "labels.xlsx"
    workbook = openpyxl.Workbook()
    workbook.active["XFD1000000"] = "x"
    workbook.save(path)
    with pytest.raises(InputError, match="spans over"):
        small_study.prepare(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("xl/huge.xml", "")
        archive.getinfo("xl/huge.xml").file_size = 2**30
    with pytest.raises(InputError, match="over the limit"):
        small_study.prepare(path)


@pytest.mark.slow
def test_prepare_with_bus_bra_sheet_reads_all_fields(study, real_data):
    sheet = real_data / "sheets" / "bus-bra.csv"
    for row in list(csv.DictReader(sheet.read_text().splitlines()))[:12]:
        study.write_images(f"Images/{row['ID']}.png", size=(int(row["Width"]), int(row["Height"])))
    scan = study.prepare(sheet)["Images/bus_0001-l.png"]
    assert (scan.label, scan.patient, scan.boxes[0].xyxy) == ("malignant", "1", (91, 24, 194, 103))
    assert scan.columns.keys() == {"Histology", "BIRADS", "Device", "Width", "Height", "Side"}


@pytest.mark.parametrize(
    "sheet",
    [
        "filename, benign, malignant, normal\na.png, 1, 0, 0\nniño.png, 1, 1, 0\nc.png, 0, 0, 1\n",
        "image,is_benign,is_malignant,is_normal,doppler\na,1.0,0.0,0.0,1\nniño,0.0,1.0,0.0,1\nc,0.0,0.0,1.0,0\n",
        "image,benign,malignant,normal\na,1E+00,0,0\nniño,0,1,0\nc,0,0,1\nTotal,11,12,13\n",
        "image;Benign;Malignant;Healthy\na;x;;\nniño;;X;\nc;;;x\n",
    ],
)
def test_prepare_with_one_hot_columns_reads_labels(small_study, sheet):
    assert small_study.import_labels(sheet) == LABELS


def test_prepare_with_custom_one_hot_columns_infers_classes(small_study):
    labels = small_study.import_labels("image,cyst,tumour\na,1,0\nc,0,1\n", flag_classes=["tumour"])
    assert labels == {"a.png": "cyst", "c.png": "tumour"}


@pytest.mark.parametrize(
    ("sheet", "message"),
    [
        ("image,label,final diagnosis\na,benign,benign\nc,benign,malignant\n", 'row 3: "label" is benign, but'),
        ("image,biopsy,surgical pathology\na,benign,malignant\n", "--label-column"),
        ("image,diagnosis,histology\na,benign,fibroadenoma\nc,malignant,fibroadenoma\n", "--label-column"),
        ("image,diagnosis,pathology\na,benign,0\nc,benign,1\nniño,malignant,1\n", "--label-column"),
        ("image,impression,label\na,benign,0\nc,malignant,0\n", "--label-column"),
        ("image,benign,normal\na,1,1\n", '"benign [+] normal". Fix it'),
        ("image,benign,malignant\na,0.3,0.7\nc,1,0\n", "row 2: .*0.3"),
        ("image,benign,malignant\na,1,0\nc,maybe,0\n", 'row 3: label "maybe"'),
        ("left,right,label\na.png,c.png,benign\n", "--image-column left,right"),
        ("image,label,lesion_x,lesion_y,radius\na,benign,20,20,5\n", "--box-column"),
    ],
)
def test_prepare_with_conflicting_columns_raises(small_study, sheet, message):
    small_study.assert_prepare_raises(message, sheet)


def test_prepare_with_diagnosis_and_pathology_conflict_prefers_pathology(small_study):
    assert small_study.import_labels("image,diagnosis,histopathology\na,benign,malignant\n") == {"a.png": "malignant"}
    assert 'row 2: "histopathology" is malignant, but "diagnosis" is benign' in small_study.log_text


def test_prepare_with_two_image_columns_labels_both(small_study):
    sheet = "first,second,label\na.png,c.png,benign\nniño.png,,malignant\n"
    assert small_study.import_labels(sheet, columns={"image": "first,second"}) == LABELS | {"c.png": "benign"}


def make_workbook(study, **tabs):
    workbook = openpyxl.Workbook()
    for title, rows in tabs.items():
        tab = workbook.create_sheet(title)
        for row in rows:
            tab.append(row)
    return workbook, study.folder / "labels.xlsx"


def test_prepare_with_titled_tables_uses_title_as_class_or_split(small_study):
    workbook, path = make_workbook(
        small_study, **{label.title(): [["image", "age"], [name, 50]] for name, label in LABELS.items()}
    )
    workbook.save(path)
    assert small_study.import_labels(path) == LABELS
    sheets = [
        small_study.write_sheet(f"image,label\n{name},benign\n", f"{split}.csv")
        for name, split in (("a", "train"), ("c", "test"))
    ]
    assert [scan.split for scan in small_study.prepare(sheets, overwrite=True).values()] == ["train", "test"]


def test_prepare_with_uncomputed_formula_raises_only_in_used_column(small_study):
    workbook, path = make_workbook(
        small_study, cases=[["image", "label", "age"], ["a", "benign", "=1+1"], ["c", '=LOWER("B")']]
    )
    workbook.save(path)
    small_study.assert_prepare_raises('row 3: "label" is a formula that was never computed', path)
    workbook["cases"]["B3"] = "normal"
    workbook.save(path)
    assert small_study.prepare(path)["a.png"].columns == {}


def test_prepare_with_formatted_last_row_reads_workbook(small_study):
    workbook, path = make_workbook(small_study, cases=csv.reader(REFERENCE_CSV.splitlines()))
    workbook["cases"]["XFD1048576"].number_format = "0.00"
    workbook["cases"].merged_cells.ranges.add(openpyxl.worksheet.cell_range.CellRange("F2:F1048576"))
    workbook.save(path)
    assert_reference_rows(small_study, path)


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("x_center,y_center,width,height", "0.25,0.5,0.3,0.5"),
        ("XMin,XMax,YMin,YMax", "0.1,0.4,0.25,0.75"),
        ("outline", '"[[10,20],[40,25],[30,60],[12,50]]"'),
        ("box", "\"[{'height': 40, 'width': 30, 'x': 10, 'y': 20}]\""),
        ("region", '"[{""x"":10,""y"":25,""width"":30,""height"":50,""original_width"":100,""original_height"":80}]"'),
    ],
)
def test_prepare_with_self_describing_box_cells_needs_no_format(small_study, header, cell):
    assert small_study.import_boxes(f"image,label,{header}\na,benign,{cell}\n") == {
        "a.png": [(10, 20, 40, 60, "benign")]
    }


def test_prepare_with_separate_box_sheet_imports_boxes(small_study):
    boxes = small_study.write_sheet("filename,class,xmin,ymin,xmax,ymax\nniño.png,tumor,10,20,40,60\n", "boxes.csv")
    assert small_study.import_boxes(REFERENCE_CSV, boxes=boxes) == {
        "a.png": [],
        "c.png": [],
        "niño.png": [(10, 20, 40, 60, "malignant")],
    }


def make_indicator_csv(header, *cells):
    rows = (f"{name},{label},{cell}\n" for (name, label), cell in zip(LABELS.items(), cells, strict=True))
    return f"image,label,{header}\n" + "".join(rows)


@pytest.mark.parametrize(
    ("header", "cells", "splits"),
    [
        ("is_train", ("1", "1.0", "0"), ["train", "train", "test"]),
        ("isTest", ("FALSE", "TRUE", "FALSE"), ["train", "test", "train"]),
        ("validation", ("no", "no", "yes"), ["train", "train", "val"]),
        ("is_val,is_test", ("0,0", "1,0", "0,1"), ["train", "val", "test"]),
    ],
)
def test_prepare_with_split_indicator_columns_requires_flag(small_study, header, cells, splits):
    with pytest.raises(InputError, match=f"is true in . of 3 rows.*--split-column {header} .*--split-column none"):
        small_study.prepare(make_indicator_csv(header, *cells))
    scans = small_study.prepare(make_indicator_csv(header, *cells), columns={"split": header})
    assert [scans[name].split for name in LABELS] == splits


@pytest.mark.parametrize("flag", [{"columns": {"split": "none"}}, {"ignore_splits": True}])
def test_prepare_with_split_detection_disabled_stores_indicator_column(small_study, flag):
    assert small_study.prepare(make_indicator_csv("test", "1", "0", "0"), **flag)["a.png"].columns == {"test": "1"}


@pytest.mark.parametrize(
    ("header", "cells", "columns", "message"),
    [
        (
            "is_val,is_test",
            ("0,0", "1,1", "0,1"),
            {"split": "is_val,is_test"},
            "row 3: the image is in both test and val",
        ),
        ("is_train", ("1", "0", "2"), {"split": "is_train"}, 'row 4: split "2" is not'),
        ("train_test", ("1", "0", "0"), {}, 'row 2: split "1" is not'),
    ],
)
def test_prepare_with_invalid_split_indicators_raises(small_study, header, cells, columns, message):
    with pytest.raises(InputError, match=message):
        small_study.prepare(make_indicator_csv(header, *cells), columns=columns)

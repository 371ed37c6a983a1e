import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.formats.annotation_files import parse_json_annotations
from mmdet_wsal.formats.class_maps import ClassMap
from mmdet_wsal.formats.shapes import InvalidBoxError, Shape, compute_rotated_bounds, convert_to_pixel_box
from mmdet_wsal.formats.yolo import parse_yolo
from mmdet_wsal.utils.errors import InputError


def make_coco_json(*boxes, categories=((7, "malignant"), (3, "benign")), size=(100, 80)):
    """`boxes` are (file name, category id, bbox)."""
    names = list(dict.fromkeys(name for name, _, _ in boxes))
    return json.dumps(
        {
            "images": [
                {"id": i, "file_name": name, "width": size[0], "height": size[1]} for i, name in enumerate(names)
            ],
            "annotations": [
                {"image_id": names.index(name), "category_id": category_id, "bbox": box}
                for name, category_id, box in boxes
            ],
            "categories": [{"id": index, "name": name} for index, name in categories],
        }
    )


def make_voc_xml(label, filename="a.png"):
    return (
        f"<annotation><filename>{filename}</filename><size><width>100</width><height>80</height></size><object>"
        f"<name>{label}</name><bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>60</ymax></bndbox>"
        "</object></annotation>"
    )


def make_label_studio_task(*annotations, **value):
    region = {"x": 10, "y": 25, "width": 30, "height": 50, "rectanglelabels": ["Benign"], **value}
    result = [{"id": "r", "original_width": 100, "original_height": 80, "value": region}]
    return {"data": {"image": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": [{"result": result}, *annotations]}


def make_cvat_xml(shape):
    return f'<annotations><image name="a.png" width="100" height="80">{shape}</image></annotations>'


ANNOTATION_FILES = {
    "coco.json": make_coco_json(
        ("a.png", 3, [10, 20, 30, 40]), categories=((0, "lesions"), (7, "malignant"), (3, "benign"))
    ),
    "text-numbers.json": "\ufeff" + make_coco_json(("images\\a.jpg", "3", ["10", "20", "30", "40"])),
    "Annotations/a.xml": make_voc_xml("benign", "stale.jpg"),
    "other-name.xml": make_voc_xml("benign"),
    "labels/a.txt": "1 0.25 0.5 0.3 0.5\r\n\r\n",
    "polygons/a.txt": "1 0.1 0.25 0.4 0.3 0.2 0.75\n",
    "cvat.xml": make_cvat_xml(
        '<box label="benign" xtl="10" ytl="20" xbr="40" ybr="60"/><points label="benign" points="1,2"/>'
    ),
    "rotated.xml": make_cvat_xml('<box label="benign" xtl="5" ytl="25" xbr="45" ybr="55" rotation="90"/>'),
    "ellipse.xml": make_cvat_xml('<ellipse label="benign" cx="25" cy="40" rx="15" ry="20"/>'),
    "studio.json": json.dumps([make_label_studio_task({"was_cancelled": True, "result": [], "updated_at": "2030"})]),
    "studio-rotated.json": json.dumps([make_label_studio_task(x=40, y=25, width=40, height=37.5, rotation=90)]),
    "studio-min.json": json.dumps(
        [
            {
                "image": "/data/local-files/?d=study/a.png",
                "annotation_id": 1,
                "label": [make_label_studio_task()["annotations"][0]["result"][0]["value"]],
            }
        ]
    ),
    "labelme.json": json.dumps(
        {"imagePath": "..\\a.png", "shapes": [{"label": "benign", "points": [[40, 60], [10, 20]]}]}
    ),
}


@pytest.mark.parametrize("name", ANNOTATION_FILES)
def test_prepare_with_each_format_imports_the_same_box(study, name):
    study.write_images("a.png", "b.png")
    study.make_path(name).write_text(ANNOTATION_FILES[name], encoding="utf-8")
    study.make_path("data.yaml").write_text("names:\n  0: malignant\n  1: benign\n")
    expected = {"a.png": [(10, 20, 40, 60, "benign")], "b.png": []}
    assert study.import_boxes() == expected
    assert study.import_boxes(boxes=study.make_path(name), overwrite=True) == expected
    assert study.dataset.classes == ("benign", "malignant")
    assert [supervision.state for supervision in supervise(study.dataset).values()] == ["strong", "unlabelled"]


@given(st.integers(0, 600), st.integers(0, 400), st.integers(3, 200), st.integers(3, 200))
def test_convert_to_pixel_box_from_normalized_formats_round_trips(x, y, width, height):
    size = (801, 607)
    box = (x, y, x + width, y + height)
    line = f"0 {(x + width / 2) / 801} {(y + height / 2) / 607} {width / 801} {height / 607}"
    assert convert_to_pixel_box(parse_yolo(line, "a.txt", ClassMap()).shapes[0], size) == box
    _, [item] = parse_json_annotations(
        [make_label_studio_task(x=x / 8.01, y=y / 6.07, width=width / 8.01, height=height / 6.07)]
    )
    assert convert_to_pixel_box(item.shapes[0], size) == box


@given(st.floats(-360, 360), st.floats(1, 99), st.floats(1, 99))
def test_compute_rotated_bounds_for_any_angle_matches_closed_form(degrees, width, height):
    x1, y1, x2, y2 = compute_rotated_bounds((0, 0, width, height), degrees, (3, 4))
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    assert (x2 - x1, y2 - y1) == pytest.approx((width * cos + height * sin, width * sin + height * cos))


@given(st.tuples(*[st.floats(-50, 150) | st.just(math.nan)] * 4))
def test_convert_to_pixel_box_for_any_box_clips_or_raises(box):
    try:
        x1, y1, x2, y2 = convert_to_pixel_box(Shape(box), (100, 80))
    except InvalidBoxError:
        assert not (2 < box[0] < box[2] - 1 < 99 and 2 < box[1] < box[3] - 1 < 79)
    else:
        assert 0 <= x1 < x2 <= 100
        assert 0 <= y1 < y2 <= 80


@pytest.mark.parametrize(
    ("box", "cause"),
    [
        ([200, 10, 20, 20], "outside the 100×80 image"),
        ([80, 10, 60, 20], "outside the 100×80 image"),
        ([10, 10, 0, 20], "no width"),
        ([0.1, 0.2, 0.3, 0.4], "0–1 units"),
        ([1, 2, 3], "not four numbers"),
    ],
)
def test_prepare_with_invalid_box_warns_and_keeps_image_weak(study, box, cause):
    study.write_images("benign/a.png", "benign/b.png")
    study.make_path("c.json").write_text(
        make_coco_json(("a.png", 3, [-2, 50, 30, 33]), ("b.png", 3, box), ("b.png", 3, [5, 5, 9, 9]))
    )
    assert study.import_boxes() == {"benign/a.png": [(0, 50, 28, 80, "benign")], "benign/b.png": []}
    [line] = [line for line in study.log_text.splitlines() if "benign/b.png" in line]
    assert cause in line


def test_prepare_with_mismatched_image_size_drops_boxes(study):
    study.write_images("a.png")
    study.make_path("c.json").write_text(make_coco_json(("a.png", 3, [5, 5, 20, 20]), size=(80, 100)))
    assert study.import_boxes() == {"a.png": []}
    assert "annotation is for 80×100" in study.log_text


def test_prepare_with_box_class_conflict_warns(study):
    study.write_images("benign/a.png")
    study.make_path("c.json").write_text(make_coco_json(("a.png", 7, [5, 5, 20, 20])))
    assert study.import_labels() == {"benign/a.png": "benign"}
    assert "benign/a.png: the most severe box is malignant" in study.log_text


def test_prepare_with_single_box_class_uses_image_labels(study):
    study.write_images("benign/a.png", "malignant/b.png")
    study.make_path("c.json").write_text(
        make_coco_json(*((n, 1, [5, 5, 20, 20]) for n in ("a.png", "b.png")), categories=[(1, "Knoten")])
    )
    assert [boxes[0][4] for boxes in study.import_boxes().values()] == ["benign", "malignant"]


def test_prepare_with_unnamed_yolo_classes_requires_map(study):
    study.write_images("a.png")
    study.make_path("a.txt").write_text("0 .2 .2 .2 .2\n1 .7 .7 .2 .2\n")
    for classes in ((), ("benign", "malignant")):
        with pytest.raises(InputError, match="--map"):
            study.prepare(classes=classes)
    assert [box[4] for box in study.import_boxes(mapping={"0": "malignant", "1": "benign"})["a.png"]] == [
        "malignant",
        "benign",
    ]


def test_prepare_with_stanford_dogs_layout_imports_selected_classes(study):
    for directory in ("n02088466-bloodhound", "n02088094-Afghan_hound", "n02085620-Chihuahua"):
        for index in range(10):
            stem = f"{directory[:9]}_{index}"
            study.write_images(f"Images/{directory}/{stem}.jpg")
            study.make_path(f"Annotation/{directory}/{stem}").write_text(make_voc_xml(directory[10:], "%s"))
    assert len(study.prepare(flag_classes=["Chihuahua"])) == 30
    assert study.dataset.classes == ("Afghan_hound", "bloodhound", "Chihuahua")

    boxes = study.images / "Annotation"
    study.images = study.images / "Images"
    for classes in (("bloodhound", "Afghan_hound"), ("n02088466-bloodhound", "afghan hound")):
        scans = study.prepare(boxes=boxes, classes=classes, keep_boxes=4, overwrite=True).values()
        assert (len(scans), study.dataset.classes) == (20, classes)
        assert sorted(scan.boxes[0].label for scan in scans if scan.split == "train" and scan.boxes) == sorted(
            classes * 2
        )
        assert {(scan.label, scan.split) for scan in scans} == {
            (label, split) for label in classes for split in ("train", "val", "test")
        }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", make_coco_json(("a.png", 3, [5, 5, 20, 20]))[:-9], "c.json: .*line 1"),
        ("c.json", make_coco_json(("a.png", 9, [5, 5, 20, 20])), "category_id 9"),
        ("c.json", make_coco_json(("z.png", 3, [5, 5, 20, 20])), r"no boxes for the images.*z\.png"),
        ("c.json", '{"images": []}', "annotations"),
        ("c.json", "[" * 100_000, r"c\.json"),
        ("c.json", '{"a": 1}', "COCO, VOC"),
        ("c.xml", '<!DOCTYPE a [<!ENTITY x "xx"><!ENTITY y "&x;&x;">]><annotation>&y;</annotation>', "entities"),
        ("c.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("a.txt", "0 .5 .5 .2 .2\noops\n", "line 2"),
    ],
    ids=range(9),
)
def test_prepare_with_malformed_annotation_file_raises(study, name, text, message):
    study.write_images("a.png")
    study.make_path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        study.prepare(boxes=study.make_path(name))
    assert study.import_boxes(ignore=[name]) == {"a.png": []}


@pytest.mark.parametrize(
    ("directory", "image_count", "class_count", "classes"),
    [
        ("yolo", 7, 4, ("closed_door", "opened_door", "bus", "number")),
        ("roboflow-coco", 30, 2, ("rbc", "wbc")),
        ("cvat/for_images/export_project", 6, 1, ()),
        ("cvat/for_images/export_task", 2, 1, ()),
    ],
)
@pytest.mark.slow
def test_prepare_with_real_exports_imports_boxes(study, real_data, directory, image_count, class_count, classes):
    study.images = real_data / "annotations" / directory
    assert sum(map(bool, study.import_boxes(classes=classes).values())) == image_count
    assert len(study.dataset.classes) == class_count


@pytest.mark.parametrize(
    ("name", "boxed_image_count"), [("data.json", 2), ("data_obb.json", 3), ("data_polygons.json", 1)]
)
@pytest.mark.slow
def test_prepare_with_real_label_studio_exports_imports_boxes(study, real_data, name, boxed_image_count):
    study.write_images("image1.png", "image2.png", "image3.png", size=(597, 768))
    flag_classes = ["parasites"] if name == "data.json" else []
    boxes = study.import_boxes(boxes=real_data / "annotations" / "label-studio" / name, flag_classes=flag_classes)
    assert sum(map(bool, boxes.values())) == boxed_image_count, study.log_text

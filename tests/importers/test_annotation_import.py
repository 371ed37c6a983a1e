"""Import of labeling tools' exports, and of the directory layouts of public datasets."""

import base64
import csv
import gzip
import io
import json
from itertools import groupby

import nibabel
import nrrd
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

BOX_A = (10, 20, 40, 60)
BOX_B = (50, 10, 90, 30)
EXPECTED_BOXES = {"a.png": [(*BOX_A, "benign")], "b.png": [(*BOX_B, "malignant")]}
ITEMS = [("a", BOX_A, "benign"), ("b", BOX_B, "malignant")]


@pytest.fixture
def pair_study(study):
    study.write_images(*EXPECTED_BOXES)
    return study


def make_mask(box, value=1):
    pixels = np.zeros((80, 100), dtype=np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = value
    return pixels


def convert_to_xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def make_polygon(box):
    return [box[0], box[1], box[2], box[1], box[2], box[3], box[0], box[3]]


def format_yolo_box(box):
    x, y, width, height = convert_to_xywh(box)
    return f"{(x + width / 2) / 100} {(y + height / 2) / 80} {width / 100} {height / 80}"


def format_normalized(values):
    return " ".join(str(value / (100, 80)[index % 2]) for index, value in enumerate(values))


def make_coco(make_geometry, name_template="{}.png", items=ITEMS):
    return {
        "images": [{"id": name, "file_name": name_template.format(name)} for name, _, _ in items],
        "annotations": [{"image_id": name, "category_id": label, **make_geometry(box)} for name, box, label in items],
        "categories": [{"id": label, "name": label} for label in ("benign", "malignant")],
    }


def encode_compressed_rle(box):
    return {"size": [80, 100], "counts": rle.encode(np.asfortranarray(make_mask(box)))["counts"].decode()}


def encode_uncompressed_rle(box):
    return {"size": [80, 100], "counts": [len(list(run)) for _, run in groupby(make_mask(box).T.ravel())]}


def transpose_box(box):
    x, y, width, height = convert_to_xywh(box)
    return [x + (width - height) / 2, y + (height - width) / 2, height, width]


@pytest.mark.parametrize(
    "make_geometry",
    [
        lambda box: {"segmentation": encode_uncompressed_rle(box)},
        lambda box: {"segmentation": encode_compressed_rle(box), "bbox": []},
        lambda box: {"segmentation": encode_compressed_rle(box), "iscrowd": 1, "attributes": {"occluded": False}},
        lambda box: {"segmentation": [make_polygon(box)], "bbox": [0, 0, 0, 0]},
        lambda box: {"segmentation": make_polygon(box), "bbox": list(box)},
        lambda box: {"bbox": list(box), "area": convert_to_xywh(box)[2] * convert_to_xywh(box)[3]},
        lambda box: {"bbox": transpose_box(box), "segmentation": [], "attributes": {"rotation": 90.0}},
    ],
)
def test_prepare_coco_geometry_variants_yield_same_boxes(pair_study, make_geometry):
    pair_study.write_file("c.json", make_coco(make_geometry))
    assert pair_study.import_boxes() == EXPECTED_BOXES


def test_prepare_coco_crowd_is_skipped(pair_study):
    pair_study.write_file("c.json", make_coco(lambda box: {"bbox": convert_to_xywh(box), "iscrowd": int(box == BOX_B)}))
    assert pair_study.import_boxes() == EXPECTED_BOXES | {"b.png": []}
    assert "b.png: crowd" in pair_study.log_text


@pytest.mark.parametrize(
    "name_template",
    ["..\\upload\\4\\5e0c9bf1-{}.png", "images/12345678-{}.png", "5e0c9bf1__{}.png", "{}_png.rf.0dfdf93f7a.jpg"],
)
def test_prepare_tool_added_name_affixes_are_ignored(pair_study, name_template):
    pair_study.write_file("c.json", make_coco(lambda box: {"bbox": convert_to_xywh(box)}, name_template))
    assert pair_study.import_boxes() == EXPECTED_BOXES


def test_prepare_date_prefix_is_not_stripped(study):
    study.write_images("benign/1.png", "benign/2.png")
    study.write_file(
        "c.json", make_coco(lambda box: {"bbox": convert_to_xywh(box)}, items=[("20240131-1", BOX_A, "benign")])
    )
    study.assert_prepare_raises("don't match exactly one image")


@pytest.mark.parametrize(
    ("format_line", "yaml"),
    [
        (lambda box: f"{format_yolo_box(box)} {format_normalized(make_polygon(box))}", "kpt_shape: [4, 2]"),
        (lambda box: f"{format_yolo_box(box)} {format_normalized(make_polygon(box))}", ""),
        (lambda box: f"{format_yolo_box(box)} {format_normalized(box[:2])} 2 0 0 0", ""),
        (lambda box: f"{format_yolo_box(box)} 0.87", ""),
        (lambda box: f"{format_yolo_box(box)} 0.87 12", ""),
        (lambda box: format_normalized(make_polygon(box)), ""),
        (lambda box: f"{format_normalized(make_polygon(box))} 0.99", ""),
    ],
)
def test_prepare_yolo_line_variants_yield_same_boxes(pair_study, format_line, yaml):
    pair_study.write_file("data.yaml", f"{yaml}\nnames: [benign, malignant]\n")
    for class_id, (name, box, _) in enumerate(ITEMS):
        pair_study.write_file(f"labels/0a1b2c3d-{name}.txt", f"{class_id} {format_line(box)}\n")
    assert pair_study.import_boxes() == EXPECTED_BOXES


def write_labelme(study, name, box, label, image_path, embedded_image=None):
    data = embedded_image and base64.b64encode(study.make_path(embedded_image).read_bytes()).decode()
    shape = {"label": label, "points": [box[:2], box[2:]], "shape_type": "rectangle"}
    return study.write_file(f"{name}.json", {"shapes": [shape], "imagePath": image_path, "imageData": data})


@pytest.mark.parametrize("embedded", [False, True])
def test_prepare_renamed_labelme_pairs_match_by_file_name(pair_study, embedded):
    for (name, box, label), stale_name in zip(ITEMS, ("z.png", "a.png"), strict=True):
        write_labelme(pair_study, name, box, label, stale_name, embedded and f"{name}.png")
    assert pair_study.import_boxes() == EXPECTED_BOXES


def test_prepare_labelme_embedded_image_mismatch_raises(pair_study):
    for (name, box, label), other in zip(ITEMS, ("b.png", "a.png"), strict=True):
        write_labelme(pair_study, name, box, label, f"{name}.png", other)
    pair_study.assert_prepare_raises("embeds a different image")


def test_prepare_non_utf8_annotation_file_requires_encoding(pair_study):
    for (name, box, _), label in zip(ITEMS, ("良性", "恶性"), strict=True):
        path = write_labelme(pair_study, name, box, label, f"{name}.png")
        path.write_bytes(json.dumps(json.loads(path.read_text()), ensure_ascii=False).encode("gbk"))
    pair_study.assert_prepare_raises(r"a\.json isn't UTF-8.*--encoding")
    assert pair_study.import_boxes(encoding="gbk") == EXPECTED_BOXES


def test_prepare_label_studio_brush_yields_boxes(pair_study):
    def encode_brush(box):
        values = np.repeat(make_mask(box, 255), 4).tolist()
        fields = [(len(values), 32), (7, 5), (2, 4), (3, 4), (7, 4), (15, 4), (0, 1), (0, 2), (1, 3), (0, 8), (0, 8)]
        for value, run in groupby(values[2:]):
            fields += [(1, 1), (3, 2), (len(list(run)) - 1, 16), (value, 8)]
        return np.packbits([int(bit) for value, size in fields for bit in f"{value:0{size}b}"]).tolist()

    def make_task(name, box, label):
        result = {
            "original_width": 100,
            "original_height": 80,
            "value": {"rle": encode_brush(box), "brushlabels": [label]},
        }
        return {"data": {"image": f"/data/upload/{name}.png"}, "annotations": [{"result": [result]}]}

    tasks = [make_task(*item) for item in ITEMS]
    assert pair_study.import_boxes(boxes=pair_study.write_file("e.json", tasks)) == EXPECTED_BOXES
    pair_study.out.unlink()
    del tasks[0]["annotations"][0]["result"][0]["value"]["rle"][40:]
    pair_study.assert_prepare_raises("run lengths end before", boxes=pair_study.write_file("e.json", tasks))


def generate_via_regions():
    yield "a.png", {"name": "ellipse", "cx": 25, "cy": 40, "rx": 15, "ry": 20}, {"type": "benign"}
    polygon = {"name": "polygon", "all_points_x": make_polygon(BOX_B)[::2], "all_points_y": make_polygon(BOX_B)[1::2]}
    yield "b.png", polygon, {"type": {"malignant": True}}


def format_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def test_prepare_via_json_and_csv_yield_same_boxes(pair_study):
    files = {
        f"{name}99": {"filename": name, "regions": [{"shape_attributes": shape, "region_attributes": attributes}]}
        for name, shape, attributes in generate_via_regions()
    }
    for content in (files, {"_via_settings": {}, "_via_img_metadata": files}):
        assert (
            pair_study.import_boxes(boxes=pair_study.write_file("via.json", content), overwrite=True) == EXPECTED_BOXES
        )
    pair_study.make_path("via.json").unlink()
    header = ["#filename", "file_attributes", "region_count", "region_shape_attributes", "region_attributes"]
    sheet = format_csv(
        [
            header,
            *(
                [name, "{}", 1, json.dumps(shape), json.dumps(attributes)]
                for name, shape, attributes in generate_via_regions()
            ),
        ]
    )
    assert pair_study.import_boxes(sheet, overwrite=True) == EXPECTED_BOXES
    assert pair_study.import_boxes(boxes=pair_study.write_sheet(sheet), overwrite=True) == EXPECTED_BOXES


def test_prepare_coco_without_categories_uses_image_labels(pair_study):
    content = make_coco(lambda box: {"bbox": convert_to_xywh(box)}) | {"categories": []}
    assert (
        pair_study.import_boxes("image,label\na,benign\nb,malignant\n", boxes=pair_study.write_file("c.json", content))
        == EXPECTED_BOXES
    )


def test_prepare_class_in_attribute_overrides_generic_label(pair_study):
    images = (
        f'<image name="{name}.png"><box label="mass" xtl="{box[0]}" ytl="{box[1]}" xbr="{box[2]}" ybr="{box[3]}">'
        f'<attribute name="pathology">{label}</attribute></box></image>'
        for name, box, label in ITEMS
    )
    pair_study.write_file("annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    assert pair_study.import_boxes() == EXPECTED_BOXES


def test_prepare_rotated_voc_box_yields_bounding_box(pair_study):
    for name, box, label in ITEMS:
        x, y, width, height = convert_to_xywh(box)
        sides = f"<cx>{x + width / 2}</cx><cy>{y + height / 2}</cy><w>{height}</w><h>{width}</h><angle>1.570796</angle>"
        pair_study.write_file(
            f"{name}.xml", f"<annotation><object><name>{label}</name><robndbox>{sides}</robndbox></object></annotation>"
        )
    assert pair_study.import_boxes() == EXPECTED_BOXES


def test_prepare_mask_arrays_yield_boxes(study):
    study.write_images(*(f"benign/{name}.png" for name in "abcde"))
    volume = make_mask(BOX_A).T[..., None]
    nibabel.save(nibabel.Nifti1Image(volume, np.diag([-1, -1, 1, 1])), study.make_path("benign/a.nii.gz"))
    nibabel.save(nibabel.Nifti1Image(volume.astype(np.float32), np.eye(4)), study.make_path("labelsTr/b_seg.nii"))
    nrrd.write(str(study.make_path("benign/c.seg.nrrd")), volume)
    cropped = {"Segmentation_ReferenceImageExtentOffset": "5 15 0", "Segment0_Name": "Tumor"}
    nrrd.write(str(study.make_path("benign/d-label.nrrd")), volume[5:55, 15:65], cropped)
    np.save(study.make_path("masks/e.npy"), make_mask(BOX_A).astype(bool))
    assert list(study.import_boxes(mask_orientation="itk").values()) == [[(*BOX_A, "benign")]] * 5


def test_prepare_flipped_nifti_mask_raises_until_orientation_is_given(study):
    box = (10, 5, 40, 30)
    pixels = np.where(make_mask(box), 10, study.make_pixels("a") // 4 + 150).astype(np.uint8)
    Image.fromarray(pixels).save(study.make_path("benign/a.png"))
    nibabel.save(nibabel.Nifti1Image(make_mask(box)[::-1].T[..., None], np.eye(4)), study.make_path("masks/a.nii.gz"))
    study.assert_prepare_raises("1 as flipped.*--mask-orientation")
    assert study.import_boxes(mask_orientation="itk") == {"benign/a.png": [(10, 50, 40, 75, "benign")]}
    assert study.import_boxes(mask_orientation="flipped", overwrite=True) == {"benign/a.png": [(*box, "benign")]}


def test_prepare_slicer_layered_segments_yield_named_classes(study):
    study.write_images("a.png")
    header = {"kinds": ["list", "domain", "domain", "domain"]}
    for layer, name in enumerate(("benign", "malignant")):
        header |= {f"Segment{layer}_Name": name, f"Segment{layer}_Layer": layer, f"Segment{layer}_LabelValue": 1}
    nrrd.write(
        str(study.make_path("a.seg.nrrd")), np.stack([make_mask(BOX_A).T, make_mask(BOX_B).T])[..., None], header
    )
    assert study.import_boxes() == {"a.png": [(*BOX_A, "benign"), (*BOX_B, "malignant")]}


def test_prepare_oversized_mask_arrays_raises(pair_study):
    head = "NRRD0004\ntype: uchar\ndimension: 2\nsizes: {}\nencoding: gzip\n\n"
    pair_study.make_path("a.nrrd").write_bytes(head.format("90000 90000").encode())
    pair_study.make_path("b.nrrd").write_bytes(head.format("100 80").encode() + gzip.compress(bytes(10**6)))
    pair_study.assert_prepare_raises("over the limit.*more than its header says")


@pytest.mark.parametrize(
    ("class_map_name", "text", "colors"),
    [
        ("labelmap.txt", "background:0,0,0::\nbenign:250,50,83::\nmalignant:200,9,9::\n", [(250, 50, 83), (200, 9, 9)]),
        ("class_names.txt", "_background_\nbenign\nmalignant", [(128, 0, 0), (0, 128, 0)]),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, benign\n2, malignant", [(1,) * 3, (2,) * 3]),
        ("dataset.json", '{"labels": {"background": 0, "benign": 2, "malignant": 1}}', [(2,) * 3, (1,) * 3]),
    ],
)
def test_prepare_class_map_file_names_mask_colors(pair_study, class_map_name, text, colors):
    pair_study.write_file(class_map_name, text)
    for (name, box, _), color in zip(ITEMS, colors, strict=True):
        pair_study.write_mask(f"SegmentationClass/{name}.png", box, mode="RGB", fill=color)
        pair_study.write_mask(f"SegmentationObject/{name}.png", box, mode="RGB", fill=(0, 0, 128))
    assert pair_study.import_boxes() == EXPECTED_BOXES


def test_prepare_voc_void_border_is_ignored(study):
    study.write_images("benign/a.png")
    study.write_mask("benign/a_mask.png", (5, 15, 45, 65, (224, 224, 192)), (*BOX_A, (128, 0, 0)), mode="RGB")
    assert study.import_boxes() == {"benign/a.png": [(*BOX_A, "benign")]}


def test_prepare_mask_with_same_aspect_ratio_is_rescaled(study):
    study.write_images("benign/a.png")
    Image.fromarray(make_mask(BOX_A, 200)).resize((150, 120), Image.Resampling.BICUBIC).save(
        study.make_path("masks/a.png")
    )
    assert study.import_boxes()["benign/a.png"][0][:4] == pytest.approx(BOX_A, abs=1)


def test_prepare_mask_directory_name_sets_class(pair_study):
    for name, box, label in ITEMS:
        pair_study.write_mask(f"masks/{label}/{name}.png", box)
    assert pair_study.import_boxes() == EXPECTED_BOXES


def test_prepare_single_class_directory_uses_matching_masks_only(study):
    study.write_images("images/benign/1.png", "images/benign/2.png")
    for name, box in (("benign/1", BOX_A), ("malignant/1", BOX_B), ("malignant/2", BOX_B)):
        study.write_mask(f"masks/{name}.png", box)
    assert study.import_boxes()["images/benign/1.png"] == [(*BOX_A, "benign")]
    study.out.unlink()
    masks = study.images / "masks"
    study.images = study.images / "images" / "benign"
    for boxes_path in (masks, None):
        assert list(study.import_boxes(boxes=boxes_path, overwrite=True).values()) == [[(*BOX_A, "benign")], []]


@pytest.mark.parametrize(
    "split_lists",
    [
        {"ImageSets/Main/train.txt": "1\n2\n", "ImageSets/Main/val.txt": "3\n", "ImageSets/Main/test.txt": "4\n"}
        | {"ImageSets/Main/trainval.txt": "1\n2\n3\n", "ImageSets/Main/benign_val.txt": "1 -1\n"},
        {"train.txt": "./images/1.png\r\n./images/2.png", "valid.txt": "data/3.png 0\n", "test_list.txt": "4.png"},
        {
            f"instances_{split}2024.json": make_coco(
                lambda box: {"bbox": convert_to_xywh(box)}, items=[(name, BOX_A, "benign") for name in names]
            )
            for split, names in (("train", "12"), ("val", "3"), ("test", "4"))
        },
    ],
)
def test_prepare_split_lists_assign_splits(study, split_lists):
    study.write_images(*(f"benign/{number}.png" for number in "1234"))
    for name, content in split_lists.items():
        study.write_file(name, content)
    assert [scan.split for scan in study.prepare().values()] == ["train", "train", "val", "test"]


def test_prepare_single_split_list_is_ignored(study):
    study.write_images(*(f"benign/{number}.png" for number in range(10)))
    study.write_file("train.txt", "\n".join(map(str, range(10))))
    assert {scan.split for scan in study.prepare().values()} == {"train", "val", "test"}
    study.out.unlink()
    study.write_file("val.txt", "3")
    study.assert_prepare_raises(r"benign/3\.png is in both train\.txt \(train\) and val\.txt.*--ignore-splits")
    assert len(study.prepare(ignore_splits=True)) == 10


def test_prepare_two_annotation_files_raises_only_if_boxes_differ(pair_study):
    pair_study.write_file("c.json", make_coco(lambda box: {"bbox": convert_to_xywh(box)}))
    pair_study.write_file("labels/a.txt", f"0 {format_yolo_box(BOX_B)}")
    pair_study.assert_prepare_raises(r"c\.json and .*a\.txt have different boxes for a\.png.*--boxes")
    assert pair_study.import_boxes(boxes=pair_study.make_path("c.json")) == EXPECTED_BOXES
    pair_study.write_file("labels/a.txt", f"0 {format_yolo_box(BOX_A)}")
    assert pair_study.import_boxes(overwrite=True) == EXPECTED_BOXES


def test_prepare_duplicate_mask_files_yield_one_box(study):
    for number in range(5):
        study.write_images(f"benign/{number}.png")
        study.write_mask(f"annotations/{number}.png", BOX_A, mode="RGB", fill=(64, 0, 0))
        study.write_mask(f"annotations/{number}_binary.png", BOX_A)
    assert list(study.import_boxes().values()) == [[(*BOX_A, "benign")]] * 5


def test_prepare_sheet_boxes_apply_where_boxes_flag_has_none(pair_study):
    boxes_path = pair_study.write_file("c.json", make_coco(lambda box: {"bbox": convert_to_xywh(box)}, items=ITEMS[:1]))
    sheet = f"image,label,bbox_xyxy\na,benign,1 1 9 9\nb,malignant,{' '.join(map(str, BOX_B))}\n"
    assert pair_study.import_boxes(sheet, boxes=boxes_path) == EXPECTED_BOXES
    assert not any(pair_study.import_boxes(sheet, boxes=[], overwrite=True).values())

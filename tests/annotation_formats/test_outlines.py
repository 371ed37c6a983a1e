import base64
import io
import math
from itertools import groupby

import numpy as np
import pytest
from defusedxml.ElementTree import fromstring
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from mmdet_wsal.formats.annotation_files import parse_json_annotations, parse_xml_annotations
from mmdet_wsal.formats.class_maps import ClassMap
from mmdet_wsal.formats.shapes import compute_polygon_area, convert_to_pixel_box, convert_to_pixel_outline
from mmdet_wsal.formats.spreadsheets.box_cells import parse_box_cells
from mmdet_wsal.formats.yolo import parse_yolo

SIZE = (100, 80)
TRIANGLE = ((10, 20), (40, 20), (25, 60))
FLAT = [10, 20, 40, 20, 25, 60]
STRING_POINTS = [[str(x), str(y)] for x, y in TRIANGLE]


def parse_json(content):
    return parse_json_annotations(content)[1][0].shapes[0]


def parse_xml(text):
    return parse_xml_annotations(fromstring(text), "a.xml")[1][0].shapes[0]


def parse_coco(segmentation, bbox=(10, 20, 30, 40)):
    annotation = {"image_id": 1, "category_id": 1, "bbox": bbox, "segmentation": segmentation}
    return parse_json({"images": [{"id": 1, "file_name": "a.png"}], "annotations": [annotation]})


def parse_labelme(shape_type, points, **fields):
    shape = {"label": "x", "shape_type": shape_type, "points": points, **fields}
    return parse_json({"imagePath": "a.png", "imageWidth": "100", "imageHeight": "80", "shapes": [shape]})


def parse_via(**fields):
    return parse_json({"a": {"filename": "a.png", "regions": [{"shape_attributes": fields}]}})


def parse_label_studio(**value):
    result = {"original_width": "100", "original_height": "80", "value": value}
    return parse_json({"data": {}, "annotations": [{"result": [result]}]})


def parse_cvat(shape):
    return parse_xml(f'<annotations><image name="a.png">{shape}</image></annotations>')


def parse_voc(polygon):
    return parse_xml(f"<annotation><object><polygon>{polygon}</polygon></object></annotation>")


TRIANGLE_PARSERS = {
    "coco": lambda: parse_coco([[11, 21, 12, 21, 12, 22], FLAT]),
    "coco-points": lambda: parse_coco(STRING_POINTS),
    "coco-closed": lambda: parse_coco([[*FLAT, 10, 20]], bbox=[]),
    "labelme": lambda: parse_labelme("polygon", STRING_POINTS),
    "via": lambda: parse_via(all_points_x=["10", "40", "25"], all_points_y=["20", "20", "60"]),
    "label-studio": lambda: parse_label_studio(points=[["10", "25"], [40, 25], [25, 75]]),
    "cvat": lambda: parse_cvat('<polygon points="10,20;40,20;25,60"/>'),
    "voc": lambda: parse_voc("".join(f"<x{n}>{x}</x{n}><y{n}>{y}</y{n}>" for n, (x, y) in enumerate(TRIANGLE))),
    "yolo": lambda: parse_yolo("0 .1 .25 .4 .25 .25 .75", "a.txt", ClassMap()).shapes[0],
    "sheet": lambda: parse_box_cells({"outline": "[[10,20],[40,20],[25,60]]"}, None, "")[0][0],
}
ELLIPSE_PARSERS = {
    "via": lambda: parse_via(cx="25", cy="40", rx="20", ry="15", theta=str(math.pi / 2)),
    "label-studio": lambda: parse_label_studio(x="25", y="50", radiusX="15", radiusY="25"),
    "cvat": lambda: parse_cvat('<ellipse cx="25" cy="40" rx="20" ry="15" rotation="90"/>'),
}
RECTANGLE_PARSERS = {
    "coco": lambda: parse_coco([[10, 20, 40, 20, 40, 60, 10, 60]]),
    "labelme": lambda: parse_labelme("rectangle", [["10", "20"], ["40,0", "60"]]),
    "via": lambda: parse_via(x="10", y="20", width="30", height="40"),
    "label-studio": lambda: parse_label_studio(x="10", y="25", width="30", height="50", rotation="0"),
    "yolo-obb": lambda: parse_yolo("0 .1 .5 .25 .25 .4 .5 .25 .75", "a.txt", ClassMap()).shapes[0],
}


@pytest.mark.parametrize("name", TRIANGLE_PARSERS)
def test_parser_with_polygon_keeps_its_vertices(name):
    shape = TRIANGLE_PARSERS[name]()
    assert convert_to_pixel_box(shape, SIZE) == (10, 20, 40, 60)
    assert convert_to_pixel_outline(shape, SIZE) == TRIANGLE


@pytest.mark.parametrize("name", ELLIPSE_PARSERS)
def test_parser_with_ellipse_returns_outline_of_same_area(name):
    shape = ELLIPSE_PARSERS[name]()
    outline = convert_to_pixel_outline(shape, SIZE)
    xs, ys = zip(*outline, strict=True)
    assert (min(xs), min(ys), max(xs), max(ys)) == convert_to_pixel_box(shape, SIZE) == (10, 20, 40, 60)
    assert compute_polygon_area(outline) == pytest.approx(math.pi * 15 * 20, rel=0.01)


@pytest.mark.parametrize("name", RECTANGLE_PARSERS)
def test_parser_with_rectangle_returns_no_outline(name):
    shape = RECTANGLE_PARSERS[name]()
    assert convert_to_pixel_box(shape, SIZE) == (10, 20, 40, 60)
    assert convert_to_pixel_outline(shape, SIZE) == ()


def test_parser_with_non_numeric_coordinate_names_the_value():
    with pytest.raises(ValueError, match="'ten' is not a number"):
        parse_labelme("rectangle", [["ten", 20], [40, 60]])


@pytest.mark.parametrize("name", ["coco", "cvat", "labelme"])
def test_parser_with_embedded_mask_returns_outline_that_fills_the_mask(name):
    image = Image.new("L", SIZE)
    ImageDraw.Draw(image).polygon([(10, 20), (39, 20), (39, 59), (25, 59), (25, 35), (10, 35)], fill=1)
    mask = np.asarray(image)
    cropped = mask[20:60, 10:40]
    if name == "coco":
        rle = coco_mask.encode(np.asfortranarray(mask))
        shape = parse_coco({"size": rle["size"], "counts": rle["counts"].decode()})
    elif name == "cvat":
        run_lengths = ", ".join(str(len(list(run))) for _, run in groupby(cropped.ravel()))
        shape = parse_cvat(f'<mask rle="0, {run_lengths}" left="10" top="20" width="30" height="40"/>')
    else:
        Image.fromarray(cropped).save(buffer := io.BytesIO(), "PNG")
        shape = parse_labelme("mask", [[10, 20], [40, 60]], mask=base64.b64encode(buffer.getvalue()).decode())
    polygon = np.ravel(convert_to_pixel_outline(shape, SIZE)).tolist()
    filled = coco_mask.decode(coco_mask.frPyObjects([polygon], 80, 100))[..., 0]
    assert (filled & mask).sum() / (filled | mask).sum() > 0.95

import json

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image, ImageDraw, TiffImagePlugin

from mmdet_wsal.data.coco_export import export_coco
from mmdet_wsal.data.records import Answer, Box, Dataset, Query, Scan
from mmdet_wsal.data.scans import read_scan, read_scans
from mmdet_wsal.data.splits import subsample_boxes
from mmdet_wsal.imaging.hashing import hash_file
from mmdet_wsal.imaging.reading import read_frames
from mmdet_wsal.utils.errors import InputError

SPECKLE = np.random.default_rng(0).integers(40, 200, (200, 240), dtype=np.uint8)


def make_dataset(directory, **fields):
    frames = [(path, frame) for path in sorted(directory.iterdir()) for frame in read_frames(path)]
    scans = tuple(
        Scan(
            id=index,
            path=path.name,
            frame=frame.frame_index,
            frames=frame.frame_count,
            width=frame.pixels.shape[1],
            height=frame.pixels.shape[0],
            pixel_hash=frame.pixel_hash,
            file_hash=hash_file(path),
            patient="p",
            split="train",
            **fields,
        )
        for index, (path, frame) in enumerate(frames)
    )
    return Dataset(id="d", root=directory, classes=("benign",), scans=scans)


def test_read_scan_with_one_matching_hash_succeeds_and_with_none_raises(tmp_path):
    Image.fromarray(SPECKLE).save(tmp_path / "a.png")
    dataset = make_dataset(tmp_path)
    scan_from_other_decoder = replace(dataset.scans[0], pixel_hash="0" * 32)
    assert np.array_equal(read_scan(dataset, scan_from_other_decoder).pixels, SPECKLE)
    with pytest.raises(InputError, match="has changed"):
        read_scan(dataset, replace(scan_from_other_decoder, width=200, height=240))
    Image.fromarray(SPECKLE).save(tmp_path / "a.png", compress_level=0)
    assert np.array_equal(read_scan(dataset, dataset.scans[0]).pixels, SPECKLE)
    with pytest.raises(InputError, match="has changed"):
        read_scan(dataset, scan_from_other_decoder)


def test_read_scans_on_cine_opens_file_once_and_detects_change(tmp_path, monkeypatch):
    pages = [Image.fromarray(SPECKLE + index) for index in range(9)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    dataset = make_dataset(tmp_path)
    open_calls = []
    open_tiff = TiffImagePlugin.TiffImageFile._open
    monkeypatch.setattr(TiffImagePlugin.TiffImageFile, "_open", lambda image: open_calls.append(open_tiff(image)))
    offsets = {scan.frame: frame.pixels[0, 0] - SPECKLE[0, 0] for scan, frame in read_scans(dataset, dataset.scans)}
    assert (offsets, len(open_calls)) == ({index: index for index in range(9)}, 1)
    pages[1].save(tmp_path / "a.tif", save_all=True, append_images=pages[2:])
    with pytest.raises(InputError, match="has changed"):
        read_scan(dataset, dataset.scans[0])


def test_export_coco_redacts_banner_and_omits_unlabeled_boxes(tmp_path):
    (directory := tmp_path / "scans").mkdir()
    screenshot = np.dstack([np.pad(SPECKLE, 40)] * 3)
    screenshot[:20] = 255
    screenshot[100:110, 100:110] = (255, 0, 0)
    Image.fromarray(screenshot).save(directory / "banner.png")
    Image.fromarray(SPECKLE).save(directory / "bare.png")
    dataset = make_dataset(directory, boxes=(Box((50, 50, 90, 90), "benign", "given"),))
    unknown = replace(dataset.scans[1], id=9, boxes=(Box((50, 50, 90, 90), None, "given"),))
    export_coco(replace(dataset, scans=(*dataset.scans, unknown)), tmp_path / "coco")
    banner, plain = json.loads((tmp_path / "coco" / "train.json").read_bytes())["images"]
    assert plain["file_name"] == "../scans/bare.png"
    exported = np.asarray(Image.open(tmp_path / "coco" / banner["file_name"]))
    assert not exported[:20].any()
    assert np.array_equal(exported[20:], screenshot[20:])


def test_export_coco_with_text_between_panes_redacts_it(tmp_path):
    (directory := tmp_path / "scans").mkdir()
    height, width = SPECKLE.shape
    screenshot = Image.fromarray(np.vstack([SPECKLE, np.zeros((40, width), np.uint8), SPECKLE]))
    ImageDraw.Draw(screenshot).text((10, height + 10), "SMITH, ANN", fill=255, font_size=15)
    screenshot.save(directory / "panes.png")
    export_coco(make_dataset(directory, boxes=(Box((50, 50, 90, 90), "benign", "given"),)), tmp_path / "coco")
    (image,) = json.loads((tmp_path / "coco" / "train.json").read_bytes())["images"]
    assert not np.asarray(Image.open(tmp_path / "coco" / image["file_name"]))[height : height + 40].any()


def test_export_coco_writes_outlines_and_verified_boxes_only_for_train(tmp_path):
    (directory := tmp_path / "scans").mkdir()
    Image.fromarray(SPECKLE).save(directory / "a.png")
    dataset = make_dataset(directory)
    outlined = Box((50, 50, 90, 90), "benign", "given", outline=((50, 50), (90, 50), (70, 90)))
    scans = [replace(dataset.scans[0], id=index, split=split) for index, split in enumerate(("train", "val", "test"))]
    queries = tuple(Query(id=str(scan.id), batch="", scan=scan.id, reader="", asked_at="") for scan in scans)
    boxes = (Box((50, 50, 90, 90), "benign", "verified"),)
    answers = tuple(
        Answer(query=query.id, reader="", answered_at="", verdict="lesion", boxes=boxes) for query in queries
    )
    scans.append(replace(scans[2], id=3, boxes=(outlined,)))
    summaries = export_coco(replace(dataset, scans=tuple(scans), queries=queries, answers=answers), tmp_path / "coco")
    assert [(summary.image_count, summary.excluded_count) for summary in summaries] == [(1, 0), (0, 1), (1, 1)]
    (annotation,) = json.loads((tmp_path / "coco" / "test.json").read_bytes())["annotations"]
    assert annotation["segmentation"] == [[50, 50, 90, 50, 70, 90]]


def test_subsample_boxes_withholds_outlines_and_box_files(tmp_path):
    Image.fromarray(SPECKLE).save(tmp_path / "a.png")
    box = Box((50, 50, 90, 90), "benign", "given", outline=((50, 50), (90, 50), (70, 90)))
    (scan,) = subsample_boxes(make_dataset(tmp_path, boxes=(box,), box_files=("a_mask.png",)), 0, seed=0).scans
    assert (scan.label, scan.boxes, scan.box_files) == ("benign", (), ())

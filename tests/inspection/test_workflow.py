import csv
from pathlib import Path

import numpy as np
import pytest
from browsers import chromium
from msgspec.structs import replace
from PIL import Image
from toy_model import make_toy_graph, make_toy_metadata, write_toy_model

from mmdet_wsal.data.records import Box, Dataset, Scan
from mmdet_wsal.data.store import save_dataset
from mmdet_wsal.imaging.reading import read_frames
from mmdet_wsal.inspection import inspect_dataset
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.errors import InputError

CLASSES = ("benign", "malignant")
MARKUP = "</script><img src=x>"
BOX_BY_LABEL = {"benign": (60, 70, 160, 120), "malignant": (80, 40, 130, 140), "normal": None}
WRONG_LABEL_INDEX = 3
WRONG_BOX_INDEX = 6
DUPLICATE_INDEX = 27
MISSING_INDEX = 29


def make_pixels(seed, box):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(110, 200, (12, 16), dtype=np.uint8)).resize((240, 180))
    pixels = np.asarray(coarse) + rng.integers(0, 30, (180, 240), dtype=np.uint8)
    if box:
        pixels[box[1] : box[3], box[0] : box[2]] //= 8
    return pixels


@pytest.fixture
def dataset(tmp_path):
    """30 still images, including the four defects indexed above, and one clip."""
    scans = []

    def add_scans(name, label, box=None, split="train"):
        for frame in read_frames(tmp_path / name):
            fields = {"frame": frame.frame_index, "frames": frame.frame_count, "pixel_hash": frame.pixel_hash}
            boxes = (Box(box, label, "given"),) if box else ()
            fields |= {"patient": f"secret-{len(scans) // 2}", "split": split, "label": label, "boxes": boxes}
            fields |= {"label_location": f"labels.csv, row {len(scans) + 2}", "box_files": (f"masks/{len(scans)}.png",)}
            scans.append(Scan(id=len(scans), path=name, width=240, height=180, **fields))

    for i in range(30):
        label = list(BOX_BY_LABEL)[i % 3]
        name = f"={i} é.png"
        box = BOX_BY_LABEL[label]
        Image.fromarray(make_pixels(0 if i == DUPLICATE_INDEX else i, box)).save(tmp_path / name)
        annotated_box = (5, 5, 45, 45) if i == WRONG_BOX_INDEX else box
        add_scans(name, "malignant" if i == WRONG_LABEL_INDEX else label, annotated_box, "test" if i >= 24 else "train")
    (tmp_path / f"={MISSING_INDEX} é.png").unlink()
    pages = [Image.fromarray(make_pixels(99, None))] * 5
    pages[0].save(tmp_path / "cine.tif", save_all=True, append_images=pages[1:])
    add_scans("cine.tif", None)
    dataset = Dataset(id="d", root=tmp_path, classes=CLASSES, scans=tuple(scans), notes={"Left out": (MARKUP,)})
    save_dataset(dataset, tmp_path / "d.json")
    return dataset


@pytest.mark.slow
@pytest.mark.browser
def test_inspect_command_writes_label_issues_and_interactive_page(cli, dataset, tmp_path):
    out = tmp_path / "out"
    model = write_toy_model(tmp_path / "m.onnx", trained_on=[dataset.scans[WRONG_LABEL_INDEX].pixel_hash])
    stdout = cli("inspect", tmp_path / "d.json", "--out", out, "--model", model).stdout
    assert "Unreadable images: 1." in stdout and "in two splits: 1." in stdout
    with (out / "suspects.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 29
    likely_count = sum(float(row["score"]) >= 0.5 for row in rows)
    assert likely_count < 5
    assert f"labels.csv, row {WRONG_LABEL_INDEX + 2}" in next(row["remedy"] for row in rows if row["kind"] == "label")
    assert {row["image"]: (row["reason"].split(":")[0], row["trained_on"]) for row in rows[:2]} == {
        f"'={WRONG_LABEL_INDEX} é.png": ("The label", "image"),
        f"'={WRONG_BOX_INDEX} é.png": ("A box", "no"),
    }
    assert [row["image"] for row in rows if row["trained_on"] == "patient"] == ["'=2 é.png"]
    assert "secret" not in (out / "index.html").read_text(encoding="utf-8")

    with chromium() as browser:
        page = browser.new_page(offline=True)
        errors = []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("requestfailed", lambda request: errors.append(request.url))
        page.goto((out / "index.html").as_uri())
        figures = page.locator("#images figure")
        counter = page.locator("#images output")
        assert (figures.count(), counter.inner_text()) == (24, "1 to 24 of 31")
        page.get_by_label("Next page").click()
        assert "cine.tif, frame 3 of 5" in figures.last.inner_text()
        page.select_option("[name=split]", "test")
        page.select_option("[name=label]", "benign")
        assert counter.inner_text() == "1 to 2 of 2"
        page.select_option("[name=source]", "no boxes")
        assert figures.count() == 0

        page.get_by_text("See all, worst first").click()
        assert counter.inner_text() == f"1 to {likely_count} of {likely_count}"
        assert page.evaluate("document.activeElement.id") == "images"
        page.get_by_text("Images with a likely box error").click()
        assert (figures.count(), figures.first.get_attribute("title")) == (1, f"={WRONG_BOX_INDEX} é.png")
        figures.first.click()
        assert f"Correct masks/{WRONG_BOX_INDEX}.png" in page.inner_text("dialog")
        assert page.inner_text("dialog output") == "1 of 1"
        page.go_back()
        page.locator("dialog").wait_for(state="hidden")
        page.reload()
        assert (page.input_value("[name=only]"), figures.count()) == ("likely box errors", 1)
        page.get_by_text("Near-duplicate groups in two splits").click()
        assert figures.count() == 2

        page.select_option("[name=only]", "all scored, worst first")
        figures.last.click()
        page.keyboard.press("ArrowRight")
        assert (page.inner_text("dialog output"), counter.inner_text()) == ("25 of 29", "25 to 29 of 29")
        page.keyboard.press("Escape")
        page.select_option("[name=only]", "")
        page.fill("[name=text]", "=1 É")
        figures.first.click()
        image = page.locator("dialog image").bounding_box()
        box = page.locator("dialog .lesion").bounding_box()
        assert page.locator("dialog .predicted").is_visible()
        scale = image["width"] / 240
        assert scale > 3
        assert ((box["x"] - image["x"]) / scale, box["height"] / scale) == pytest.approx((80, 100), abs=3)
        page.keyboard.press("Escape")

        assert "in test and train" in page.inner_text("#duplicates")
        assert MARKUP in page.text_content("#excluded") and f"={MISSING_INDEX} é.png is missing" in page.text_content(
            "#excluded"
        )
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert errors == []


def test_inspect_dataset_overwrite_removes_only_stale_thumbnails(dataset, tmp_path):
    path = tmp_path / "d.json"
    out = tmp_path / "out"
    findings = inspect_dataset(path, out)
    assert [(size.label, size.count, size.pixels[1]) for size in findings.sizes] == [
        ("benign", 9, 100),
        ("malignant", 11, 100),
    ]
    (out / "inspected" / "user.jpg").touch()
    save_dataset(replace(dataset, scans=dataset.scans[:1]), path)
    with pytest.raises(InputError, match="--overwrite"):
        inspect_dataset(path, out)
    (tile,) = inspect_dataset(path, out, overwrite=True).tiles
    assert {file.name for file in out.glob("*/*.jpg")} == {"user.jpg", tile.file_name}


def test_inspect_dataset_wrong_classes_or_unreadable_images_raises(dataset, tmp_path):
    path = tmp_path / "d.json"
    out = tmp_path / "out"
    other = Model.from_graph(make_toy_graph(), make_toy_metadata(("cat", "dog")))
    with pytest.raises(InputError, match="classes are cat, dog"):
        inspect_dataset(path, out, model=(Path("m.onnx"), other))
    assert not out.exists()
    save_dataset(replace(dataset, scans=dataset.scans[MISSING_INDEX : MISSING_INDEX + 1]), path)
    with pytest.raises(InputError, match=r"None of the images can be read.*is missing"):
        inspect_dataset(path, out)


def test_inspect_dataset_scores_match_infer_in_any_class_order(dataset, tmp_path):
    calibration = Calibration(temperature=2, bias=(0.3, -0.2, 0), lesion_temperature=0.5, lesion_bias=-1, threshold=0.3)
    model = Model.from_graph(make_toy_graph(), make_toy_metadata(calibration=calibration))
    weak_scans = tuple(replace(scan, boxes=()) for scan in dataset.scans[:6])
    save_dataset(replace(dataset, classes=CLASSES[::-1], scans=weak_scans), tmp_path / "d.json")
    issues = inspect_dataset(tmp_path / "d.json", tmp_path / "out", model=(Path("m.onnx"), model)).label_issues
    assert len(issues) == 6
    for issue in issues:
        (prediction,) = model.predict(dataset.get_path(issue.scan))
        assert issue.score == pytest.approx(1 - prediction.scores[issue.scan.label])
        assert [box.box for box in issue.detections] == [box.box for box in prediction.findings]

    inspect_dataset(tmp_path / "d.json", tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out" / "suspects.csv").exists()


def test_inspect_dataset_conflict_shows_box_class_as_imported(dataset, tmp_path):
    scan = replace(dataset.scans[0], boxes=(Box(BOX_BY_LABEL["benign"], "malignant", "given"),))
    save_dataset(replace(dataset, scans=(scan,)), tmp_path / "d.json")
    (tile,) = inspect_dataset(tmp_path / "d.json", tmp_path / "out").tiles
    assert (tile.scan.label, tile.boxes[0].label) == ("benign", "malignant")
    html = (tmp_path / "out" / "index.html").read_text(encoding="utf-8")
    assert "labels.csv, row 2" in html and "or correct masks/0.png" in html

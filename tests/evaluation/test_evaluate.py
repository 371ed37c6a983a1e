import base64
import csv
import io
import json

import numpy as np
import pytest
from browsers import chromium
from msgspec.structs import replace
from PIL import Image
from sklearn.metrics import brier_score_loss, roc_auc_score
from study_fixtures import Study
from toy_model import make_blob_image, make_toy_graph, make_toy_metadata, write_toy_model

from mmdet_wsal.data.records import Answer, Box, Dataset, Query, Scan
from mmdet_wsal.evaluation import bootstrap, evaluate
from mmdet_wsal.evaluation.report.writer import PREDICTIONS_FILE_NAME, render_report
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.reading import read_frames
from mmdet_wsal.runtime.aggregation import aggregate_predictions
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.out_of_distribution import fit_feature_distribution
from mmdet_wsal.utils.errors import InputError

MARKUP = '<script>alert("x")</script>'
MIN_FONT_PIXELS_SCRIPT = """() => Math.min(...[...document.querySelectorAll("body *")]
  .filter((element) => element.getClientRects().length && element.textContent.trim() && !element.children.length)
  .map((element) => {
    const { a, b } = element.getScreenCTM?.() ?? { a: 1, b: 0 };
    return parseFloat(getComputedStyle(element).fontSize) * Math.hypot(a, b);
  }))"""
FITTED = Calibration(temperature=1.1, threshold=0.6, image_threshold=0.4, sensitivity=0.9)


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 200)


def make_named_model(name="m.onnx", *, trained_on=("other",), calibration=FITTED, classes=("benign", "malignant")):
    return name, Model.from_graph(make_toy_graph(len(classes)), make_toy_metadata(classes, trained_on, calibration))


def build_report(model, dataset, against=None, **options):
    models = dict([model, against] if against else [model])
    return evaluate.build_report(models, dataset, dataset_name="d.json", **options)[0]


def replace_scans(dataset, get_changes):
    return replace(dataset, scans=tuple(replace(scan, **get_changes(scan)) for scan in dataset.scans))


@pytest.mark.slow
@pytest.mark.browser
def test_evaluate_command_writes_self_contained_report(cli, dataset, tmp_path):
    model_path = write_toy_model(tmp_path / "m.onnx", trained_on=["other"], calibration=FITTED)
    baseline_path = write_toy_model(tmp_path / "o.onnx", calibration=Calibration(bias=(0, -50, 0), threshold=2))
    out = tmp_path / "new" / "report"
    process = cli(
        "evaluate", model_path, dataset.root / "d.json", "--out", out, "--against", baseline_path, "--by", "site"
    )
    assert "Top-1 CorLoc" in process.stdout and "87.5%" in process.stdout

    report = json.loads((out / "report.json").read_text())
    assert report["counts"] == {"patients": 12, "images": 24, "boxed_images": 16, "lesions": 16}
    assert report["metrics"]["top1_corloc"]["value"] == 14 / 16
    assert report["against"]["metrics"]["sensitivity"]["difference"]["value"] == 6 / 8
    assert report["against"]["metrics"]["top1_corloc"]["difference"] == {"value": 0, "low": 0, "high": 0}
    assert [(g["value"], g["metrics"]["sensitivity"]["value"]) for g in report["breakdowns"]["Site"]] == [
        (MARKUP, 0.5),
        ("North", 1),
    ]
    assert {example["image_id"] for example in report["misses"]["severe_not_flagged"]["worst"]} == {1, 4}
    for file in (out / "report.html", out / "report.json"):
        assert "secret" not in file.read_text() and str(tmp_path) not in file.read_text()
    with (out / PREDICTIONS_FILE_NAME).open(encoding="utf-8-sig") as table:
        rows = {row["image_id"]: row for row in csv.DictReader(table)}
    assert (len(rows), rows["4"]["image"], rows["4"]["flagged"]) == (24, dataset.scans[4].path, "False")

    with chromium() as browser:
        page = browser.new_page()
        requests = []
        messages = []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto((out / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert messages == []
        assert page.locator(".alert").count() == 0
        assert MARKUP in page.inner_text(".breakdown")
        assert page.inner_text("h1") == "m.onnx on d.json, test split"
        assert "m.onnx is better in" in page.inner_text(".conclusion")
        assert "image 4" in page.inner_text("#misses")
        assert "6 of 8 malignant images flagged" in page.inner_text(".tiles")
        assert page.locator(".chart").count() == 5
        gt_box = page.locator("#misses rect.ground-truth").first.bounding_box()
        shown_box = page.locator("#misses rect.shown").first.bounding_box()
        assert gt_box == pytest.approx(shown_box, abs=5)

        thumbnail = page.locator("#misses figure").first
        thumbnail.click()
        assert page.locator(".lightbox rect.ground-truth").bounding_box()["width"] > 3 * gt_box["width"]
        page.keyboard.press("ArrowRight")
        assert page.locator("#misses small").nth(1).inner_text() in page.inner_text(".lightbox")
        page.keyboard.press("Escape")

        page.get_by_role("link", name="Worst errors").click()
        assert page.evaluate("document.activeElement.id") == "misses"
        assert page.locator("#misses rect.top").count() == page.locator("#misses figure").count()
        assert "(+75.0 points)" in page.inner_text(".conclusion")

        page.evaluate("document.querySelector('.breakdown tbody th').textContent = 'W'.repeat(120)")
        for media, width in (("screen", 390), ("screen", 901), ("print", 688)):  # the last is A4 within its margins
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(MIN_FONT_PIXELS_SCRIPT) > 11.99  # 9 pt


@pytest.mark.slow
def test_evaluate_command_existing_report_requires_overwrite(cli, dataset, tmp_path):
    command = ("evaluate", write_toy_model(tmp_path / "m.onnx"), dataset.root / "d.json", "--out", tmp_path)
    (tmp_path / "report.json").write_text("previous")
    assert "--overwrite" in cli(*command, ok=False).stderr
    assert (tmp_path / "report.json").read_text() == "previous"
    cli(*command, "--overwrite")
    assert json.loads((tmp_path / "report.json").read_text())["split"] == "test"
    with pytest.raises(InputError, match="is a file"):
        evaluate.evaluate(tmp_path / "m.onnx", dataset.root / "d.json", tmp_path / "m.onnx" / "report")


@pytest.mark.parametrize("role", ["model", "against"])
def test_build_report_training_images_raise_or_are_excluded(dataset, role):
    models = {"model": make_named_model(), "against": make_named_model("o.onnx")}
    models[role] = make_named_model("leaky.onnx", trained_on=[dataset.scans[2].pixel_hash])
    with pytest.raises(InputError, match=r"leaky\.onnx: it trained on 1 of them and .* patients of 1.*--skip-trained"):
        build_report(dataset=dataset, **models)
    report = build_report(dataset=dataset, **models, skip_trained=True)
    assert (report.counts.patients, report.counts.images) == (11, 22)
    assert "Images excluded because a model trained on their patient: 2." in report.cautions


def test_build_report_training_patient_raises(dataset):
    linked = replace_scans(dataset, lambda scan: {"patient": "secret-0"} if scan.id == 29 else {})
    with pytest.raises(InputError, match="other images of the patients of 2"):
        build_report(make_named_model(trained_on=[dataset.scans[29].pixel_hash]), linked)


def test_build_report_train_or_val_split_warns_not_independent(dataset):
    trained_model = make_named_model(trained_on=[scan.pixel_hash for scan in dataset.split("train")])
    assert build_report(trained_model, dataset).not_a_test is None
    for split in ("train", "val"):
        html = render_report(build_report(trained_model, dataset, split=split), dataset)
        assert f"Not an independent test.</b> This is the {split} split" in html


def test_build_report_calibration_images_warn_not_independent(dataset):
    fitted = replace(FITTED, fitted_on=tuple(scan.pixel_hash for scan in dataset.scans[:3]))
    assert "were fitted on 3 of these images" in build_report(make_named_model(calibration=fitted), dataset).not_a_test


def test_build_report_pseudo_boxes_give_only_classification_metrics(dataset):
    def convert_to_pseudo(scan):
        return {"boxes": tuple(replace(box, source="double-prediction") for box in scan.boxes)}

    report = build_report(make_named_model(), replace_scans(dataset, convert_to_pseudo))
    assert report.counts.lesions == 0
    assert report.metrics["top1_corloc"].value is report.metrics["ap50"].value is None
    assert report.decisions == build_report(make_named_model(), dataset).decisions
    assert "no image here has a ground-truth box" in render_report(report, dataset)


@pytest.mark.parametrize("label", ["benign", "malignant", "normal"])
def test_build_report_missing_class_gives_undefined_metrics(dataset, label):
    report = build_report(
        make_named_model(), replace(dataset, scans=tuple(s for s in dataset.scans if s.label == label))
    )
    severe = report.decisions["severe"]["image"].metrics
    defined = "sensitivity" if label == "malignant" else "specificity"
    assert [key for key, estimate in severe.items() if estimate.value is not None] == [defined]
    assert "The ROC curve is undefined" in render_report(report, dataset)


def test_build_report_clips_match_infer_predictions(tmp_path):
    """The toy model predicts malignant in half of the malignant clip's frames, and in one frame of the benign clip."""
    wide = make_blob_image((40, 40, 140, 90))
    tall = make_blob_image((60, 20, 100, 150))
    clips = {"malignant": [wide] * 10 + [tall] * 10, "benign": [wide] * 19 + [tall]}
    scans = []
    for label, frames in clips.items():
        first, *rest = (Image.fromarray(pixels + np.uint8(index)) for index, pixels in enumerate(frames))
        first.save(tmp_path / f"{label}.gif", save_all=True, duration=100, append_images=rest)
        fields = {
            "path": f"{label}.gif",
            "width": 240,
            "height": 180,
            "patient": label,
            "split": "test",
            "label": label,
        }
        for frame in read_frames(tmp_path / f"{label}.gif"):
            scans.append(
                Scan(
                    id=len(scans),
                    frame=frame.frame_index,
                    frames=frame.frame_count,
                    pixel_hash=frame.pixel_hash,
                    **fields,
                )
            )
    scans[15] = replace(scans[15], boxes=(Box((150, 20, 200, 70), "malignant", "given"),))
    clip_dataset = Dataset(id="clips", root=tmp_path, classes=("benign", "malignant"), scans=tuple(scans))
    named_model = make_named_model()
    _, model = named_model
    assert [aggregate_predictions(model.predict(tmp_path / f"{label}.gif"), model.card).flagged for label in clips] == [
        1,
        0,
    ]

    report = build_report(named_model, clip_dataset)
    counts = {unit: (d.true_positives, d.true_negatives) for unit, d in report.decisions["severe"].items()}
    assert counts == {"image": (1, 0), "file": (1, 1), "patient": (1, 1)}
    html = render_report(report, clip_dataset)
    assert "frame 16 of 20" in html and "1 of 1 malignant files flagged" in " ".join(html.split())
    assert report.counts_by_label["benign"].images == 20
    false_positives = build_report(
        make_named_model(calibration=replace(FITTED, image_threshold=0.0001)), clip_dataset
    ).misses["wrongly_flagged"]
    assert (false_positives.images, false_positives.worst[0].label, false_positives.worst[0].flagged) == (
        1,
        "benign",
        True,
    )


def test_build_report_all_splits_raises_on_leakage_or_counts_exclusions(dataset):
    mixed = replace_scans(dataset, lambda s: {0: {"split": "aside"}, 1: {"label": None, "boxes": ()}}.get(s.id, {}))
    assert build_report(make_named_model(), mixed, split="all").counts.images == 28
    trained_model = make_named_model(trained_on=[scan.pixel_hash for scan in dataset.split("train")])
    with pytest.raises(InputError, match=r"trained on 2 of them.*--skip-trained"):
        build_report(trained_model, mixed, split="all")
    report = build_report(trained_model, mixed, split="all", skip_trained=True)
    assert (report.counts.images, report.not_a_test) == (26, None)
    assert [warning for warning in report.cautions if "excluded" in warning] == [
        "Images excluded because a model trained on their patient: 2.",
        "Images excluded because they have no label: 1.",
        "Images excluded because `prepare` put them in the `aside` split: 1.",
    ]


@pytest.mark.parametrize("name", [None, "lesion"])
def test_build_report_unclassified_boxes_give_class_agnostic_metrics(dataset, name):
    def remove_classes(scan):
        return {"label": name, "boxes": tuple(replace(box, label=name) for box in scan.boxes)} if scan.boxes else {}

    masks_only = replace(replace_scans(dataset, remove_classes), classes=(name,) if name else ())
    report = build_report(make_named_model(), masks_only)
    classified_report = build_report(make_named_model(), dataset)
    defined = {key: estimate for key, estimate in report.metrics.items() if estimate.value is not None}
    assert defined == {
        k: classified_report.metrics[k] for k in ("top1_found", "lesions_detected", "lesion_auc", "false_boxes_at_85")
    }
    assert report.localisation == classified_report.localisation
    assert "<h2>Top-1 found</h2>" in render_report(report, masks_only)


def test_build_report_size_bins_use_mm_only_with_pixel_size(dataset):
    def count_by_size(**options):
        return {
            group.value: group.images for group in build_report(make_named_model(), dataset, **options).by_size.groups
        }

    assert count_by_size() == {"40% or more": 16}
    assert count_by_size(pixel_size=0.15) == {"10 to 20 mm": 16}
    with pytest.raises(InputError, match="--pixel-size must be above 0"):
        count_by_size(pixel_size=0)


def test_build_report_dicom_spacing_determines_size_bin(dataset, tmp_path):
    study = Study(tmp_path)
    scan = dataset.scans[0]  # its lesion is 100 pixels wide
    file = study.write_dicom("a.dcm", make_blob_image(scan.boxes[0].xyxy), regions=[(0, 0, 239, 179)], save=False)
    (region,) = file.SequenceOfUltrasoundRegions
    region.PhysicalUnitsXDirection = region.PhysicalUnitsYDirection = 3  # cm
    region.PhysicalDeltaX = region.PhysicalDeltaY = 0.03
    file.save_as(study.make_path("a.dcm"), enforce_file_format=True)
    mixed = replace(dataset, scans=(replace(scan, path=str(study.make_path("a.dcm"))), dataset.scans[1]))
    assert [group.value for group in build_report(make_named_model(), mixed).by_size.groups] == [
        "20 to 50 mm",
        "(no scale)",
    ]


def test_build_report_mislocalized_boxes_sort_by_severity_then_iou(dataset):
    shifts = {0: 130, 7: 25, 10: 45}  # benign, malignant, malignant

    def shift_boxes(scan):
        shift = np.array([1, 0, 1, 0]) * shifts.get(scan.id, 0)
        return {"boxes": tuple(replace(box, xyxy=tuple((box.xyxy + shift).tolist())) for box in scan.boxes)}

    errors = build_report(make_named_model(), replace_scans(dataset, shift_boxes)).misses["box_misplaced"]
    assert [example.image_id for example in errors.worst] == [10, 7, 0]


def test_build_report_reordered_classes_match_by_name(dataset):
    reordered = build_report(make_named_model(), replace(dataset, classes=("malignant", "benign")))
    assert reordered.metrics == build_report(make_named_model(), dataset).metrics
    assert any("The dataset flags benign" in warning for warning in reordered.cautions)


def test_evaluate_same_file_names_get_distinct_display_names(dataset, tmp_path):
    new, old = (write_toy_model(tmp_path / directory / "m.onnx") for directory in ("round2", "round1"))
    report = evaluate.evaluate(new, dataset.root / "d.json", tmp_path, against=old)
    assert (report.model.name, report.against.model.name) == ("round2/m.onnx", "round1/m.onnx")


def test_build_report_invalid_arguments_raise_before_reading_images(dataset, tmp_path):
    without_files = replace(dataset, root=tmp_path)
    with pytest.raises(InputError, match=r'no column "scanner".*Name, Site'):
        build_report(make_named_model(), without_files, by=["scanner"])
    with pytest.raises(InputError, match="cyst, mass"):
        build_report(make_named_model(), without_files, against=make_named_model("o.onnx", classes=("cyst", "mass")))
    with pytest.raises(InputError, match="but the dataset's are benign, malignant"):
        build_report(make_named_model(classes=("cyst", "mass")), without_files)
    with pytest.raises(InputError, match="by severity as malignant, benign"):
        build_report(
            make_named_model(), without_files, against=make_named_model("o.onnx", classes=("malignant", "benign"))
        )
    with pytest.raises(InputError, match=r"test split has no labelled image.*--split val"):
        build_report(
            make_named_model(),
            replace_scans(without_files, lambda s: {"label": None, "boxes": ()} if s.split == "test" else {}),
        )


def test_render_report_thumbnails_exclude_banner_and_follow_options(dataset, tmp_path):
    screen = np.zeros((400, 480), np.uint8)
    screen[10:30, 20:300:3] = 255
    screen[80:380, 60:420] = make_blob_image((100, 100, 260, 180), (360, 300))
    Image.fromarray(screen).save(tmp_path / "Ann_Smith.png")
    fields = {
        "path": "Ann_Smith.png",
        "width": 480,
        "height": 400,
        "pixel_hash": make_frame_from_array(screen).pixel_hash,
    }
    single_image = replace(dataset, root=tmp_path, scans=(replace(dataset.scans[2], **fields),))  # labelled normal

    def render_html(**options):
        return render_report(build_report(make_named_model(), single_image, **options), single_image)

    embedded = Image.open(io.BytesIO(base64.b64decode(render_html().split("base64,")[1].split('"')[0])))
    assert embedded.size == pytest.approx((360, 300), abs=4) and embedded.getextrema()[1] < 200
    assert "Ann_Smith" not in render_html() and "Ann_Smith" in render_html(file_names=True)
    assert "base64" not in render_html(misses=0)


@pytest.mark.parametrize("has_pathology", [True, False])
def test_build_report_accepted_suggestion_is_not_ground_truth(dataset, has_pathology):
    scan = dataset.scans[0]
    (box,) = scan.boxes
    query = Query(
        id="q", batch="b", scan=scan.id, suggestion=replace(box, source="suggestion"), reader="Ann", asked_at=""
    )
    answer = Answer(query="q", verdict="lesion", boxes=(replace(box, source="reader"),), reader="Ann", answered_at="")
    unboxed = replace(scan, boxes=(), label=scan.label if has_pathology else None)
    answered = replace(dataset, scans=(unboxed, *dataset.scans[1:]), queries=(query,), answers=(answer,))
    report = build_report(make_named_model(), answered)
    assert (report.counts.images, report.counts.boxed_images) == (23 + has_pathology, 15)
    assert report.metrics["top1_corloc"].value == 13 / 15
    assert any("a reader accepted" in warning for warning in report.cautions) == has_pathology


def test_build_report_patient_level_labels_score_patients(dataset):
    def label_by_patient(scan):
        labels = [other.label for other in dataset.scans if other.patient == scan.patient]
        return {"label": max(labels, key=("normal", *dataset.classes).index), "label_scope": "patient", "boxes": ()}

    bags = replace_scans(dataset, label_by_patient)
    report = build_report(make_named_model(), bags, against=make_named_model("o.onnx"))
    severe = report.decisions["severe"]
    assert report.level == "patient"
    assert severe["image"].true_positives + severe["image"].false_negatives == 0
    assert severe["patient"].metrics == build_report(make_named_model(), dataset).decisions["severe"]["patient"].metrics
    assert report.against.metrics["auc"].model == severe["patient"].metrics["auc"].value
    assert "Sensitivity by patient" in render_report(report, bags)


def test_build_report_several_flag_classes_sum_their_probabilities(dataset):
    metadata = make_toy_metadata(trained_on=["other"], calibration=FITTED, flag_classes=("benign", "malignant"))
    report = build_report(("m.onnx", Model.from_graph(make_toy_graph(), metadata)), dataset)
    severe = report.decisions["severe"]["image"]
    assert (severe.true_positives, severe.true_negatives, severe.metrics["auc"].value) == (16, 8, 1)
    assert "16 of 16 benign or malignant images flagged" in " ".join(render_report(report, dataset).split())
    with pytest.raises(InputError, match=r"o\.onnx flags malignant"):
        build_report(
            ("m.onnx", Model.from_graph(make_toy_graph(), metadata)), dataset, against=make_named_model("o.onnx")
        )


def test_build_report_out_of_distribution_images_are_never_cleared(dataset):
    distribution = fit_feature_distribution(np.random.default_rng(0).normal([1, -9, 3, -9], 1e-3, (50, 4)))
    metadata = make_toy_metadata(trained_on=["other"], calibration=FITTED, distributions=(distribution,))
    report = build_report(("m.onnx", Model.from_graph(make_toy_graph(features=True), metadata)), dataset)
    severe = report.decisions["severe"]
    assert report.out_of_distribution == 24 and "Out-of-distribution images: 24 of 24" in report.cautions[0]
    assert (severe["image"].true_positives, severe["image"].true_negatives, severe["patient"].true_negatives) == (
        6,
        0,
        0,
    )
    assert build_report(make_named_model(), dataset).out_of_distribution is None


def test_build_report_outlines_give_segmentation_metrics(dataset):
    def add_outlines(scan):
        boxes = [(box, *box.xyxy) for box in scan.boxes]
        return {"boxes": tuple(replace(box, outline=((a, b), (c, b), (c, d), (a, d))) for box, a, b, c, d in boxes)}

    outlined = replace_scans(dataset, add_outlines)
    model = (
        "m.onnx",
        Model.from_graph(make_toy_graph(masks=True), make_toy_metadata(trained_on=["other"], calibration=FITTED)),
    )
    report = build_report(model, outlined, against=make_named_model("o.onnx"))
    assert report.metrics["dice"].value > 0.75 and report.metrics["mask_recall"].value == 1
    assert 0 < report.metrics["diameter_error"].value < 0.15
    assert "Diameter error" in render_report(report, outlined)
    assert "dice" not in {*report.against.metrics, *build_report(model, dataset).metrics}


def test_build_report_first_screen_names_weak_class_chance_auc_and_unused_splits(dataset):
    def move_malignant_boxes(scan):
        return {"boxes": (Box((0, 0, 20, 20), "malignant", "given"),)} if scan.label == "malignant" else {}

    report = build_report(make_named_model(), replace_scans(dataset, move_malignant_boxes))
    assert report.weaknesses[0] == "By class, Top-1 CorLoc is 0.0% for malignant, against 100.0% for benign."
    assert not any("chance" in warning or "--split all" in warning for warning in report.cautions)

    def shuffle(scan):
        return {"label": dataset.classes[scan.id % 2], "boxes": (), "split": "test" if scan.id < 12 else "train"}

    warnings = " ".join(build_report(make_named_model(), replace_scans(dataset, shuffle)).cautions)
    assert "AUC for malignant is compatible with chance" in warnings
    assert "18 of the dataset's 30 labelled images are outside the test split" in warnings


def test_evaluate_clips_only_reports_file_level_metrics_reproducible_from_csv(clip_dataset, tmp_path):
    model_path = write_toy_model(tmp_path / "m.onnx", calibration=FITTED)
    baseline_path = write_toy_model(tmp_path / "o.onnx")
    report = evaluate.evaluate(model_path, clip_dataset.root / "d.json", tmp_path, split="all", against=baseline_path)
    with (tmp_path / "private-files.csv").open(encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))
    targets = [row["label"] == "malignant" for row in rows]
    scores = [float(row["p_malignant"]) for row in rows]
    assert (report.level, report.files, len(rows)) == ("file", 20, 20)
    assert report.against.metrics["auc"].model == pytest.approx(roc_auc_score(targets, scores))
    assert report.against.metrics["brier"].model == report.reliability["severe"].brier.value
    assert report.reliability["severe"].brier.value == pytest.approx(brier_score_loss(targets, scores))
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "undefined" not in html.split('id="against"')[1].split("</section>")[0]

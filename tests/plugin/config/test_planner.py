import math
import re

import pytest
from mmengine.config import Config
from msgspec.structs import replace

from mmdet_wsal.plugin.config.overrides import parse_options
from mmdet_wsal.plugin.config.planner import Fingerprint, plan_canvas, plan_max_zoom, plan_step_count
from mmdet_wsal.plugin.config.presets import make_config


@pytest.mark.parametrize(
    ("aspect_ratio", "lesion_scale", "expected"),
    [(1.25, 0.3, (210, 168)), (0.8, 0.3, (168, 210)), (1.25, 0.02, (280, 224)), (9, None, (266, 126))],
)
def test_plan_canvas_fingerprint_sets_aspect_ratio_and_size(aspect_ratio, lesion_scale, expected):
    assert plan_canvas(Fingerprint(aspect_ratio, lesion_scale), side_range=(188, 250), multiple=14) == expected


def test_plan_max_zoom_smaller_lesions_increase_zoom():
    assert [plan_max_zoom(Fingerprint(1, scale), (200, 200), 126) for scale in (0.4, 0.14, 0.01)] == [2.5, 3.6, 5]


def test_plan_step_count_more_images_grows_sublinearly():
    steps = {image_count: plan_step_count(image_count, 1000) for image_count in (200, 1000, 20_000)}
    assert steps[200] < steps[1000] == 1000 < steps[20_000] < 20 * steps[1000]


@pytest.mark.slow
def test_config_command_default_preset_prints_and_writes_plan(cli, dataset_file, tmp_path):
    stdout = cli("config", dataset_file, "--out", tmp_path / "c.py").stdout
    cfg = Config.fromfile(tmp_path / "c.py")
    assert f"model.canvas={cfg.model.canvas}" in stdout
    assert all(message in stdout for message in cfg.plan)


@pytest.mark.slow
def test_plan_explicit_settings_are_kept(dataset_file):
    cfg = make_config(dataset_file, preset="default", options={"model.canvas": (70, 70), "train_cfg.max_iters": 9999})
    assert (cfg.model.canvas, cfg.train_cfg.max_iters) == ((70, 70), 9999)
    assert not any("canvas" in message or "max_iters" in message for message in cfg.plan)


@pytest.mark.slow
def test_plan_larger_canvas_lowers_step_limit(dataset_file):
    def get_planned_steps(canvas):
        options = {"model.canvas": canvas, "steps_per_1000_images": 10**6}
        return make_config(dataset_file, preset="default", options=options).train_cfg.max_iters

    assert get_planned_steps((210, 168)) == 3000 > get_planned_steps((280, 224))


@pytest.mark.slow
def test_plan_unreadable_held_out_splits_is_unchanged(dataset_file, write_mapped_dataset, tmp_path):
    train_only_file = write_mapped_dataset(
        tmp_path / "d.json", lambda scan: scan if scan.split == "train" else replace(scan, boxes=(), path="missing.png")
    )
    expected = make_config(dataset_file, preset="default")
    assert make_config(train_only_file, preset="default").plan == expected.plan
    assert math.prod(expected.model.canvas) > 0


@pytest.mark.slow
def test_plan_capped_canvas_names_override_that_resolves_small_lesions(write_mapped_dataset, tmp_path):
    dataset_file = write_mapped_dataset(
        tmp_path / "d.json",
        lambda scan: replace(scan, boxes=tuple(replace(box, xyxy=(40, 40, 48, 48)) for box in scan.boxes)),
    )
    message = make_config(dataset_file, preset="default").plan[1]
    pixels, override = re.search(r'spans only (\d+) pixels.*--cfg-options "(.+)"', message).groups()
    assert int(pixels) < 20
    assert "spans 24 pixels." in make_config(dataset_file, preset="default", options=parse_options([override])).plan[1]

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from PIL import Image

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.plugin.config.presets import find_preset_files, load_preset, make_config, resolve_config, write_config
from mmdet_wsal.plugin.engine import WsalRunner
from mmdet_wsal.utils.errors import InputError

WSAL_OPTIONS = {"model.backbone.pretrained": False, "model.canvas": (112, 112)}
MMDET_OPTIONS = {
    "model.backbone.init_cfg": None,
    "model.roi_head.canvas": (96, 96),
    "model.train_cfg.rcnn.sampler.num": 8,
}
VOC_TEMPLATE = """<annotation><filename>%s</filename><size><width>90</width><height>120</height></size>
<object><name>{}</name>
<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>80</xmax><ymax>100</ymax></bndbox></object></annotation>"""


def train_one_step(dataset_file, preset, work_dir):
    options = {"train_cfg.max_iters": 1, "val_cfg": None, "default_hooks.checkpoint.save_last": False}
    options |= MMDET_OPTIONS if preset == "faster_rcnn" else WSAL_OPTIONS
    cfg = make_config(dataset_file, preset=preset, options=options)
    cfg.work_dir = str(work_dir)
    runner = WsalRunner.from_cfg(cfg)
    runner.train()
    return runner


def test_load_preset_unknown_name_raises_with_choices():
    with pytest.raises(InputError, match="default, fast"):
        load_preset("quick")


@pytest.mark.slow
@pytest.mark.parametrize("preset", sorted(set(find_preset_files()) - {"stanford_dogs"}))
def test_preset_one_step_updates_every_trainable_parameter(dataset_file, tmp_path, preset):
    runner = train_one_step(dataset_file, preset, tmp_path)
    trainable = {parameter for parameter in runner.detector.parameters() if parameter.requires_grad}
    assert set(runner.optim_wrapper.optimizer.state) == trainable


@pytest.mark.slow
def test_paper_preset_defaults_match_published_model(dataset_file):
    cfg = make_config(dataset_file, preset="paper")
    detector = MODELS.build(cfg.model)
    convolutions = [layer for layer in detector.backbone.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert [layer.weight.requires_grad for layer in convolutions] == [False] * 4 + [True] * 9
    assert detector.rpn_head.objectness.kernel_size == detector.rpn_head.regression.kernel_size == (3, 3)
    assert (detector.rpn_head.stride, detector.roi_head.fc2.out_features) == (16, 2048)
    assert (cfg.train_cfg.max_iters, cfg.train_dataloader.batch_size) == (160_000, 2)


@pytest.mark.slow
def test_stanford_dogs_preset_original_layout_trains(tmp_path):
    for breed in ("n02088466-bloodhound", "n02089973-English_foxhound", "n02085620-Chihuahua"):
        for directory in ("Images", "Annotation"):
            (tmp_path / directory / breed).mkdir(parents=True)
        for index in range(8):
            name = f"{breed[:9]}_{index}"
            pixels = torch.randint(256, (8, 6, 3), dtype=torch.uint8).numpy()
            Image.fromarray(pixels).resize((90, 120)).save(tmp_path / "Images" / breed / f"{name}.jpg")
            (tmp_path / "Annotation" / breed / name).write_text(VOC_TEMPLATE.format(breed[10:]))
    prepare(tmp_path, tmp_path / "dogs.json", keep_boxes=4, classes=("bloodhound", "English_foxhound"))
    runner = train_one_step(tmp_path / "dogs.json", "stanford_dogs", tmp_path / "run")
    assert (len(runner.dataset.classes), len(runner.dataset.scans)) == (2, 16)
    train_dataset = runner.train_dataloader.dataset
    assert sorted(map(train_dataset.get_image_label, train_dataset.strong_indices)) == [0, 0, 1, 1]


@pytest.mark.slow
def test_write_config_path_with_template_syntax_round_trips(write_mapped_dataset, tmp_path):
    directory = tmp_path / 'it\'s "é" {{fileDirname}} {{$HOME:x}}'
    dataset_file = write_mapped_dataset(directory / "d.json", lambda scan: scan)
    write_config(make_config(dataset_file, preset="default"), tmp_path / "c.py")
    assert Config.fromfile(tmp_path / "c.py").dataset_file == str(dataset_file)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["default", "paper", "faster_rcnn"])
def test_resolve_config_resolved_config_is_unchanged(dataset_file, preset):
    cfg = make_config(dataset_file, preset=preset)
    expected = cfg.to_dict()
    resolve_config(cfg, load_dataset(dataset_file))
    assert cfg.to_dict() == expected

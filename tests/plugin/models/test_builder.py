"""MMDetection's own backbones and necks inside `WsalDetector`."""

import pytest
import torch
from mmdet.registry import MODELS

from mmdet_wsal import Model
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.plugin.config.presets import make_config
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint
from mmdet_wsal.plugin.export import export_model
from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.utils.errors import InputError

pytestmark = pytest.mark.slow


def make_options(component, /, **settings):
    return {f"model.{component}.{key}": value for key, value in settings.items()}


SMALL = {"model.canvas": (96, 80), "model.roi_head.fc_channels": 16, "train_cfg.max_iters": 2, "val_cfg": None}
RESNET = make_options("backbone", type="ResNet", depth=18, base_channels=8)
FPN = make_options("neck", type="FPN", out_channels=16, num_outs=4, start_level=1)
DEFORMABLE_NECK = make_options("neck", type="CTResNetNeck", num_deconv_filters=[8], num_deconv_kernels=[4])
SWIN = make_options(
    "backbone", type="SwinTransformer", embed_dims=12, depths=(2, 1), num_heads=(1, 2), out_indices=(0, 1)
)
TIMM_SWIN = make_options(
    "backbone", name="swin_tiny_patch4_window7_224", out_indices=(0, 1), train_from="", pretrained=False
)


@pytest.mark.parametrize(
    ("options", "stride"),
    [(RESNET | FPN, 8), (SWIN, 4), (TIMM_SWIN | make_options("backbone.options", embed_dim=12), 4)],
    ids=["ResNet and FPN", "Swin", "timm Swin"],
)
def test_detector_third_party_backbone_trains_and_exports(dataset_file, tmp_path, options, stride):
    checkpoint = train_model(dataset_file, tmp_path, preset="fast", options=SMALL | options)
    assert MODELS.build(read_checkpoint(checkpoint)[1].model).rpn_head.stride == stride
    export_model(tmp_path, tmp_path / "m.onnx", fp32_only=True)
    dataset = load_dataset(dataset_file)
    assert len(Model.load(tmp_path / "m.onnx").predict(map(dataset.get_path, dataset.scans[:3]))) == 3


@pytest.mark.parametrize(
    ("neck", "stride"),
    [
        (None, 32),
        ({"type": "ChannelMapper", "out_channels": 8}, 4),
        ({"type": "CTResNetNeck", "num_deconv_filters": [8], "num_deconv_kernels": [4], "use_dcn": False}, 16),
        ([{"type": "FPN", "out_channels": 8, "num_outs": 4}, {"type": "BFP", "num_levels": 4}], 4),
    ],
)
def test_builder_mmdet_neck_infers_channels_and_stride(dataset_file, neck, stride):
    model_cfg = make_config(dataset_file, preset="fast", options=SMALL | RESNET).model
    detector = MODELS.build({**model_cfg, "neck": neck})
    assert detector.rpn_head.stride == stride
    assert detector.eval()(torch.zeros(1, 1, 160, 192)).boxes.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (make_options("backbone", type="Resnet"), 'no "Resnet" is registered'),
        (make_options("backbone", type="ResNet"), "model.backbone: ResNet .*depth"),
        (TIMM_SWIN | make_options("backbone", out_indices=(2, 5)), "no level 5"),
        (RESNET | DEFORMABLE_NECK, "compiled op"),
    ],
)
def test_builder_invalid_component_raises(dataset_file, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train_model(dataset_file, tmp_path, preset="fast", options=SMALL | options)


def test_train_corrupt_init_cfg_checkpoint_raises(dataset_file, tmp_path):
    (tmp_path / "weights.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    init_cfg = {"type": "Pretrained", "checkpoint": str(tmp_path / "weights.pth")}
    options = SMALL | RESNET | make_options("backbone", init_cfg=init_cfg)
    with pytest.raises(InputError, match=r"could not be downloaded or read.*init_cfg\.checkpoint=FILE"):
        train_model(dataset_file, tmp_path / "run", preset="fast", options=options)

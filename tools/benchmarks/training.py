"""Compare training throughput (images/s) with MMDetection's built-in classes. Run it on an idle machine.

    python -m tools.benchmarks.training DATASET.json

Each implementation runs in its own process. The timing covers whole steps, including data loading.
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS, RUNNERS
from mmengine.config import Config
from mmengine.hooks import Hook
from torch import Tensor

from mmdet_wsal.plugin.config.presets import make_config
from mmdet_wsal.plugin.models.backbones.timm_backbone import TimmBackbone
from tools.benchmarks.interleaving import measure_interleaved
from tools.mmdet_baseline import configure_training, make_mmdet_config

WARMUP_STEPS = 3
TARGET_SPEEDUPS = {("default", "classes"): 2, ("fast", "classes"): 2, ("fast", "stock"): 20}


@MODELS.register_module()
class RgbTimmBackbone(TimmBackbone):
    """Our backbone, adapted to the three identical channels of MMDetection's pipeline, with timm's own attention."""

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body(images[:, :1])


class StepTimerHook(Hook):
    """Records a timestamp per step, and stops training `seconds` after the warm-up."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.timestamps = list[float]()

    def after_train_iter(self, runner: Any, *args: Any, **options: Any) -> None:
        self.timestamps.append(time.perf_counter())
        runner.train_loop.stop_training = (
            len(self.timestamps) > WARMUP_STEPS and self.timestamps[-1] - self.timestamps[WARMUP_STEPS] > self.seconds
        )


def make_matched_mmdet_config(wsal_cfg: Config) -> Config:
    """Configure FasterRCNN, RPNHead and StandardRoIHead with our backbone, head sizes, batch size and optimizer."""
    cfg = make_mmdet_config(wsal_cfg.model.num_classes, wsal_cfg.model.canvas)
    model = wsal_cfg.model
    backbone = {**model.backbone, "type": "RgbTimmBackbone", "pretrained": False, "canvas": model.canvas}
    built_backbone = MODELS.build(backbone)
    width = model.neck.channels
    # All levels of a ViT have the same stride, so the baseline gets only the last, which is cheaper.
    start_level = len(built_backbone.strides) - len(set(built_backbone.strides))
    strides = built_backbone.strides[start_level:]
    cfg.model.backbone = backbone
    cfg.model.neck.update(
        in_channels=built_backbone.channels, out_channels=width, start_level=start_level, num_outs=len(strides)
    )
    cfg.model.rpn_head.update(in_channels=width, feat_channels=width)
    cfg.model.rpn_head.anchor_generator.update(strides=strides, scales=[4])
    cfg.model.roi_head.bbox_roi_extractor.update(out_channels=width, featmap_strides=strides)
    cfg.model.roi_head.bbox_head.update(in_channels=width, fc_out_channels=model.roi_head.fc_channels)
    cfg.model.train_cfg.rpn_proposal.update(nms_pre=model.rpn_head.candidates, max_per_img=model.rpn_head.proposals)
    cfg.model.train_cfg.rcnn.sampler.num = model.roi_head.samples
    cfg.model.data_preprocessor.pad_size_divisor = 1
    next(step for step in cfg.train_dataloader.dataset.pipeline if step.type == "Resize").keep_ratio = False
    cfg.train_dataloader.batch_size = wsal_cfg.train_dataloader.batch_size
    cfg.optim_wrapper.optimizer = {"type": "AdamW", "lr": 1e-4}
    return cfg


def measure_images_per_second(implementation: str, dataset_file: Path, preset: str, seconds: float) -> float:
    options = {"train_cfg.max_iters": 10**6, "val_cfg": None, "log_level": "ERROR"}
    cfg = make_config(dataset_file, preset=preset, options={**options, "default_hooks.checkpoint.interval": 10**6})
    with tempfile.TemporaryDirectory() as directory:
        if implementation != "ours":
            cfg = (
                make_matched_mmdet_config(cfg)
                if implementation == "classes"
                else make_mmdet_config(cfg.model.num_classes, cfg.model.canvas)
            )
            configure_training(cfg, dataset_file, Path(directory))
        cfg.work_dir = directory
        runner = RUNNERS.build(cfg)
        timer = StepTimerHook(seconds)
        runner.register_hook(timer)
        runner.train()
    timestamps = timer.timestamps[WARMUP_STEPS:]
    return cfg.train_dataloader.batch_size * (len(timestamps) - 1) / (timestamps[-1] - timestamps[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--seconds", type=float, default=15, help="duration of the timed steps, per implementation")
    parser.add_argument("--repeats", type=int, default=2, help="the best rate is reported")
    args = parser.parse_args()

    def measure_in_subprocess(entry: tuple[str, str]) -> float:
        preset, implementation = entry
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            return pool.submit(measure_images_per_second, implementation, args.dataset, preset, args.seconds).result()

    entries = sorted({*TARGET_SPEEDUPS, *((preset, "ours") for preset, _ in TARGET_SPEEDUPS)})
    rates = measure_interleaved(measure_in_subprocess, entries, args.repeats)
    for (preset, baseline), target in TARGET_SPEEDUPS.items():
        our_rate = max(rates[preset, "ours"])
        baseline_rate = max(rates[preset, baseline])
        name = (
            "MMDetection's classes, our backbone and sizes"
            if baseline == "classes"
            else "MMDetection's Faster R-CNN R18-FPN"
        )
        print(
            f"{preset}: {our_rate:.1f} images/s; {name}: {baseline_rate:.1f}. "
            f"{our_rate / baseline_rate:.1f}x, target {target}x."
        )


if __name__ == "__main__":
    main()

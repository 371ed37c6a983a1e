"""Trains MMDetection's Faster R-CNN for a fixed time, and converts its detections to `Proposals` for evaluation."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from mmdet.apis import inference_detector
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.runtime.proposals import Proposals
from tools.mmdet_baseline import configure_training, make_mmdet_config


class _TimeLimitHook(Hook):
    def __init__(self, seconds: float) -> None:
        self.deadline = time.perf_counter() + seconds

    def before_train(self, runner: Any) -> None:
        weights = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).state_dict()
        runner.model.backbone.load_state_dict(weights)

    def after_train_iter(self, runner: Any, *args: Any, **options: Any) -> None:
        runner.train_loop.stop_training = time.perf_counter() > self.deadline


def train_mmdet_baseline(
    dataset_file: Path, work_dir: Path, *, seconds: float, seed: int
) -> Callable[[Dataset, Sequence[Scan]], Iterator[Proposals]]:
    cfg = make_mmdet_config(len(load_dataset(dataset_file).classes), (256, 256))
    configure_training(cfg, dataset_file, work_dir)
    cfg.randomness = {"seed": seed}
    runner = Runner.from_cfg(cfg)
    runner.register_hook(_TimeLimitHook(seconds))
    model = runner.train().eval()
    model.cfg = runner.cfg

    def propose_scans(dataset: Dataset, scans: Sequence[Scan]) -> Iterator[Proposals]:
        class_count = len(dataset.classes)
        for scan in scans:
            instances = inference_detector(model, str(dataset.get_path(scan))).pred_instances.cpu()
            class_scores = torch.nn.functional.one_hot(instances.labels, class_count) * instances.scores[:, None]
            probabilities = torch.cat([class_scores, 1 - instances.scores[:, None]], 1).numpy()
            max_scores = probabilities[:, :-1].max(0, initial=1e-6)
            logits = np.log(np.append(max_scores, 1 + 1e-6 - max_scores.max()))
            yield Proposals(instances.bboxes.numpy(), probabilities, probabilities, logits)

    return propose_scans

"""The baseline of the benchmarks and experiments: MMDetection's Faster R-CNN R18-FPN, with its default settings."""

from pathlib import Path

import mmdet
from mmengine.config import Config

from mmdet_wsal.data.coco_export import export_coco
from mmdet_wsal.data.store import load_dataset


def make_mmdet_config(class_count: int, size: tuple[int, int]) -> Config:
    cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py")
    cfg.model.backbone.update(depth=18, init_cfg=None)
    cfg.model.neck.in_channels = [64, 128, 256, 512]
    cfg.model.roi_head.bbox_head.num_classes = class_count
    cfg.model.roi_head.bbox_roi_extractor.roi_layer.use_torchvision = True
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        next(step for step in loader.dataset.pipeline if step.type == "Resize").scale = size
    return cfg


def configure_training(cfg: Config, dataset_file: Path, work_dir: Path) -> None:
    """Configure an MMDetection config to train on the dataset's boxed train images, until a hook stops it."""
    dataset = load_dataset(dataset_file)
    export_coco(dataset, work_dir / "coco", overwrite=True)
    loader = cfg.train_dataloader
    loader.update(num_workers=0, persistent_workers=False, sampler={"type": "InfiniteSampler"}, batch_sampler=None)
    loader.dataset.update(
        data_root=str(work_dir / "coco"), ann_file="train.json", metainfo={"classes": dataset.classes}
    )
    loader.dataset.data_prefix.img = ""
    cfg.train_cfg = {"type": "IterBasedTrainLoop", "max_iters": 10**6}
    # The default learning rate assumes a batch size of 16, and the default warm-up is longer than these runs.
    cfg.optim_wrapper.optimizer.lr *= loader.batch_size / cfg.auto_scale_lr.base_batch_size
    cfg.param_scheduler = {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 20}
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.default_hooks.checkpoint = None
    cfg.update(work_dir=str(work_dir), log_level="ERROR")

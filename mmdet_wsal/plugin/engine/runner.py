"""The runner for `wsal-cli train`, `mim train` and `mim test`."""

import copy
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import msgspec
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import barrier, is_main_process
from mmengine.evaluator import Evaluator
from mmengine.hooks import EMAHook
from mmengine.model import is_model_wrapper
from mmengine.registry import RUNNERS
from mmengine.runner import set_random_seed

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.snapshot import SNAPSHOT_FILE_NAME, check_images_exist, load_snapshot, pseudonymize_dataset
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.plugin.compat import RunnerAdapter
from mmdet_wsal.plugin.config.mmdet_two_stage import CLASS_LAYER_PREFIXES, is_mmdet_detector
from mmdet_wsal.plugin.config.presets import resolve_config, set_dataset_file, write_config
from mmdet_wsal.plugin.config.trainability import check_trainable, detect_box_supervision
from mmdet_wsal.plugin.engine.checkpoints import RunInfo, find_latest_checkpoint, read_checkpoint, read_weights
from mmdet_wsal.plugin.engine.devices import configure_amp_dtype, get_default_worker_count, raise_malloc_thresholds
from mmdet_wsal.plugin.engine.hooks import DivergenceHook
from mmdet_wsal.plugin.engine.metric import WsalMetric
from mmdet_wsal.plugin.engine.weight_transfer import adapt_state_dict
from mmdet_wsal.plugin.engine.work_dir import CONFIG_NAME, check_work_dir_unused, clear_checkpoints, lock_work_dir
from mmdet_wsal.plugin.models import WsalDetector
from mmdet_wsal.utils.atomic_write import remove_stale_temp_files
from mmdet_wsal.utils.errors import InputError


@RUNNERS.register_module()
class WsalRunner(RunnerAdapter):
    """mmengine's runner, plus config resolution, strict checkpoint validation and a protected work directory.

    The work directory is self-contained: it gets the resolved config and a snapshot of the dataset file.
    """

    dataset: Dataset
    source_dataset_file: str | None = None  # the file that the snapshot was copied from
    source_run: RunInfo | None = None  # the metadata of the checkpoint in `cfg.load_from`
    has_box_supervision = True  # False if the model has been trained on image or bag labels only

    @classmethod
    def from_cfg(cls, cfg: Config) -> Self:
        cfg = copy.deepcopy(cfg)
        if cfg.resume and not cfg.load_from:
            latest = find_latest_checkpoint(Path(cfg.work_dir).resolve())
            cfg.resume = latest is not None
            cfg.load_from = latest and str(latest)
        if not cfg.dataset_file and not cfg.resume:
            raise InputError("The config's dataset_file is not set. Pass --cfg-options dataset_file=DATASET.json.")
        source_dataset_file = str(Path(cfg.dataset_file).resolve()) if cfg.dataset_file else None
        if source_dataset_file and Path(source_dataset_file).name == SNAPSHOT_FILE_NAME:
            source_dataset_file = cfg.get("current_dataset_file")
        if cfg.resume:
            cfg.dataset_file = str(Path(cfg.load_from).resolve().parent / SNAPSHOT_FILE_NAME)
        dataset = _load_dataset_or_snapshot(Path(cfg.dataset_file), source_dataset_file)
        resolve_config(cfg, dataset)

        runner = super().from_cfg(cfg)
        runner.dataset = dataset
        runner.source_dataset_file = source_dataset_file
        if cfg.load_from:
            runner._prepare_initial_weights(Path(cfg.load_from))
        return runner

    def _prepare_initial_weights(self, checkpoint_path: Path) -> None:
        """Adapt the checkpoint to the model, and raise on a mismatch. mmengine would leave those weights random."""
        checkpoint = read_weights(checkpoint_path)
        # A standard MMDetection detector may also start from a checkpoint of another task, which has no metadata.
        if not is_mmdet_detector(self.cfg.model) or "wsal" in checkpoint.get("meta", {}):
            self.source_run = read_checkpoint(checkpoint_path)[1]
            self._set_box_supervision(self.source_run.has_box_supervision)
        state_dict = checkpoint["state_dict"]
        self._initial_weights = adapt_state_dict(state_dict, self.source_run, self.detector, self.dataset.classes)
        self._missing_keys = [key for key in self.detector.state_dict() if key not in self._initial_weights]
        optional_prefixes = ("class_bias", "mask_head.", *CLASS_LAYER_PREFIXES)
        self._raise_on_key_mismatch([key for key in self._missing_keys if not key.startswith(optional_prefixes)])
        if self.source_run:
            unexpected_keys = state_dict.keys() - self._initial_weights.keys()
            self._raise_on_key_mismatch(sorted(key for key in unexpected_keys if key.startswith("backbone.")))
        if self.cfg.resume:
            self._check_exact_match()
        # The checkpoint replaces the pretrained weights, so skip their download.
        backbone: Any = self.detector.backbone
        backbone.pretrained = False
        backbone.init_cfg = None

    def _set_box_supervision(self, has_box_supervision: bool) -> None:
        self.has_box_supervision = has_box_supervision
        self.detector.localize_by_attention = not has_box_supervision

    def _check_exact_match(self) -> None:
        """Resuming and testing need the checkpoint's own classes and every weight."""
        if self.source_run:
            self.source_run.check_classes(self.dataset, self.cfg.load_from, self.cfg.dataset_file)
        self._raise_on_key_mismatch(self._missing_keys)

    def _raise_on_key_mismatch(self, keys: list[str]) -> None:
        if not keys:
            return
        if self.source_run:
            hint = f"Use the preset ({self.source_run.preset}) and the model settings that it was trained with."
        else:
            hint = "Pass the config that it was trained with as --model."
        raise InputError(f"{self.cfg.load_from} does not match the config's model at key {keys[0]}. {hint}")

    @property
    def detector(self) -> WsalDetector:
        """The model without its distributed wrapper."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    @property
    def ema_detector(self) -> WsalDetector:
        """The EMA model, which is saved and evaluated. Without an EMAHook, this is `detector`."""
        return next((hook.ema_model.module for hook in self.hooks if isinstance(hook, EMAHook)), self.detector)

    def set_randomness(self, *args: Any, **kwargs: Any) -> None:
        super().set_randomness(*args, **kwargs)
        # Seed augmentation per rank. `self.seed` stays equal on all ranks, because they shard one sampler stream.
        set_random_seed(self.seed, diff_rank_seed=True)

    def build_model(self, model: Any) -> Any:
        try:
            return super().build_model(model)
        except (TypeError, KeyError) as error:
            raise InputError(f"The model cannot be built: {error}. Check the config's `model` settings.") from error

    def build_evaluator(self, evaluator: Any) -> Evaluator:
        evaluator = super().build_evaluator(evaluator)
        for metric in evaluator.metrics:
            if isinstance(metric, WsalMetric):
                metric.flag_class_count = self.dataset.flag_class_count
        return evaluator

    def dump_config(self) -> None:
        """No-op: only training writes the config, so testing does not modify a work directory's copy."""

    def train(self) -> Any:
        work_dir = Path(self.work_dir)
        if not self.cfg.resume:
            source_has_boxes = self.source_run is not None and self.has_box_supervision
            self._set_box_supervision(
                detect_box_supervision(self.cfg, self.dataset, source_has_box_supervision=source_has_boxes)
            )
        check_trainable(self.cfg, self.dataset, has_box_supervision=self.has_box_supervision)
        if not self.has_box_supervision:
            self.logger.warning(
                "The train split has no boxes, so the model is trained as a classifier and its lesion locations are "
                "approximate. To add boxes, export it and run `wsal-cli select-queries`."
            )
        self._check_snapshot_images("train")
        with lock_work_dir(work_dir) if is_main_process() else nullcontext():
            if not self._is_resuming_in_place and not self.cfg.overwrite:
                check_work_dir_unused(work_dir)
            self._configure_for_hardware()
            self.register_hook(DivergenceHook())
            return super().train()

    def test(self) -> dict[str, float]:
        self._check_snapshot_images("test")
        return super().test()

    def _check_snapshot_images(self, split: str) -> None:
        if Path(self.cfg.dataset_file).name != SNAPSHOT_FILE_NAME:
            return
        scans = self.dataset.split(split)
        if split != "train" or not self.cfg.train_dataloader.dataset.get("unlabelled"):
            supervision = supervise(self.dataset)
            scans = [
                scan
                for scan in scans
                if supervision[scan.id].state != "unlabelled" or (split == "train" and supervision[scan.id].bag)
            ]
        hint = "Then pass that file to `train`, or to mim as --cfg-options dataset_file=DATASET.json."
        check_images_exist(self.dataset, scans, hint=hint)

    def _configure_for_hardware(self) -> None:
        raise_malloc_thresholds()
        configure_amp_dtype(self.optim_wrapper)
        if self.train_dataloader_cfg.num_workers is None:
            self.train_dataloader_cfg.num_workers = get_default_worker_count()
        loop_cfg = self.train_loop_cfg
        if self.cfg.get("share_steps"):
            # Each rank takes a full batch, so divide the steps, and apply Adam's square-root scaling rule.
            steps_per_rank = math.ceil(loop_cfg.max_iters / self.world_size)
            loop_cfg.max_iters = self.source_run.steps if self.source_run and self.cfg.resume else steps_per_rank
            self.optim_wrapper.optimizer.lr *= self.world_size**0.5
        for message in self.cfg.plan:
            self.logger.info(f"Plan: {message}")
        self.logger.info(f"Training on {get_device()}, for {loop_cfg.max_iters} steps.")

    def load_or_resume(self) -> None:
        if self.cfg.load_from and not self.cfg.resume and self.is_training:
            for detector in (self.detector, self.ema_detector):
                detector.load_state_dict(self._initial_weights, strict=False)
        elif self.cfg.load_from:
            self._check_exact_match()
            super().load_or_resume()
        # Modify the work directory only after the images and weights have loaded, so bad input destroys nothing.
        if self.is_training:
            barrier()
            if is_main_process():
                self._initialize_work_dir(Path(self.work_dir))

    @property
    def _is_resuming_in_place(self) -> bool:
        return self.cfg.resume and Path(self.cfg.load_from).resolve().parent == Path(self.work_dir).resolve()

    def _initialize_work_dir(self, work_dir: Path) -> None:
        """Delete a previous run's checkpoints, and write the dataset snapshot and the resolved config."""
        stored_cfg = copy.deepcopy(self.cfg)
        if stored_cfg.resume:
            stored_cfg.resume = False
            stored_cfg.load_from = None
        if not self._is_resuming_in_place:
            start_checkpoint = clear_checkpoints(work_dir, stored_cfg.load_from and Path(stored_cfg.load_from))
            stored_cfg.load_from = start_checkpoint and str(start_checkpoint)
        remove_stale_temp_files(work_dir / CONFIG_NAME)
        snapshot_path = work_dir / SNAPSHOT_FILE_NAME
        if Path(self.cfg.dataset_file).resolve() != snapshot_path.resolve():
            save_dataset(pseudonymize_dataset(self.dataset), snapshot_path)
        set_dataset_file(stored_cfg, str(snapshot_path))
        stored_cfg.update(current_dataset_file=self.source_dataset_file, overwrite=False)
        write_config(stored_cfg, work_dir / CONFIG_NAME)

    def save_checkpoint(self, *args: Any, meta: dict[str, Any] | None = None, **kwargs: Any) -> None:
        pixel_hashes = {scan.pixel_hash for scan in self.train_dataloader.dataset.scans}
        run_info = RunInfo(
            preset=self.cfg.preset,
            model=self.cfg.model.to_dict(),
            classes=self.dataset.classes,
            steps=self.max_iters,
            trained_on=tuple(sorted(pixel_hashes.union(self.source_run.trained_on if self.source_run else ()))),
            dataset_file=self.source_dataset_file,
            has_box_supervision=self.has_box_supervision,
        )
        super().save_checkpoint(*args, meta={**(meta or {}), "wsal": msgspec.to_builtins(run_info)}, **kwargs)


def _load_dataset_or_snapshot(path: Path, source_dataset_file: str | None) -> Dataset:
    """If a snapshot's images have moved, rewrite it with their new paths, because each dataloader reopens it."""
    if path.name != SNAPSHOT_FILE_NAME:
        return load_dataset(path)
    dataset = load_snapshot(path, source_dataset_file)
    if dataset != load_dataset(path):
        save_dataset(dataset, path)
    return dataset

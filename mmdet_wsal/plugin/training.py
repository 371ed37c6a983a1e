"""The Python entry points for training. They use the same runner as `mim train`."""

from collections.abc import Mapping
from pathlib import Path

from mmengine.config import Config

from mmdet_wsal.data.snapshot import SNAPSHOT_FILE_NAME, pseudonymize_dataset
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.plugin.compat.log_filter import ITERATION_PATTERN, hide_from_console
from mmdet_wsal.plugin.config.fine_tuning import get_fine_tuning_options
from mmdet_wsal.plugin.config.mmdet_two_stage import MMDET_PRESET, load_model_options
from mmdet_wsal.plugin.config.overrides import apply_options
from mmdet_wsal.plugin.config.presets import load_preset, make_config
from mmdet_wsal.plugin.engine import ProgressHook, WsalRunner
from mmdet_wsal.plugin.engine.checkpoints import (
    START_CHECKPOINT_NAME,
    find_latest_checkpoint,
    find_start_checkpoint,
    read_checkpoint,
    read_weights,
)
from mmdet_wsal.plugin.engine.devices import use_device
from mmdet_wsal.plugin.engine.work_dir import CONFIG_NAME, check_work_dir_unused, lock_work_dir
from mmdet_wsal.plugin.export import export_model
from mmdet_wsal.utils.atomic_write import check_output_paths
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback


def build_run_config(
    dataset_file: Path,
    *,
    preset: str | None = None,
    model: Path | None = None,
    start_from: Path | None = None,
    options: Mapping[str, object] | None = None,
) -> Config:
    """Return the resolved config of a new run.

    Fine-tuning from `start_from` reuses that run's model config, unless `model` or a different `preset` is given.
    `options` take precedence over all derived settings.
    """
    derived_options: dict[str, object] = {}
    checkpoint_path = start_from and find_start_checkpoint(start_from).resolve()
    if model:
        if preset not in (None, MMDET_PRESET):
            raise InputError(f"--model implies --preset {MMDET_PRESET}; got --preset {preset}. Omit --preset.")
        preset = MMDET_PRESET
        derived_options = load_model_options(model, make_config(dataset_file, preset=MMDET_PRESET))
    elif checkpoint_path and "wsal" in read_weights(checkpoint_path).get("meta", {}):
        preset = preset or read_checkpoint(checkpoint_path)[1].preset
        derived_options = get_fine_tuning_options(load_preset(preset), load_dataset(dataset_file), checkpoint_path)
    elif checkpoint_path and not preset:
        raise InputError(f"{checkpoint_path} was not written by mmdet-wsal. Pass its model's config with --model.")
    cfg = make_config(dataset_file, preset=preset or "default", options={**derived_options, **(options or {})})
    if checkpoint_path:
        cfg.load_from = str(checkpoint_path)
        cfg.started_from = str(checkpoint_path)
    return cfg


def train_model(
    dataset_file: Path,
    work_dir: Path,
    *,
    preset: str | None = None,
    model: Path | None = None,
    start_from: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    seed: int | None = None,
    device: str = "auto",
    options: Mapping[str, object] | None = None,
    progress: ProgressCallback | None = None,
) -> Path:
    """Train in `work_dir` and return the last checkpoint. With `progress`, per-step logs go only to the log file."""
    if resume and overwrite:
        raise InputError("--resume continues a run, and --overwrite replaces it. Pass only one.")
    options = {**(options or {})}
    if seed is not None and options.setdefault("randomness.seed", seed) != seed:
        raise InputError(f"--seed {seed} and randomness.seed={options['randomness.seed']} differ. Pass only one.")
    check_output_paths([work_dir / CONFIG_NAME], overwrite=True, flag="--work-dir")
    is_resuming = resume and find_latest_checkpoint(work_dir) is not None
    start_checkpoint = work_dir / START_CHECKPOINT_NAME
    if resume and not is_resuming and not start_from and start_checkpoint.exists():
        raise InputError(f"{work_dir} stopped before its first checkpoint. Restart it with --from {start_checkpoint}.")

    if is_resuming:
        cfg = _load_resumed_config(dataset_file, work_dir, preset, model, start_from, options)
    else:
        cfg = build_run_config(dataset_file, preset=preset, model=model, start_from=start_from, options=options)
    cfg.work_dir = str(work_dir)
    cfg.overwrite = overwrite or cfg.overwrite

    # The runner repeats these checks for `mim train`, but only after it has created a log directory in `work_dir`.
    with use_device(device), lock_work_dir(work_dir):
        if not is_resuming and not cfg.overwrite:
            check_work_dir_unused(work_dir)
        runner = WsalRunner.from_cfg(cfg)
        if is_resuming and supervise(runner.dataset) != supervise(pseudonymize_dataset(load_dataset(dataset_file))):
            runner.logger.warning(
                f"{dataset_file} has changed since the run began; resuming uses the labels in the run's snapshot. "
                f"To train on the new labels, fine-tune in another --work-dir with --from {work_dir}."
            )
        if progress:
            runner.register_hook(ProgressHook(progress))
            hide_from_console(runner.logger, ITERATION_PATTERN)
        runner.train()
    return find_latest_checkpoint(work_dir) or work_dir


def _load_resumed_config(
    dataset_file: Path,
    work_dir: Path,
    preset: str | None,
    model: Path | None,
    start_from: Path | None,
    options: Mapping[str, object],
) -> Config:
    """Load the run's stored config. The arguments may repeat the original ones, but must not contradict them."""
    for name in (CONFIG_NAME, SNAPSHOT_FILE_NAME):
        if not (work_dir / name).is_file():
            raise InputError(
                f"{work_dir / name} is missing, so the run cannot be resumed. Start a new run with --from {work_dir}."
            )
    cfg = Config.fromfile(work_dir / CONFIG_NAME)
    original_start = cfg.get("started_from") or cfg.load_from
    seed = options.get("randomness.seed", cfg.randomness.seed)
    max_iters = options.get("train_cfg.max_iters", cfg.train_cfg.max_iters)
    setting_matches = {
        f"dataset than {dataset_file}": load_dataset(dataset_file).id == load_dataset(work_dir / SNAPSHOT_FILE_NAME).id,
        f"preset than {preset}": preset in (None, cfg.preset),
        f"model than {model}": (
            not model or build_run_config(dataset_file, model=model, options=options).model == cfg.model
        ),
        f"checkpoint than {start_from}": (
            not start_from or (original_start and Path(original_start).is_relative_to(start_from.resolve()))
        ),
        f"seed ({cfg.randomness.seed}, not {seed})": seed == cfg.randomness.seed,
        f"train_cfg.max_iters ({cfg.train_cfg.max_iters}, not {max_iters})": max_iters == cfg.train_cfg.max_iters,
    }
    if mismatches := [setting for setting, matches in setting_matches.items() if not matches]:
        raise InputError(
            f"{work_dir} began with another {mismatches[0]}, and --resume continues a run with its original settings. "
            f"Repeat the original command, or fine-tune its weights: pass --from {work_dir} and another --work-dir."
        )
    apply_options(cfg, {**options, "resume": True, "load_from": None})
    cfg.update(dataset_file=str(dataset_file), started_from=original_start)
    return cfg


def train_and_export(
    dataset_file: Path,
    work_dir: Path,
    *,
    preset: str = "fast",
    seed: int = 0,
    options: Mapping[str, object] | None = None,
    fp32_only: bool = False,
) -> Path:
    """Train or resume a run without validation or console output, and return the path of its ONNX model."""
    options = {"randomness.seed": seed, "log_level": "ERROR", "val_cfg": None, **(options or {})}
    train_model(dataset_file, work_dir, preset=preset, resume=True, options=options)
    model_path = work_dir / "model.onnx"
    export_model(work_dir, model_path, fp32_only=fp32_only, log=lambda message: None)
    return model_path

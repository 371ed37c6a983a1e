"""`config`, `train` and `export`. Each imports torch and MMDetection when it is called."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mmdet_wsal.apis.types import Device, Log, StrPath, to_optional_path
from mmdet_wsal.evaluation.calibration.calibrated_model import DEFAULT_SENSITIVITY, CalibrationResult, check_sensitivity
from mmdet_wsal.utils.atomic_write import check_output_paths
from mmdet_wsal.utils.dependencies import require_training_dependencies
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.locking import reserve_output_path
from mmdet_wsal.utils.progress import ProgressCallback


def parse_cfg_options(assignments: Sequence[str]) -> dict[str, object]:
    """Parse the KEY=VALUE strings of `--cfg-options` into the `options` argument of `train`."""
    require_training_dependencies()
    if not assignments:
        return {}
    from mmdet_wsal.plugin.config.overrides import parse_options

    return parse_options(assignments)


def config(
    dataset_file: StrPath,
    out: StrPath,
    *,
    preset: str | None = None,
    model: StrPath | None = None,
    options: Mapping[str, object] | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Write a complete config for `mim train mmdetection`, and return the lines of its plan."""
    require_training_dependencies()
    if Path(out).suffix != ".py":
        raise InputError(f"--out must end in .py for a config; got {out}.")
    check_output_paths([Path(out)], overwrite=overwrite)
    from mmdet_wsal.plugin.config.presets import write_config
    from mmdet_wsal.plugin.training import build_run_config

    cfg = build_run_config(Path(dataset_file), preset=preset, model=to_optional_path(model), options=options)
    write_config(cfg, Path(out))
    return list(cfg.plan)


def train(
    dataset_file: StrPath,
    work_dir: StrPath,
    *,
    preset: str | None = None,
    model: StrPath | None = None,
    start_from: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    seed: int | None = None,
    device: Device = "auto",
    options: Mapping[str, object] | None = None,
    progress: ProgressCallback | None = None,
) -> Path:
    """Train a detector in `work_dir`, and return the path of its last checkpoint.

    Args:
        model: The config of an MMDetection two-stage detector, to train with the weak losses.
        start_from: A run or checkpoint to fine-tune. Its preset is the default.
        options: Config overrides, such as {"train_cfg.max_iters": 500}.
        progress: Called after each step. It replaces the per-step log lines on the terminal.
    """
    require_training_dependencies()
    from mmdet_wsal.plugin import training

    return training.train_model(
        Path(dataset_file),
        Path(work_dir),
        preset=preset,
        model=to_optional_path(model),
        start_from=to_optional_path(start_from),
        resume=resume,
        overwrite=overwrite,
        seed=seed,
        device=device,
        options=options,
        progress=progress,
    )


def export(
    run: StrPath,
    out: StrPath,
    *,
    dataset_file: StrPath | None = None,
    sensitivity: float = DEFAULT_SENSITIVITY,
    overwrite: bool = False,
    log: Log = print,
) -> CalibrationResult:
    """Export a run or checkpoint as one verified, calibrated ONNX file. `log` receives the result of each check."""
    require_training_dependencies()
    check_sensitivity(sensitivity)
    with reserve_output_path(Path(out), overwrite=overwrite):
        from mmdet_wsal.plugin import export as onnx_export

        return onnx_export.export_model(
            Path(run), Path(out), dataset_file=to_optional_path(dataset_file), sensitivity=sensitivity, log=log
        )

"""`infer`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from mmdet_wsal.apis.model_loading import load_model
from mmdet_wsal.apis.types import Device, Log, Precision, StrPath, to_optional_path
from mmdet_wsal.inference import job
from mmdet_wsal.inference.inputs import Shard
from mmdet_wsal.inference.job import InferenceResult
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

__all__ = ["InferenceResult", "infer"]


def infer(
    model: Model | StrPath,
    paths: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    device: Device = "auto",
    precision: Precision = "auto",
    overlays: bool = False,
    gallery: bool = False,
    dicom: bool = False,
    coco: bool = False,
    coco_ids: StrPath | None = None,
    patient_pattern: str | None = None,
    pixel_size: float | None = None,
    every_frame: bool = False,
    shard: str = "0/1",
    overwrite: bool = False,
    log: Log = print,
    progress: ProgressCallback = ignore_progress,
) -> InferenceResult:
    """Predict on every image and clip under `paths`, and write the results into the directory `out`.

    An interrupted job in `out` is resumed. `log` receives the device in use, and warnings about missing fonts.
    """
    parsed_shard = Shard.parse(shard)
    loaded = load_model(model, device, precision)
    log(f"Device: {loaded.device} ({loaded.session.provider}), {loaded.precision}.")
    if overlays or gallery:
        _log_missing_fonts(loaded.card.classes, log)
    return job.infer(
        loaded,
        [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths],
        Path(out),
        overlays=overlays,
        gallery=gallery,
        dicom=dicom,
        coco=coco,
        coco_ids=to_optional_path(coco_ids),
        patient_pattern=patient_pattern,
        pixel_size=pixel_size,
        every_frame=every_frame,
        shard=parsed_shard,
        overwrite=overwrite,
        progress=progress,
    )


def _log_missing_fonts(classes: tuple[str, ...], log: Log) -> None:
    from mmdet_wsal.visualization.overlays import get_display_name

    for name in classes:
        if (substitute := get_display_name(name, classes)) != name:
            log(f'No installed font can draw "{name}", so overlays say "{substitute}". Install one, such as Noto Sans.')

"""`inspect`."""

from pathlib import Path

from mmdet_wsal.apis.model_loading import load_model
from mmdet_wsal.apis.types import Device, Log, Precision, StrPath
from mmdet_wsal.inspection.findings import Findings
from mmdet_wsal.inspection.workflow import HTML_FILE_NAME, LABEL_ISSUES_FILE_NAME, inspect_dataset
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress


def inspect(
    dataset_file: StrPath,
    out: StrPath,
    *,
    model: StrPath | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
    log: Log = print,
    progress: ProgressCallback = ignore_progress,
) -> Findings:
    """Write the inspection page into the directory `out`. With `model`, also rank the likely label and box errors.

    `log` receives the warnings about the dataset, and the paths written.
    """
    if model is None and (device, precision) != ("auto", "auto"):
        raise InputError("--device and --precision require a model. Pass --model, or omit them.")
    output_directory = Path(out)
    loaded = (Path(model), load_model(model, device, precision)) if model else None
    findings = inspect_dataset(
        Path(dataset_file), output_directory, model=loaded, overwrite=overwrite, progress=progress
    )
    for _, warning in findings.collect_warnings():
        log(warning)
    if model:
        log(f"Wrote {output_directory / LABEL_ISSUES_FILE_NAME}.")
    log(f"Open {output_directory / HTML_FILE_NAME} in a browser.")
    return findings

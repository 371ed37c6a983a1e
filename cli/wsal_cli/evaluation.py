"""The commands that evaluate, calibrate and cross-validate."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mmdet_wsal import InputError, apis
from wsal_cli.options import (
    ALLOW_EXTRA_ARGUMENTS,
    CfgOptions,
    DatasetFile,
    Device,
    MmdetConfig,
    ModelFile,
    Overwrite,
    PixelSize,
    Precision,
    Preset,
    Seed,
    Sensitivity,
    StartFrom,
    collect_cfg_options,
)
from wsal_cli.terminal import print_blocks, show_progress

app = typer.Typer()

Split = Literal["test", "val", "train", "all"]
GroupColumns = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="Report subgroups by a spreadsheet column. Repeatable.")
]
ErrorExampleCount = Annotated[
    int, typer.Option(metavar="N", min=0, help="Example images per type of error; 0 for none.")
]
FileNames = Annotated[bool, typer.Option("--file-names", help="Show image paths, which may identify patients.")]


@app.command("evaluate", short_help="Score a model, and write a report.")
def run_evaluate(
    model: ModelFile,
    dataset: DatasetFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for report.html and report.json.")],
    split: Annotated[Split, typer.Option(help="The images to score.")] = "test",
    against: Annotated[
        Path | None, typer.Option(metavar="OTHER.onnx", help="Add the paired difference from this model.")
    ] = None,
    by: GroupColumns = None,
    pixel_size: PixelSize = None,
    misses: ErrorExampleCount = 4,
    file_names: FileNames = False,
    skip_trained: Annotated[
        bool, typer.Option("--skip-trained", help="Exclude patients that a model trained on, instead of failing.")
    ] = False,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier report in --out.")] = False,
) -> None:
    """Score a model on held-out patients, and write a report."""
    with show_progress("Evaluating") as progress:
        report = apis.evaluate(
            model,
            dataset,
            out,
            split=split,
            against=against,
            by=by or (),
            pixel_size=pixel_size,
            misses=misses,
            file_names=file_names,
            skip_trained=skip_trained,
            device=device,
            precision=precision,
            overwrite=overwrite,
            progress=progress,
        )
    print_blocks([*apis.summarize_report(report), *apis.describe_report_files(report, out)])


@app.command("calibrate", short_help="Recalibrate a model's probabilities and thresholds.")
def run_calibrate(
    model: ModelFile,
    dataset: DatasetFile,
    out: Annotated[Path, typer.Option(metavar="NEW.onnx", help="The recalibrated model.")],
    sensitivity: Sensitivity = 0.9,
    split: Annotated[Split, typer.Option(help="The images to fit to.")] = "val",
    overwrite: Overwrite = False,
) -> None:
    """Recalibrate a model's probabilities and thresholds on image labels. It needs no boxes and no torch."""
    with show_progress("Calibrating") as progress:
        calibrated = apis.calibrate(
            model, dataset, out, sensitivity=sensitivity, split=split, overwrite=overwrite, progress=progress
        )
    typer.echo("\n".join([*calibrated.lines, f"Wrote {out}."]))


@app.command("cross-validate", context_settings=ALLOW_EXTRA_ARGUMENTS, short_help="Cross-validate by patient.")
def run_cross_validate(
    context: typer.Context,
    dataset: DatasetFile,
    work_dir: Annotated[Path, typer.Option(metavar="CV", help="The directory for each fold's run, and the report.")],
    folds: Annotated[int, typer.Option(metavar="K", help="The number of folds.")] = 5,
    fold: Annotated[int | None, typer.Option(metavar="I", help="Run only this fold, from 1 to K.")] = None,
    preset: Preset = None,
    model: MmdetConfig = None,
    start_from: StartFrom = None,
    seed: Seed = None,
    cfg_options: CfgOptions = None,
    sensitivity: Sensitivity = 0.9,
    by: GroupColumns = None,
    pixel_size: PixelSize = None,
    misses: ErrorExampleCount = 4,
    file_names: FileNames = False,
    device: Device = "auto",
    resume: Annotated[bool, typer.Option("--resume", help="Resume CV, as repeating the command does.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Discard CV's folds, and restart.")] = False,
) -> None:
    """Train, calibrate and score a model for each fold of patients, and write one pooled report."""
    if resume and overwrite:
        raise InputError("--resume continues the folds, and --overwrite discards them. Pass only one.")
    options = apis.parse_cfg_options(collect_cfg_options(context, cfg_options))
    with show_progress("Training", slow=True) as progress:
        report = apis.cross_validate(
            dataset,
            work_dir,
            folds=folds,
            fold=fold,
            preset=preset,
            model=model,
            start_from=start_from,
            seed=seed,
            options=options,
            sensitivity=sensitivity,
            by=by or (),
            pixel_size=pixel_size,
            misses=misses,
            file_names=file_names,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    if report:
        print_blocks([*apis.summarize_report(report), *apis.describe_report_files(report, work_dir)])

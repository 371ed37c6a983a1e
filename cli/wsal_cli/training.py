"""The commands that train and export a model, and the demo."""

from pathlib import Path
from typing import Annotated

import typer

from mmdet_wsal import apis
from wsal_cli.options import (
    ALLOW_EXTRA_ARGUMENTS,
    CfgOptions,
    DatasetFile,
    Device,
    MmdetConfig,
    Overwrite,
    Preset,
    Seed,
    Sensitivity,
    StartFrom,
    collect_cfg_options,
)
from wsal_cli.terminal import print_blocks, show_progress

app = typer.Typer()


@app.command("config", context_settings=ALLOW_EXTRA_ARGUMENTS)
def run_config(
    context: typer.Context,
    dataset: DatasetFile,
    out: Annotated[Path, typer.Option(metavar="CONFIG.py")],
    preset: Preset = None,
    model: MmdetConfig = None,
    cfg_options: CfgOptions = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a complete config for `mim train mmdetection`."""
    options = apis.parse_cfg_options(collect_cfg_options(context, cfg_options))
    for line in apis.config(dataset, out, preset=preset, model=model, options=options, overwrite=overwrite):
        print(f"Plan: {line}")
    print(f"Wrote {out}.")
    print(f"Next: mim train mmdetection {out} --work-dir RUN")


@app.command("train", context_settings=ALLOW_EXTRA_ARGUMENTS)
def run_train(
    context: typer.Context,
    dataset: DatasetFile,
    work_dir: Annotated[Path, typer.Option(metavar="RUN", help="The directory for checkpoints and logs.")],
    preset: Preset = None,
    model: MmdetConfig = None,
    start_from: StartFrom = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume RUN with its own config and labels.")] = False,
    seed: Seed = None,
    device: Device = "auto",
    cfg_options: CfgOptions = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a detector: `config` and `mim train` in one."""
    with show_progress("Training", slow=True) as progress:
        apis.train(
            dataset,
            work_dir,
            preset=preset,
            model=model,
            start_from=start_from,
            resume=resume,
            overwrite=overwrite,
            seed=seed,
            device=device,
            options=apis.parse_cfg_options(collect_cfg_options(context, cfg_options)),
            progress=progress,
        )
    print(f"Next: wsal-cli export {work_dir} --out MODEL.onnx")


@app.command("export")
def run_export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's directory, or a checkpoint.")],
    out: Annotated[Path, typer.Option(metavar="MODEL.onnx")],
    dataset: Annotated[
        Path | None, typer.Option(metavar="DATASET.json", help="Verify and calibrate on this, not the run's snapshot.")
    ] = None,
    sensitivity: Sensitivity = 0.9,
    overwrite: Overwrite = False,
) -> None:
    """Write one verified, calibrated ONNX file."""
    apis.export(run, out, dataset_file=dataset, sensitivity=sensitivity, overwrite=overwrite)
    print(f"Wrote {out}.")


@app.command("demo")
def run_demo(
    out: Annotated[Path, typer.Option(metavar="DIR")] = Path("wsal-demo"),
    steps: Annotated[int, typer.Option(min=10, help="Training steps in each of the two rounds.")] = 180,
) -> None:
    """Run the whole loop on synthetic phantoms."""
    print_blocks(apis.summarize_report(apis.run_demo(out, steps=steps, log=lambda line: print(line, flush=True))))
    print("These scores are on synthetic phantoms, and say nothing of real scans.")
    print(f"Detections:   {out / 'detections.png'}")
    print(f"Report:       {out / 'study/round-2/report/report.html'}")
    print(f"Review page:  {out / 'study/batch-2/reader/index.html'}")

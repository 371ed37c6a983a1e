"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

DatasetFile = Annotated[Path, typer.Argument(metavar="DATASET.json", help="A dataset file from `prepare`.")]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="A model file from `export`.")]
Device = Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="auto uses CUDA if it works.")]
Precision = Annotated[
    Literal["auto", "fp32"], typer.Option(help="auto uses the int8 or fp16 variant that `export` verified.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]
Sensitivity = Annotated[
    float, typer.Option(metavar="FRACTION", help="The target sensitivity of the flag for the most severe class.")
]
PixelSize = Annotated[
    float | None, typer.Option(metavar="MM", help="Millimetres per pixel, for files without pixel spacing.")
]

PRESET_HELP = "default, fast, large, faster_rcnn, paper or stanford_dogs."
Preset = Annotated[str | None, typer.Option(metavar="NAME", help=PRESET_HELP)]
MmdetConfig = Annotated[
    Path | None, typer.Option(metavar="CONFIG.py", help="Use the model of this MMDetection two-stage config.")
]
StartFrom = Annotated[
    Path | None, typer.Option("--from", metavar="RUN", help="Fine-tune a run or checkpoint, with its preset.")
]
Seed = Annotated[
    int | None,
    typer.Option(min=0, max=2**31, metavar="N", help="Seeds initialization, sampling and augmentation. [default: 0]"),
]
CfgOptions = Annotated[
    list[str] | None, typer.Option(metavar="K=V ...", help="Config overrides, such as train_cfg.max_iters=500.")
]
ALLOW_EXTRA_ARGUMENTS = {"allow_extra_args": True}


def collect_cfg_options(context: typer.Context, cfg_options: CfgOptions) -> list[str]:
    """Return every K=V. As in mim, one --cfg-options takes many; Typer parses all but the first as extra arguments."""
    return [*(cfg_options or ()), *context.args]


def split_names(names: str) -> list[str]:
    """Split a comma-separated list, dropping blanks and repeats."""
    return list(dict.fromkeys(name.strip() for name in names.split(",") if name.strip()))

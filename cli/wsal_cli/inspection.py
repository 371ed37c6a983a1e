"""The command that visualizes a dataset."""

from pathlib import Path
from typing import Annotated

import typer

from mmdet_wsal import apis
from wsal_cli.options import DatasetFile, Device, Precision
from wsal_cli.terminal import show_progress

app = typer.Typer()


@app.command("inspect", short_help="Browse a dataset's images, boxes and likely errors.")
def run_inspect(
    dataset: DatasetFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for index.html and its thumbnails.")],
    model: Annotated[
        Path | None, typer.Option(metavar="MODEL.onnx", help="Also rank likely label and box errors with this model.")
    ] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier page in --out.")] = False,
) -> None:
    """Write a page of the images and boxes, with near-duplicates, lesion sizes, shortcuts and excluded files."""
    with show_progress("Inspecting") as progress:
        apis.inspect(
            dataset, out, model=model, device=device, precision=precision, overwrite=overwrite, progress=progress
        )

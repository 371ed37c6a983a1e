"""The command that serves a model."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from mmdet_wsal import apis
from wsal_cli.options import Device, ModelFile, PixelSize, Precision

app = typer.Typer()


@app.command("serve", short_help="Serve a model over HTTP, and as a DICOM node.")
def run_serve(
    model: ModelFile,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The HTTP port; 0 picks a free one.")] = 8000,
    token_file: Annotated[
        Path | None, Option(metavar="FILE", help="Holds the bearer token. Default: the variable WSAL_TOKEN.")
    ] = None,
    dicom_port: Annotated[
        int | None, Option(min=1, max=65535, metavar="N", help="Also receive images by C-STORE.")
    ] = None,
    destination: Annotated[str | None, Option(metavar="AE@HOST:PORT", help="The PACS that stores the results.")] = None,
    ae_title: Annotated[str, Option(metavar="AE", help="This node's AE title.")] = "WSAL",
    allow_caller: Annotated[
        list[str] | None, Option(metavar="AE[@IP]", help="Accept images only from this sender. Repeatable.")
    ] = None,
    spool_dir: Annotated[Path, Option(metavar="DIR", help="Where images and results wait.")] = Path("wsal-spool"),
    max_file_mb: Annotated[int, Option(min=1, metavar="N", help="Refuse larger files.")] = 512,
    max_queue: Annotated[int, Option(min=1, metavar="N", help="Refuse more concurrent HTTP requests.")] = 32,
    max_spool: Annotated[int, Option(min=1, metavar="N", help="Refuse more waiting DICOM images.")] = 10_000,
    pixel_size: PixelSize = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Serve POST /predict. With --dicom-port and --destination, also receive images and send back DICOM results."""
    # NumPy would start a thread per core on import, beside the pipeline's own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    apis.serve(
        model,
        host=host,
        port=port,
        token=token_file.read_text("utf-8-sig", "replace").strip() if token_file else os.environ.get("WSAL_TOKEN"),
        dicom_port=dicom_port,
        destination=destination,
        ae_title=ae_title,
        allow_callers=allow_caller or (),
        spool_dir=spool_dir,
        max_file_mb=max_file_mb,
        max_queue=max_queue,
        max_spool=max_spool,
        pixel_size=pixel_size,
        device=device,
        precision=precision,
        log=lambda line: print(line, flush=True),
    )

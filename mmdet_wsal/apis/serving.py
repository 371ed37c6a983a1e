"""`serve`."""

from collections.abc import Sequence
from pathlib import Path

from mmdet_wsal.apis.model_loading import load_model
from mmdet_wsal.apis.types import Device, Log, Precision, StrPath
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.pipeline import InferenceSettings
from mmdet_wsal.serving.settings import Caller, Destination, DicomSettings, ServerSettings, check_ae_title
from mmdet_wsal.utils.dependencies import require_serving_dependencies
from mmdet_wsal.utils.errors import InputError


def serve(
    model: Model | StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    dicom_port: int | None = None,
    destination: str | None = None,
    ae_title: str = "WSAL",
    allow_callers: Sequence[str] = (),
    spool_dir: StrPath = "wsal-spool",
    max_file_mb: int = 512,
    max_queue: int = 32,
    max_spool: int = 10_000,
    pixel_size: float | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    log: Log = print,
) -> None:
    """Serve predictions over HTTP and, given `dicom_port` and `destination`, as a DICOM node. Blocks until a signal."""
    require_serving_dependencies()
    from mmdet_wsal.serving.server import run_server

    dicom = None
    if dicom_port is not None and destination is not None:
        dicom = DicomSettings(
            port=dicom_port,
            ae_title=check_ae_title(ae_title, "--ae-title"),
            destination=Destination.parse(destination),
            allowed_callers=tuple(map(Caller.parse, allow_callers)),
            spool_directory=Path(spool_dir),
        )
    elif dicom_port is not None or destination is not None or allow_callers:
        raise InputError("A DICOM node needs both --dicom-port and --destination AE_TITLE@HOST:PORT.")
    settings = ServerSettings(
        host=host,
        port=port,
        token=token,
        max_file_bytes=max_file_mb << 20,
        max_queue_length=max_queue,
        max_spool_length=max_spool,
        pixel_size=InferenceSettings(pixel_size).pixel_size,
        dicom=dicom,
    )
    run_server(load_model(model, device, precision), settings, log)

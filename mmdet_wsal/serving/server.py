"""Start-up and shutdown of the HTTP API and the DICOM node."""

import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack

import uvicorn

from mmdet_wsal.runtime.model import Model
from mmdet_wsal.serving.dicom_node import run_dicom_node
from mmdet_wsal.serving.http_api import create_app
from mmdet_wsal.serving.settings import ServerSettings
from mmdet_wsal.utils.errors import InputError

SHUTDOWN_TIMEOUT_SECONDS = 10
# These libraries quote attribute values, which may identify a patient.
SILENCED_LOGGERS = ("pydicom", "pynetdicom", "highdicom", "python_multipart")


def run_server(model: Model, settings: ServerSettings, log: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM."""
    for name in SILENCED_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    with ExitStack() as stack:
        listener = stack.enter_context(_bind_socket(settings.host, settings.port))
        workers = stack.enter_context(model.create_worker_pool())
        if dicom := settings.dicom:
            stack.enter_context(run_dicom_node(model, workers, settings, dicom))
            log(f"DICOM: {dicom.ae_title} on port {dicom.port}. Results go to {dicom.destination.ae_title}.")
        config = uvicorn.Config(
            create_app(model, workers, settings),
            access_log=False,  # a client may put a patient's name in the URL
            log_level="warning",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log(f"HTTP: http://{host}:{listener.getsockname()[1]}/docs ({model.device}, {model.precision})")
        uvicorn.Server(config).run(sockets=[listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on --host {host} --port {port}: {error.strerror}.") from error
    # Connections inherit this. Without it, Nagle's algorithm delays each response's body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""The HTTP API. It logs no file name, and keeps no upload after its response."""

import secrets
import shutil
import tempfile
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from mmdet_wsal import __version__
from mmdet_wsal.runtime.aggregation import FileResult
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.predictions import Prediction
from mmdet_wsal.serving.settings import ServerSettings, is_loopback
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import WorkerPool

UPLOAD_IDLE_TIMEOUT_SECONDS = 30  # a stalled client must not hold a queue slot
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_REQUEST_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY_SCHEMA}}},
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
    },
}


class PredictResponse(msgspec.Struct):
    """`file` is a row of `infer`'s files.csv with its lesions, and `predictions` its lines of predictions.jsonl."""

    file: FileResult
    predictions: list[Prediction]


class _Predictor:
    """Receives uploads, and runs a bounded number of them at a time on a shared worker pool."""

    def __init__(self, model: Model, workers: WorkerPool, settings: ServerSettings) -> None:
        self.model = model
        self.workers = workers
        self.settings = settings
        self.request_count = 0
        self.limiter = anyio.CapacityLimiter(2 * workers.worker_count)

    async def predict(
        self,
        request: Request,
        pixel_size: Annotated[float | None, Query(description="mm per pixel, for a file without spacing")] = None,
        every_frame: Annotated[bool, Query(description="Do not skip a clip's duplicate frames")] = False,
    ) -> Response:
        """Predict on one image, DICOM file or video, sent as the body or as a multipart upload."""
        if self.request_count >= self.settings.max_queue_length:
            message = f"The queue is full (--max-queue {self.settings.max_queue_length}). Retry later."
            raise HTTPException(503, message, headers={"Retry-After": "1"})
        self._check_size(int(request.headers.get("content-length", 0)))
        pixel_size = self.settings.pixel_size if pixel_size is None else pixel_size
        self.request_count += 1
        try:
            with tempfile.TemporaryDirectory(prefix="wsal-") as directory:
                path = Path(directory, "upload")
                await self._save_upload(request, path)
                body = await anyio.to_thread.run_sync(
                    self._predict_file, path, pixel_size, every_frame, limiter=self.limiter
                )
        except ClientDisconnect:
            return Response(status_code=400)
        except OSError as error:
            raise HTTPException(507, f"The upload cannot be stored: {error.strerror}.") from error
        finally:
            self.request_count -= 1
        return Response(body, media_type="application/json")

    def _predict_file(self, path: Path, pixel_size: float | None, every_frame: bool) -> bytes:
        try:
            predictions, file = self.model.predict_file(
                path, workers=self.workers, pixel_size=pixel_size, every_frame=every_frame
            )
        except InputError as error:
            raise HTTPException(422, str(error).replace(str(path), path.name)) from error
        anonymize = msgspec.structs.replace
        response = PredictResponse(anonymize(file, image=""), [anonymize(item, image="") for item in predictions])
        return msgspec.json.encode(response)

    async def _save_upload(self, request: Request, path: Path) -> None:
        chunks = self._stream_body(request)
        with path.open("wb") as file:
            if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                async for chunk in chunks:
                    file.write(chunk)
                return
            try:
                form = await MultiPartParser(request.headers, chunks, max_files=1, max_fields=10).parse()
            except (MultiPartException, ValueError) as error:
                raise HTTPException(400, "The body must be a valid multipart form with one file.") from error
            try:
                upload = next((value for value in form.values() if isinstance(value, UploadFile)), None)
                if upload is None:
                    raise HTTPException(400, "The multipart form has no file.")
                await anyio.to_thread.run_sync(shutil.copyfileobj, upload.file, file)
            finally:
                await form.close()

    async def _stream_body(self, request: Request) -> AsyncGenerator[bytes, None]:
        """Yield the body's chunks. A chunked request declares no length, so the size is checked here too."""
        chunks = request.stream()
        byte_count = 0
        while True:
            with anyio.move_on_after(UPLOAD_IDLE_TIMEOUT_SECONDS) as timeout:
                chunk = await anext(chunks, None)
            if timeout.cancelled_caught:
                raise HTTPException(408, f"No data arrived for {UPLOAD_IDLE_TIMEOUT_SECONDS} s.")
            if chunk is None:
                return
            byte_count += len(chunk)
            self._check_size(byte_count)
            yield chunk

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self.settings.max_file_bytes:
            raise HTTPException(413, f"The file is larger than --max-file-mb {self.settings.max_file_bytes >> 20}.")


def create_app(model: Model, workers: WorkerPool, settings: ServerSettings) -> FastAPI:
    # ReDoc would load its logo from the network.
    app = FastAPIOffline(
        title="mmdet-wsal", version=__version__, description="Research software, not a medical device.", redoc_url=None
    )

    async def check_access(
        request: Request,
        credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if settings.token is None:
            # A web page could otherwise reach a loopback server by DNS rebinding.
            if not is_loopback(request.url.hostname or ""):
                raise HTTPException(403, "Without a token, the Host header must name a loopback address.")
        elif not credentials or not secrets.compare_digest(credentials.credentials.encode(), settings.token.encode()):
            raise HTTPException(401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/model", dependencies=[Depends(check_access)])
    async def get_model_metadata() -> dict[str, Any]:
        """The model's identity, classes and thresholds. The hashes of its training images are omitted."""
        metadata = msgspec.to_builtins(model.card)
        del metadata["calibration"]["fitted_on"]
        public = {key: value for key, value in metadata.items() if key not in ("trained_on", "distributions")}
        return {**public, "device": model.device, "precision": model.precision}

    (schema,), components = msgspec.json.schema_components(
        [PredictResponse], ref_template="#/components/schemas/{name}"
    )
    app.post(
        "/predict",
        dependencies=[Depends(check_access)],
        openapi_extra={"requestBody": _REQUEST_BODY},
        responses={200: {"content": {"application/json": {"schema": schema}}}},
    )(_Predictor(model, workers, settings).predict)
    app.openapi()["components"]["schemas"].update(components)
    return app

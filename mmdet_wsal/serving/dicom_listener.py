"""The storage SCP, which acknowledges an image only once it is in the spool."""

import logging
from collections.abc import Callable
from typing import Any

import pydicom
from pydicom.uid import AllTransferSyntaxes, DeflatedExplicitVRLittleEndian, ExplicitVRLittleEndian
from pynetdicom import AE, AllStoragePresentationContexts, _config, evt

from mmdet_wsal.formats.dicom_annotations import MANUFACTURER
from mmdet_wsal.serving.settings import DicomSettings, ServerSettings
from mmdet_wsal.serving.spool import Spool

logger = logging.getLogger(__name__)

VERIFICATION_SOP_CLASS = "1.2.840.10008.1.1"
SUCCESS = 0x0000
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000
CALLING_AE_NOT_RECOGNIZED = (0x01, 0x01, 0x03)  # the result, source and reason of an A-ASSOCIATE-RJ
# Lossless syntaxes come first, so that a sender that offers several does not compress for us.
TRANSFER_SYNTAXES = [
    ExplicitVRLittleEndian,
    *(
        syntax
        for syntax in sorted(AllTransferSyntaxes, key=lambda syntax: syntax.is_compressed)
        if syntax not in (ExplicitVRLittleEndian, DeflatedExplicitVRLittleEndian)
    ),
]


def start_listener(settings: ServerSettings, dicom: DicomSettings, spool: Spool, on_image: Callable[[], None]) -> AE:
    """Listen in background threads until `shutdown()` is called on the returned entity."""
    _config.STORE_RECV_CHUNKED_DATASET = True  # pynetdicom's documented switch for receiving to disk, not to memory

    def check_caller(event: evt.Event) -> None:
        requestor = event.assoc.requestor
        ae_title = requestor.primitive.calling_ae_title if requestor.primitive else ""
        callers = dicom.allowed_callers
        if callers and not any(caller.matches(ae_title, requestor.address) for caller in callers):
            logger.warning("Rejected the DICOM caller %r at %s: see --allow-caller.", ae_title, requestor.address)
            event.assoc.acse.send_reject(*CALLING_AE_NOT_RECOGNIZED)
            event.assoc.kill()

    def store_image(event: evt.Event) -> pydicom.Dataset:
        path = event.dataset_path
        if path.stat().st_size > settings.max_file_bytes:
            return _make_status(OUT_OF_RESOURCES, f"Larger than --max-file-mb {settings.max_file_bytes >> 20}")
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True)
            # A PACS that forwards everything also sends reports, and our own overlays.
            if "Rows" not in header or header.get("Modality") == "SEG" or header.get("Manufacturer") == MANUFACTURER:
                return _make_status(SUCCESS)
        except Exception:  # pydicom's parsing errors have no common base class
            return _make_status(CANNOT_UNDERSTAND, "The data set cannot be parsed")
        if len(spool.list_images()) >= settings.max_spool_length:
            return _make_status(OUT_OF_RESOURCES, f"The queue is full (--max-spool {settings.max_spool_length})")
        try:
            spool.add_image(path)
        except OSError as error:
            return _make_status(OUT_OF_RESOURCES, f"Cannot store it: {error.strerror}")
        on_image()
        return _make_status(SUCCESS)

    entity = AE(dicom.ae_title)
    entity.add_supported_context(VERIFICATION_SOP_CLASS)
    for context in AllStoragePresentationContexts:
        entity.add_supported_context(str(context.abstract_syntax), TRANSFER_SYNTAXES)
    handlers: list[Any] = [(evt.EVT_REQUESTED, check_caller), (evt.EVT_C_STORE, store_image)]
    entity.start_server((settings.host, dicom.port), block=False, evt_handlers=handlers)
    return entity


def _make_status(code: int, comment: str = "") -> pydicom.Dataset:
    status = pydicom.Dataset()
    status.Status = code
    if comment:
        logger.warning("Refused a DICOM image. %s.", comment)
        status.ErrorComment = comment[:64]
    return status

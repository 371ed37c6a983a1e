"""The DICOM node: it receives images, predicts on them, and sends the results to one destination."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydicom import uid
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from mmdet_wsal.inference.dicom_results import write_dicom_results
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.serving.dicom_listener import start_listener
from mmdet_wsal.serving.settings import DicomSettings, ServerSettings
from mmdet_wsal.serving.spool import Spool
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.locking import lock_file
from mmdet_wsal.utils.parallel import WorkerPool

logger = logging.getLogger(__name__)

MIN_RETRY_SECONDS = 1.0
MAX_RETRY_SECONDS = 30.0
CONNECTION_TIMEOUT_SECONDS = 10
RESULT_SOP_CLASSES = (uid.ComprehensiveSRStorage, uid.SegmentationStorage, uid.SecondaryCaptureImageStorage)


class _RetryLoop(threading.Thread):
    """Calls `drain_queue` on each `notify`. While it returns False, it is retried with exponential backoff."""

    def __init__(self, drain_queue: Callable[[], bool], stopping: threading.Event) -> None:
        super().__init__(daemon=True)
        self.drain_queue = drain_queue
        self.stopping = stopping
        self.has_work = threading.Event()

    def notify(self) -> None:
        self.has_work.set()

    def run(self) -> None:
        delay = MIN_RETRY_SECONDS
        while not self.stopping.is_set():
            self.has_work.clear()
            try:
                is_drained = self.drain_queue()
            except Exception as error:  # The message may quote patient data, so it is not logged.
                logger.error("The spool cannot be processed: %s.", getattr(error, "strerror", type(error).__name__))
                is_drained = False
            delay = MIN_RETRY_SECONDS if is_drained else min(2 * delay, MAX_RETRY_SECONDS)
            if not self.stopping.is_set():
                self.has_work.wait(MAX_RETRY_SECONDS if is_drained else delay)


class _DicomNode:
    def __init__(self, model: Model, workers: WorkerPool, pixel_size: float | None, dicom: DicomSettings) -> None:
        self.model = model
        self.workers = workers
        self.pixel_size = pixel_size
        self.dicom = dicom
        self.spool = Spool(dicom.spool_directory)
        self.stopping = threading.Event()
        self.predictor = _RetryLoop(self.process_inbox, self.stopping)
        self.sender = _RetryLoop(self.send_outbox, self.stopping)

    def process_inbox(self) -> bool:
        for queued in self.spool.list_images():
            if self.stopping.is_set():
                break
            if image := self.spool.start_attempt(queued):
                self._process_image(image)
        return True

    def _process_image(self, image: Path) -> None:
        try:
            _, file = self.model.predict_file(image, workers=self.workers, pixel_size=self.pixel_size)
            write_dicom_results(image, file, self.model.card, self.spool.outbox, pixel_size=self.pixel_size)
        except OSError:
            self.spool.cancel_attempt(image)
            raise
        except Exception as error:  # one bad file must not stop the node
            self.spool.mark_failed(image, str(error) if isinstance(error, InputError) else repr(error))
            logger.warning("An image has no result. It is in %s, with the reason.", self.spool.failed)
        else:
            self.spool.mark_processed(image)
            self.sender.notify()

    def send_outbox(self) -> bool:
        """Send every waiting result over one association. Return True if the destination stored them all."""
        results = self.spool.list_results()
        if not results:
            return True
        entity = AE(self.dicom.ae_title)
        entity.connection_timeout = CONNECTION_TIMEOUT_SECONDS
        for sop_class in RESULT_SOP_CLASSES:
            entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
        ae_title, host, port = self.dicom.destination
        association = entity.associate(host, port, ae_title=ae_title)
        if not association.is_established:
            logger.warning("%s@%s:%d is unavailable. Results waiting: %d.", ae_title, host, port, len(results))
            return False
        try:
            unsent_count = sum(self.stopping.is_set() or not _send_result(association, path) for path in results)
        finally:
            association.release()
        if unsent_count:
            logger.warning("%s did not store %d results. They stay in %s.", ae_title, unsent_count, self.spool.outbox)
        return not unsent_count


def _send_result(association: Association, path: Path) -> bool:
    try:
        status = association.send_c_store(path)
    except (ValueError, RuntimeError):  # the SOP class was not accepted, or the association has ended
        return False
    is_stored = "Status" in status and code_to_category(status.Status) in ("Success", "Warning")
    if is_stored:
        path.unlink()
    return is_stored


@contextmanager
def run_dicom_node(model: Model, workers: WorkerPool, settings: ServerSettings, dicom: DicomSettings) -> Iterator[None]:
    """Run the node in background threads. It starts with whatever an earlier process left in the spool."""
    dicom.spool_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    busy_message = f"Another server uses {dicom.spool_directory}. Choose another --spool-dir."
    with lock_file(dicom.spool_directory / ".lock", busy_message):
        node = _DicomNode(model, workers, settings.pixel_size, dicom)
        try:
            listener = start_listener(settings, dicom, node.spool, node.predictor.notify)
        except OSError as error:
            raise InputError(f"Cannot listen on --dicom-port {dicom.port}: {error.strerror}.") from error
        node.predictor.start()
        node.sender.start()
        try:
            yield
        finally:
            listener.shutdown()
            node.stopping.set()
            for loop in (node.predictor, node.sender):
                loop.notify()
                loop.join()

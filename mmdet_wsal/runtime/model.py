"""`Model`: the Python API for running an exported model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.imaging.frame import Frame, make_frame_from_array
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.letterbox import LetterboxTransform, letterbox_frame, split_into_views
from mmdet_wsal.runtime.aggregation import FileResult, aggregate_predictions, select_most_suspicious
from mmdet_wsal.runtime.gpus import get_gpu_count
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.model_file import ModelFile, read_model_file
from mmdet_wsal.runtime.patient_ids import extract_patient_ids
from mmdet_wsal.runtime.pipeline import FilePredictions, InferenceSettings, predict_sources
from mmdet_wsal.runtime.predictions import Prediction
from mmdet_wsal.runtime.proposals import Proposals
from mmdet_wsal.runtime.session import CudaError, Device, InexactInt8Error, Session, open_session
from mmdet_wsal.runtime.sources import Images, expand_sources, read_source
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import WorkerPool, get_core_count
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

T = TypeVar("T")
LetterboxedViews = list[tuple[GrayImage, LetterboxTransform]]  # one network input per pane of a frame
FAST_PRECISION_BY_DEVICE: dict[Device, str] = {"cpu": "int8", "cuda": "fp16"}


@dataclass(frozen=True)
class Model:
    """An ONNX Runtime session with the model's pre- and post-processing. Create one with `Model.load`."""

    card: ModelMetadata
    session: Session
    precision: str = "fp32"  # fp32, int8 or fp16
    cuda_error: str | None = None  # why device="auto" fell back to the CPU although a GPU is visible
    name: str = "in memory"  # the file name

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        precision: Literal["auto", "fp32"] = "auto",
        low_latency: bool = False,
    ) -> "Model":
        """Load a file written by `wsal-cli export`.

        `device="auto"` uses CUDA if the model runs there. `precision="auto"` uses the file's int8 (CPU) or fp16 (CUDA)
        variant, if it has one. `low_latency` optimizes for one image per call: intra-op parallelism on the CPU, and a
        batch size of 1 on a GPU.
        """
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f'device must be one of auto, cpu, cuda; got "{device}".')
        if precision not in ("auto", "fp32"):
            raise InputError(f'precision must be one of auto, fp32; got "{precision}".')
        load_on_device = partial(cls._from_model_file, read_model_file(Path(path)), precision, low_latency)
        if device == "cpu" or (device == "auto" and not get_gpu_count()):
            return load_on_device("cpu")
        try:
            return load_on_device("cuda")
        except CudaError as error:
            if device == "cuda":
                raise InputError(f"--device cuda was requested, but {error} Or pass --device cpu.") from error
            return replace(load_on_device("cpu"), cuda_error=str(error))

    @classmethod
    def from_graph(cls, graph: bytes, metadata: ModelMetadata) -> "Model":
        """Create a CPU model from a serialized ONNX graph."""
        return cls(metadata, Session(graph))

    @classmethod
    def _from_model_file(
        cls, model_file: ModelFile, requested_precision: str, low_latency: bool, device: Device
    ) -> "Model":
        fast_precision = FAST_PRECISION_BY_DEVICE[device]
        use_fast_variant = requested_precision == "auto" and fast_precision in model_file.graph_spans
        precision = fast_precision if use_fast_variant else "fp32"
        try:
            thread_count = get_core_count() if low_latency else 1
            session = open_session(model_file.read_graph(precision), device, thread_count, low_latency=low_latency)
            return cls(model_file.metadata, session, precision, name=model_file.path.name)
        except CudaError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            if isinstance(error, InexactInt8Error) and precision == "int8":
                return cls._from_model_file(model_file, "fp32", low_latency, device)
            raise InputError(
                f"{model_file.path}: ONNX Runtime cannot load the {precision} graph ({str(error).strip()}). "
                "The file is corrupt, or needs a newer ONNX Runtime. Copy or export it again."
            ) from error

    @property
    def device(self) -> Device:
        return self.session.device

    def create_worker_pool(self) -> WorkerPool:
        """Size a thread pool so that workers × intra-op threads does not exceed the core count."""
        return WorkerPool(max(1, get_core_count() // self.session.thread_count))

    def predict(
        self, images: Images, *, pixel_size: float | None = None, every_frame: bool = False
    ) -> list[Prediction]:
        """Return one prediction per still image and per clip frame, in input order.

        `images` is one or more files, directories, grayscale (H, W) or RGB (H, W, 3) arrays, file contents as bytes, or
        pydicom datasets. `pixel_size` is in mm per pixel, and applies to images without pixel spacing. `every_frame`
        disables duplicate-frame skipping. Thread-safe.
        """
        results = self._predict_sources(expand_sources(images), read_source, InferenceSettings(pixel_size, every_frame))
        return [prediction for result in results for prediction in result.predictions]

    def predict_files(
        self, images: Images, *, pixel_size: float | None = None, every_frame: bool = False
    ) -> list[FileResult]:
        """Like `predict`, but aggregate each file's frames into one classification and a list of lesions."""
        results = self._predict_sources(expand_sources(images), read_source, InferenceSettings(pixel_size, every_frame))
        return [
            aggregate_predictions(result.predictions, self.card, frame_rate=result.frame_rate) for result in results
        ]

    def predict_file(
        self,
        path: str | PathLike[str],
        *,
        workers: WorkerPool | None = None,
        pixel_size: float | None = None,
        every_frame: bool = False,
    ) -> tuple[list[Prediction], FileResult]:
        """Return one file's frame predictions and their aggregate. Concurrent callers may share one `workers` pool."""
        settings = InferenceSettings(pixel_size, every_frame)
        (result,) = self._predict_sources([(Path(path), str(path))], read_source, settings, workers)
        return result.predictions, aggregate_predictions(result.predictions, self.card, frame_rate=result.frame_rate)

    def predict_clip(
        self,
        frames: Iterable[NDArray[np.generic]],
        *,
        frame_rate: float,
        pixel_size: float | None = None,
        every_frame: bool = False,
    ) -> FileResult:
        """Return the aggregated result of a clip given as arrays. `frame_rate` is in frames per second."""
        if not 0 < frame_rate < math.inf:
            raise InputError(f"frame_rate must be a finite number of frames per second above 0; got {frame_rate}.")
        # Copy each array, since a video decoder may reuse its buffer. A `frame_count` of 0 means unknown.
        clip = (
            replace(make_frame_from_array(np.array(array)), frame_index=index, frame_count=0, frame_rate=frame_rate)
            for index, array in enumerate(frames)
        )
        (result,) = self._predict_sources([(clip, "")], iter, InferenceSettings(pixel_size, every_frame))
        if not result.predictions:
            raise InputError("frames is empty. Pass at least one frame.")
        return aggregate_predictions(result.predictions, self.card, frame_rate=frame_rate)

    def by_patient(self, files: Sequence[FileResult], pattern: str) -> dict[str, FileResult]:
        """Map each patient id to that patient's most suspicious file.

        The regular expression `pattern` extracts the id from `FileResult.image`. An unmatched file is its own patient.
        """
        patient_ids = extract_patient_ids([file.image for file in files], pattern)
        files_by_patient = defaultdict(list)
        for file in files:
            files_by_patient[patient_ids.get(file.image, file.image)].append(file)
        return {patient: select_most_suspicious(group, self.card) for patient, group in files_by_patient.items()}

    def propose_frames(self, frames: Iterable[Frame]) -> Iterator[Proposals]:
        """Lazily yield the raw outputs of each frame, in input order."""
        with self.create_worker_pool() as workers:
            for _, proposals in self.stream_proposals(workers, frames, lambda frame: frame):
                yield proposals

    def propose_scans(
        self, dataset: Dataset, scans: Sequence[Scan], progress: ProgressCallback = ignore_progress
    ) -> Iterator[Proposals]:
        """Lazily yield the raw outputs of each scan, with the class axes permuted to the order of `dataset.classes`."""
        class_order = self.get_class_order(dataset)  # outside the generator, so that a mismatch raises immediately

        def generate_proposals() -> Iterator[Proposals]:
            with self.create_worker_pool() as workers:
                outputs = self.stream_proposals(workers, scans, partial(read_scan, dataset))
                for completed_count, (_, proposals) in enumerate(outputs, start=1):
                    progress(completed_count, len(scans))
                    yield replace(
                        proposals,
                        probabilities=proposals.probabilities[:, class_order],
                        image_logits=proposals.image_logits[class_order],
                    )

        return generate_proposals()

    def get_class_order(self, dataset: Dataset) -> list[int]:
        """Return the model's class index for each of `dataset.classes`, followed by the background index."""
        if sorted(dataset.classes) != sorted(self.card.classes):
            raise InputError(
                f"The model's classes are {', '.join(self.card.classes)}, but the dataset's are "
                f"{', '.join(dataset.classes)}. Use a model that was trained on the same classes."
            )
        return [*map(self.card.classes.index, dataset.classes), len(dataset.classes)]

    def stream_proposals(
        self, workers: WorkerPool, items: Iterable[T], load_frame: Callable[[T], Frame]
    ) -> Iterator[tuple[T, Proposals]]:
        """Yield (item, raw outputs) in input order. Decoding, letterboxing and forward passes run concurrently."""
        batch_size = self.session.batch_size

        def preprocess_item(item: T) -> tuple[T, LetterboxedViews]:
            views = split_into_views(load_frame(item), self.card.framing)
            return item, [letterbox_frame(view, self.card.canvas) for view in views]

        def run_batch(batch: list[tuple[T, LetterboxedViews]]) -> list[tuple[T, Proposals]]:
            # A frame may have several panes, so there can be more inputs than `batch_size`.
            inputs = np.stack([image for _, views in batch for image, _ in views])
            output_rows = chain.from_iterable(
                zip(*self._run_session(inputs[start : start + batch_size]), strict=True)
                for start in range(0, len(inputs), batch_size)
            )
            results = []
            for item, views in batch:
                panes = [Proposals.from_outputs(transform, *next(output_rows)) for _, transform in views]
                results.append((item, Proposals.from_panes(panes, flag_class_count=self.card.flag_class_count)))
            return results

        if batch_size == 1:
            return workers.map(lambda item: run_batch([preprocess_item(item)])[0], items)
        preprocessed = workers.map(preprocess_item, items)
        batches = iter(lambda: list(islice(preprocessed, batch_size)), [])
        return chain.from_iterable(workers.map(run_batch, batches, max_pending=2))

    def _predict_sources(
        self,
        sources: Iterable[tuple[T, str]],
        read: Callable[[T], Iterable[Frame]],
        settings: InferenceSettings,
        shared_workers: WorkerPool | None = None,
    ) -> Iterator[FilePredictions[T]]:
        """Like `predict_sources`, but raise the first decoding error."""
        with nullcontext(shared_workers) if shared_workers else self.create_worker_pool() as workers:
            for result in predict_sources(self, workers, sources, read, settings):
                if result.error:
                    raise result.error
                yield result

    def _run_session(self, inputs: GrayImage) -> list[NDArray[Any]]:
        try:
            return self.session.run(inputs)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise InputError(
                f"The model {self.name} failed on {self.device} ({str(error).strip()}). "
                "Unless this is an out-of-memory error, the model file is corrupt: copy or export it again."
            ) from error

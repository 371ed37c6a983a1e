"""Stream files through a model and yield each file's predictions. Frames are discarded once they are predicted."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import isfinite
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.runtime.frame_skipping import DuplicateFrameFilter
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.predictions import Prediction, build_prediction, get_frame_duration
from mmdet_wsal.runtime.proposals import Proposals
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import WorkerPool, prefetch_first
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

T = TypeVar("T")
MAX_PIXEL_SIZE_MM = 5.0  # far above any scanner's, so a larger value is in the wrong unit


class ProposalModel(Protocol):
    """The part of `Model` that the pipeline uses."""

    @property
    def card(self) -> ModelMetadata: ...

    def stream_proposals(
        self, workers: WorkerPool, items: Iterable[T], load_frame: Callable[[T], Frame]
    ) -> Iterator[tuple[T, Proposals]]: ...


@dataclass(frozen=True)
class InferenceSettings:
    """The options that affect a file's predictions."""

    pixel_size: float | None = None  # mm per pixel, for files without pixel spacing
    every_frame: bool = False  # disables duplicate-frame skipping

    def __post_init__(self) -> None:
        size = self.pixel_size
        if size is not None and not (isfinite(size) and 0 < size <= MAX_PIXEL_SIZE_MM):
            raise InputError(
                f"--pixel-size must be above 0 and at most {MAX_PIXEL_SIZE_MM:g} mm per pixel; got {size:g}."
            )


@dataclass
class FilePredictions(Generic[T]):
    source: T
    image: str  # the value of `Prediction.image`
    predictions: list[Prediction] = field(default_factory=list)  # one per frame; empty if `error` is set
    error: InputError | None = None
    durations: list[float | None] = field(default_factory=list)  # one per decoded frame, in seconds
    frame_rate: float | None = None
    warning: str = ""  # from the decoder

    @property
    def frame_count(self) -> int:
        return len(self.durations)


def predict_sources(
    model: ProposalModel,
    workers: WorkerPool,
    sources: Iterable[tuple[T, str]],
    read_source: Callable[[T], Iterable[Frame]],
    settings: InferenceSettings,
    frame_progress: ProgressCallback = ignore_progress,
) -> Iterator[FilePredictions[T]]:
    """Yield the predictions of each (source, image name) pair, in input order.

    An `InputError` from `read_source` is stored in the result's `error`, and does not stop the other sources.
    """
    pending: deque[FilePredictions[T]] = deque()

    def read_distinct_frames(result: FilePredictions[T]) -> Iterator[Frame]:
        duplicate_filter = DuplicateFrameFilter()
        try:
            for frame in read_source(result.source):
                result.durations.append(get_frame_duration(frame))
                result.frame_rate = frame.frame_rate
                result.warning = frame.warning
                if settings.every_frame or not duplicate_filter.is_duplicate(frame):
                    yield frame.with_pixel_size(settings.pixel_size) if settings.pixel_size else frame
        except InputError as error:
            result.error = error

    def open_source(result: FilePredictions[T]) -> tuple[FilePredictions[T], Iterator[Frame]]:
        return result, prefetch_first(read_distinct_frames(result))

    def iterate_frames() -> Iterator[tuple[FilePredictions[T], Frame]]:
        for result, frames in workers.map(open_source, (FilePredictions(source, name) for source, name in sources)):
            pending.append(result)
            yield from ((result, frame) for frame in frames)

    for (result, frame), proposals in model.stream_proposals(workers, iterate_frames(), lambda item: item[1]):
        while pending[0] is not result:
            yield _finalize_result(pending.popleft())
        _fill_skipped_frames(result, stop=frame.frame_index)
        result.predictions.append(build_prediction(result.image, frame, proposals, model.card))
        frame_progress(frame.frame_index, frame.frame_count)
    yield from map(_finalize_result, pending)


def _finalize_result(result: FilePredictions[T]) -> FilePredictions[T]:
    if result.error:
        result.predictions.clear()
    else:
        _fill_skipped_frames(result, stop=result.frame_count)
    return result


def _fill_skipped_frames(result: FilePredictions[T], *, stop: int) -> None:
    """Append a copy of the last prediction for each skipped frame index below `stop`."""
    last_index = len(result.predictions) - 1
    result.predictions += [
        replace(result.predictions[last_index], frame=index, repeats=last_index, duration=result.durations[index])
        for index in range(last_index + 1, stop)
    ]

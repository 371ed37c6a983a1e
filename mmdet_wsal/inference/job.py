"""Run a model over files and directories, and write the predictions and their summaries."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

import msgspec

from mmdet_wsal.imaging.file_search import DiscoveredFile, SkippedFile, mark_generated_directory
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.reading import read_frames, read_picture
from mmdet_wsal.inference import csv_writers
from mmdet_wsal.inference import output_layout as layout
from mmdet_wsal.inference.coco_results import read_coco_ids, write_coco_images, write_coco_results
from mmdet_wsal.inference.frame_cache import FrameCache
from mmdet_wsal.inference.inputs import Shard, collect_inputs
from mmdet_wsal.inference.journal import (
    RESTART_HINT,
    RESULTS_VERSION,
    FileSignature,
    Journal,
    RunRecord,
    check_output_directory,
    check_resumable,
    clear_outputs,
    find_completed_files,
    get_file_signature,
    lock_output_directory,
    mark_run_finished,
    open_journal,
)
from mmdet_wsal.inference.output_manifest import OutputManifest
from mmdet_wsal.runtime.aggregation import FileResult, aggregate_predictions
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.pipeline import FilePredictions, InferenceSettings, predict_sources
from mmdet_wsal.runtime.predictions import read_predictions
from mmdet_wsal.utils.dependencies import require_serving_dependencies
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class InferenceResult:
    files: list[FileResult] = field(repr=False)
    # By the label of the most severe lesion, or None without one. Excludes files that are out of distribution.
    file_counts_by_label: Counter[str | None]
    patient_flags: list[bool]
    missing_patient_count: int  # files whose name the patient pattern does not match
    resumed_file_count: int  # files whose predictions were reused from an earlier run
    skipped: list[SkippedFile]
    export_failures: list[SkippedFile]  # files that have predictions, but lack an overlay or DICOM results
    warnings: dict[str, list[str]]  # file names by decoder warning
    missing_coco_id_count: int  # images that the `coco_ids` file does not list
    output_names: list[str]  # relative to the output directory

    @property
    def frame_count(self) -> int:
        """The number of still images and clip frames."""
        return sum(file.frames for file in self.files)


def infer(
    model: Model,
    paths: Sequence[Path],
    out: Path,
    *,
    overlays: bool = False,
    gallery: bool = False,
    dicom: bool = False,
    coco: bool = False,
    coco_ids: Path | None = None,
    patient_pattern: str | None = None,
    pixel_size: float | None = None,
    every_frame: bool = False,
    shard: Shard | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> InferenceResult:
    """Predict on every image under `paths`, and write the results to the directory `out`.

    An earlier run in `out` with the same model and settings is resumed, unless `overwrite` is set.
    """
    shard = shard or Shard()
    metadata = model.card
    settings = InferenceSettings(pixel_size, every_frame)
    if dicom:
        require_serving_dependencies()
    check_output_directory(out)
    inputs = collect_inputs(paths, shard, patient_pattern)
    patient_ids = inputs.patient_ids
    ids = read_coco_ids(coco_ids, inputs.images, metadata.classes) if coco_ids else None
    is_requested = {
        layout.PATIENTS: patient_ids is not None,
        layout.GALLERY: gallery,
        layout.COCO_RESULTS: coco or ids is not None,
        layout.COCO_IMAGES: coco and ids is None,
    }
    summaries = {name for name in layout.SUMMARIES if is_requested.get(name, True)}

    with lock_output_directory(out) as manifest:
        if overwrite:
            clear_outputs(manifest, required_names=summaries)
        run = _build_run_record(model, shard, settings)
        previous_run = check_resumable(manifest, run)
        summaries = _merge_previous_summaries(summaries, set(previous_run.summaries), out)
        run = msgspec.structs.replace(run, summaries=dict.fromkeys(sorted(summaries), ""))
        overlays = overlays or layout.GALLERY in summaries
        resumed = find_completed_files(out, inputs.images, overlays=overlays)
        pending = [file for file in inputs.images if file.name not in resumed]
        if dicom:
            _check_contains_no_inputs(out / layout.DICOM, inputs.images)
        _reserve_outputs(manifest, inputs.images, pending, summaries, overlays=overlays)
        with open_journal(out, run, resumed) as journal:
            overlay_root = out if overlays else None
            decode_failures, export_failures = _predict_files(model, pending, settings, journal, overlay_root, progress)

        # Each summary streams the predictions from disk again, which bounds memory use.
        stream_predictions = partial(read_predictions, out / layout.PREDICTIONS)
        files = [
            aggregate_predictions(list(predictions), metadata, frame_rate=journal.completed[name].frame_rate)
            for name, predictions in groupby(stream_predictions(), lambda prediction: prediction.image)
        ]
        paths_by_name = {file.name: file.path for file in inputs.images}
        if dicom:
            from mmdet_wsal.inference.dicom_export import export_dicom_results

            export_failures += export_dicom_results(manifest, model, files, paths_by_name, pixel_size)
        skipped = sorted(decode_failures + inputs.skipped, key=lambda file: (not file.is_failure, file.name))
        failures = [file for file in skipped if file.is_failure]
        csv_writers.write_images_csv(out / layout.IMAGES, stream_predictions(), metadata)
        csv_writers.write_files_csv(out / layout.FILES, files, metadata, patient_ids)
        csv_writers.write_lesions_csv(out / layout.LESIONS, files)
        csv_writers.write_skipped_csv(out / layout.SKIPPED, [*skipped, *export_failures])
        patient_flags = []
        if patient_ids is not None:
            patient_flags = csv_writers.write_patients_csv(
                out / layout.PATIENTS, files, failures, metadata, patient_ids
            )
        if layout.GALLERY in summaries:
            from mmdet_wsal.inference.gallery import write_gallery

            write_gallery(out, model, files, paths_by_name, failures, paths)
        if layout.COCO_IMAGES in summaries:
            ids = write_coco_images(out / layout.COCO_IMAGES, stream_predictions(), metadata.classes)
        missing_coco_id_count = write_coco_results(out / layout.COCO_RESULTS, stream_predictions(), ids) if ids else 0
        mark_run_finished(out, run)
        manifest.prune_missing_files()

    if decode_failures and not files:
        raise InputError(f"No image could be read. {decode_failures[0].path}: {decode_failures[0].reason}")
    output_names = [*(name for name in layout.SUMMARIES if name in summaries), layout.PREDICTIONS]
    if overlays:
        output_names.append(layout.OVERLAYS)
    if dicom:
        output_names.append(layout.DICOM)
    return InferenceResult(
        files=files,
        file_counts_by_label=Counter(
            _get_most_severe_label(file, metadata.classes) for file in files if not file.out_of_distribution
        ),
        patient_flags=patient_flags,
        missing_patient_count=0 if patient_ids is None else sum(file.image not in patient_ids for file in files),
        resumed_file_count=len(resumed),
        skipped=skipped,
        export_failures=export_failures,
        warnings=_group_files_by_warning(journal),
        missing_coco_id_count=missing_coco_id_count,
        output_names=output_names,
    )


def _build_run_record(model: Model, shard: Shard, settings: InferenceSettings) -> RunRecord:
    return RunRecord(
        results_version=RESULTS_VERSION,
        model_id=model.card.id,
        metadata_hash=hashlib.sha256(msgspec.json.encode(model.card)).hexdigest()[:16],
        device=model.device,
        precision=model.precision,
        shard=f"{shard.index}/{shard.count}",
        pixel_size=settings.pixel_size,
        every_frame=settings.every_frame,
    )


def _merge_previous_summaries(requested: set[str], previous: set[str], output_directory: Path) -> set[str]:
    """Add the previous run's summaries, so that none goes stale. Raise if one needs an option that this run lacks."""
    previous = previous.intersection(layout.SUMMARIES)
    if layout.PATIENTS in previous - requested:
        raise InputError(
            f"{output_directory} contains results by patient. Pass --patient-pattern again. {RESTART_HINT}"
        )
    has_external_ids = _uses_external_coco_ids(requested)
    if _uses_external_coco_ids(previous) and not has_external_ids:
        raise InputError(
            f"{output_directory} contains results with the ids of a COCO file. Pass --coco-ids again. {RESTART_HINT}"
        )
    return (requested | previous) - ({layout.COCO_IMAGES} if has_external_ids else set())


def _uses_external_coco_ids(summaries: set[str]) -> bool:
    return layout.COCO_RESULTS in summaries and layout.COCO_IMAGES not in summaries


def _reserve_outputs(
    manifest: OutputManifest,
    files: Sequence[DiscoveredFile],
    pending: Sequence[DiscoveredFile],
    summaries: set[str],
    *,
    overlays: bool,
) -> None:
    """Register every file that this run may write, and delete the outputs that it makes stale."""
    names = [layout.RUN, layout.JOURNAL, layout.PREDICTIONS, *summaries]
    overlay_names = [
        name for file in pending for name in (layout.get_overlay_name(file.name), layout.get_video_name(file.name))
    ]
    thumbnail_names = []
    if overlays:
        _check_contains_no_inputs(manifest.directory / layout.OVERLAYS, files)
        names += overlay_names
    if layout.GALLERY in summaries:
        _check_contains_no_inputs(manifest.directory / layout.THUMBNAILS, files)
        thumbnail_count = min(len(files), layout.MAX_THUMBNAIL_COUNT)
        thumbnail_names = [layout.get_thumbnail_name(rank) for rank in range(1, thumbnail_count + 1)]
    manifest.register_files([*names, *thumbnail_names])
    manifest.delete_files([*layout.SUMMARIES, *thumbnail_names, *overlay_names])


def _check_contains_no_inputs(directory: Path, files: Sequence[DiscoveredFile]) -> None:
    """File discovery skips directories marked as generated, so marking one that contains inputs would hide them."""
    resolved = directory.resolve()
    if resolved.exists() and any(
        parent.resolve().is_relative_to(resolved) for parent in {file.path.parent for file in files}
    ):
        raise InputError(
            f"{directory} contains input images, and this run would write generated images there. "
            "Pass a different --out."
        )


def _predict_files(
    model: Model,
    files: Sequence[DiscoveredFile],
    settings: InferenceSettings,
    journal: Journal,
    overlay_root: Path | None,
    progress: ProgressCallback,
) -> tuple[list[SkippedFile], list[SkippedFile]]:
    """Append each file's predictions to `journal`, and return the decoding failures and the overlay failures.

    `overlay_root` is the output directory if overlays are requested, and None otherwise.
    """
    signatures: dict[str, FileSignature] = {}
    frame_cache = FrameCache()
    decode_failures = []
    overlay_failures = []
    resumed_count = len(journal.completed)
    total_count = resumed_count + len(files)

    def read_file(file: DiscoveredFile) -> Iterator[Frame]:
        signatures[file.name] = get_file_signature(file.path)  # before decoding, so that a concurrent write is detected
        if overlay_root:
            return frame_cache.record_frames(file.name, read_frames(file.path, colour=True))
        return read_frames(file.path)

    progress(resumed_count, total_count)
    with model.create_worker_pool() as workers:
        # With a single file, report progress in frames, since the file count would not advance.
        frame_progress = progress if len(files) == 1 else ignore_progress
        sources = ((file, file.name) for file in files)
        results = predict_sources(model, workers, sources, read_file, settings, frame_progress)
        if overlay_root:
            mark_generated_directory(overlay_root / layout.OVERLAYS)
            outcomes = workers.map(partial(_write_overlays, model, overlay_root, frame_cache), results)
        else:
            outcomes = ((result, None) for result in results)
        for completed_count, (result, overlay_failure) in enumerate(outcomes, start=resumed_count + 1):
            if overlay_failure:
                overlay_failures.append(overlay_failure)
            file = result.source
            signature = signatures.pop(result.image)
            if result.error:
                reason = str(result.error).removeprefix(f"{file.path}: ")
                decode_failures.append(SkippedFile(file.path, file.name, reason, is_failure=True))
            else:
                journal.append_file(result, signature)
            progress(completed_count, total_count)
    return decode_failures, overlay_failures


def _write_overlays(
    model: Model, output_directory: Path, frame_cache: FrameCache, result: FilePredictions[DiscoveredFile]
) -> tuple[FilePredictions[DiscoveredFile], SkippedFile | None]:
    """Write one file's overlays. Return `result` for the next pipeline stage, and the failure if there was one."""
    from mmdet_wsal.visualization.overlays import draw_overlay, write_clip_overlays

    frames = frame_cache.pop_frames(result.image)
    if result.error:
        return result, None
    image_path = output_directory / layout.get_overlay_name(result.image)
    try:
        if result.frame_count == 1:
            frame = frames[0] if frames else read_picture(result.source.path, colour=True)
            image_path.parent.mkdir(parents=True, exist_ok=True)
            image_path.write_bytes(draw_overlay(frame, result.predictions[0], model.card.classes))
        else:
            write_clip_overlays(
                result.source.path,
                aggregate_predictions(result.predictions, model.card, frame_rate=result.frame_rate),
                result.predictions,
                model.card.classes,
                video_path=output_directory / layout.get_video_name(result.image),
                best_frame_path=image_path,
                decoded_frames=frames,
            )
    except (InputError, OSError) as error:
        with suppress(OSError):
            image_path.unlink()  # without it, the next run retries this file
        return result, SkippedFile(result.source.path, result.image, f"no overlay was written: {error}")
    return result, None


def _get_most_severe_label(file: FileResult, classes: Sequence[str]) -> str | None:
    return max((lesion.label for lesion in file.lesions), key=classes.index, default=None)


def _group_files_by_warning(journal: Journal) -> dict[str, list[str]]:
    names_by_warning: dict[str, list[str]] = {}
    for entry in journal.completed.values():
        if entry.warning:
            names_by_warning.setdefault(entry.warning, []).append(entry.name)
    return names_by_warning

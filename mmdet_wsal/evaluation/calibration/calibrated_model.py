"""Writing a calibrated model file: `wsal-cli calibrate`, and the last step of `wsal-cli export`."""

import dataclasses
from collections.abc import Mapping
from itertools import chain
from os import PathLike
from pathlib import Path

from msgspec.structs import replace

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.evaluation.calibration.feature_distributions import extend_distributions, fit_training_distribution
from mmdet_wsal.evaluation.calibration.summary import describe_calibration
from mmdet_wsal.evaluation.calibration.thresholds import DEFAULT_SENSITIVITY, fit_calibration
from mmdet_wsal.evaluation.cohort import Cohort, NoImagesError, SplitName, align_classes, select_cohort
from mmdet_wsal.evaluation.scoring import aggregate_predictions, make_subtask_progress
from mmdet_wsal.runtime.metadata import FORMAT_VERSION, ModelMetadata
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.model_file import read_model_file, write_model_file
from mmdet_wsal.runtime.out_of_distribution import MIN_IMAGE_COUNT
from mmdet_wsal.runtime.proposals import Proposals
from mmdet_wsal.runtime.session import CudaError, Device, InexactInt8Error, open_session
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.locking import reserve_output_path
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

__all__ = [
    "DEFAULT_SENSITIVITY",
    "CalibrationResult",
    "calibrate",
    "check_sensitivity",
    "fit_model_metadata",
    "write_calibrated_model",
]


@dataclasses.dataclass(frozen=True)
class CalibrationResult:
    card: ModelMetadata  # the metadata of the new model file
    lines: list[str]  # a summary: the fitted thresholds, their specificity, and any fallback to a default


def check_sensitivity(sensitivity: float) -> None:
    if not 0 < sensitivity < 1:
        raise InputError(f"--sensitivity must be above 0 and below 1; got {sensitivity:g}. For 95%, pass 0.95.")


def calibrate(
    model_file: str | PathLike[str],
    dataset_file: str | PathLike[str],
    out: str | PathLike[str],
    *,
    sensitivity: float = DEFAULT_SENSITIVITY,
    split: SplitName = "val",
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> CalibrationResult:
    """Write a copy of the model to `out`, with probabilities and thresholds refitted to the image labels of `split`."""
    check_sensitivity(sensitivity)
    with reserve_output_path(Path(out), overwrite=overwrite):
        source = read_model_file(Path(model_file))
        dataset = load_dataset(Path(dataset_file))
        metadata = replace(source.metadata, flag_classes=_resolve_flag_classes(dataset, source.metadata))
        dataset = align_classes(dataset, metadata)
        cohort = select_cohort(dataset, split, {source.path.name: metadata}, skip_trained=True, labels_only=True)
        graphs = {precision: source.read_graph(precision) for precision in source.graph_spans}
        return _fit_and_write(Path(out), graphs, {}, metadata, cohort, sensitivity, progress, is_new_model=False)


def write_calibrated_model(
    output_path: Path,
    graph: bytes,
    variants: Mapping[str, bytes],
    metadata: ModelMetadata,
    dataset: Dataset,
    *,
    sensitivity: float = DEFAULT_SENSITIVITY,
    models: Mapping[str, Model] | None = None,
    progress: ProgressCallback = ignore_progress,
) -> CalibrationResult:
    """Write a new model file from the fp32 `graph` and its `variants`, calibrated on the val split.

    If that split has no labelled image, the flag threshold is a conservative default. `models` holds the variants that
    are already loaded, by precision.
    """
    check_sensitivity(sensitivity)
    metadata = replace(metadata, flag_classes=_resolve_flag_classes(dataset, metadata))
    cohort = _select_val_cohort(dataset, metadata)
    graphs = {**variants, "fp32": graph}
    return _fit_and_write(output_path, graphs, models or {}, metadata, cohort, sensitivity, progress, is_new_model=True)


def fit_model_metadata(model: Model, dataset: Dataset, sensitivity: float = DEFAULT_SENSITIVITY) -> ModelMetadata:
    """Return one loaded variant's metadata, with the dataset's flag classes and a calibration on its val split."""
    metadata = replace(model.card, flag_classes=_resolve_flag_classes(dataset, model.card))
    cohort = _select_val_cohort(dataset, metadata)
    proposals = _propose_cohort(model, cohort, ignore_progress)
    return replace(metadata, calibration=fit_calibration(cohort, [proposals], metadata, sensitivity))


def _select_val_cohort(dataset: Dataset, metadata: ModelMetadata) -> Cohort:
    """Return the labelled val images outside the model's training set, which may be none."""
    dataset = align_classes(dataset, metadata)
    try:
        return select_cohort(dataset, "val", {metadata.id: metadata}, skip_trained=True, labels_only=True)
    except NoImagesError:
        return Cohort(dataset, "val", [], [], {})


def _propose_cohort(model: Model, cohort: Cohort, progress: ProgressCallback) -> list[Proposals]:
    """Run the model, and drop the embeddings and masks, which calibration does not use, to save memory."""
    return [
        dataclasses.replace(proposals, embeddings=proposals.embeddings[:, :0].copy(), masks=())
        for proposals in model.propose_scans(cohort.dataset, cohort.scans, progress)
    ]


def _fit_and_write(
    output_path: Path,
    graphs: Mapping[str, bytes],
    loaded_models: Mapping[str, Model],
    metadata: ModelMetadata,
    cohort: Cohort,
    sensitivity: float,
    progress: ProgressCallback,
    *,
    is_new_model: bool,
) -> CalibrationResult:
    models, messages = _load_variants(graphs, loaded_models, metadata)
    proposals_by_precision = {
        precision: _propose_cohort(model, cohort, make_subtask_progress(progress, index, len(models)))
        for index, (precision, model) in enumerate(models.items())
    }
    variant_proposals = list(proposals_by_precision.values())
    default_model = next(iter(models.values()))
    if is_new_model:
        held_out = list(chain.from_iterable(variant_proposals)) if len(cohort.scans) >= MIN_IMAGE_COUNT else []
        distributions, distribution_messages = fit_training_distribution(default_model, cohort.dataset, held_out)
    else:
        distributions, distribution_messages = extend_distributions(default_model, cohort, variant_proposals[0])
    metadata = replace(metadata, format_version=FORMAT_VERSION, distributions=distributions)
    metadata = replace(metadata, calibration=fit_calibration(cohort, variant_proposals, metadata, sensitivity))
    variants = {precision: graphs[precision] for precision in models if precision != "fp32"}
    write_model_file(output_path, graphs["fp32"], metadata, variants)
    predictions = {
        precision: aggregate_predictions(cohort, proposals, metadata)
        for precision, proposals in proposals_by_precision.items()
    }
    summary = describe_calibration(cohort, predictions, metadata, sensitivity)
    return CalibrationResult(metadata, [*messages, *summary, *distribution_messages])


def _load_variants(
    graphs: Mapping[str, bytes], loaded_models: Mapping[str, Model], metadata: ModelMetadata
) -> tuple[dict[str, Model], list[str]]:
    """Return the variants that run on this machine, int8 (the CPU default) first, and a message for each other one.

    The others are omitted from the new file, since the thresholds cannot be verified for them.
    """
    models = {}
    messages = []
    for precision in sorted(graphs, key=lambda precision: precision != "int8"):
        device: Device = "cuda" if precision == "fp16" else "cpu"
        try:
            models[precision] = loaded_models.get(precision) or Model(metadata, open_session(graphs[precision], device))
        except CudaError:
            messages.append("The fp16 variant is omitted: calibrating it requires a GPU. CUDA will run fp32.")
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            if isinstance(error, InexactInt8Error) and precision == "int8":
                messages.append("The int8 variant is omitted: this CPU cannot run it. Export again for a new one.")
                continue
            raise InputError(
                f"ONNX Runtime can't load the {precision} graph ({str(error).strip()}). Copy or export it again."
            ) from error
    return models, messages


def _resolve_flag_classes(dataset: Dataset, metadata: ModelMetadata) -> tuple[str, ...]:
    """Return the dataset's flag classes as a suffix of the model's classes, or the model's if they are compatible."""
    if not dataset.flag_classes or not set(dataset.classes) <= set(metadata.classes):
        return metadata.flag_classes
    requested = set(dataset.flag_classes)
    if requested == set(metadata.positive_classes) & set(dataset.classes):
        return metadata.flag_classes
    suffix = metadata.classes[min(map(metadata.classes.index, requested)) :]
    if requested != set(suffix) & set(dataset.classes):
        raise InputError(
            f"The dataset flags {', '.join(dataset.flag_classes)}, which are not the most severe of the model's "
            f"classes ({', '.join(metadata.classes)}). Choose those with `wsal-cli prepare --flag-classes`."
        )
    return suffix

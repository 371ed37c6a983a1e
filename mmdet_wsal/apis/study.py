"""`run`: one round of the whole loop in a study directory, as a composition of the other commands."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mmdet_wsal.apis.inspection import inspect
from mmdet_wsal.apis.labeling import add_answers, cancel_batch, get_status
from mmdet_wsal.apis.queries import select_queries
from mmdet_wsal.apis.training import train
from mmdet_wsal.apis.types import Device, Log, Precision, StrPath
from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.evaluation.evaluate import evaluate
from mmdet_wsal.evaluation.report.builder import Report
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.labeling.query_log import DEFAULT_READER, get_open_queries, get_query_candidates
from mmdet_wsal.runtime.model_file import read_model_file
from mmdet_wsal.utils.atomic_write import check_output_paths, write_atomic
from mmdet_wsal.utils.dependencies import require_training_dependencies
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.format_version import Versioned, decode_versioned_json
from mmdet_wsal.utils.locking import lock_file
from mmdet_wsal.utils.progress import ProgressCallback

FORMAT_VERSION = 1
STATE_FILE = "study.json"
DATASET_FILE = "dataset.json"
MODEL_FILE = "model.onnx"
ANSWER_SUFFIXES = (".json", ".xml", ".zip")


class StudyState(Versioned, frozen=True):
    steps: dict[str, str]  # the hash of each finished step's inputs, by the step's output path
    rounds: list[str]  # the hash of each started round's training inputs


@dataclass(frozen=True)
class StudyResult:
    model_file: Path
    report: Report | None  # None if it was up to date, or there is no test split
    batch_directory: Path | None  # None if there is no batch to send


class _Study:
    """A study directory, and the record that lets a repeated command skip each step whose inputs are unchanged."""

    def __init__(self, directory: Path, log: Log) -> None:
        self.directory = directory
        self.dataset_file = directory / DATASET_FILE
        self.log = log
        self.state = StudyState(FORMAT_VERSION, {}, [])
        path = directory / STATE_FILE
        if path.exists():
            try:
                self.state = decode_versioned_json(path.read_bytes(), StudyState, FORMAT_VERSION, path)
            except msgspec.DecodeError as error:
                raise InputError(f"{path} is corrupt, or not from `run`: {error}. Choose another --out.") from error
        elif foreign := next(directory.glob("round-*"), None) or next(directory.glob("inspection"), None):
            raise InputError(f"{foreign} was not written by `run`, which would overwrite it. Choose another --out.")
        self._save_state()

    def _save_state(self) -> None:
        write_atomic(self.directory / STATE_FILE, msgspec.json.encode(self.state))

    def run_step(self, output: Path, inputs_hash: str, write_output: Callable[[], object]) -> None:
        name = output.relative_to(self.directory).as_posix()
        if self.state.steps.get(name) == inputs_hash and output.exists():
            self.log(f"Up to date: {output}.")
            return
        self.log(f"Writing {output}.")
        write_output()
        self.state.steps[name] = inputs_hash
        self._save_state()

    def get_round_directory(self, number: int) -> Path:
        return self.directory / f"round-{number}"

    def start_round(self, training_hash: str) -> None:
        """Make the last round the one for `training_hash`.

        A finished round is never overwritten. An unfinished one is replaced if its inputs have changed.
        """
        rounds = self.state.rounds
        if rounds[-1:] == [training_hash]:
            return
        if rounds and f"round-{len(rounds)}/{MODEL_FILE}" not in self.state.steps:
            from mmdet_wsal.plugin.engine.work_dir import clear_checkpoints

            clear_checkpoints(self.get_round_directory(len(rounds)) / "run", None)
            rounds.pop()
        rounds.append(training_hash)
        self._save_state()


def run_study(
    images: StrPath | None,
    out: StrPath,
    *,
    labels: StrPath | None = None,
    minutes: float = 15,
    reader: str = DEFAULT_READER,
    preset: str | None = None,
    options: Mapping[str, object] | None = None,
    seed: int | None = None,
    warm_start: bool = False,
    device: Device = "auto",
    precision: Precision = "auto",
    log: Log = print,
    progress: ProgressCallback | None = None,
) -> StudyResult:
    """Prepare, import answers, inspect, train, export, evaluate and select a batch of `minutes`, in `out`.

    Repeat the call to resume it, or to start the next round once an answers file is in `out`. With `images=None`,
    the dataset file in `out` is used as it is. `warm_start` fine-tunes the previous round's model in fewer steps.
    """
    require_training_dependencies()
    from mmdet_wsal.plugin.export import export_model

    directory = Path(out)
    if not minutes > 0:
        raise InputError(f"--minutes must be above 0; got {minutes:g}.")
    check_output_paths([directory / STATE_FILE], overwrite=True)
    directory.mkdir(parents=True, exist_ok=True)
    with lock_file(directory / f".{STATE_FILE}.lock", f"Another `run` is using {directory}. Wait for it to finish."):
        study = _Study(directory, log)
        dataset = _update_dataset(study, images, labels)
        dataset_file = study.dataset_file
        inspection = directory / "inspection"
        dataset_hash = _hash_splits(dataset, "train", "val", "test", "aside")
        study.run_step(inspection, dataset_hash, lambda: inspect(dataset_file, inspection, overwrite=True, log=log))

        training_hash = _hash_values(
            _hash_splits(dataset, "train"), preset, repr(sorted((options or {}).items())), seed
        )
        study.start_round(training_hash)
        round_directory = study.get_round_directory(len(study.state.rounds))
        previous_directory = study.get_round_directory(len(study.state.rounds) - 1)
        model_file = round_directory / MODEL_FILE

        def train_and_export() -> None:
            work_dir = round_directory / "run"
            start_from = previous_directory / "run" if warm_start and previous_directory.exists() else None
            train(
                dataset_file,
                work_dir,
                preset=preset,
                start_from=start_from,
                resume=True,
                seed=seed,
                device=device,
                options=options,
                progress=progress,
            )
            export_model(work_dir, model_file, dataset_file=dataset_file, fp32_only=precision == "fp32", log=log)

        model_hash = _hash_values(training_hash, _hash_splits(dataset, "val"), dataset.flag_classes, precision)
        study.run_step(model_file, model_hash, train_and_export)

        reports: list[Report] = []

        def write_report() -> None:
            baseline = _find_baseline(previous_directory / MODEL_FILE, dataset)
            output = round_directory / "report"
            reports.append(evaluate(model_file, dataset_file, output, against=baseline, device=device, overwrite=True))

        supervision = supervise(dataset)
        if any(supervision[scan.id].state != "unlabelled" or scan.label for scan in dataset.split("test")):
            report_hash = _hash_values(model_hash, _hash_splits(dataset, "test"))
            study.run_step(round_directory / "report", report_hash, write_report)
        else:
            log("The test split has no labelled image, so there is no report.")
        batch_directory = _select_next_batch(study, model_file, minutes, reader, device)
        log(get_status(dataset_file).recommendation)
    return StudyResult(model_file, next(iter(reports), None), batch_directory)


def _update_dataset(study: _Study, images: StrPath | None, labels: StrPath | None) -> Dataset:
    """Import `images`, and then every answers file at the top of the study directory, oldest first."""
    prepare_command = f"wsal-cli prepare IMAGES --out {study.dataset_file}"
    if images is not None:
        try:
            result = prepare(Path(images), study.dataset_file, labels=None if labels is None else [Path(labels)])
        except InputError as error:
            raise InputError(
                f"{error}\nFor a flag that `run` lacks, use `{prepare_command}`, and then `run` without IMAGES."
            ) from error
        for message in result.notes.messages:
            study.log(f"{message}.")
        for heading, cases in result.notes.warnings.items():
            study.log(f"{heading} ({len(cases):,}), such as {cases[0]}")
    elif labels is not None or not study.dataset_file.exists():
        raise InputError(f"IMAGES is missing. It may be omitted, with --labels, only after `{prepare_command}`.")
    answer_files = [
        path
        for path in study.directory.iterdir()
        if path.suffix.lower() in ANSWER_SUFFIXES
        and path.name not in (STATE_FILE, DATASET_FILE)
        and path.name[0] != "."
    ]
    for path in sorted(answer_files, key=lambda path: path.stat().st_mtime):
        imported = add_answers(study.dataset_file, path)
        study.log(f"{path}: {imported.added_counts.total()} new answers, {len(imported.conflicts)} conflicts.")
    return load_dataset(study.dataset_file)


def _find_baseline(model_file: Path, dataset: Dataset) -> Path | None:
    """Return the previous round's model, unless a change of classes has made it incomparable."""
    if not model_file.exists():
        return None
    metadata = read_model_file(model_file).metadata
    is_comparable = (metadata.classes, metadata.flag_class_count) == (dataset.classes, dataset.flag_class_count)
    return model_file if is_comparable else None


def _select_next_batch(study: _Study, model_file: Path, minutes: float, reader: str, device: Device) -> Path | None:
    """Return the directory of the batch that awaits answers. One is selected unless an unanswered one exists."""
    dataset = load_dataset(study.dataset_file)
    train_scans = {scan.id for scan in dataset.split("train")}
    batch_by_query = {query.id: query.batch for query in dataset.queries if query.scan in train_scans}
    answered_batches = {batch_by_query[answer.query] for answer in dataset.answers if answer.query in batch_by_query}
    open_batches = {query.batch for query in get_open_queries(dataset) if query.id in batch_by_query}
    # A reader may stop at any time, so what she left unanswered returns to the pool. Late answers are still accepted.
    for batch in sorted(answered_batches & open_batches):
        cancel_batch(study.dataset_file, batch)
    waiting_batches = open_batches - answered_batches
    directory = study.directory / f"batch-{len(set(batch_by_query.values())) + (not waiting_batches)}"
    was_interrupted = any(study.directory.glob(f".{directory.name}.*.partial"))
    if not waiting_batches and not get_query_candidates(load_dataset(study.dataset_file), reader=reader):
        study.log("No train image is left to query.")
        return None
    if was_interrupted or not waiting_batches:
        result = select_queries(
            study.dataset_file, directory, model=model_file, minutes=minutes, reader=reader, device=device
        )
        for image, warning in result.warnings.items():
            study.log(f"{image}: {warning}")
    elif not directory.exists():  # selected by `select-queries`, or moved
        study.log(f"Waiting for the answers to {', '.join(sorted(waiting_batches))}, or for `wsal-cli cancel-batch`.")
        return None
    return directory


def _hash_splits(dataset: Dataset, *splits: str) -> str:
    """Hash what a model is trained or scored on in `splits`. Moving the image files does not change it."""
    supervision = supervise(dataset)
    scans = [scan for scan in dataset.scans if scan.split in splits]
    return _hash_values(
        dataset.classes, [(scan.pixel_hash, scan.split, scan.label, supervision[scan.id]) for scan in scans]
    )


def _hash_values(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:16]

"""Measure the flag rate of simulated clips against that of their source stills, and video inference speed.

    python -m tools.benchmarks.clips MODEL.onnx DATASET.json --split test

A sweep consists of one-second segments from normal images, plus one segment from the image that determines its label.
The normal segments come from any patient, or from a single patient in the first row. The model runs once per segment,
and sweeps of every length are assembled from those predictions.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from mmdet_wsal import Model, Prediction
from mmdet_wsal.data.records import NORMAL, Dataset, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.imaging.frame import Frame, make_frame_from_array
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.video import write_video
from mmdet_wsal.inference.job import infer
from mmdet_wsal.runtime.aggregation import aggregate_predictions
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.pipeline import InferenceSettings, predict_sources
from tools.simulated_clips import FRAME_RATE, simulate_segment

Clip = Sequence[Prediction]
SWEEP_SECONDS = (1, 3, 10, 30)
MIN_SWEEP_COUNT = 150  # per label and duration


def simulate_frames(dataset: Dataset, scan: Scan) -> Iterator[GrayImage]:
    return simulate_segment(read_scan(dataset, scan).pixels, [box.xyxy for box in scan.boxes], scan.id)


def predict_segments(model: Model, dataset: Dataset, scans: Iterable[Scan], *, every_frame: bool = False) -> list[Clip]:
    def read_frames(scan: Scan) -> Iterator[Frame]:
        for frame_index, pixels in enumerate(simulate_frames(dataset, scan)):
            yield replace(
                make_frame_from_array(pixels), frame_index=frame_index, frame_count=FRAME_RATE, frame_rate=FRAME_RATE
            )

    with model.create_worker_pool() as workers:
        runs = predict_sources(
            model, workers, ((scan, "") for scan in scans), read_frames, InferenceSettings(every_frame=every_frame)
        )
        return [run.predictions for run in runs]


def assemble_sweeps(segments: Sequence[Clip], backgrounds: Sequence[Sequence[Clip]], seconds: int) -> Iterator[Clip]:
    """Yield sweeps of `seconds` segments: one of `segments`, inserted among draws from its `backgrounds`."""
    rng = np.random.default_rng(seconds)
    for segment, normal in list(zip(segments, backgrounds, strict=True)) * -(-MIN_SWEEP_COUNT // len(segments)):
        sweep = [normal[index] for index in rng.integers(len(normal), size=seconds - 1)]
        sweep.insert(rng.integers(seconds), segment)
        yield [
            msgspec.structs.replace(prediction, frame=frame_index)
            for frame_index, prediction in enumerate(chain.from_iterable(sweep))
        ]


def print_row(
    name: str, stills: Clip, segments: Sequence[Clip], backgrounds: Sequence[Sequence[Clip]], metadata: ModelMetadata
) -> None:
    cells = [name, str(len(segments)), f"{100 * np.mean([still.flagged for still in stills]):.0f}"]
    for seconds in SWEEP_SECONDS:
        files = (
            aggregate_predictions(clip, metadata, frame_rate=FRAME_RATE)
            for clip in assemble_sweeps(segments, backgrounds, seconds)
        )
        aggregated_rate, any_frame_rate = 100 * np.mean(
            [(file.flagged, file.flagged_frames > 0) for file in files], axis=0
        )
        cells.append(f"{aggregated_rate:.0f} ({any_frame_rate:.0f})")
    print(f"| {' | '.join(cells)} |", flush=True)


def group_by_patient(scans: Sequence[Scan], segments: Sequence[Clip]) -> list[list[Clip]]:
    """Return, for each scan, all segments of the same patient."""
    patient_segments = defaultdict(list)
    for scan, segment in zip(scans, segments, strict=True):
        patient_segments[scan.patient].append(segment)
    return [patient_segments[scan.patient] for scan in scans]


def print_speed(model: Model, dataset: Dataset, scans: Sequence[Scan]) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "sweep.webm")
        write_video(
            path, (np.dstack([gray] * 3) for scan in scans for gray in simulate_frames(dataset, scan)), FRAME_RATE
        )
        for overlays in (False, True):
            wall = time.perf_counter()
            cpu = time.process_time()
            infer(model, [path], Path(temp_directory, str(overlays)), overlays=overlays)
            wall = time.perf_counter() - wall
            cpu = time.process_time() - cpu
            print(f"A video of {len(scans)} s, {overlays=}: {wall:.1f} s, and {cpu:.1f} s of CPU time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("dataset", type=Path, help="a fully annotated dataset file that includes normal images")
    parser.add_argument("--split", default="test", choices=("val", "test"))
    parser.add_argument("--images", type=int, default=150, help="maximum number of images per label")
    parser.add_argument("--unskipped", type=int, default=10, help="segments per label to rerun without frame skipping")
    args = parser.parse_args()
    model = Model.load(args.model)
    dataset = load_dataset(args.dataset)
    rng = np.random.default_rng(0)
    split = dataset.split(args.split)
    scans = defaultdict[str, list[Scan]](list)
    for scan in (split[index] for index in rng.permutation(len(split))):
        if scan.label and len(scans[scan.label]) < args.images:
            scans[scan.label].append(scan)
    labels = (NORMAL, *dataset.classes)
    segments_by_label = {label: predict_segments(model, dataset, scans[label]) for label in labels}
    stills = {label: model.predict(map(dataset.get_path, scans[label])) for label in labels}
    print("Percent flagged. In parentheses: the rate if any flagged frame flagged its clip.\n")
    print("| Sweep | Images | Still | " + " | ".join(f"{seconds} s" for seconds in SWEEP_SECONDS) + " |")
    print("| --- " * (3 + len(SWEEP_SECONDS)) + "|")
    normal = segments_by_label[NORMAL]
    print_row("normal, of one patient", stills[NORMAL], normal, group_by_patient(scans[NORMAL], normal), model.card)
    for label in labels:
        print_row(label, stills[label], segments_by_label[label], [normal] * len(segments_by_label[label]), model.card)

    def is_flagged(clip: Clip) -> bool:
        return aggregate_predictions(clip, model.card, frame_rate=FRAME_RATE).flagged

    agreements = [
        is_flagged(with_skipping) == is_flagged(without_skipping)
        for label in labels
        for with_skipping, without_skipping in zip(
            segments_by_label[label],
            predict_segments(model, dataset, scans[label][: args.unskipped], every_frame=True),
            strict=False,
        )
    ]
    run_fraction = np.mean(
        [
            prediction.repeats is None
            for segments in segments_by_label.values()
            for clip in segments
            for prediction in clip
        ]
    )
    print(
        f"\n{run_fraction:.0%} of frames were run. "
        f"Without frame skipping, the flag is the same on {sum(agreements)} of {len(agreements)} segments."
    )
    print_speed(model, dataset, [*scans[NORMAL][:8], *(scans[label][0] for label in dataset.classes)])


if __name__ == "__main__":
    main()

"""Time query selection against its targets, on synthetic features. The exit status is 1 if a target is missed.

    python -m tools.benchmarks.selection [--strategies A,B] [--scans N]

Per query: at most 10 ms on 3,900 x 105 features, averaged over 200 queries, including setup.
Per batch: 50 of 100,000 cached embeddings in 10 s and 2 GB, from loading the dataset file to the selection.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np
from msgspec.structs import asdict
from PIL import Image

from mmdet_wsal.active.appearance import APPEARANCE_FEATURE_COUNT
from mmdet_wsal.active.embedding_cache import DETECTION_COUNT, get_cache_key, open_cache, save_records
from mmdet_wsal.active.learner import Learner
from mmdet_wsal.active.models.logistic_regression import FloatArray
from mmdet_wsal.active.pool import Pool
from mmdet_wsal.active.selection import select_scans
from mmdet_wsal.active.strategies import STRATEGIES
from mmdet_wsal.data.records import Answer, Box, Dataset, Query, Scan
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.session import Session
from wsal_cli.terminal import print_table

METADATA = ModelMetadata(id="benchmark", classes=("benign", "malignant"), canvas=(32, 32))
ANSWER_COUNT = 200


def make_features(rng: np.random.Generator, rows: int, columns: int) -> FloatArray:
    """Return Gaussian features with a decaying spectrum, like real embeddings."""
    return rng.standard_normal((rows, columns), np.float32) / np.sqrt(np.arange(1, columns + 1, dtype=np.float32))


def measure_query_milliseconds(strategy: str) -> float:
    rng = np.random.default_rng(0)
    matrix = make_features(rng, 3900, 105)
    appearance = make_features(rng, 3900, APPEARANCE_FEATURE_COUNT)
    labels = matrix[:, :10].sum(1) + rng.standard_normal(3900) > 0
    responses = [
        None if appearance_value < -0.52 else int(label)
        for appearance_value, label in zip(appearance[:, 0], labels, strict=True)
    ]
    start = time.perf_counter()
    learner = Learner(Pool(matrix, appearance=appearance), strategy)
    for index in range(50):
        learner.tell(index, responses[index])
    for _ in range(200):
        choice = learner.ask()
        assert choice is not None
        learner.tell(choice.index, responses[choice.index])
    return (time.perf_counter() - start) / 200 * 1000


def make_noise_image(seed: int) -> GrayImage:
    return np.random.default_rng(seed).integers(0, 256, (32, 32), np.uint8)


class LazyImageDataset(Dataset, frozen=True):
    """Generates each image on first access, since selection reads only a few hundred."""

    def get_path(self, scan: Scan) -> Path:
        if not (path := super().get_path(scan)).exists():
            Image.fromarray(make_noise_image(scan.id)).save(path)
        return path


def write_benchmark_data(directory: Path, scan_count: int) -> None:
    """Write a dataset of weak and unlabeled scans with previous answers, and a complete embedding cache."""
    rng = np.random.default_rng(0)
    scans = []
    for index in range(scan_count):
        fields = dict(id=index, path=f"{index}.png", width=32, height=32, patient=str(index // 5), split="train")
        label = (*METADATA.classes, None)[index % 3]
        scans.append(Scan(pixel_hash=make_frame_from_array(make_noise_image(index)).pixel_hash, label=label, **fields))  # type: ignore[arg-type]
    queries = [Query(id=str(i), batch="round-1", scan=i, reader="r", asked_at="") for i in range(ANSWER_COUNT)]
    answers = [
        Answer(query=str(i), reader="r", answered_at="", verdict="lesion", boxes=(box,))
        if i % 4
        else Answer(query=str(i), reader="r", answered_at="", verdict="unknown")
        for i in range(ANSWER_COUNT)
        for box in [Box((8, 8, 24 if i % 5 else 10, 24), scans[i].label or "benign", "reader")]
    ]
    dataset = Dataset(
        id="benchmark",
        root=directory,
        classes=METADATA.classes,
        scans=(*scans,),
        queries=(*queries,),
        answers=(*answers,),
    )
    save_dataset(dataset, directory / "dataset.json")
    box = np.tile([8, 8, 24, 24], (scan_count, 1))
    relative_sizes = rng.random((scan_count, 2))
    labels = rng.integers(0, 2, scan_count)
    other_columns = [
        rng.random((scan_count, 2)),
        make_features(rng, scan_count, APPEARANCE_FEATURE_COUNT),
        np.tile([8, 8, 24, 24, 0, 0.5], (scan_count, DETECTION_COUNT)),
        np.zeros((scan_count, 4 * len(METADATA.classes))),
        make_features(rng, scan_count, 256),
    ]
    records = np.column_stack([box, relative_sizes, labels, *other_columns]).astype(np.float32)
    key = get_cache_key(Model(METADATA, cast(Session, StubSession)))
    with closing(open_cache(directory)) as connection:
        save_records(connection, [(key, s.pixel_hash, row.tobytes()) for s, row in zip(scans, records, strict=True)])


def measure_batch_seconds_and_gigabytes(directory: Path, strategy: str) -> tuple[float, float]:
    start = time.perf_counter()
    model = Model(METADATA, cast(Session, StubSession))
    dataset = LazyImageDataset(**asdict(load_dataset(directory / "dataset.json")))
    selected = select_scans(model, dataset, 50, reader="r", strategy=strategy, cache_directory=directory)
    assert len(selected) == 50
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


class StubSession:
    """A session stub. Every embedding is cached, so the network never runs."""

    batch_size = 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategies", default=",".join(STRATEGIES))
    parser.add_argument("--scans", type=int, default=100_000)
    args = parser.parse_args()
    rows = []
    is_target_missed = False
    # One process per task, so that peak memory is measured per task.
    with (
        TemporaryDirectory() as temp_directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor,
    ):
        directory = Path(temp_directory).resolve()
        executor.submit(write_benchmark_data, directory, args.scans).result()
        for strategy in args.strategies.split(","):
            query = executor.submit(measure_query_milliseconds, strategy).result()
            seconds, gigabytes = executor.submit(measure_batch_seconds_and_gigabytes, directory, strategy).result()
            rows.append((strategy, f"{query:.1f}", f"{seconds:.1f}", f"{gigabytes:.2f}"))
            is_target_missed |= query > 10 or seconds > 10 or gigabytes > 2
    print_table(("strategy", "ms per query (10)", f"s for 50 of {args.scans:,} (10)", "GB (2)"), rows)
    sys.exit(is_target_missed)


if __name__ == "__main__":
    main()

"""Compare GPU training and inference throughput (images/s) with MMDetection's.

    python -m tools.benchmarks.gpu [DATASET.json]

Without a dataset, it generates phantoms. The exported model is trained for only `--steps`, which suffices for timing.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mmdet.apis import DetInferencer
from mmdet.registry import RUNNERS
from mmengine.config import Config

from mmdet_wsal import Model, apis
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.plugin.config.overrides import parse_options
from mmdet_wsal.plugin.config.presets import make_config
from mmdet_wsal.plugin.engine.devices import get_default_worker_count, use_device
from tools.benchmarks.training import WARMUP_STEPS, StepTimerHook, make_matched_mmdet_config
from tools.mmdet_baseline import configure_training, make_mmdet_config

QUIET_OPTIONS = {"val_cfg": None, "log_level": "ERROR"}
UNLIMITED_STEPS_OPTIONS = {"train_cfg.max_iters": 10**6, "default_hooks.checkpoint.interval": 10**6}


def time_training(name: str, cfg: Config, directory: Path, seconds: float) -> None:
    cfg.work_dir = str(directory)
    runner = RUNNERS.build(cfg)
    timer = StepTimerHook(seconds)
    runner.register_hook(timer)
    runner.train()
    timestamps = timer.timestamps[WARMUP_STEPS:]
    step_seconds = (timestamps[-1] - timestamps[0]) / (len(timestamps) - 1)
    data_seconds = runner.message_hub.get_scalar("train/data_time").mean(len(timestamps) - 1)
    print(
        f"train, {name}: {cfg.train_dataloader.batch_size / step_seconds:.1f}; "
        f"data loading takes {data_seconds / step_seconds:.0%}"
    )


def time_inference(name: str, predict: Callable[[list[str]], object], files: list[str]) -> None:
    predict(files[:32])
    start = time.perf_counter()
    predict(files)
    print(f"infer, {name}: {len(files) / (time.perf_counter() - start):.1f}")


def run_benchmark(args: argparse.Namespace, directory: Path) -> None:
    dataset_file = args.dataset or directory / "phantoms.json"
    options = QUIET_OPTIONS | parse_options(args.cfg_options)
    if not args.dataset:
        write_phantoms(directory / "phantoms", 300, seed=0)
        apis.prepare(directory / "phantoms", dataset_file, keep_boxes=50)
    make_wsal_config = partial(make_config, dataset_file, preset=args.preset)
    cfg = make_wsal_config(options=options | UNLIMITED_STEPS_OPTIONS)
    time_training(args.preset, cfg, directory / "ours", args.seconds)
    if args.device == "cuda":
        amp = make_wsal_config(options=options | UNLIMITED_STEPS_OPTIONS | {"optim_wrapper.type": "AmpOptimWrapper"})
        time_training(f"{args.preset} with --amp", amp, directory / "amp", args.seconds)
    baselines = {
        "MMDetection's classes with our backbone and sizes": make_matched_mmdet_config(cfg),
        "MMDetection's Faster R-CNN R18-FPN": make_mmdet_config(cfg.model.num_classes, cfg.model.canvas),
    }
    for index, (name, baseline_cfg) in enumerate(baselines.items()):
        configure_training(baseline_cfg, dataset_file, directory / f"peer-{index}")
        baseline_cfg.train_dataloader.update(
            num_workers=get_default_worker_count(), batch_size=cfg.train_dataloader.batch_size
        )
        time_training(name, baseline_cfg, directory / f"peer-{index}", args.seconds)

    options["train_cfg.max_iters"] = args.steps
    checkpoint = apis.train(dataset_file, directory / "run", preset=args.preset, options=options)
    apis.export(directory / "run", directory / "model.onnx")
    dataset = load_dataset(dataset_file)
    files = [str(dataset.get_path(dataset.scans[index % len(dataset.scans)])) for index in range(args.images)]
    for precision in ("fp32", "auto"):
        model = Model.load(directory / "model.onnx", device=args.device, precision=precision)
        time_inference(f"{model.precision} (--precision {precision})", model.predict, files)
    inferencer = DetInferencer(
        str(directory / "run/config.py"), str(checkpoint), device=args.device, show_progress=False
    )
    time_inference("DetInferencer with the same weights", partial(inferencer, batch_size=32), files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, nargs="?")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=10, help="duration of the timed steps, per implementation")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--images", type=int, default=1000, help="number of images for inference")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="K=V")
    args = parser.parse_args()
    with use_device(args.device), tempfile.TemporaryDirectory() as directory:
        run_benchmark(args, Path(directory))


if __name__ == "__main__":
    main()

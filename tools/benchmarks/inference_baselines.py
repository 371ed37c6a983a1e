"""The baselines of inference.py, which runs each in a subprocess with: BASELINE RUN MODEL.onnx DIRECTORY OUT.

Each baseline reads the files, predicts and writes its results, with its library's default settings.
"""

import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

Predict = Callable[[list[Path], Path], object]
MMDET_INPUT_SIZE = 256


def build_same_weights_predictor(run: Path, model: Path) -> Predict:
    from mmdet_wsal.plugin.engine.checkpoints import find_checkpoint

    return _build_det_inferencer(str(run / "config.py"), str(find_checkpoint(run)))


def build_mmdet_predictor(run: Path, model: Path) -> Predict:
    """MMDetection's Faster R-CNN with random weights. Its heads process 1,000 proposals, like a trained model's."""
    from tools.mmdet_baseline import make_mmdet_config

    return _build_det_inferencer(make_mmdet_config(2, (MMDET_INPUT_SIZE, MMDET_INPUT_SIZE)), None, palette="random")


def build_sequential_predictor(run: Path, model: Path) -> Predict:
    """A sequential loop: read an image, run the fp32 graph on all cores, write the prediction."""
    import msgspec
    import onnxruntime

    from mmdet_wsal.imaging.letterbox import letterbox_frame
    from mmdet_wsal.imaging.reading import read_picture
    from mmdet_wsal.runtime.metadata import INPUT_NAME, OUTPUT_NAMES
    from mmdet_wsal.runtime.model_file import read_model_file
    from mmdet_wsal.runtime.predictions import build_prediction
    from mmdet_wsal.runtime.proposals import Proposals
    from mmdet_wsal.utils.parallel import get_core_count

    metadata = read_model_file(model).metadata
    options = onnxruntime.SessionOptions()
    # The default is the machine's physical core count, regardless of this process's CPU affinity.
    options.intra_op_num_threads = get_core_count()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def predict(files: list[Path], output_directory: Path) -> None:
        with (output_directory / "predictions.jsonl").open("wb") as lines:
            for file in files:
                frame = read_picture(file)
                network_input, transform = letterbox_frame(frame, metadata.canvas)
                outputs = session.run(OUTPUT_NAMES, {INPUT_NAME: network_input[None, None]})
                proposals = Proposals.from_outputs(transform, *(output[0] for output in outputs))
                lines.write(msgspec.json.encode(build_prediction(file.name, frame, proposals, metadata)) + b"\n")

    return predict


def build_openvino_predictor(precision: str, run: Path, model: Path) -> Predict:
    """The network alone, with one stream per core. Requires `pip install openvino`."""
    import openvino as ov

    from mmdet_wsal.imaging.letterbox import letterbox_frame
    from mmdet_wsal.imaging.reading import read_picture
    from mmdet_wsal.runtime.model_file import read_model_file
    from mmdet_wsal.utils.parallel import get_core_count

    model_file = read_model_file(model)
    core = ov.Core()
    network = core.read_model(model_file.read_graph("fp32"))
    network.reshape([1, 1, *model_file.metadata.canvas[::-1]])
    settings = {"INFERENCE_PRECISION_HINT": precision, "NUM_STREAMS": str(get_core_count())}
    queue = ov.AsyncInferQueue(core.compile_model(network, "CPU", settings), get_core_count())
    load_input = cache(lambda file: letterbox_frame(read_picture(file), model_file.metadata.canvas)[0][None, None])

    def predict(files: list[Path], output_directory: Path) -> None:
        for _ in files:
            queue.start_async(load_input(files[0]))
        queue.wait_all()

    return predict


def _build_det_inferencer(config: Any, weights: str | None, **options: Any) -> Predict:
    import torch
    from mmdet.apis import DetInferencer

    from mmdet_wsal.utils.parallel import get_core_count

    torch.set_num_threads(get_core_count())
    inferencer = DetInferencer(config, weights, show_progress=False, **options)
    return lambda files, output_directory: inferencer(
        list(map(str, files)), out_dir=str(output_directory), no_save_vis=True, no_save_pred=False
    )


BASELINES: dict[str, tuple[str, Callable[[Path, Path], Predict]]] = {
    "same-weights": ("`DetInferencer`, same weights", build_same_weights_predictor),
    "plain-loop": ("A plain loop over the fp32 graph", build_sequential_predictor),
    "openvino-bf16": ("OpenVINO in bf16, the network alone", partial(build_openvino_predictor, "bf16")),
    "openvino-fp32": ("OpenVINO in fp32, the network alone", partial(build_openvino_predictor, "f32")),
    "stock": (f"`DetInferencer`, Faster R-CNN R18-FPN at {MMDET_INPUT_SIZE} px, random weights", build_mmdet_predictor),
}


def main() -> None:
    run, model, directory, output_directory = map(Path, sys.argv[2:])
    predict = BASELINES[sys.argv[1]][1](run, model)
    files = sorted(directory.iterdir())
    output_directory.mkdir(exist_ok=True)
    if len(files) > 1:
        predict(files[:2], output_directory)  # warm-up, counted as start-up
    start = time.perf_counter()
    predict(files, output_directory)
    print(f"seconds={time.perf_counter() - start}")


if __name__ == "__main__":
    main()

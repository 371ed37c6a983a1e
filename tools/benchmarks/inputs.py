"""Time `wsal-cli infer`, `Model.predict` and `wsal-cli prepare` on various image sizes, DICOM and cines.

    python -m tools.benchmarks.inputs MODEL.onnx IMAGES

Every input format is generated from the same images in IMAGES. Run it on an idle machine.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from mmdet_wsal import Model
from mmdet_wsal.imaging.file_search import find_images
from mmdet_wsal.imaging.reading import read_picture
from tools.benchmarks.inference import CLI_COMMAND, run_timed, time_infer

Size = tuple[int, int]
Writer = Callable[[Sequence[Image.Image], Path], None]


def _write_stills(images: Sequence[Image.Image], directory: Path, *, size: Size, suffix: str, mode: str) -> None:
    for index, image in enumerate(images):
        image.resize(size).convert(mode).save(directory / f"{index}{suffix}", compress_level=1)


def _write_dicom(images: Sequence[Image.Image], path: Path, syntax: uid.UID) -> None:
    frames = [image.resize((800, 600)).convert("RGB") for image in images]
    file = pydicom.Dataset()
    file.SOPClassUID = uid.UltrasoundMultiFrameImageStorage
    file.PatientID = path.stem
    file.set_pixel_data(np.array(frames).squeeze(), "RGB", 8)
    if syntax.is_compressed:
        streams = [io.BytesIO() for _ in frames]
        for frame, stream in zip(frames, streams, strict=True):
            frame.save(stream, "JPEG", quality=90, subsampling="4:2:2")
        file.PixelData = encapsulate([stream.getvalue() for stream in streams], has_bot=False)
        file["PixelData"].is_undefined_length = True
        file.PhotometricInterpretation = "YBR_FULL_422"
        file.file_meta.TransferSyntaxUID = syntax
    file.save_as(path, enforce_file_format=True)


def _write_dicom_stills(images: Sequence[Image.Image], directory: Path) -> None:
    for index, image in enumerate(images):
        _write_dicom([image], directory / f"{index}.dcm", uid.ExplicitVRLittleEndian)


def _write_cine(images: Sequence[Image.Image], directory: Path, *, syntax: uid.UID) -> None:
    _write_dicom(images, directory / "cine.dcm", syntax)


INPUT_WRITERS: dict[str, Writer] = {
    "Grey PNG, 160 × 128": partial(_write_stills, size=(160, 128), suffix=".png", mode="L"),
    "RGB PNG, 1920 × 1080": partial(_write_stills, size=(1920, 1080), suffix=".png", mode="RGB"),
    "RGB JPEG, 1920 × 1080": partial(_write_stills, size=(1920, 1080), suffix=".jpg", mode="RGB"),
    "16-bit TIFF, 2048 × 1536": partial(_write_stills, size=(2048, 1536), suffix=".tif", mode="I;16"),
    "DICOM, 800 × 600": _write_dicom_stills,
    "One uncompressed cine, 800 × 600": partial(_write_cine, syntax=uid.ExplicitVRLittleEndian),
    "One JPEG cine, 800 × 600": partial(_write_cine, syntax=uid.JPEGBaseline8Bit),
}


def _time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--frames", type=int, default=300, help="number of frames per input format")
    args = parser.parse_args()
    arrays = [read_picture(file.path).pixels for file in find_images([args.images]).images[: args.frames]]
    images = list(map(Image.fromarray, arrays))
    model = Model.load(args.model)
    print("Images per second; the commands' times include start-up.\n")
    print("| Input | `infer` | `Model.predict` | `prepare` |\n" + "| --- " * 4 + "|")
    for name, write in INPUT_WRITERS.items():
        with tempfile.TemporaryDirectory() as temp_directory:
            directory = Path(temp_directory, "scans", "benign")
            directory.mkdir(parents=True)
            write(images, directory)
            infer_seconds = time_infer(args.model, directory)[0]
            predict_seconds = _time_call(partial(model.predict, directory))
            prepare_seconds = run_timed(
                *CLI_COMMAND, "prepare", directory, "--out", Path(temp_directory, "dataset.json")
            )[0]
        rates = " | ".join(
            f"{len(arrays) / seconds:.0f}" for seconds in (infer_seconds, predict_seconds, prepare_seconds)
        )
        print(f"| {name} | {rates} |", flush=True)
    low_latency_model = Model.load(args.model, low_latency=True)
    calls: dict[str, Callable[[], object]] = {
        "all in one call": lambda: model.predict(arrays),
        "one per call": lambda: list(map(model.predict, arrays)),
        "one per call, `low_latency`": lambda: list(map(low_latency_model.predict, arrays)),
    }
    for name, call in calls.items():
        print(f"| Arrays, {name} | | {len(arrays) / _time_call(call):.0f} | |")


if __name__ == "__main__":
    main()

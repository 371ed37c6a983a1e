"""Measure the HTTP server: throughput against `infer`, the latency beyond `Model.predict`, and memory growth.

python -m tools.benchmarks.serving MODEL.onnx IMAGES [--files 300] [--requests 10000]
"""

import argparse
import http.client
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import psutil

from mmdet_wsal import Model, apis
from mmdet_wsal.imaging.file_search import find_images

CLIENT_COUNT = 8
LATENCY_SAMPLE_COUNT = 60
MEMORY_SAMPLE_COUNT = 5


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def post_files(port: int, paths: Sequence[Path]) -> None:
    """Post `paths` in turn over one keep-alive connection."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for path in paths:
        connection.request("POST", "/predict", path.read_bytes())
        response = connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path}: status {response.status}: {body!r}")
    connection.close()


def post_concurrently(port: int, paths: Sequence[Path]) -> None:
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        list(executor.map(lambda client: post_files(port, paths[client::CLIENT_COUNT]), range(CLIENT_COUNT)))


def print_measurements(model: Model, paths: Sequence[Path], port: int, process_id: int, request_count: int) -> None:
    post_concurrently(port, paths[: 2 * CLIENT_COUNT])  # warm-up
    with tempfile.TemporaryDirectory() as directory:
        infer_rate = len(paths) / measure_seconds(apis.infer, model, paths, directory)
    server_rate = len(paths) / measure_seconds(post_concurrently, port, paths)
    print(f"infer, without start-up: {infer_rate:.1f} images/s")
    print(f"{CLIENT_COUNT} clients: {server_rate:.1f} images/s ({server_rate / infer_rate:.0%})")
    overheads = [
        measure_seconds(post_files, port, [path]) - measure_seconds(model.predict, path)
        for path in paths[:LATENCY_SAMPLE_COUNT]
    ]
    print(f"A single request beyond Model.predict: median {1000 * statistics.median(overheads):.1f} ms")
    for sample in range(1, MEMORY_SAMPLE_COUNT + 1) if request_count else ():
        post_concurrently(port, list(islice(cycle(paths), request_count // MEMORY_SAMPLE_COUNT)))
        megabytes = psutil.Process(process_id).memory_info().rss / 2**20
        print(f"RSS after {sample * request_count // MEMORY_SAMPLE_COUNT} requests: {megabytes:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--files", type=int, default=300)
    parser.add_argument("--requests", type=int, default=10_000, help="for the memory measurement; 0 skips it")
    args = parser.parse_args()
    paths = [file.path for file in find_images([args.images]).images[: args.files]]
    command = [sys.executable, "-m", "wsal_cli", "serve", str(args.model), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout and re.search(r":(\d+)/docs", server.stdout.readline())
            if not address:
                raise RuntimeError("The server did not start.")
            print_measurements(Model.load(args.model), paths, int(address[1]), server.pid, args.requests)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()

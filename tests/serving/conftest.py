import os
import re
import socket
import subprocess
import sys
import time

import pytest


@pytest.fixture(scope="session")
def find_free_port():
    def find_port():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    return find_port


@pytest.fixture(scope="session")
def wait_until():
    def poll_condition(condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.1)
        return value

    return poll_condition


@pytest.fixture(scope="module")
def start_server(full_model_file, tmp_path_factory, wait_until):
    """Start `wsal-cli serve` on loopback. The returned process has its `url` and `log_path`."""
    processes = []

    def start_process(*arguments, token=None):
        log_path = tmp_path_factory.mktemp("server") / "log.txt"
        command = [sys.executable, "-m", "wsal_cli", "serve", full_model_file, "--port", 0, *arguments]
        environment = os.environ | ({"WSAL_TOKEN": token} if token else {})
        with log_path.open("w") as log:
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        processes.append(process)

        def read_url():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"(http://\S+)/docs", log_path.read_text())

        process.url = wait_until(read_url)[1]
        process.log_path = log_path
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.wait()

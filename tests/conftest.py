import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from mmdet_wsal.runtime.gpus import get_gpu_count

pytest_plugins = ["model_fixtures", "study_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not get_gpu_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("WSAL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"no real data in {directory}; set WSAL_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def cli():
    """Run wsal-cli as a user would. With ok=False it must fail, but without a traceback."""

    def run_cli(*args, ok=True, **options):
        process = subprocess.run(
            [sys.executable, "-m", "wsal_cli", *map(str, args)], capture_output=True, text=True, **options
        )
        assert (process.returncode == 0) == ok, process.stdout + process.stderr
        assert "Traceback" not in process.stderr, process.stderr
        return process

    return run_cli

import os
import subprocess
import sys

import pytest

PRINT_POLICY = "import os; print(os.environ.get('OMP_WAIT_POLICY'))"


def run_python(*args, policy=None):
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    env |= {"OMP_WAIT_POLICY": policy} if policy else {}
    return subprocess.check_output([sys.executable, *args], env=env, text=True).strip()


@pytest.mark.parametrize(
    ("script_name", "policy", "expected"),
    [
        ("mmdet/.mim/tools/train.py", None, "PASSIVE"),
        ("mmdet/.mim/tools/train.py", "ACTIVE", "ACTIVE"),
        ("other/train.py", None, "None"),
    ],
)
def test_startup_only_mim_scripts_default_to_passive_waiting(tmp_path, script_name, policy, expected):
    script = tmp_path / script_name
    script.parent.mkdir(parents=True)
    script.write_text(PRINT_POLICY)
    assert run_python(script, policy=policy) == expected


def test_plugin_import_sets_passive_waiting_before_importing_torch():
    script = f"""
import sys
def report_on_torch_import(event, args):
    if event == "import" and args[0] == "torch":
        {PRINT_POLICY}; sys.stdout.flush(); os._exit(0)
sys.addaudithook(report_on_torch_import)
import mmdet_wsal.plugin
"""
    assert run_python("-c", script) == "PASSIVE"

import os
import subprocess
import sys

import pytest
import typer

import mmdet_wsal
from wsal_cli import main, terminal


def list_command_paths(command, *path):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_paths(subcommand, *path, name)


@pytest.mark.slow
def test_version_option_prints_package_version(cli):
    assert cli("--version").stdout == f"wsal-cli {mmdet_wsal.__version__}\n"


@pytest.mark.slow
@pytest.mark.parametrize("path", list(list_command_paths(typer.main.get_command(main.app))), ids=" ".join)
def test_help_with_cp1252_stdout_prints_usage(cli, path):
    text = cli(*path, "-h", env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252").stdout
    assert text.startswith("Usage:")


def test_train_help_lists_every_preset(cli):
    from importlib.resources import files

    text = cli("train", "-h").stdout
    presets = [path.name.removesuffix(".py") for path in files("mmdet_wsal_configs").iterdir() if path.name[0] != "_"]
    assert presets and all(preset in text for preset in presets)


def test_show_progress_without_terminal_prints_every_tenth(capsys):
    with terminal.show_progress("Training", slow=True) as progress:
        for completed in range(55, 101):
            progress(completed, 100)
    lines = capsys.readouterr().err.splitlines()
    assert [int(line.split()[1]) for line in lines] == [55, 60, 70, 80, 90, 100]
    assert lines[0] == "Training: 55 of 100." and lines[1].endswith(" left.")


@pytest.mark.slow
def test_apis_import_does_not_load_torch():
    script = "import sys; from mmdet_wsal.apis import *; print(sorted({'torch', 'mmdet', 'onnx'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"

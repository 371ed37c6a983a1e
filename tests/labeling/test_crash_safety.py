"""Dataset consistency under concurrent writers, SIGKILL before each file system write, and a full disk."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.batch_export import export_batch
from mmdet_wsal.labeling.manifest import read_manifest
from mmdet_wsal.utils.errors import InputError

# For each kill_index, runs the command in a fresh copy of the study and kills it before that file system write,
# until a run completes. Forking after the imports keeps each run fast.
FAULT_INJECTION_SCRIPT = """
import itertools, os, shutil, signal, sys
import mmdet_wsal.labeling.batch_export, mmdet_wsal.labeling.answer_import, jinja2, rich.progress
from wsal_cli.main import main

directory = sys.argv.pop(1)
for kill_index in itertools.count():
    shutil.copytree(directory, f"{directory}-{kill_index}")
    if os.fork() == 0:
        os.chdir(f"{directory}-{kill_index}")
        write_indices = itertools.count()

        def kill_before_write(event, args):
            is_write = event in ("os.rename", "os.chmod") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
            if is_write and next(write_indices) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_before_write)
        main()
    status = os.wait()[1]
    if not os.WIFSIGNALED(status):
        sys.exit(os.WEXITSTATUS(status))
"""


def iterate_killed_runs(study, *args):
    """Run the command `args` with fault injection, and yield with `study` pointed at each run's directory."""
    source_directory = study.directory
    subprocess.run(
        [sys.executable, "-B", "-c", FAULT_INJECTION_SCRIPT, source_directory, *args], check=True, capture_output=True
    )
    run_directories = list(source_directory.parent.glob(f"{source_directory.name}-*"))
    assert len(run_directories) > 3
    for run_directory in run_directories:
        study.directory = run_directory
        yield


def get_file_size_limit_options(max_bytes):
    """Return `subprocess.run` options that simulate a full disk: writes beyond `max_bytes` per file fail."""

    def apply_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    return {"preexec_fn": apply_limit, "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}}


@pytest.mark.slow
def test_add_answers_concurrent_imports_are_all_applied(study, cli):
    answers_paths = [study.write_answers({index: "unknown"}, f"{index}.json") for index in range(6)]
    with ThreadPoolExecutor(6) as executor:
        cli_futures = [executor.submit(cli, "add-answers", study.dataset_path, path) for path in answers_paths[:2]]
        api_futures = [executor.submit(add_answers, study.dataset_path, path) for path in answers_paths[2:]]
    for future in cli_futures + api_futures:
        future.result()
    assert sorted(answer.query for answer in study.dataset.answers) == study.query_ids


@pytest.mark.slow
def test_add_answers_killed_at_any_write_is_atomic(study):
    study.write_answers(dict.fromkeys(range(6), "unknown"))
    observed_states = set()
    for _ in iterate_killed_runs(study, "add-answers", "d.json", "answers.json"):
        observed_states.add(len(study.dataset.answers))
        add_answers(study.dataset_path, study.directory / "answers.json")
        assert len(study.dataset.answers) == 6
        assert not list(study.directory.glob("*.tmp"))
    assert observed_states == {0, 6}


@pytest.mark.slow
def test_select_queries_killed_at_any_write_recovers_on_rerun(make_study):
    study = make_study(["benign", None])
    observed_states = set()
    for _ in iterate_killed_runs(study, "select-queries", "d.json", "--out", "batch"):
        observed_states.add((len(study.dataset.queries), study.batch_directory.exists()))
        if not study.batch_directory.exists():
            export_batch(study.dataset_path, study.batch_directory, study.select_all_scans, reader="first")
        assert read_manifest(study.batch_directory).matches_dataset(study.dataset)
        assert len(study.dataset.queries) == len(list(study.batch_directory.glob("reader/images/*"))) == 2
        assert not list(study.directory.glob("*.partial"))
    assert observed_states == {(0, False), (2, False), (2, True)}


@pytest.mark.parametrize("command", ["add-answers", "select-queries"])
@pytest.mark.slow
def test_command_on_full_disk_leaves_dataset_unchanged(study, make_study, cli, command):
    if command == "add-answers":
        arguments = [study.write_answers({0: "unknown"})]
    else:
        shutil.rmtree(study.directory)
        study = make_study()
        arguments = ["--out", study.batch_directory]
    original_content = study.dataset_path.read_bytes()
    assert (
        "File too large"
        in cli(command, study.dataset_path, *arguments, ok=False, **get_file_size_limit_options(1000)).stderr
    )
    assert study.dataset_path.read_bytes() == original_content
    assert not [*study.directory.glob("*.tmp"), *study.directory.glob("*.partial")]


def test_add_answers_missing_dataset_creates_no_directory(study):
    with pytest.raises(InputError, match="no such file"):
        add_answers(study.directory / "typo" / "d.json", study.write_answers({0: "unknown"}))
    assert not (study.directory / "typo").exists()

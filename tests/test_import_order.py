"""The layering of the packages. Only the plugin imports torch, so the base install works without it."""

import ast
import subprocess
import sys
from pathlib import Path

import mmdet_wsal
import wsal_cli

PACKAGE_ROOT = Path(mmdet_wsal.__file__).parent
LAYERS = (
    "utils",
    "imaging",
    "formats",
    "data",
    "importers",
    "runtime",
    "visualization",
    "inference",
    "evaluation",
    "inspection",
    "labeling",
    "active",
    "deploy",
    "serving",
    "plugin",
    "apis",
)
TRAINING_PACKAGES = ("torch.", "torchvision.", "timm.", "mmdet.", "mmcv.", "mmengine.")


def list_imports(directory):
    """Yield (file name, dotted name + ".") for every import under `directory`."""
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.name, f"{prefix}{alias.name}.") for alias in node.names)


def test_packages_outside_plugin_do_not_import_training_stack():
    imports = [item for layer in LAYERS if layer != "plugin" for item in list_imports(PACKAGE_ROOT / layer)]
    assert imports
    assert [(file, name) for file, name in imports if name.startswith(TRAINING_PACKAGES)] == []


def test_packages_import_only_lower_layers():
    violations = [
        (layer, file, name)
        for index, layer in enumerate(LAYERS)
        for file, name in list_imports(PACKAGE_ROOT / layer)
        if name.startswith(tuple(f"mmdet_wsal.{higher}." for higher in LAYERS[index + 1 :]))
    ]
    assert {path.parent.name for path in PACKAGE_ROOT.glob("*/__init__.py")} <= set(LAYERS)
    assert violations == []


def test_cli_imports_only_apis():
    allowed = ("mmdet_wsal.apis.", "mmdet_wsal.InputError.", "mmdet_wsal.__version__.")
    names = {name for _, name in list_imports(Path(wsal_cli.__file__).parent) if name.startswith("mmdet_wsal.")}
    assert names
    assert {name for name in names if not name.startswith(allowed)} == set()


def test_cli_startup_skips_heavy_imports():
    script = "import sys, wsal_cli.main; print(sorted({'numpy', 'PIL', 'onnxruntime', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"

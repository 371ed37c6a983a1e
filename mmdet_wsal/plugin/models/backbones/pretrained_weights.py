"""Loading a timm model's pretrained weights from a local file, the Hugging Face cache or the Hub."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import nn

from mmdet_wsal.plugin.compat.hub_timeouts import limit_hub_timeouts
from mmdet_wsal.utils.errors import InputError

DEFAULT_FILE_NAME = "pytorch_model.bin"
SAFETENSORS_FILE_NAMES = {
    DEFAULT_FILE_NAME: "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}
LFS_POINTER_PREFIX = b"version https://git-lfs"
LOCAL_FILE_OPTION = "--cfg-options model.backbone.pretrained=FILE"


def create_pretrained_model(name: str, weights_file: str | None, options: Mapping[str, Any]) -> nn.Module:
    """Create the timm model `name` with the weights in `weights_file`, by default the published ones.

    Cached weights are used without any network request. Every failure to fetch or parse weights is an InputError.
    """
    pretrained_cfg = timm.get_pretrained_cfg(name)
    overlay: dict[str, Any] | None = None
    if weights_file:
        if not Path(weights_file).is_file():
            raise InputError(f"{weights_file}: no such weights file. Fix model.backbone.pretrained.")
        overlay = {"file": weights_file}
        hint = f"Download the weights of {name} again, or fix model.backbone.pretrained."
    elif pretrained_cfg and pretrained_cfg.hf_hub_id:
        repo_id, _, revision = pretrained_cfg.hf_hub_id.partition("@")
        file_names = _list_file_names(pretrained_cfg.hf_hub_filename or DEFAULT_FILE_NAME)
        manual_hint = f"download {file_names[0]} from huggingface.co/{repo_id} and pass {LOCAL_FILE_OPTION}."
        try:
            weights_file = _fetch_hub_file(repo_id, revision or None, file_names)
        except Exception as error:  # HTTP, socket and file system errors have no common base class
            raise InputError(
                f"The weights of {name} could not be downloaded ({_format_cause(error)}). Check the network "
                f"connection and retry, or {manual_hint}"
            ) from error
        # Any other true `custom_load` describes the file at timm's original URL, not the Hub's converted copy.
        overlay = {"file": weights_file, "custom_load": pretrained_cfg.custom_load == "hf"}
        cache_directory = Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"
        hint = f"Delete {cache_directory} and retry, or {manual_hint}"
    else:
        hint = f"Pass a weights file with {LOCAL_FILE_OPTION}, or set model.backbone.pretrained=False."
    try:
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # safetensors, pickle and torch errors have no common base class
        is_pointer = weights_file and _is_lfs_pointer(Path(weights_file))
        cause = "the file is a Git LFS pointer, not the weights" if is_pointer else _format_cause(error)
        location = f"{weights_file}: the" if weights_file else "The"
        raise InputError(f"{location} weights of {name} could not be loaded ({cause}). {hint}") from error


def _list_file_names(file_name: str) -> list[str]:
    """Return the names to try in timm's order of preference: a safetensors equivalent before a pickle."""
    if not file_name.endswith(".bin"):
        return [file_name]
    return [SAFETENSORS_FILE_NAMES.get(file_name, file_name.removesuffix(".bin") + ".safetensors"), file_name]


def _fetch_hub_file(repo_id: str, revision: str | None, file_names: list[str]) -> str:
    """Return the local path of the first of `file_names` that is cached, or else download the first that exists."""
    for file_name in file_names:
        cached_path = try_to_load_from_cache(repo_id, file_name, revision=revision)
        if isinstance(cached_path, str):
            return cached_path
    with limit_hub_timeouts():
        for file_name in file_names[:-1]:
            try:
                return hf_hub_download(repo_id, file_name, revision=revision)
            except LocalEntryNotFoundError:  # the Hub is unreachable, so another file name would fail too
                raise
            except EntryNotFoundError:
                continue
        return hf_hub_download(repo_id, file_names[-1], revision=revision)


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX
    except OSError:
        return False


def _format_cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"

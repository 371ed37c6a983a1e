"""Loading a preset and resolving it against a dataset into a complete config."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from mmengine.config import Config, ConfigDict

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.plugin.compat.config_text import format_config
from mmdet_wsal.plugin.config.migrations import upgrade_config
from mmdet_wsal.plugin.config.mmdet_two_stage import is_mmdet_detector, resolve_mmdet_model
from mmdet_wsal.plugin.config.overrides import apply_options
from mmdet_wsal.plugin.config.planner import apply_plan
from mmdet_wsal.plugin.models.zoom_crop import get_input_size
from mmdet_wsal.utils.atomic_write import write_atomic
from mmdet_wsal.utils.errors import InputError

OPTIONAL_HOOKS = ("alpha", "teacher", "ema", "class_bias")  # the keys that the presets add to `default_hooks`


def find_preset_files() -> dict[str, Path]:
    directory = Path(str(files("mmdet_wsal_configs")))
    return {path.stem: path for path in sorted(directory.glob("[!_]*.py"))}


def load_preset(preset: str) -> Config:
    preset_files = find_preset_files()
    if preset not in preset_files:
        raise InputError(f'--preset must be one of {", ".join(preset_files)}; got "{preset}".')
    return Config.fromfile(preset_files[preset])


def make_config(dataset_file: Path, *, preset: str, options: Mapping[str, object] | None = None) -> Config:
    """Return `preset` with `options` applied, resolved against the dataset."""
    cfg = load_preset(preset)
    apply_options(cfg, options or {})
    cfg.dataset_file = str(dataset_file.resolve())
    resolve_config(cfg, load_dataset(dataset_file))
    return cfg


def write_config(cfg: Config, path: Path) -> None:
    write_atomic(path, format_config(cfg).encode())


def resolve_config(cfg: Config, dataset: Dataset) -> None:
    """Fill in, in place, every setting that is derived from the dataset or from another setting.

    An already resolved config is unchanged, unless the user has edited it. So the runner can accept either kind.
    """
    supervision = supervise(dataset)
    is_mmdet = is_mmdet_detector(cfg.model)
    train_dataset_cfg = cfg.train_dataloader.dataset
    upgrade_config(cfg)
    for name in OPTIONAL_HOOKS:
        # mmengine accepts None only for its built-in default hooks.
        if cfg.default_hooks.get(name, True) is None:
            del cfg.default_hooks[name]
    uses_self_training = bool((cfg.default_hooks.get("teacher") or {}).get("rounds"))
    if not uses_self_training:
        train_dataset_cfg.unlabelled = 0
    apply_plan(cfg, dataset, supervision)

    if is_mmdet:
        refine_on_crop = False
        input_size = resolve_mmdet_model(cfg.model, len(dataset.classes))
    else:
        refine_on_crop = cfg.model.second_look
        cfg.model.num_classes = len(dataset.classes)
        input_size = get_input_size(cfg.model.canvas, high_resolution=refine_on_crop)

    framing = cfg.model.get("framing", "region")
    if cfg.val_cfg is None or all(supervision[scan.id].state == "unlabelled" for scan in dataset.split("val")):
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    set_dataset_file(cfg, cfg.dataset_file)
    for dataloader_cfg in _list_dataloader_configs(cfg):
        for transform_cfg in dataloader_cfg.dataset.pipeline:
            if "canvas" in transform_cfg:
                transform_cfg.update(canvas=input_size, framing=framing)

    # Pseudo-labeling and zoom augmentation need more pixels than the canvas has. With a crop pass, `input_size`
    # already provides them.
    zooms_in = any(max(transform_cfg.get("zoom", [1])) > 1 for transform_cfg in train_dataset_cfg.pipeline)
    cache_high_resolution = (uses_self_training or zooms_in) and not refine_on_crop
    train_dataset_cfg.update(
        canvas=input_size, close_ups=cache_high_resolution, framing=framing, classless=not is_mmdet
    )
    sampler_cfg = cfg.train_dataloader.sampler
    cfg.train_dataloader.batch_size = sampler_cfg.strong + sampler_cfg.weak + sampler_cfg.normal


def set_dataset_file(cfg: Config, dataset_file: str) -> None:
    """Point the config and all its dataloaders at `dataset_file`."""
    cfg.dataset_file = dataset_file
    for dataloader_cfg in _list_dataloader_configs(cfg):
        dataloader_cfg.dataset.ann_file = dataset_file


def _list_dataloader_configs(cfg: Config) -> list[ConfigDict]:
    return list(filter(None, (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader)))

"""Parsing and applying `--cfg-options` overrides."""

from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from mmengine.config import Config, DictAction

from mmdet_wsal.utils.errors import InputError

REPLACEABLE_COMPONENTS = ("backbone", "neck")


def parse_options(settings: Sequence[str]) -> dict[str, object]:
    """Parse KEY=VALUE strings with the same rules as mim's --cfg-options."""
    if malformed := [setting for setting in settings if "=" not in setting]:
        raise InputError(f'Unexpected argument "{malformed[0]}". --cfg-options takes settings as KEY=VALUE.')
    parser = ArgumentParser()
    parser.add_argument("options", nargs="*", action=DictAction)
    return parser.parse_args(settings).options


def apply_options(cfg: Config, options: Mapping[str, object]) -> None:
    """Merge `options` into `cfg`. Changing the type of the backbone or the neck discards its previous settings."""
    for component in REPLACEABLE_COMPONENTS:
        new_type = options.get(f"model.{component}.type")
        component_cfg = cfg.model.get(component)
        if new_type and not (isinstance(component_cfg, dict) and component_cfg["type"] == new_type):
            cfg.model[component] = {"type": new_type}
    for key in options:
        _check_key(cfg, key)
    cfg.merge_from_dict(dict(options))


def _check_key(cfg: Config, key: str) -> None:
    """Reject an unknown top-level key, or a likely misspelling of a nested one. mmengine would add it silently."""
    node = cfg.to_dict()
    for depth, name in enumerate(key.split(".")):
        if isinstance(node, dict) and name not in node:
            suggestions = get_close_matches(name, node, cutoff=0.8)
            if suggestions or not depth:
                hint = f'Did you mean "{suggestions[0]}"?' if suggestions else "`wsal-cli config` writes out every key."
                raise InputError(f'--cfg-options: the config has no "{key}". {hint}')
        node = node.get(name) if isinstance(node, dict) else None

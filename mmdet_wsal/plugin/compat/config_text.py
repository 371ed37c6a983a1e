"""Serializing an mmengine config so that it loads back unchanged."""

from mmengine.config import Config


def format_config(cfg: Config) -> str:
    """Return `cfg` as Python source, with "{{" escaped: mmengine would expand it in a path as a template variable."""
    return cfg.pretty_text.replace("{{", r"{\x7b")

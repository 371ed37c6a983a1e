import pytest

from mmdet_wsal.plugin.config.overrides import apply_options, parse_options
from mmdet_wsal.plugin.config.presets import load_preset
from mmdet_wsal.utils.errors import InputError


def test_parse_options_literals_returns_typed_values():
    assert parse_options(["a.b=3", "c=(1,2)", "d=None"]) == {"a.b": 3, "c": (1, 2), "d": None}


def test_apply_options_misspelled_key_raises():
    with pytest.raises(InputError, match=r"train_cfg\.max_iter"):
        apply_options(load_preset("fast"), {"train_cfg.max_iter": 3})

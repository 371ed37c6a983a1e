import pytest
import torch

from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.utils.errors import InputError


def test_train_checkpoint_with_pickled_code_raises_without_running_it(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    torch.save({"meta": TouchOnUnpickle()}, tmp_path / "iter_1.pth")
    with pytest.raises(InputError, match="could run code"):
        train_model(tmp_path / "d.json", tmp_path / "run", start_from=tmp_path)
    assert not (tmp_path / "executed").exists()

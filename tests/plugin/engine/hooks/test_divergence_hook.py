import pytest

from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.utils.errors import InputError


@pytest.mark.slow
@pytest.mark.parametrize(("learning_rate", "steps", "subject"), [(1e20, 20, "loss"), (float("inf"), 1, "weights")])
def test_train_diverging_run_raises_and_saves_nothing(dataset_file, tiny, tmp_path, learning_rate, steps, subject):
    options = tiny | {"optim_wrapper.optimizer.lr": learning_rate, "train_cfg.max_iters": steps}
    with pytest.raises(InputError, match=rf"the {subject} .* no longer finite.*optim_wrapper\.optimizer\.lr"):
        train_model(dataset_file, tmp_path, preset="fast", options=options)
    assert not list(tmp_path.glob("*.pth"))

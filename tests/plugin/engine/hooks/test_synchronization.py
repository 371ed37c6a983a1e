"""Between log lines, no hook reads a tensor's value. Reading a tensor on the meta device raises."""

from types import SimpleNamespace

import pytest
import torch

from mmdet_wsal.plugin.compat.runtime_info_hook import BufferedRuntimeInfoHook
from mmdet_wsal.plugin.engine import AlphaHook, DivergenceHook, WsalRunner
from mmdet_wsal.utils.errors import InputError


@pytest.mark.slow
def test_hooks_between_log_lines_read_no_tensor_value(make_tiny_config, tmp_path):
    cfg = make_tiny_config({"default_hooks.logger.interval": 50, "train_dataloader.num_workers": 0})
    cfg.work_dir = str(tmp_path)
    runner = WsalRunner.from_cfg(cfg)
    hooks = [hook for hook in runner.hooks if isinstance(hook, AlphaHook | BufferedRuntimeInfoHook)]
    assert len(hooks) == 2
    alpha_hook = hooks[-1]
    alpha_hook.before_train(runner)
    for step in range(3):
        alpha_hook.before_train_iter(runner, step)
        outputs = {name: torch.zeros((), device="meta") for name in ("loss", "proposal_hits")}
        for hook in (DivergenceHook(), *hooks):
            hook.after_train_iter(runner, step, outputs=outputs)
    assert runner.detector.alpha.is_meta


def test_divergence_hook_deferred_check_reports_first_non_finite_step(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    hook = DivergenceHook()
    optim_wrapper = SimpleNamespace(get=lambda key: None, optimizer=SimpleNamespace(lr=1))
    runner = SimpleNamespace(max_iters=1000, cfg=SimpleNamespace(optim_wrapper=optim_wrapper))
    with pytest.raises(InputError, match="the loss is no longer finite at step 58"):
        for runner.iter in range(100):
            hook.after_train_iter(runner, 0, outputs={"loss": torch.tensor(1.0 if runner.iter < 57 else torch.nan)})
    assert runner.iter == 99

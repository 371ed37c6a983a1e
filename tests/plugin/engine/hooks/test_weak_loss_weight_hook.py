from functools import partial

import pytest

from mmdet_wsal.plugin.engine.hooks.weak_loss_weight_hook import compute_alpha


@pytest.mark.parametrize("step", [0, 2000, 80_000, 160_000])
def test_compute_alpha_160k_steps_matches_paper_formulas(step):
    compute = partial(compute_alpha, progress=step / 160_000, power=1, hit_rate=0.5)
    assert compute("constant") == 1
    assert compute("inverse_exponential") == pytest.approx(1 - 0.99 * 0.9 ** (step / 2000))
    assert compute("linear") == pytest.approx(0.01 + 0.99 * step / 160_000)
    assert compute("polynomial", power=16) == pytest.approx(0.01 + 0.99 * (step / 160_000) ** 16)
    assert compute("adaptive", power=2) == pytest.approx(0.01 + 0.99 / 4)

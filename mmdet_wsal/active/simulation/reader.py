"""The simulated reader: a noise-free oracle that abstains on a fixed fraction of the pool."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.imaging.grayscale import GrayImage

AbstentionRule = Literal["contrast", "random", "none"]
ABSTENTION_FRACTION = 0.3


def compute_rms_contrast(patch: GrayImage) -> float:
    """Return the standard deviation of the gray levels, at the patch's original resolution."""
    return float(patch.std())


def compute_abstention_mask(contrasts: Sequence[float], rule: AbstentionRule, seed: int) -> NDArray[np.bool_]:
    """Return a mask (N,) of the abstentions: the ABSTENTION_FRACTION of lowest contrast, as many at random, or none."""
    # A separate random stream, so that the abstentions are independent of every strategy's draws.
    keys = np.random.default_rng([seed, 1]).random(len(contrasts)) if rule == "random" else contrasts
    ranks = np.argsort(keys, kind="stable").argsort()
    return ranks < (0 if rule == "none" else round(ABSTENTION_FRACTION * len(ranks)))

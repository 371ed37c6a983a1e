"""The query strategies, by name. "mu", "mi", "ds", "muuk" and "miuk" are the baselines of section III-B."""

from contextlib import suppress

from mmdet_wsal.active.models.logistic_regression import IndexArray
from mmdet_wsal.active.state import Choice, PoolState, Strategy
from mmdet_wsal.active.strategies.coverage import choose_by_coverage
from mmdet_wsal.active.strategies.double_strategy import DoubleStrategy
from mmdet_wsal.active.strategies.variance_reduction import choose_by_variance
from mmdet_wsal.utils.errors import InputError

FIXED_BETA_PREFIX = "paper-"


def choose_at_random(state: PoolState, candidates: IndexArray) -> Choice:
    return Choice(int(state.rng.choice(candidates)), {})


STRATEGIES: dict[str, Strategy] = {
    "coverage": choose_by_coverage,
    "variance": choose_by_variance,
    "paper": DoubleStrategy(),
    "random": choose_at_random,
    "mu": DoubleStrategy((1.0,), use_abstention_model=False),
    "mi": DoubleStrategy((0.0,), use_abstention_model=False),
    "ds": DoubleStrategy(use_abstention_model=False),
    "muuk": DoubleStrategy((1.0,)),
    "miuk": DoubleStrategy((0.0,)),
}


def get_strategy(name: str) -> Strategy:
    """Look `name` up in STRATEGIES, or build the paper's method with a fixed β from a name such as "paper-0.5"."""
    key = name.strip().lower()
    if key in STRATEGIES:
        return STRATEGIES[key]
    with suppress(ValueError):
        if key.startswith(FIXED_BETA_PREFIX) and 0 <= (beta := float(key.removeprefix(FIXED_BETA_PREFIX))) <= 1:
            return DoubleStrategy((beta,))
    raise InputError(
        f'The strategy "{name}" is not one of {", ".join(STRATEGIES)}, '
        f"or {FIXED_BETA_PREFIX}B with a fixed β from 0 to 1."
    )

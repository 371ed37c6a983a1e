"""Pool-based active learning on any feature matrix, with a reader who may abstain ("I don't know")."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmdet_wsal.active.blas_threads import limit_blas_to_one_thread
from mmdet_wsal.active.models import logistic_regression as logistic
from mmdet_wsal.active.models.logistic_regression import FloatArray
from mmdet_wsal.active.pool import Pool
from mmdet_wsal.active.state import Choice, PoolState, Strategy
from mmdet_wsal.active.strategies import get_strategy
from mmdet_wsal.utils.errors import InputError


class Learner:
    """Ask/tell interface for one reader. For several readers, create one `Learner` each on the same `Pool`."""

    def __init__(self, pool: Pool, strategy: str | Strategy = "variance", *, seed: int = 0) -> None:
        self._strategy = get_strategy(strategy) if isinstance(strategy, str) else strategy
        self.state = PoolState(pool, seed)

    def ask(self, allowed: NDArray[np.bool_] | None = None) -> Choice | None:
        """Return the next query among the `allowed` (N,) instances, or None if none is available.

        For a batch, call `ask` several times before `tell`: strategies diversify away from pending queries.
        """
        candidates = np.flatnonzero(self.state.is_available if allowed is None else self.state.is_available & allowed)
        if not len(candidates):
            return None
        with limit_blas_to_one_thread():
            choice = self._strategy(self.state, candidates)
        self.state.add_pending(choice.index)
        return choice

    def tell(self, index: int, label: int | None) -> None:
        """Record this reader's response: a class index, or None for an abstention."""
        self._validate_label(index, label)
        if label is not None:
            self.state.add_label(index, label)
        self.state.add_response(index, label is not None)

    def add_label(self, index: int, label: int) -> None:
        """Record a label from another source, without updating this reader's abstention model."""
        self._validate_label(index, label)
        self.state.add_label(index, label)

    def predict(self, features: ArrayLike) -> FloatArray:
        """Return class probabilities (N, classes) for `features` (N, D), which need not be in the pool."""
        with limit_blas_to_one_thread():
            return logistic.predict_probabilities(self.state.weights, self.state.pool.project_features(features)).T

    def _validate_label(self, index: int, label: int | None) -> None:
        pool = self.state.pool
        if not 0 <= index < pool.size:
            raise InputError(f"index must be between 0 and {pool.size - 1}; got {index}.")
        if label is not None and label not in range(pool.classes):
            raise InputError(f"Instance {index}: label must be between 0 and {pool.classes - 1}; got {label}.")

"""One reader's labels, responses and pending queries on a pool, and the per-instance scores derived from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from mmdet_wsal.active.models import logistic_regression as logistic
from mmdet_wsal.active.models.abstention import BayesianAverageModel, DiverseDensityModel
from mmdet_wsal.active.models.density import ExactDensity
from mmdet_wsal.active.models.kernel import compute_rbf_kernel
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray
from mmdet_wsal.active.pool import MAX_EXACT_SIZE, Pool


@dataclass(frozen=True)
class Choice:
    index: int
    terms: dict[str, float]  # the score and its factors, written to queries.csv


Strategy = Callable[["PoolState", IndexArray], Choice]
"""Chooses one index from a non-empty array of candidates."""


class PoolState:
    """Derived quantities are computed lazily, and cached until a label or response invalidates them."""

    def __init__(self, pool: Pool, seed: int) -> None:
        self.pool = pool
        self.rng = np.random.default_rng(seed)
        self.labels: dict[int, int] = {}
        self.is_answered: dict[int, bool] = {}  # this reader's responses; False for an abstention
        self.pending: list[int] = []  # queried, with no response yet
        self.is_available: NDArray[np.bool_] = np.ones(pool.size, bool)  # in none of the above
        self._weights: FloatArray = np.zeros((pool.classes - 1, pool.design_matrix.shape[1]))
        self._is_in_density = self.is_available.copy()
        self._pending_similarity: FloatArray = np.zeros(pool.size, np.float32)
        self._processed_pending_count = 0

    def add_label(self, index: int, label: int) -> None:
        self.labels[index] = label
        self._mark_resolved(index, "training_set", "weights", "probabilities", "entropy")

    def add_response(self, index: int, is_answered: bool) -> None:
        self.is_answered[index] = is_answered
        self._mark_resolved(index, "p_known_diverse_density", "p_known_model_average")

    def add_pending(self, index: int) -> None:
        self.pending.append(index)
        self.is_available[index] = False

    def subsample_candidates(self, candidates: IndexArray, size: int) -> IndexArray:
        """Draw at most `size` candidates. Resampling per query keeps selection near-optimal (stochastic greedy)."""
        return candidates if len(candidates) <= size else self.rng.choice(candidates, size, replace=False)

    @cached_property
    def training_set(self) -> tuple[FloatArray, IndexArray]:
        return self.pool.design_matrix[list(self.labels)].astype(np.float64), np.fromiter(self.labels.values(), np.intp)

    @cached_property
    def weights(self) -> FloatArray:
        self._weights = logistic.fit_weights(*self.training_set, self.pool.prior_precisions, self._weights)
        return self._weights

    @cached_property
    def probabilities(self) -> FloatArray:
        """The classifier's class probabilities, (K, N)."""
        return logistic.predict_probabilities(self.weights, self.pool.design_matrix, self.pool.possible)

    @cached_property
    def entropy(self) -> FloatArray:
        """The entropy (N,) of the class probabilities, in nats (equation 8)."""
        return entr(self.probabilities).sum(0)

    @property
    def density(self) -> FloatArray:
        """The mutual information (N,) between each instance and the other available ones (equation 9)."""
        if self.pool.size > MAX_EXACT_SIZE:
            return self.pool.sampled_density
        for index in np.flatnonzero(self._is_in_density & ~self.is_available):
            self._exact_density.remove_instance(index)
        self._is_in_density &= self.is_available
        return self._exact_density.get_densities()

    @property
    def pending_similarity(self) -> FloatArray:
        """The kernel similarity (N,) to the nearest pending query; 0 if there is none."""
        rows = self.pool.design_matrix
        for index in self.pending[self._processed_pending_count :]:
            self._pending_similarity = np.maximum(
                self._pending_similarity, compute_rbf_kernel(rows[[index]], rows, self.pool.bandwidth)[0]
            )
        self._processed_pending_count = len(self.pending)
        return self._pending_similarity

    @cached_property
    def p_known_diverse_density(self) -> FloatArray:
        """The probability (N,) that the reader answers, under the paper's model (equation 6)."""
        return self._diverse_density(*self._get_responses())

    @cached_property
    def p_known_model_average(self) -> FloatArray:
        """The probability (N,) that the reader answers, under `BayesianAverageModel`."""
        return self._model_average(*self._get_responses())

    @cached_property
    def _exact_density(self) -> ExactDensity:
        return ExactDensity(self.pool.precision_matrix)

    @cached_property
    def _diverse_density(self) -> DiverseDensityModel:
        return DiverseDensityModel(self.pool)

    @cached_property
    def _model_average(self) -> BayesianAverageModel:
        return BayesianAverageModel(self.pool)

    def _get_responses(self) -> tuple[IndexArray, IndexArray]:
        return np.fromiter(self.is_answered, np.intp), np.fromiter(self.is_answered.values(), np.intp)

    def _mark_resolved(self, index: int, *stale_properties: str) -> None:
        """Mark `index` as unavailable and no longer pending, and invalidate the named cached properties."""
        self.is_available[index] = False
        if index in self.pending:
            self.pending.remove(index)
            self._pending_similarity = np.zeros_like(self._pending_similarity)
            self._processed_pending_count = 0
        for name in stale_properties:
            self.__dict__.pop(name, None)


def choose_highest_score(candidates: IndexArray, score: FloatArray, **terms: FloatArray) -> Choice:
    """Return the candidate with the highest `score`. `score` and each of `terms` have one value per candidate."""
    best_index = int(score.argmax())
    values = {name: float(term[best_index]) for name, term in {"score": score, **terms}.items()}
    return Choice(int(candidates[best_index]), values)

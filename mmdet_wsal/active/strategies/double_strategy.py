"""The double strategy of Zhang et al. (equations 7 to 13). Five of its baselines are special cases."""

from dataclasses import dataclass

import numpy as np

from mmdet_wsal.active.models import logistic_regression as logistic
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray
from mmdet_wsal.active.pool import MAX_EXACT_SIZE
from mmdet_wsal.active.state import Choice, PoolState, choose_highest_score

BETAS = tuple(tenth / 10 for tenth in range(11))
LOOKAHEAD_STEPS = 2


@dataclass(frozen=True)
class DoubleStrategy:
    """Maximizes p(known) · entropy^β · density^(1 - β) (equation 11), with β chosen from `betas` by equation 12."""

    betas: tuple[float, ...] = BETAS
    use_abstention_model: bool = True

    def __call__(self, state: PoolState, candidates: IndexArray) -> Choice:
        # Novelty diversifies a batch. It is 1 in the paper's setting, with one query at a time.
        terms = {"novelty": 1 - state.pending_similarity[candidates]}
        if self.use_abstention_model:
            terms["p_known"] = state.p_known_diverse_density[candidates]
        if max(self.betas) > 0:
            terms["entropy"] = state.entropy[candidates]
        if min(self.betas) < 1:
            terms["density"] = state.density[candidates]
        weight = terms["novelty"] * terms.get("p_known", 1)
        best_choices: dict[int, Choice] = {}
        for beta in self.betas:
            choice = choose_highest_score(
                candidates, weight * terms.get("entropy", 1) ** beta * terms.get("density", 1) ** (1 - beta), **terms
            )
            best_choices.setdefault(choice.index, Choice(choice.index, {**choice.terms, "beta": beta}))
        if len(best_choices) == 1:
            return best_choices[choice.index]
        return list(best_choices.values())[compute_expected_errors(state, list(best_choices)).argmin()]


def compute_expected_errors(state: PoolState, indices: list[int]) -> FloatArray:
    """Return the expected error after labeling each of `indices` (equations 12 and 13).

    The error is the sum of 1 - max probability over the other available instances. The expectation is over the label.
    """
    pool = state.pool
    rows, labels = state.training_set
    label_probabilities = state.probabilities[:, indices].T
    positions, trial_labels = np.nonzero(label_probabilities)
    refitted_weights = [
        logistic.fit_weights(
            np.vstack([rows, pool.design_matrix[indices[position]]]),
            np.append(labels, trial_label),
            pool.prior_precisions,
            state.weights,
            max_steps=LOOKAHEAD_STEPS,
        )
        for position, trial_label in zip(positions, trial_labels, strict=True)
    ]
    sample = pool.get_sample_indices(MAX_EXACT_SIZE)
    sample_rows = pool.design_matrix if len(sample) == pool.size else pool.design_matrix[sample]
    possible = None if pool.possible is None else pool.possible[:, sample]
    uncertainty = 1 - logistic.predict_probabilities(np.array(refitted_weights), sample_rows, possible).max(1)
    is_counted = state.is_available[sample] & (sample != np.take(indices, positions)[:, None])
    errors = np.zeros(label_probabilities.shape)
    errors[positions, trial_labels] = (uncertainty * is_counted).sum(1, dtype=np.float64)
    return (label_probabilities * errors).sum(1)

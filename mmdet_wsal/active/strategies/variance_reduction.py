"""Expected variance reduction (A-optimal design), the default strategy for a classifier. Not from the paper.

Equation 13 rewards confidence, whether or not it is correct. This strategy uses the Laplace posterior instead, needs no
β and no refitting, and scores every candidate.
"""

import numpy as np

from mmdet_wsal.active.models import logistic_regression as logistic
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray
from mmdet_wsal.active.pool import MAX_EXACT_SIZE
from mmdet_wsal.active.state import Choice, PoolState, choose_highest_score

# At 1, p(known) also excludes answerable instances that resemble abstentions. The classifier then has no labels from
# that region, which costs more accuracy than the few avoided abstentions gain.
P_KNOWN_EXPONENT = 0.2


def choose_by_variance(state: PoolState, candidates: IndexArray) -> Choice:
    """Choose the candidate that maximizes p(known) ** P_KNOWN_EXPONENT × variance reduction."""
    pool = state.pool
    candidates = state.subsample_candidates(candidates, MAX_EXACT_SIZE)
    # Fisher information does not depend on the label's value, so pending queries are included.
    selected = [*state.labels, *state.pending]
    hessian = logistic.compute_hessian(
        pool.design_matrix[selected], state.probabilities[:, selected], pool.prior_precisions
    )
    curvatures = logistic.compute_curvatures(state.probabilities)
    sample = pool.get_sample_indices(MAX_EXACT_SIZE)
    target = logistic.compute_fisher_information(pool.design_matrix[sample], curvatures[..., sample]) / len(sample)
    reduction = compute_variance_reduction(pool.design_matrix[candidates], curvatures[..., candidates], hessian, target)
    p_known = state.p_known_model_average[candidates]
    return choose_highest_score(
        candidates, p_known**P_KNOWN_EXPONENT * reduction, p_known=p_known, variance_reduction=reduction
    )


def compute_variance_reduction(
    rows: FloatArray, curvatures: FloatArray, hessian: FloatArray, target: FloatArray
) -> FloatArray:
    """Return the decrease (N,) in trace(hessian⁻¹ · target) from adding each row alone (Woodbury identity)."""
    contrast_count = len(curvatures)
    column_count = rows.shape[1]
    covariance = np.linalg.inv(hessian)

    def compute_quadratic_forms(matrix: FloatArray) -> FloatArray:
        blocks = (
            matrix.astype(rows.dtype)
            .reshape(contrast_count, column_count, contrast_count, column_count)
            .transpose(0, 2, 1, 3)
        )
        return curvatures.transpose(2, 0, 1) @ np.einsum("abnd,nd->nab", rows @ blocks, rows)

    leverage = compute_quadratic_forms(covariance)
    target_leverage = compute_quadratic_forms(covariance @ target @ covariance)
    return np.einsum("naa->n", np.linalg.solve(np.eye(contrast_count) + leverage, target_leverage))

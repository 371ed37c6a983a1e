"""Coverage: greedy facility location, the default strategy for the detector.

Weak labels already supervise the class, so classifier uncertainty is a poor guide to where the next box helps. Facility
location prefers typical instances to outliers, and each query covers its neighbors, which diversifies a batch.
"""

import numpy as np

from mmdet_wsal.active.models.kernel import compute_rbf_kernel
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray
from mmdet_wsal.active.pool import Pool
from mmdet_wsal.active.state import Choice, PoolState, choose_highest_score

TARGET_SAMPLE_SIZE = 1024  # instances to cover, resampled for each query
BANDWIDTH_FRACTION = 0.5  # the kernel bandwidth, as a fraction of the median bandwidth
P_KNOWN_EXPONENT = 0.5  # at 1, a batch concentrates on the images that are easiest to answer


def choose_by_coverage(state: PoolState, candidates: IndexArray) -> Choice:
    """Choose the candidate that maximizes p(known) ** P_KNOWN_EXPONENT × coverage gain."""
    pool = state.pool
    candidates = state.subsample_candidates(candidates, max(TARGET_SAMPLE_SIZE, pool.size // 25))
    targets = state.subsample_candidates(np.arange(pool.size), TARGET_SAMPLE_SIZE)
    need = state.entropy if pool.need is None else pool.need
    selected = np.array([*state.labels, *state.pending], np.intp)
    groups = state.probabilities.argmax(0) if pool.groups is None else pool.groups
    gain = compute_coverage_gain(pool, groups, candidates, selected, targets, need[targets])
    p_known = state.p_known_model_average[candidates]
    return choose_highest_score(
        candidates, p_known**P_KNOWN_EXPONENT * gain, p_known=p_known, coverage_gain=gain, need=need[candidates]
    )


def compute_coverage_gain(
    pool: Pool, groups: IndexArray, candidates: IndexArray, selected: IndexArray, targets: IndexArray, need: FloatArray
) -> FloatArray:
    """Return, per candidate, the `need`-weighted mean increase in each target's similarity to its nearest label.

    `selected` holds the labeled and pending instances. A candidate covers only the targets in its own group.
    """
    gain = np.zeros(len(candidates))
    for group in np.unique(groups[targets[need > 0]]):
        is_group_target = groups[targets] == group
        is_group_candidate = groups[candidates] == group
        rows = pool.design_matrix[targets[is_group_target]]
        bandwidth = BANDWIDTH_FRACTION * pool.bandwidth
        increase = compute_rbf_kernel(pool.design_matrix[candidates[is_group_candidate]], rows, bandwidth)
        increase -= compute_rbf_kernel(pool.design_matrix[selected[groups[selected] == group]], rows, bandwidth).max(
            0, initial=0
        )
        gain[is_group_candidate] = np.maximum(increase, 0, out=increase) @ (need[is_group_target] / need.sum()).astype(
            increase.dtype
        )
    return gain

"""The experiment of Zhang et al. (figure 4): a logistic regression classifies patches as mass or normal tissue."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from mmdet_wsal.active.blas_threads import limit_blas_to_one_thread
from mmdet_wsal.active.learner import Learner
from mmdet_wsal.active.models import logistic_regression as logistic
from mmdet_wsal.active.pool import Pool
from mmdet_wsal.active.simulation.curves import LearningCurve
from mmdet_wsal.active.simulation.patches import PatchFeatures
from mmdet_wsal.active.simulation.reader import AbstentionRule, compute_abstention_mask
from mmdet_wsal.active.state import Strategy
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress


def simulate_classifier(
    train: PatchFeatures,
    held_out: PatchFeatures,
    strategies: Mapping[str, Strategy],
    *,
    split: str,
    seeds: Sequence[int],
    rule: AbstentionRule = "contrast",
    initial_query_count: int = 50,
    query_count: int = 200,
    use_appearance: bool = True,
    progress: ProgressCallback = ignore_progress,
) -> list[LearningCurve]:
    """Return a curve of `held_out` accuracy per strategy and seed. A seed fixes the initial queries and abstentions."""
    if initial_query_count + query_count > len(train.labels):
        raise InputError(
            f"The train split has {len(train.labels)} patches, fewer than --start ({initial_query_count}) "
            f"plus --queries ({query_count}). Lower --start or --queries."
        )
    pool = Pool(train.features, appearance=train.appearance if use_appearance else None)
    test_rows = pool.project_features(held_out.features)

    def compute_accuracy(learner: Learner) -> float:
        with limit_blas_to_one_thread():
            predicted = logistic.predict_probabilities(learner.state.weights, test_rows).argmax(0)
        return 100 * float(np.mean(predicted == held_out.labels))

    curves = []
    for name, seed in product(strategies, seeds):
        abstention_mask = compute_abstention_mask(train.contrasts, rule, seed)
        responses = [
            None if abstains else int(label) for abstains, label in zip(abstention_mask, train.labels, strict=True)
        ]
        learner = Learner(pool, strategies[name], seed=seed)
        for index in np.random.default_rng([seed, 2]).choice(pool.size, initial_query_count, replace=False).tolist():
            learner.tell(index, responses[index])
        answered_counts = [0]
        scores = [compute_accuracy(learner)]
        for _ in range(query_count):
            choice = learner.ask()
            assert choice is not None
            learner.tell(choice.index, responses[choice.index])
            answered_counts.append(answered_counts[-1] + (responses[choice.index] is not None))
            scores.append(compute_accuracy(learner))
        curves.append(LearningCurve(name, seed, split, list(range(query_count + 1)), answered_counts, scores))
        progress(len(curves), len(strategies) * len(seeds))
    return curves

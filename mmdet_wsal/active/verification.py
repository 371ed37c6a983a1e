"""Builds a verify-then-draw batch for a time budget.

No strategy can tell where a model trained on few boxes is wrong, but a rejection shows exactly that. The reader first
accepts or rejects many suggestions, then draws on the rejected images in the batch's order until the time is up.
"""

import numpy as np

from mmdet_wsal.active.ranking import CandidateRanker
from mmdet_wsal.active.time_budget import TimeBudget
from mmdet_wsal.data.records import QuestionType
from mmdet_wsal.labeling.selected_query import SelectedQuery


def select_verification_batch(ranker: CandidateRanker, budget: TimeBudget, *, seed: int) -> list[SelectedQuery]:
    """Return the batch in order of value. One ranking, which includes p(known), serves both question types."""
    is_verifiable = ranker.find_verifiable()
    random_candidates = np.flatnonzero(ranker.is_candidate & is_verifiable & ranker.is_likely_lesion)
    # Verified even if drawing is faster, so that the acceptance rate follows each new model.
    is_random = ranker.reserve_scans(
        np.random.default_rng(seed).permutation(random_candidates).tolist(), budget.random_count
    )
    is_verified = is_verifiable if budget.is_verification_faster else is_random
    questions: list[QuestionType] = ["verify"] * int(is_random.sum())
    batch = []

    def add_query(index: int, score_terms: dict[str, float]) -> None:
        question: QuestionType = "verify" if is_verified[index] else "draw"
        batch.append(ranker.build_query(index, score_terms, question=question, is_random=bool(is_random[index])))
        if not is_random[index]:
            questions.append(question)

    # Enough queries of either type to occupy the reader for the whole budget.
    choices = ranker.iter_choices(ranker.is_candidate)
    while not budget.is_filled(questions) and (choice := next(choices, None)):
        add_query(*choice)
    # More verifications, although there will be no time to draw on their rejections.
    choices = ranker.iter_choices(is_verified & ranker.is_likely_lesion)
    while questions.count("verify") < budget.verify_count and (choice := next(choices, None)):
        add_query(*choice)
    for choice in ranker.iter_choices(is_random):
        add_query(*choice)
    return batch

"""Ranks query candidates with a model and a strategy, one greedy choice at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.active.constraints import BatchConstraints
from mmdet_wsal.active.embedding_cache import ScanEmbeddings, embed_scans
from mmdet_wsal.active.scan_learner import build_scan_learner, compute_lesion_probabilities, get_relevant_scans
from mmdet_wsal.active.state import Strategy
from mmdet_wsal.active.suggestions import matches_any_box, rank_suggestions
from mmdet_wsal.data.records import Dataset, QuestionType, Scan
from mmdet_wsal.data.supervision import Supervision, supervise
from mmdet_wsal.labeling.selected_query import SelectedQuery
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.box_ops import round_box
from mmdet_wsal.utils.progress import ProgressCallback

MIN_LESION_PROBABILITY = 0.5


class CandidateRanker:
    """Holds the model's outputs for the train split, and a learner whose pending queries are the batch so far.

    Masks and indices refer to `scans`.
    """

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        pool: Sequence[Scan],
        constraints: BatchConstraints,
        *,
        reader: str,
        strategy: Strategy,
        seed: int,
        cache_directory: Path | None,
        progress: ProgressCallback,
    ) -> None:
        class_order = np.argsort(model.get_class_order(dataset))  # model class index -> dataset class index
        self._metadata = model.card
        self._constraints = constraints
        self._supervision = supervise(dataset)
        self.scans = get_relevant_scans(dataset, self._supervision)
        self._embeddings = embed_scans(model, dataset, self.scans, cache_directory=cache_directory, progress=progress)
        self._learner = build_scan_learner(
            dataset,
            self._supervision,
            self.scans,
            self._embeddings,
            class_order[self._embeddings.labels.astype(np.intp)],
            reader=reader,
            strategy=strategy,
            seed=seed,
        )
        targets = [self._supervision[scan.id] for scan in self.scans]
        is_in_pool = np.isin([scan.id for scan in self.scans], [scan.id for scan in pool])
        p_lesion = compute_lesion_probabilities(targets, self._embeddings.p_lesion * is_in_pool)
        self.is_likely_lesion = p_lesion >= MIN_LESION_PROBABILITY
        # Most frames of a bag show no lesion, so only its most likely ones are worth the reader's time.
        self.is_candidate = is_in_pool & (self.is_likely_lesion | [target.bag is None for target in targets])
        self._patients = np.unique([scan.patient for scan in self.scans], return_inverse=True)[1]
        self._reserved: set[int] = set()

    def find_verifiable(self) -> NDArray[np.bool_]:
        """Return a mask of the scans with a top-1 box that no reader has rejected."""
        is_verifiable = self._embeddings.scores > 0
        for index, scan in enumerate(self.scans):
            if rejected_boxes := self._supervision[scan.id].rejected_boxes:
                is_verifiable[index] &= not matches_any_box(round_box(self._embeddings.boxes[index]), [*rejected_boxes])
        return is_verifiable

    def reserve_scans(self, indices: Iterable[int], count: int) -> NDArray[np.bool_]:
        """Add the first `count` of `indices` that satisfy the constraints to the batch, and return their mask.

        They get their rank from `iter_choices`, like any other scan.
        """
        for index in indices:
            if len(self._reserved) == count:
                break
            if self._constraints.try_add_scan(self.scans[index]):
                self._reserved.add(index)
        return np.isin(np.arange(len(self.scans)), list(self._reserved))

    def iter_choices(self, allowed: NDArray[np.bool_]) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield (index, score terms) of the `allowed` candidates that satisfy the constraints, best first."""
        allowed = allowed & self.is_candidate
        while choice := self._learner.ask(allowed):
            scan = self.scans[choice.index]
            if choice.index in self._reserved or self._constraints.try_add_scan(scan):
                yield choice.index, choice.terms
            if self._constraints.is_patient_at_limit(scan.patient):
                is_excluded = self._patients == self._patients[choice.index]
                is_excluded[list(self._reserved)] = False
                allowed &= ~is_excluded

    def build_query(
        self, index: int, score_terms: dict[str, float], *, question: QuestionType = "draw", is_random: bool = False
    ) -> SelectedQuery:
        scan = self.scans[index]
        supervision = self._supervision[scan.id]
        return build_query(
            scan,
            supervision,
            self._embeddings,
            index,
            self._metadata,
            score_terms,
            question=question,
            is_random=is_random,
        )


def build_query(
    scan: Scan,
    supervision: Supervision,
    scan_embeddings: ScanEmbeddings,
    index: int,
    metadata: ModelMetadata,
    score_terms: dict[str, float],
    *,
    question: QuestionType = "draw",
    is_random: bool = False,
) -> SelectedQuery:
    """Return the query for `scan`, whose row in `scan_embeddings` is `index`, with its suggested boxes."""
    suggestions = rank_suggestions(scan, supervision, scan_embeddings, index, metadata)
    return SelectedQuery(
        scan,
        suggestions[0] if suggestions else None,
        score_terms,
        question=question,
        alternatives=tuple(suggestions[1:]),
        is_random=is_random,
        model=metadata.id,
    )

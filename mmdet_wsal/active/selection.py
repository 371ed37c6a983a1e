"""Selects the scans to query next."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from mmdet_wsal.active.constraints import BatchConstraints
from mmdet_wsal.active.embedding_cache import embed_scans
from mmdet_wsal.active.ranking import CandidateRanker, build_query
from mmdet_wsal.active.strategies import choose_at_random, get_strategy
from mmdet_wsal.active.time_budget import TimeBudget
from mmdet_wsal.active.verification import select_verification_batch
from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.labeling.query_log import get_query_candidates
from mmdet_wsal.labeling.selected_query import SelectedQuery
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

DEFAULT_STRATEGY = "coverage"  # best validation result in `simulate detector`
DEFAULT_MAX_PER_PATIENT = 3


def select_scans(
    model: Model | None,
    dataset: Dataset,
    size: int | TimeBudget,
    *,
    reader: str,
    strategy: str | None = None,
    split: str = "train",
    max_per_patient: int | None = None,
    seed: int = 0,
    cache_directory: Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[SelectedQuery]:
    """Return the scans to query `reader` about, in order of value. `size` is their number, or a time budget.

    A time budget gives a verify-then-draw batch if `model` was trained on boxes. Every other batch asks for drawings.
    The pool size, `max_per_patient`, and the rejection of near-duplicates and of frames without tissue can leave fewer
    queries. `cache_directory` holds the embedding cache.
    """
    strategy_function = get_strategy(strategy or DEFAULT_STRATEGY)
    if strategy and strategy_function is not choose_at_random and (model is None or split != "train"):
        cause = "needs a model" if split == "train" else f"cannot select {split} images, which are drawn at random"
        raise InputError(f'The strategy "{strategy}" {cause}. Omit --strategy.')
    pool = get_query_candidates(dataset, reader=reader, split=split)
    shuffled = [pool[index] for index in np.random.default_rng(seed).permutation(len(pool)).tolist()]
    n = size.draw_count if isinstance(size, TimeBudget) else size
    if split != "train" or not pool:
        # Sample uniformly: any preference, even the per-patient limit, would bias the metrics on these scans.
        with_tissue = (scan for scan in shuffled if read_scan(dataset, scan).has_tissue)
        return [SelectedQuery(scan, None, {}) for scan in islice(with_tissue, n)]
    # A model trained on labels alone gives rough locations, which can seed a drawing but are not worth verifying.
    can_verify = model is not None and model.card.has_box_supervision
    budget = size if isinstance(size, TimeBudget) and size.allow_verification and can_verify else None
    if max_per_patient is None:
        max_per_patient = DEFAULT_MAX_PER_PATIENT
        if budget and budget.is_verification_faster:
            max_per_patient = budget.scale_patient_limit(max_per_patient)
    constraints = BatchConstraints(dataset, shuffled, max_per_patient)
    if model is None:
        if strategy:
            return [SelectedQuery(scan, None, {}) for scan in islice(filter(constraints.try_add_scan, shuffled), n)]
        return list(islice(_iter_stratified_queries(shuffled, constraints), n))

    if strategy_function is choose_at_random and budget is None:
        model.get_class_order(dataset)  # raises if the classes differ
        scans = list(islice(filter(constraints.try_add_scan, shuffled), n))
        if not scans:
            return []
        supervision = supervise(dataset)
        scan_embeddings = embed_scans(model, dataset, scans, cache_directory=cache_directory, progress=progress)
        return [
            build_query(scan, supervision[scan.id], scan_embeddings, index, model.card, {"random_draw": index + 1.0})
            for index, scan in enumerate(scans)
        ]
    ranker = CandidateRanker(
        model,
        dataset,
        pool,
        constraints,
        reader=reader,
        strategy=strategy_function,
        seed=seed,
        cache_directory=cache_directory,
        progress=progress,
    )
    if budget:
        return select_verification_batch(ranker, budget, seed=seed)
    return [ranker.build_query(*choice) for choice in islice(ranker.iter_choices(ranker.is_candidate), n)]


def _iter_stratified_queries(shuffled: Sequence[Scan], constraints: BatchConstraints) -> Iterator[SelectedQuery]:
    """Yield queries without a model: the class with the fewest boxes first, then its patient with the fewest.

    Unlabeled scans come last, since most may have no lesion. Abstentions and open queries count as boxes.
    """
    label_counts = Counter(scan.label for scan in constraints.previous_scans)
    patient_counts = Counter(scan.patient for scan in constraints.previous_scans)
    queues: defaultdict[str | None, defaultdict[str, list[Scan]]] = defaultdict(lambda: defaultdict(list))
    for scan in shuffled:
        queues[scan.label][scan.patient].append(scan)
    while queues:
        label = min(queues, key=lambda label: (label is None, label_counts[label]))
        patient = min(queues[label], key=patient_counts.__getitem__)
        scan = queues[label][patient].pop()
        if constraints.try_add_scan(scan):
            yield SelectedQuery(
                scan, None, {"earlier_of_class": label_counts[label], "earlier_of_patient": patient_counts[patient]}
            )
            label_counts[label] += 1
            patient_counts[patient] += 1
        if constraints.is_patient_at_limit(patient) or not queues[label][patient]:
            del queues[label][patient]
        if not queues[label]:
            del queues[label]

"""Batches stratified by supervision: a fixed number of strong, weak and normal images each."""

from collections.abc import Iterator, Mapping
from itertools import count, islice

import numpy as np
from mmdet.registry import DATA_SAMPLERS
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler

from mmdet_wsal.plugin.datasets.dataset import WsalDataset
from mmdet_wsal.utils.errors import InputError


def allocate_batch_slots(requested_slots: Mapping[str, int], image_counts: Mapping[str, int]) -> dict[str, int]:
    """Adapt the requested images per batch of each supervision state to the images available.

    The slots of an empty state go to strong images, or to weak ones if there are no strong images. Then weak slots,
    except the last, go to strong images until each strong image is sampled at least as often as each weak one.
    """
    slots = {state: requested if image_counts[state] else 0 for state, requested in requested_slots.items()}
    slots["strong" if image_counts["strong"] else "weak"] += sum(requested_slots.values()) - sum(slots.values())
    while slots["weak"] > 1 and slots["strong"] * image_counts["weak"] < slots["weak"] * image_counts["strong"]:
        slots["strong"] += 1
        slots["weak"] -= 1
    return slots


@DATA_SAMPLERS.register_module()
class MixSampler(Sampler[int]):
    """An infinite index stream that depends only on the seed, so a resumed run continues in the same order.

    `strong`, `weak` and `normal` are the requested images per batch. Unlabeled images share the weak slots.
    """

    def __init__(self, dataset: WsalDataset, *, strong: int, weak: int, normal: int, seed: int) -> None:
        if strong < 1:
            raise InputError(f"train_dataloader.sampler.strong must be at least 1; got {strong}.")
        requested_slots = {"strong": strong, "weak": weak, "normal": normal}
        self.indices_by_state = {state: dataset.get_indices_by_state(state) for state in requested_slots}
        self.indices_by_state["weak"] += dataset.get_indices_by_state("unlabelled")
        image_counts = {state: len(indices) for state, indices in self.indices_by_state.items()}
        self.slots = allocate_batch_slots(requested_slots, image_counts)
        self.seed = seed
        self.start_offset = 0
        self.rank, self.world_size = get_dist_info()

    def __iter__(self) -> Iterator[int]:
        streams = {
            state: islice(self._iter_permutations(state, stream_id), self.rank, None, self.world_size)
            for stream_id, state in enumerate(self.indices_by_state)
        }
        indices = (
            index
            for _ in count()
            for state, slot_count in self.slots.items()
            for index in islice(streams[state], slot_count)
        )
        return islice(indices, self.start_offset, None)

    def _iter_permutations(self, state: str, stream_id: int) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, stream_id])
        while self.indices_by_state[state]:
            yield from rng.permutation(self.indices_by_state[state]).tolist()

    def __len__(self) -> int:
        return sum(map(len, self.indices_by_state.values()))

    def skip(self, sample_count: int) -> None:
        """Advance the stream without loading data. mmengine calls this when resuming."""
        self.start_offset += sample_count

    def set_epoch(self, epoch: int) -> None:
        """No-op for DistSamplerSeedHook: the stream has no epochs."""

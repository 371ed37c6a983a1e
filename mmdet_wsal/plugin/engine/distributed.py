"""Sharding batched inference across the ranks of a distributed run."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from mmengine.dist import all_reduce, get_dist_info

T = TypeVar("T")
BATCH_SIZE = 8


def compute_rows_distributed(
    compute_batch: Callable[[Sequence[T]], torch.Tensor], items: Sequence[T], column_count: int
) -> torch.Tensor:
    """Apply `compute_batch` to this rank's batches, and return all (len(items), column_count) rows on every rank."""
    rank, world_size = get_dist_info()
    rows = torch.zeros(len(items), column_count)
    for start in range(rank * BATCH_SIZE, len(items), world_size * BATCH_SIZE):
        rows[start : start + BATCH_SIZE] = compute_batch(items[start : start + BATCH_SIZE])
    all_reduce(rows)
    return rows

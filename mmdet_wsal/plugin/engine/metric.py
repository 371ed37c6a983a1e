"""The metrics of `wsal-cli evaluate`, for validation and `mim test`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from mmdet_wsal.evaluation.metrics import compute_metrics


@METRICS.register_module()
class WsalMetric(BaseMetric):
    default_prefix = "wsal"
    flag_class_count = 1  # WsalRunner sets this from the dataset

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            proposals = sample["wsal_proposals"]
            # Drop the embeddings: they dominate memory use, and no metric reads them.
            proposals = replace(proposals, embeddings=proposals.embeddings[:, :0].copy())
            self.results.append((sample["supervision"], proposals))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        supervision, proposals = zip(*results, strict=True)
        metrics = compute_metrics(
            supervision, proposals, self.dataset_meta["classes"], flag_class_count=self.flag_class_count
        )
        return {name: float(value) for name, value in metrics.items() if value is not None}

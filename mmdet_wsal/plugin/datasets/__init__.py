"""Datasets, the batch sampler, the pseudo-label store and transforms."""

from mmdet_wsal.plugin.datasets.dataset import WsalDataset
from mmdet_wsal.plugin.datasets.pseudo_label_store import PseudoLabelStore
from mmdet_wsal.plugin.datasets.samplers import MixSampler
from mmdet_wsal.plugin.datasets.train_dataset import WsalTrainDataset

__all__ = ["MixSampler", "PseudoLabelStore", "WsalDataset", "WsalTrainDataset"]

"""An anchor assigner for training MMDetection's standard RPN on batches that include weak images."""

from typing import Any

from mmdet.models.task_modules import AssignResult, MaxIoUAssigner
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData


@TASK_UTILS.register_module()
class WeakMaxIoUAssigner(MaxIoUAssigner):
    """Ignores all anchors of a lesion image that has no box. `MaxIoUAssigner` would assign them to background."""

    def assign(self, pred_instances: InstanceData, gt_instances: InstanceData, *args: Any, **kwargs: Any) -> Any:
        result: AssignResult = super().assign(pred_instances, gt_instances, *args, **kwargs)
        if not gt_instances.has_box_supervision:
            result.gt_inds.fill_(-1)
        return result

# Yun et al.'s weak losses in MMDetection's standard Faster R-CNN R50-FPN, for a GPU. See docs/extending.md.
_base_ = ["mmdet::_base_/models/faster-rcnn_r50_fpn.py", "_base_/stock.py"]
preset = "faster_rcnn"

model = dict(
    roi_head=dict(type="WeakRoIHead", canvas=(512, 384), weak_loss=dict(type="BestRoILoss")),
    train_cfg=dict(rpn=dict(assigner=dict(type="WeakMaxIoUAssigner"))),
    test_cfg=dict(rpn=dict(max_per_img=100)),
)

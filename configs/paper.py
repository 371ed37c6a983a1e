# Yun et al., section 2.5. docs/papers.md lists the deviations.
_base_ = "_base_/runtime.py"
preset = "paper"

model = dict(
    type="WsalDetector",
    num_classes=None,
    canvas=(528, 400),
    backbone=dict(
        type="TimmBackbone",
        name="vgg16.tv_in1k",
        pretrained=True,
        out_indices=(4,),
        train_from="features_10.",  # conv3_1
        options=dict(),
    ),
    neck=None,
    rpn_head=dict(
        type="AnchorRPNHead",
        anchor_sizes=(128, 256, 512),
        anchor_ratios=(0.5, 1.0, 2.0),
        output_kernel=3,
        positive_iou=0.7,
        negative_iou=0.3,
        candidates=2000,
        nms_iou=0.5,
        proposals=128,
    ),
    roi_head=dict(
        type="WsalRoIHead",
        fc_channels=2048,
        context=1.0,
        iou_ramp=(0.5, 0.5),
        extra_rois=2,
        jitter=0.0,
        samples=128,
        positive_share=0.25,
        passes=1,
    ),
    image_head=None,
    weak_loss=dict(type="BestRoILoss"),
    second_look=False,
)

train_dataloader = dict(
    num_workers=None,
    sampler=dict(type="MixSampler", strong=1, weak=1, normal=0),
    dataset=dict(
        type="WsalTrainDataset",
        ann_file=None,
        canvas=None,
        pipeline=[
            dict(type="RandomView", zoom=(1, 1), weak_zoom=1, stretch=0, shift=0),
            dict(type="RandomAppearance", brightness=0.2, contrast=0.2),
            dict(type="PackScan"),
        ],
    ),
)

train_cfg = dict(max_iters=160_000)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=1e-5, fused=True))
default_hooks = dict(alpha=dict(type="AlphaHook", schedule="polynomial", power=16), checkpoint=dict(interval=5000))

# The first nine blocks of DINOv2 ViT-S, for two CPU cores or any GPU. docs/training.md describes the keys.
_base_ = "_base_/runtime.py"
preset = "default"

model = dict(
    type="WsalDetector",
    num_classes=None,
    canvas=None,
    framing="panes",
    normalise=True,  # per-image standardization
    backbone=dict(
        type="TimmBackbone",
        name="vit_small_patch14_dinov2.lvd142m",
        pretrained=True,
        out_indices=(2, 5, 8),
        train_from="blocks.3.",  # the first trainable layer
        options=dict(),
    ),
    neck=dict(type="FusionNeck", channels=96, convs=1, upsample=2),
    rpn_head=dict(type="CentreRPNHead", candidates=96, nms_iou=0.7, proposals=24),
    roi_head=dict(
        type="WsalRoIHead",
        fc_channels=256,
        context=1.75,
        iou_ramp=(0.3, 0.8),
        extra_rois=32,
        jitter=0.2,
        samples=56,
        positive_share=0.5,
        passes=3,
    ),
    image_head=dict(type="ImageHead", heads=2, loss_weight=1.0),
    mask_head=dict(type="DenseMaskHead", channels=48, loss_weight=1.0),
    weak_loss=dict(type="ForegroundWeightedLoss"),
    second_look=True,  # run the crop pass
    close_up=126,  # the crop size, in pixels
    max_zoom=None,
    image_vote=0.75,  # the image head's weight in the class logits
)

train_dataloader = dict(
    num_workers=None,
    sampler=dict(type="MixSampler", strong=2, weak=3, normal=1),
    dataset=dict(
        type="WsalTrainDataset",
        ann_file=None,
        canvas=None,
        unlabelled=2000,  # the maximum number of unlabeled images
        pipeline=[
            dict(type="PasteLesion", probability=0.5),
            dict(type="RandomView", zoom=(0.7, 1.4), weak_zoom=1.2, stretch=0.25, shift=0.04),
            dict(
                type="RandomAppearance",
                brightness=0.25,
                contrast=0.3,
                gamma=0.35,
                depth_gain=0.3,
                speckle=0.15,
                sharpness=1.0,
            ),
            dict(type="RandomMarks", probability=0.3),
            dict(type="PackScan"),
        ],
    ),
)

steps_per_1000_images = 1200
# Bounds for the planner. 3,000 steps take about 20 minutes on two Zen 5 cores.
limits = dict(canvas_side=(188, 250), canvas_multiple=14, steps=3000)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1.2e-3, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.03), fc1=dict(lr_mult=0.3))),
    clip_grad=dict(max_norm=5),
)
param_scheduler = dict(type="WarmupCosineLR", by_epoch=False, warmup=0.05)

default_hooks = dict(
    alpha=dict(type="AlphaHook", schedule="adaptive", power=2),
    # Self-training. `sure` is the pseudo-box score threshold; `quorum` is the minimum fraction of images above it.
    teacher=dict(type="TeacherHook", rounds=[(0.4, 0.7), (0.7, 0.85)], sure=0.88, quorum=0.4),
    ema=dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=0.06, gamma=20, interval=4),
    class_bias=dict(type="ClassBiasHook"),
)

# Domain-adaptation overrides. `train --from` applies them to unseen images of which few or none have a box.
new_site = {
    "default_hooks.teacher.rounds": [(0, 0.7), (0.5, 0.7)],
    "default_hooks.teacher.sure": 0,
    "default_hooks.teacher.quorum": 0,
    "default_hooks.alpha.schedule": "constant",
    "optim_wrapper.optimizer.lr": 6e-4,
    "limits.steps": 600,
}

# DINOv2 ViT-B at a higher resolution, for a GPU.
_base_ = "default.py"
preset = "large"

model = dict(
    close_up=224,
    backbone=dict(name="vit_base_patch14_dinov2.lvd142m", out_indices=(3, 7, 11), train_from="blocks.3."),
    neck=dict(channels=192, convs=2),
    rpn_head=dict(candidates=192, proposals=32),
)
train_dataloader = dict(sampler=dict(strong=4, weak=8, normal=4))
steps_per_1000_images = 3000
limits = dict(canvas_side=(312, 450), steps=None)
optim_wrapper = dict(optimizer=dict(lr=8e-4), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.018))))
default_hooks = dict(checkpoint=dict(interval=1000))

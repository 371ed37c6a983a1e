# ResNet-18: a few minutes on two CPU cores.
_base_ = "default.py"
preset = "fast"

model = dict(
    backbone=dict(name="resnet18.a1_in1k", out_indices=(2, 3, 4), train_from="layer2."),
    neck=dict(upsample=1),
)
limits = dict(canvas_side=(175, 250), canvas_multiple=32, steps=4000)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.35))))

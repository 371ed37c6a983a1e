# The data pipeline and schedule for a standard MMDetection two-stage detector.
_base_ = "runtime.py"

train_dataloader = dict(
    num_workers=None,
    sampler=dict(type="MixSampler", strong=2, weak=1, normal=1),
    dataset=dict(
        type="WsalTrainDataset",
        ann_file=None,
        canvas=None,
        pipeline=[
            dict(type="RandomView", zoom=(0.75, 1), weak_zoom=1, stretch=0.2, shift=0.04),
            dict(type="RandomAppearance", brightness=0.2, contrast=0.2),
            dict(type="PackStockScan"),
        ],
    ),
)
val_dataloader, test_dataloader = (
    dict(
        dataset=dict(
            pipeline=[
                dict(type="mmdet_wsal.plugin.datasets.transforms.LoadImageFromFile"),
                dict(type="Letterbox", canvas=None),
                dict(type="PackStockScan"),
            ]
        )
    )
    for _ in range(2)
)

steps_per_1000_images = 4000
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=1e-4), clip_grad=dict(max_norm=10))
param_scheduler = dict(type="WarmupCosineLR", by_epoch=False, warmup=0.05)
default_hooks = dict(alpha=dict(type="AlphaHook", schedule="polynomial", power=16), checkpoint=dict(interval=1000))

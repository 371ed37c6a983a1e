custom_imports = dict(imports=[
    'mmdet_wsal.plugin',
])
dataset_file = 'dataset.json'
default_hooks = dict(
    alpha=dict(power=2, schedule='adaptive', type='AlphaHook'),
    checkpoint=dict(
        by_epoch=False, interval=2, max_keep_ckpts=2, type='CheckpointHook'),
    class_bias=dict(type='ClassBiasHook'),
    ema=dict(
        ema_type='ExpMomentumEMA',
        gamma=20,
        interval=4,
        momentum=0.06,
        type='EMAHook'),
    logger=dict(interval=50, log_metric_by_epoch=False, type='LoggerHook'),
    teacher=dict(rounds=[
        (
            0.35,
            0.6,
        ),
        (
            0.65,
            0.85,
        ),
    ], type='TeacherHook'),
    visualization=dict(type='DetVisualizationHook'))
default_scope = 'mmdet'
env_cfg = dict(
    cudnn_benchmark=True,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(opencv_num_threads=0))
load_from = None
log_level = 'INFO'
log_processor = dict(
    by_epoch=False,
    custom_cfg=[
        dict(data_src='proposal_hits', method_name='mean', window_size=50),
    ],
    type='LogProcessor',
    window_size=50)
model = dict(
    backbone=dict(
        name='test_resnet',
        options=dict(),
        out_indices=(
            1,
            2,
        ),
        pretrained=False,
        train_from='',
        type='TimmBackbone'),
    canvas=(
        96,
        64,
    ),
    image_head=dict(heads=2, loss_weight=1.0, type='ImageHead'),
    neck=dict(channels=8, convs=1, type='FusionNeck', upsample=1),
    num_classes=2,
    roi_head=dict(
        context=1.75,
        extra_rois=32,
        fc_channels=16,
        iou_ramp=(
            0.3,
            0.8,
        ),
        jitter=0.2,
        passes=3,
        positive_share=0.5,
        samples=56,
        type='WsalRoIHead'),
    rpn_head=dict(
        candidates=96, nms_iou=0.7, proposals=24, type='CentreRPNHead'),
    second_look=True,
    type='WsalDetector',
    weak_loss=dict(type='ForegroundWeightedLoss'))
optim_wrapper = dict(
    clip_grad=dict(max_norm=5),
    optimizer=dict(fused=True, lr=0.0012, type='AdamW', weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys=dict(backbone=dict(lr_mult=0.35), fc1=dict(lr_mult=0.3))),
    type='OptimWrapper')
overwrite = False
param_scheduler = dict(by_epoch=False, type='WarmupCosineLR', warmup=0.05)
preset = 'fast'
randomness = dict(seed=0)
resume = False
runner_type = 'WsalRunner'
steps_per_1000_images = 1200
test_cfg = dict(type='TestLoop')
test_dataloader = dict(
    batch_size=4,
    dataset=dict(
        ann_file='dataset.json',
        pipeline=[
            dict(type='mmdet_wsal.plugin.datasets.transforms.LoadImageFromFile'
                 ),
            dict(canvas=(
                192,
                128,
            ), type='Letterbox'),
            dict(type='PackScan'),
        ],
        split='test',
        type='WsalDataset'),
    num_workers=0,
    sampler=dict(round_up=False, shuffle=False, type='DefaultSampler'))
test_evaluator = dict(type='WsalMetric')
train_cfg = dict(max_iters=4, type='IterBasedTrainLoop', val_interval=5000)
train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        ann_file='dataset.json',
        canvas=(
            96,
            64,
        ),
        close_ups=True,
        pipeline=[
            dict(probability=0.4, type='PasteLesion'),
            dict(
                close_ups=0.5,
                shift=0.04,
                stretch=0.25,
                type='RandomView',
                weak_zoom=1.2,
                zoom=(
                    0.75,
                    1.4,
                )),
            dict(
                brightness=0.25,
                contrast=0.3,
                depth_gain=0.3,
                gamma=0.35,
                sharpness=1.0,
                speckle=0.15,
                type='RandomAppearance'),
            dict(probability=0.3, type='RandomMarks'),
            dict(type='PackScan'),
        ],
        type='WsalTrainDataset'),
    num_workers=0,
    sampler=dict(normal=2, strong=2, type='MixSampler', weak=4))
val_cfg = dict(type='ValLoop')
val_dataloader = dict(
    batch_size=4,
    dataset=dict(
        ann_file='dataset.json',
        pipeline=[
            dict(type='mmdet_wsal.plugin.datasets.transforms.LoadImageFromFile'
                 ),
            dict(canvas=(
                192,
                128,
            ), type='Letterbox'),
            dict(type='PackScan'),
        ],
        split='val',
        type='WsalDataset'),
    num_workers=0,
    sampler=dict(round_up=False, shuffle=False, type='DefaultSampler'))
val_evaluator = dict(type='WsalMetric')
visualizer = dict(
    name='visualizer',
    type='DetLocalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ])

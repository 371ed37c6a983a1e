custom_imports = dict(imports=["mmdet_wsal.plugin"])
default_scope = "mmdet"
runner_type = "WsalRunner"

# The runner derives the remaining None values (paths, classes, input size, steps) from `dataset_file`.
dataset_file = None
load_from = None
resume = False
overwrite = False
randomness = dict(seed=0)

steps_per_1000_images = None
plan = []  # the planner's rationale for those values
share_steps = True  # with N ranks, divide max_iters by N and multiply the learning rate by sqrt(N)
train_cfg = dict(type="IterBasedTrainLoop", max_iters=None, val_interval=5000)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")

test_pipeline = [
    dict(type="mmdet_wsal.plugin.datasets.transforms.LoadImageFromFile"),
    dict(type="Letterbox", canvas=None),
    dict(type="PackScan"),
]
val_dataloader, test_dataloader = (
    dict(
        batch_size=4,
        num_workers=0,
        sampler=dict(type="DefaultSampler", shuffle=False, round_up=False),
        dataset=dict(type="WsalDataset", ann_file=None, split=split, pipeline=pipeline),
    )
    for split, pipeline in (("val", test_pipeline), ("test", test_pipeline))
)
del test_pipeline
val_evaluator = dict(type="WsalMetric")
test_evaluator = dict(type="WsalMetric")

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=250, max_keep_ckpts=2),
    visualization=dict(type="DetVisualizationHook"),
)
log_processor = dict(
    type="LogProcessor",
    by_epoch=False,
    window_size=50,
    custom_cfg=[dict(data_src="proposal_hits", method_name="mean", window_size=50)],
)
log_level = "INFO"
visualizer = dict(type="DetLocalVisualizer", name="visualizer", vis_backends=[dict(type="LocalVisBackend")])
env_cfg = dict(cudnn_benchmark=True, dist_cfg=dict(backend="nccl"), mp_cfg=dict(opencv_num_threads=0))

"""The experiments of docs/results.md, by table."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Experiment:
    name: str  # also its directory name, so that tables can share runs
    preset: str  # or "stock", for MMDetection's own Faster R-CNN
    boxed_image_count: int | None = 50  # None keeps all boxes
    options: Mapping[str, object] = field(default_factory=dict)
    use_weak_images: bool = True  # whether weak train images are kept
    labeled_fraction: float = 1  # fraction of the train images without boxes that keep their label
    site: str | None = None  # train on the paths with this component, and evaluate on all others
    pseudo_label_source: "Experiment | None" = None  # its model adds pseudo boxes before training
    pseudo_label_rule: str = "paper"  # a key of `pseudo_labeling.RULES`
    time_budget_source: "Experiment | None" = None  # its training time is the baseline's budget
    fp32_only: bool = False  # int8 quantization would take 20% of a short trial
    max_seeds: int | None = None  # limits slow experiments
    splits: tuple[str, ...] = ("val", "test")  # slow experiments that tune nothing skip val


# The fast backbone, using weak images only through the weak loss of Yun et al., in 1:1 strong-to-weak batches.
PAPER_METHOD_OPTIONS: dict[str, object] = {
    "model.second_look": False,
    "model.image_head": None,
    "model.weak_loss.type": "BestRoILoss",
    "model.roi_head.iou_ramp": (0.5, 0.5),
    "model.roi_head.passes": 1,
    "default_hooks.teacher.rounds": [],
    "default_hooks.class_bias": None,
    "train_dataloader.sampler.weak": 2,
    "train_dataloader.sampler.normal": 0,
    "train_dataloader.dataset.pipeline": [
        {"type": "RandomView", "zoom": (0.75, 1.4), "weak_zoom": 1.15, "stretch": 0.25, "shift": 0.04},
        {"type": "RandomAppearance", "brightness": 0.2, "contrast": 0.2},
        {"type": "PackScan"},
    ],
    "train_cfg.max_iters": 500,
    "default_hooks.checkpoint.interval": 500,
}
# A smaller input size, and a higher learning rate to compensate for 1/500 of the steps.
SHORT_PAPER_OPTIONS: dict[str, object] = {
    "model.canvas": (192, 160),
    "model.rpn_head.anchor_sizes": (32, 64, 128),
    "model.rpn_head.proposals": 64,
    "optim_wrapper.optimizer.lr": 5e-5,
    "train_cfg.max_iters": 320,
}


def _make_short_experiment(
    name: str, options: Mapping[str, object], pseudo_label_source: Experiment | None = None
) -> Experiment:
    return Experiment(
        name,
        "fast",
        options={**PAPER_METHOD_OPTIONS, **options},
        pseudo_label_source=pseudo_label_source,
        fp32_only=True,
    )


def _make_schedule_experiment(name: str, schedule: str, power: float = 1, loss: str = "BestRoILoss") -> Experiment:
    options = {"default_hooks.alpha.schedule": schedule, "default_hooks.alpha.power": power}
    return _make_short_experiment(name, {**options, "model.weak_loss.type": loss})


DEFAULT_50 = Experiment("default-50", "default")
FAST_50 = Experiment("fast-50", "fast")
POWER_16 = _make_schedule_experiment("polynomial-16", "polynomial", 16)
DOUBLE_PREDICTION = _make_short_experiment("double-prediction", POWER_16.options, pseudo_label_source=POWER_16)

TABLES = {
    "boxes": [DEFAULT_50, Experiment("default-10", "default", 10), Experiment("default-all", "default", None)],
    "weak": [DEFAULT_50, Experiment("default-50-no-weak", "default", use_weak_images=False)],
    "unlabelled": [
        Experiment(
            "half-labelled-only", "default", labeled_fraction=0.5, options={"train_dataloader.dataset.unlabelled": 0}
        ),
        Experiment("half-unlabelled", "default", labeled_fraction=0.5),
    ],
    "pseudo": [DEFAULT_50, Experiment("doubt", "default", pseudo_label_source=DEFAULT_50, pseudo_label_rule="doubt")],
    "fast": [FAST_50],
    "travel": [Experiment(f"trained-on-{site}", "default", site=site) for site in ("busi", "bus-uclm")],
    "table-2": [
        _make_schedule_experiment("constant", "constant"),
        _make_schedule_experiment("inverse-exponential", "inverse_exponential"),
        _make_schedule_experiment("linear", "linear"),
        _make_schedule_experiment("polynomial-5", "polynomial", 5),
        POWER_16,
        _make_schedule_experiment("polynomial-32", "polynomial", 32),
        _make_schedule_experiment("adaptive", "adaptive", 2),
    ],
    "table-3": [POWER_16, DOUBLE_PREDICTION],
    "table-4": [
        _make_short_experiment("boxes-only", {"train_dataloader.sampler.weak": 0}),
        _make_schedule_experiment("shin", "inverse_exponential", loss="MostSevereRoILoss"),
        DOUBLE_PREDICTION,
        FAST_50,
    ],
    "peer": [FAST_50, Experiment("stock-faster-rcnn", "stock", time_budget_source=FAST_50, splits=("test",))],
    "vgg": [
        Experiment(
            "paper-shortened", "paper", options=SHORT_PAPER_OPTIONS, fp32_only=True, max_seeds=1, splits=("test",)
        )
    ],
}

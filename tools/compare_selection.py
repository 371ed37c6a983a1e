"""Compare scikit-activeml's uncertainty sampling and BADGE with our strategies, on the patch experiment.

    pip install scikit-activeml
    python tools/compare_selection.py FULL.json --out peers

All strategies use the same patches, initial queries, simulated reader and evaluated classifier.
"""

import argparse
from pathlib import Path

import numpy as np
from skactiveml.classifier import SklearnClassifier
from skactiveml.pool import Badge, UncertaintySampling
from sklearn.linear_model import LogisticRegression

from mmdet_wsal.active.models.logistic_regression import IndexArray
from mmdet_wsal.active.pool import CLASSIFIER_PRECISION
from mmdet_wsal.active.simulation import report
from mmdet_wsal.active.simulation.classifier import simulate_classifier
from mmdet_wsal.active.simulation.curves import summarize_curves
from mmdet_wsal.active.simulation.patches import load_patches
from mmdet_wsal.active.state import Choice, PoolState, Strategy
from mmdet_wsal.active.strategies import STRATEGIES
from mmdet_wsal.runtime.model import Model
from wsal_cli.terminal import print_table, show_progress


class SkactivemlStrategy:
    """Adapts a scikit-activeml strategy, queried `batch_size` instances at a time. Abstentions are never re-queried."""

    def __init__(self, strategy_class: type, batch_size: int) -> None:
        self.strategy_class = strategy_class
        self.batch_size = batch_size
        self.queue: list[int] = []
        self.state: PoolState | None = None

    def __call__(self, state: PoolState, candidates: IndexArray) -> Choice:
        if state is not self.state or not self.queue:
            features = state.pool.design_matrix[:, :-1].astype(np.float64)
            rows, labels = state.training_set
            classifier = SklearnClassifier(LogisticRegression(C=1 / CLASSIFIER_PRECISION), classes=[0, 1])
            classifier.fit(rows[:, :-1], labels)
            strategy = self.strategy_class(random_state=int(state.rng.integers(2**31)))
            selected = strategy.query(
                rows[:, :-1],
                labels,
                classifier,
                fit_clf=False,
                candidates=features[candidates],
                batch_size=self.batch_size,
            )
            self.state = state
            self.queue = candidates[selected].tolist()
        return Choice(self.queue.pop(0), {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a dataset file with all its boxes, or a directory of patches")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", type=Path, help="use this model's embeddings instead of HOG")
    parser.add_argument("--reader", choices=["contrast", "random", "none"], default="contrast")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    report.check_output_directory(args.out, overwrite=False)

    train, held_out = load_patches(args.source, args.split, model=Model.load(args.model) if args.model else None)
    strategies: dict[str, Strategy] = {
        **{name: STRATEGIES[name] for name in ("variance", "paper", "random")},
        "uncertainty": SkactivemlStrategy(UncertaintySampling, 1),
        "badge": SkactivemlStrategy(Badge, 10),  # BADGE enforces diversity within a batch
    }
    options = dict(split=args.split, seeds=range(args.seeds), rule=args.reader)
    with show_progress("Simulating") as progress:
        curves = simulate_classifier(train, held_out, strategies, progress=progress, **options)
    without_appearance = {"variance, no appearance": STRATEGIES["variance"]}
    curves += simulate_classifier(train, held_out, without_appearance, use_appearance=False, **options)

    report.write_report(curves, args.out, metric="Accuracy")
    print_table(
        report.get_summary_header(curves),
        report.build_summary_rows(curves),
        title="Accuracy, %. Gains are over random.",
    )
    summaries = {
        baseline: summarize_curves(curves, baseline=baseline)[0] for baseline in ("paper", "uncertainty", "badge")
    }
    rows = [(baseline, summary.final_gain, summary.area_gain) for baseline, summary in summaries.items()]
    print_table(("over", "final", "area"), rows, title="Paired gain of variance")


if __name__ == "__main__":
    main()

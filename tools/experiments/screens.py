"""Measure how screen borders and a second pane change predictions on test images of the most severe class.

python -m tools.experiments.screens MODEL.onnx DATASET.json
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmdet_wsal import Model
from mmdet_wsal.data import NORMAL, load_dataset, read_scan
from mmdet_wsal.imaging.grayscale import GrayImage


def compose_screen(*panes: GrayImage) -> GrayImage:
    """Tile `panes` horizontally at the first one's height, with black borders and a line of burned-in text."""
    height = len(panes[0])
    images = [Image.fromarray(pane).resize((pane.shape[1] * height // len(pane), height)) for pane in panes]
    margin = height // 4
    gutter = 8
    screen = Image.new("L", (sum(image.width + gutter for image in images) + 2 * margin, height + 2 * margin))
    ImageDraw.Draw(screen).text((10, 10), "SURNAME, FIRST NAME   L12-5   MI 0.8", fill=255, font_size=18)
    left = margin
    for image in images:
        screen.paste(image, (left, margin))
        left += image.width + gutter
    return np.asarray(screen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("dataset", type=Path)
    args = parser.parse_args()
    model = Model.load(args.model)
    dataset = load_dataset(args.dataset)
    severe_class = dataset.classes[-1]
    lesion_images, normal_images = (
        [read_scan(dataset, scan).region_pixels for scan in dataset.split("test") if scan.label == label]
        for label in (severe_class, NORMAL)
    )
    screens = {
        "plain": lesion_images,
        "inside borders": list(map(compose_screen, lesion_images)),
        "beside a normal pane": [
            compose_screen(pane, normal_images[n % len(normal_images)]) for n, pane in enumerate(lesion_images)
        ],
    }
    predictions = {name: model.predict(images) for name, images in screens.items()}
    for name, variant_predictions in predictions.items():
        mean_change = np.mean(
            [
                abs(a.scores[severe_class] - b.scores[severe_class])
                for a, b in zip(variant_predictions, predictions["plain"], strict=True)
            ]
        )
        print(
            f"{name}: {sum(p.flagged for p in variant_predictions)} of {len(variant_predictions)} flagged; "
            f"P({severe_class}) changes by {mean_change:.3f}"
        )


if __name__ == "__main__":
    main()

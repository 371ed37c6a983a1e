"""Ultrasound augmentations on (H, W) uint8 images. All randomness comes from `results["rng"]`."""

import string

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmdet_wsal.plugin.datasets.dataset import Results
from mmdet_wsal.plugin.datasets.outlines import flip_outline


@TRANSFORMS.register_module()
class RandomView(BaseTransform):
    """Random horizontal flip, scale, aspect ratio and translation onto `results["canvas"]`. Boxes are never cropped.

    Simulates other imaging depths and fields of view.

    Args:
        zoom: The range of the log-uniform scale factor. At 1, the image just fits the canvas.
        weak_zoom: The upper bound of `zoom` for a weak image with no box, since cropping could remove its lesion.
        stretch: The maximum absolute log change of the aspect ratio.
        shift: The maximum extra translation, as a fraction of the canvas. With 0, the image is centered.
    """

    def __init__(self, *, zoom: tuple[float, float], weak_zoom: float, stretch: float, shift: float) -> None:
        self.zoom = zoom
        self.weak_zoom = weak_zoom
        self.stretch = stretch
        self.shift = shift

    def transform(self, results: Results) -> Results:
        rng = results["rng"]
        image = results["img"]
        corners = results["gt_bboxes"].reshape(-1, 2)
        rejected_corners = results["rejected_bboxes"].reshape(-1, 2)
        outlines = results["gt_outlines"]
        canvas = np.array(results["canvas"])
        size = np.array(image.shape[::-1])
        if rng.random() < 0.5:
            image = image[:, ::-1]
            corners = corners * [-1, 1] + [size[0], 0]
            rejected_corners = rejected_corners * [-1, 1] + [size[0], 0]
            outlines = list(map(flip_outline, outlines))

        max_zoom = self.zoom[1] if len(corners) or not results["is_weak"] else self.weak_zoom
        zoom = np.exp(rng.uniform(np.log(self.zoom[0]), np.log(max_zoom)))
        fit_scale = (canvas / size).min()
        scale = fit_scale * zoom * np.exp(rng.uniform(-1, 1) * self.stretch * np.array([0.5, -0.5]))
        if len(corners):
            scale = np.minimum(scale, canvas / np.ptp(corners, axis=0).clip(min=1))

        margin = (canvas - size * scale) / 2
        offset = margin + rng.uniform(-1, 1, 2) * (np.abs(margin) * (self.shift > 0) + self.shift * canvas)
        if len(corners):
            offset = offset.clip(-corners.min(0) * scale, canvas - corners.max(0) * scale)

        # In OpenCV, integer coordinates are pixel centers; in boxes, they are pixel corners.
        matrix = np.column_stack([np.diag(scale), offset + (scale - 1) / 2])
        boxes, rejected_boxes = (
            np.sort((points * scale + offset).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
            for points in (corners, rejected_corners)
        )
        return {
            **results,
            "img": cv2.warpAffine(image, matrix, results["canvas"]),
            "gt_bboxes": boxes,
            "gt_outlines": outlines,
            "rejected_bboxes": rejected_boxes,
        }


@TRANSFORMS.register_module()
class RandomAppearance(BaseTransform):
    """Photometric jitter that simulates other scanners. Each argument is a maximum magnitude; 0 disables it."""

    def __init__(
        self,
        *,
        brightness: float,
        contrast: float,
        gamma: float = 0,
        depth_gain: float = 0,
        speckle: float = 0,
        sharpness: float = 0,
    ) -> None:
        self.max_magnitudes = np.array([brightness, contrast, gamma, depth_gain, speckle, sharpness])

    def transform(self, results: Results) -> Results:
        rng = results["rng"]
        magnitudes = rng.uniform(-1, 1, 6) * self.max_magnitudes
        brightness, contrast, gamma, depth_gain, speckle, sharpness = magnitudes.tolist()
        gamma_table = np.linspace(0, 1, 256, dtype=np.float32) ** float(np.exp(gamma))
        image = gamma_table[results["img"]]
        height, width = image.shape
        image += sharpness * (image - cv2.GaussianBlur(image, (5, 5), 1.2))
        image *= np.exp(depth_gain * np.linspace(-1, 1, height, dtype=np.float32))[:, None]
        if speckle > 0:
            noise = rng.standard_normal((height // 2 + 1, width // 3 + 1), dtype=np.float32)
            image *= 1 + speckle * cv2.resize(noise, (width, height))
        image = (image - image.mean()) * (1 + contrast) + image.mean() * (1 + brightness)
        # Pixels outside the field of view stay 0.
        return {**results, "img": (image.clip(0, 1) * 255 + 0.5).astype(np.uint8) * (results["img"] > 0)}


@TRANSFORMS.register_module()
class RandomMarks(BaseTransform):
    """Draws calipers and text at random positions.

    Sonographers place calipers on lesions, so without this the model learns them as a shortcut feature.
    """

    def __init__(self, *, probability: float) -> None:
        self.probability = probability

    def transform(self, results: Results) -> Results:
        rng = results["rng"]
        if rng.random() >= self.probability:
            return results
        image = results["img"].copy()
        size = np.array(image.shape[::-1])
        center = rng.uniform(0.2, 0.7, 2) * size
        radius = rng.uniform(0.04, 0.2) * size
        intensity = int(rng.integers(170, 256))
        angle = rng.uniform(-0.5, 0.5)
        # One caliper pair, or two at right angles, each with an optional dotted line between its markers.
        markers = (cv2.MARKER_CROSS, cv2.MARKER_TILTED_CROSS)[: rng.integers(1, 3)]
        for pair_index, marker in enumerate(markers):
            pair_angle = angle + pair_index * np.pi / 2
            offset = radius * [np.cos(pair_angle), np.sin(pair_angle)]
            for endpoint in (center - offset, center + offset):
                cv2.drawMarker(image, endpoint.astype(int).tolist(), (intensity,), marker, int(rng.integers(4, 9)))
            if rng.random() < 0.5:
                x, y = np.linspace(center - offset, center + offset, int(np.hypot(*offset) / 2)).astype(int).T
                image[y.clip(0, size[1] - 1), x.clip(0, size[0] - 1)] = intensity
        if rng.random() < 0.5:
            text = "".join(rng.choice(list(string.ascii_uppercase + string.digits + "    "), rng.integers(3, 14)))
            origin = (rng.uniform(0, 1, 2) * size).astype(int).tolist()
            font_scale = rng.uniform(0.3, 0.5)
            cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, (intensity,), 1, cv2.LINE_AA)
        return {**results, "img": image}

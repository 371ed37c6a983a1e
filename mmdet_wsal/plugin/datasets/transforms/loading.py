"""Test-time loading and letterboxing, with the same code as ONNX inference."""

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.letterbox import Framing, letterbox_frame, split_into_views
from mmdet_wsal.plugin.datasets.dataset import Results


class LoadImageFromFile(BaseTransform):
    """Reads the scan into `results["frame"]`.

    DetInferencer looks for this class name in order to substitute its own loader. mmcv has already registered the
    name, so configs refer to this class by its import path.
    """

    def transform(self, results: Results) -> Results:
        return {**results, "frame": read_scan(results["dataset"], results["scan"])}


@TRANSFORMS.register_module()
class Letterbox(BaseTransform):
    """Resizes and pads each pane of the frame to `canvas` (width, height). `results["img"]` is (panes, H, W)."""

    def __init__(self, *, canvas: tuple[int, int], framing: Framing = "region") -> None:
        self.canvas = canvas
        self.framing = framing

    def transform(self, results: Results) -> Results:
        # DetInferencer's loader provides a BGR array instead of a frame.
        frame = results["frame"] if "frame" in results else make_frame_from_array(results["img"][..., ::-1])
        views = split_into_views(frame, self.framing)
        images, transforms = zip(*(letterbox_frame(view, self.canvas) for view in views), strict=True)
        return {**results, "img": np.stack(images), "letterbox_transforms": transforms, "ori_shape": frame.pixels.shape}

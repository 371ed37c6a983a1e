import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.letterbox import letterbox_frame


@given(st.integers(16, 400), st.integers(16, 400), st.integers(0, 30), st.sampled_from([(128, 128), (160, 96)]))
def test_letterbox_frame_boxes_track_pixels_and_round_trip(width, height, margin, size):
    pixels = np.full((height + margin, width + margin), 255, dtype=np.uint8)  # a banner above and on the left
    pixels[margin:, margin:] = 0
    x1, y1, x2, y2 = box = [margin + value for value in (width // 4, height // 3, width, height)]
    pixels[y1:y2, x1:x2] = 200
    canvas, transform = letterbox_frame(Frame(pixels, (margin, margin, width + margin, height + margin)), size)
    assert canvas.shape == size[::-1]
    assert canvas.max() == 200
    assert Image.fromarray(canvas > 60).getbbox() == pytest.approx(transform.map_to_canvas(box)[0], abs=2.5)
    assert transform.map_to_frame(transform.map_to_canvas(box))[0] == pytest.approx(box, abs=0.01)


def test_letterbox_transform_clips_padding_and_accepts_no_boxes():
    _, transform = letterbox_frame(Frame(np.zeros((1, 900), dtype=np.uint8), (0, 0, 900, 1)), (64, 64))
    assert transform.map_to_frame([0, 0, 64, 64]).tolist() == [[0, 0, 900, 1]]
    assert transform.map_to_canvas([]).shape == (0, 4)

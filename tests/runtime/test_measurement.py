"""Outlines and their measurements, against analytic shapes."""

import numpy as np
import pytest
from toy_model import make_blob_image

from mmdet_wsal.imaging.letterbox import LetterboxTransform
from mmdet_wsal.runtime.measurement import make_inscribed_ellipse, measure_outline
from mmdet_wsal.runtime.proposals import Proposals

# The frame's pane (100, 0, 500, 200) is halved, and has 50 rows of padding above it.
TRANSFORM = LetterboxTransform((100, 0, 500, 200), (0, 50, 200, 150))
FINE_WINDOW = (20, 30, 120, 130)
WHOLE_WINDOW = (0, 0, 200, 200)


def render_disks(window, *disks):
    """Return signed-distance logits of disks (x, y, radius), in input pixels."""
    x, y = (start + (np.arange(56) + 0.5) / 56 * (stop - start) for start, stop in (window[::2], window[1::2]))
    return np.max([radius - np.hypot(x - cx, y[:, None] - cy) for cx, cy, radius in disks], axis=0)


def make_proposals(fine_disks, whole_disks):
    masks = np.float32([render_disks(FINE_WINDOW, *fine_disks), render_disks(WHOLE_WINDOW, *whole_disks)])
    required = (np.zeros((1, 4)), np.zeros((1, 3)), np.zeros((1, 1)), np.ones(1, bool), np.zeros(3))
    return Proposals.from_outputs(TRANSFORM, *required, np.ones(4), masks, np.float32([FINE_WINDOW, WHOLE_WINDOW]))


def get_bounds(outline):
    return [*outline.min(0), *outline.max(0)]


def test_measure_outline_rotated_ellipse_matches_its_axes():
    rotation = np.array([[0.8, 0.6], [-0.6, 0.8]])
    outline = make_inscribed_ellipse((0, 0, 80, 30)) @ rotation
    assert measure_outline(outline) == pytest.approx((80, 30, np.pi * 40 * 15), rel=0.005)


def test_measure_outline_anisotropic_spacing_changes_longest_axis():
    assert measure_outline(make_inscribed_ellipse((0, 0, 80, 30)), (0.1, 0.5))[:2] == pytest.approx((15, 8))


def test_trace_outline_uses_largest_component_of_finest_containing_window():
    proposals = make_proposals([(70, 90, 20), (92, 112, 3)], [(70, 90, 10), (160, 100, 15)])
    assert get_bounds(proposals.trace_outline((195, 35, 290, 130))) == pytest.approx((200, 40, 280, 120), abs=0.7)
    assert get_bounds(proposals.trace_outline((390, 70, 450, 130))) == pytest.approx((390, 70, 450, 130), abs=1)


def test_trace_outline_oversized_mask_is_clipped_to_enlarged_box_and_pane():
    proposals = make_proposals([(70, 90, 200)], [(70, 90, 200)])
    assert get_bounds(proposals.trace_outline((200, 0, 280, 40))) == pytest.approx((194, 0, 286, 43), abs=0.01)


def test_trace_outline_empty_mask_returns_inscribed_ellipse():
    outline = make_proposals([(0, 0, -1)], [(0, 0, -1)]).trace_outline((200, 40, 280, 100))
    assert measure_outline(outline) == pytest.approx((80, 60, np.pi * 40 * 30), rel=0.005)


def test_predict_mask_model_measures_outline_in_pixels_and_mm(full_model, model):
    (finding,) = full_model.predict(make_blob_image(), pixel_size=0.1)[0].findings
    assert get_bounds(np.array(finding.outline)) == pytest.approx((60, 40, 140, 90), abs=3)
    assert finding.longest_diameter == pytest.approx(np.hypot(80, 50), rel=0.1)
    assert finding.longest_diameter_mm == pytest.approx(finding.longest_diameter / 10, abs=0.06)
    assert finding.area_mm2 == pytest.approx(40, rel=0.1)
    assert model.predict(make_blob_image())[0].findings[0].outline is None


def test_measure_outline_rectangle_gives_diagonal_and_longest_perpendicular_chord():
    assert measure_outline([(0, 0), (80, 0), (80, 60), (0, 60)]) == pytest.approx((100, 75, 4800))

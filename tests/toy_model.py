"""A hand-written ONNX detector for tests that must run without torch.

It detects the region darker than half the image's mean intensity. A wide blob gets the first class and a tall blob the
last; an image without a blob is normal.
"""

import hashlib
from pathlib import Path

import numpy as np
import onnx.parser

from mmdet_wsal.runtime.metadata import Calibration, ModelMetadata
from mmdet_wsal.runtime.model_file import write_model_file

CANVAS = (160, 128)

# Proposals: the blob, the blob shifted by one pixel, a background box, and a padding row (valid = false).
GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
toy (uint8[N, 1, 128, 160] canvas) => (
    float[N, 4, 4] boxes, float[N, 4, {K}] probabilities, float[N, 4, 8] embeddings, bool[N, 4] valid,
    float[N, {K}] image_logits)
<float zero = {{0}}, float one = {{1}}, float half = {{0.5}}, float peak_fraction = {{0.3}},
 float min_area = {{0.004}},
 float epsilon = {{0.00001}}, float gain = {{2}}, float four = {{4}}, float range = {{255}},
 int64[1] x = {{3}}, int64[1] y = {{2}}, int64[2] xy = {{2, 3}}, int64[1] axis_1 = {{1}},
 float[4] size = {{160, 128, 160, 128}}, float[4, 1] on_blob = {{1, 1, 0, 1}},
 float[4, 4] shift = {{0, 0, 0, 0, 1, 1, 1, 1, 20, 30, 40, 50, 0, 0, 0, 0}},
 float[4, 1] logit_offsets = {{0, 1, 20, -20}}, bool[4] is_valid = {{1, 1, 1, 0}},
 float[{K}] lesion = {{{lesion}}}, float[{K}] severity = {{{severity}}}>
{{
    grey = Cast<to = 1>(canvas)
    nonzero = Sign(grey)
    nonzero_rows = ReduceMax(nonzero, x)
    nonzero_columns = ReduceMax(nonzero, y)
    inside = Mul(nonzero_rows, nonzero_columns)
    total = ReduceMean(grey, xy)
    coverage = ReduceMean(inside, xy)
    safe_coverage = Add(coverage, epsilon)
    mean = Div(total, safe_coverage)
    intensity_threshold = Mul(mean, half)
    relative = Sub(grey, intensity_threshold)
    masked = Mul(relative, inside)
    smooth = AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(masked)
    is_dark = Less(smooth, zero)
    dark = Where(is_dark, inside, zero)

    by_column = ReduceSum(dark, y)
    column_peak = ReduceMax(by_column, x)
    column_threshold = Mul(column_peak, peak_fraction)
    in_columns = Greater(by_column, column_threshold)
    columns = Where(in_columns, one, zero)
    x1 = ArgMax<axis = 3>(columns)
    x2 = ArgMax<axis = 3, select_last_index = 1>(columns)
    by_row = ReduceSum(dark, x)
    row_peak = ReduceMax(by_row, y)
    row_threshold = Mul(row_peak, peak_fraction)
    in_rows = Greater(by_row, row_threshold)
    rows = Where(in_rows, one, zero)
    y1 = ArgMax<axis = 2>(rows)
    y2 = ArgMax<axis = 2, select_last_index = 1>(rows)
    corners = Concat<axis = 3>(x1, y1, x2, y2)
    flat = Squeeze(corners, axis_1)
    inclusive_box = Cast<to = 1>(flat)
    exclusive = Constant<value = float[4] {{0, 0, 1, 1}}>()
    box = Add(inclusive_box, exclusive)
    repeated = Mul(box, on_blob)
    boxes = Add(repeated, shift)

    area = ReduceMean(dark, xy)
    safe_area = Add(area, epsilon)
    ratio = Div(safe_area, min_area)
    log_ratio = Log(ratio)
    lesion_logit = Mul(log_ratio, gain)
    side_difference = Sub(column_peak, row_peak)
    side_sum = Sum(column_peak, row_peak, one)
    tallness = Div(side_difference, side_sum)
    severity_logit = Mul(tallness, four)
    lesion_logits = Mul(lesion_logit, lesion)
    class_logits = Mul(severity_logit, severity)
    logits = Add(lesion_logits, class_logits)
    image_logits = Flatten(logits)
    per_image = Squeeze(logits, axis_1)
    penalty = Mul(logit_offsets, lesion)
    per_proposal = Sub(per_image, penalty)
    probabilities = Softmax(per_proposal)

    brightness = Div(mean, range)
    descriptors = Concat<axis = 3>(area, tallness, brightness, coverage)
    flat_descriptors = Squeeze(descriptors, axis_1)
    blob_descriptors = Mul(flat_descriptors, on_blob)
    normalized_boxes = Div(boxes, size)
    embeddings = Concat<axis = 2>(normalized_boxes, blob_descriptors)
    count = Shape<end = 2>(boxes)
    valid = Expand(is_valid, count)
}}
"""


# The features are the blob's descriptors. The one mask window is the whole input, at half its resolution or less.
FEATURE_NODES = "features = Flatten(descriptors)"
MASK_NODES = """
    mask_size = Constant<value = int64[2] {64, 64}>()
    centered = Sub(dark, half)
    masks = Resize<axes = [2, 3], mode = "linear">(centered, , , mask_size)
    window = Constant<value = float[4] {0, 0, 160, 128}>()
    no_offsets = Mul(box, zero)
    mask_windows = Add(no_offsets, window)
"""


def make_toy_graph(class_count=2, *, features=False, masks=False):
    """Return the serialized graph. `masks` adds all three optional outputs, and `features` only the first."""
    severity = [*np.linspace(-3, 3, class_count), 0] if class_count > 1 else [0, 0]
    text = GRAPH.format(K=class_count + 1, lesion="1, " * class_count + "0", severity=", ".join(map(str, severity)))
    outputs = ""
    nodes = ""
    if features or masks:
        outputs += ", float[N, 4] features"
        nodes += FEATURE_NODES
    if masks:
        outputs += ", float[N, 1, 64, 64] masks, float[N, 1, 4] mask_windows"
        nodes += MASK_NODES
    text = text.replace(" image_logits)", f" image_logits{outputs})", 1).rstrip().removesuffix("}") + nodes + "\n}"
    return onnx.parser.parse_model(text).SerializeToString()


def make_toy_metadata(classes=("benign", "malignant"), trained_on=(), calibration=None, **fields):
    return ModelMetadata(
        id=hashlib.sha256(repr((tuple(classes), tuple(trained_on))).encode()).hexdigest()[:16],
        classes=tuple(classes),
        canvas=CANVAS,
        calibration=calibration or Calibration(),
        trained_on=tuple(trained_on),
        **fields,
    )


def write_toy_model(
    path, classes=("benign", "malignant"), trained_on=(), calibration=None, *, features=False, masks=False, **fields
):
    """`fields` are further fields of `ModelMetadata`."""
    graph = make_toy_graph(len(classes), features=features, masks=masks)
    write_model_file(Path(path), graph, make_toy_metadata(classes, trained_on, calibration, **fields), {})
    return Path(path)


def make_blob_image(box=(60, 40, 140, 90), size=(240, 180)):
    """Return a grayscale image of `size` (width, height) in which the toy model detects `box`."""
    pixels = np.full(size[::-1], 150, dtype=np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 20
    speckle = np.random.default_rng(0).integers(-10, 11, pixels.shape)  # a noise-free image would be detected as a mask
    return (pixels + speckle).astype(np.uint8)

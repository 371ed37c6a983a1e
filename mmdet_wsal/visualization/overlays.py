"""Draw detections on a still image or on every frame of a clip. Pixels outside the field of view are redacted."""

from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmdet_wsal.imaging.frame import Frame, make_frame_from_array
from mmdet_wsal.imaging.grayscale import RgbImage
from mmdet_wsal.imaging.reading import read_frames, read_picture
from mmdet_wsal.imaging.redaction import find_visible_region, redact_frame
from mmdet_wsal.imaging.video_encoding import write_webm
from mmdet_wsal.runtime.aggregation import FileResult, Lesion
from mmdet_wsal.runtime.predictions import SHAPE_FIELDS, Detection, Prediction
from mmdet_wsal.utils.atomic_write import write_atomic
from mmdet_wsal.utils.box_ops import Region
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.visualization.fonts import can_render_text, load_font
from mmdet_wsal.visualization.palette import get_class_colors

PAGE_SECONDS = 0.5  # for which an overlay video displays a frame without timing
REGION_SAMPLE_COUNT = 15  # frames from which a clip's field of view is estimated
OUT_OF_DISTRIBUTION_NOTICE = "Not assessed: out of distribution"
_NOTICE_COLOR = "#f0b429"
_MAX_JPEG_SIDE = 65500


def draw_overlay(frame: Frame, prediction: Prediction, classes: Sequence[str]) -> bytes:
    """Return a JPEG of `frame` with its above-threshold detections."""
    return encode_jpeg(_draw_detections(frame, None, prediction.findings, classes, prediction.out_of_distribution))


def draw_best_frame(source: Path, file: FileResult, classes: Sequence[str]) -> Image.Image:
    """Return the redacted best frame of the still image or clip at `source` in RGB, with the lesions in that frame."""
    frame = read_picture(source, file.best_frame, colour=True)
    region = ClipFieldOfView(source, file.frames).get_region(frame) if file.frames > 1 else None
    return _draw_detections(frame, region, get_best_frame_detections(file), classes, file.out_of_distribution)


def write_clip_overlays(
    source: Path,
    file: FileResult,
    predictions: Sequence[Prediction],
    classes: Sequence[str],
    *,
    video_path: Path,
    best_frame_path: Path,
    decoded_frames: Sequence[Frame] = (),
) -> None:
    """Write the clip at `source` as a video, and its best frame as a JPEG.

    The video shows only the lesions of `file`, each with the label, probability and outline of the current frame.
    `decoded_frames`, if not empty, are all frames of the clip in color.
    """
    field_of_view = ClipFieldOfView(source, file.frames, decoded_frames)

    def draw_frame(frame: Frame, detections: Sequence[Detection]) -> Image.Image:
        return _draw_detections(frame, field_of_view.get_region(frame), detections, classes, file.out_of_distribution)

    def generate_video_frames() -> Iterator[tuple[RgbImage, float]]:
        for frame, prediction in zip(decoded_frames or read_frames(source, colour=True), predictions, strict=False):
            boxes = [lesion.boxes.get(prediction.frame) for lesion in file.lesions]
            image = draw_frame(frame, [detection for detection in prediction.detections if detection.box in boxes])
            yield np.asarray(image), PAGE_SECONDS if prediction.duration is None else prediction.duration

    write_webm(video_path, generate_video_frames())
    index = file.best_frame
    best_frame = decoded_frames[index] if decoded_frames else read_picture(source, index, colour=True)
    write_atomic(best_frame_path, encode_jpeg(draw_frame(best_frame, get_best_frame_detections(file))))


class ClipFieldOfView:
    """A fixed visible region for a clip, estimated from a sample of its frames.

    A per-frame estimate would jitter, and would expose the patient banner while the probe is lifted.
    """

    def __init__(self, source: Path, frame_count: int, decoded_frames: Sequence[Frame] = ()) -> None:
        sample_indices = np.unique(np.linspace(0, frame_count - 1, REGION_SAMPLE_COUNT, dtype=int)).tolist()
        estimates: dict[Region, list[Region]] = {}  # by `Frame.region`, which may vary within a file
        for frame_index in sample_indices:
            frame = decoded_frames[frame_index] if decoded_frames else read_picture(source, frame_index)
            if not frame.has_tissue:
                continue
            visible_region = find_visible_region(frame)
            if visible_region != frame.region or _has_field_of_view(frame):
                estimates.setdefault(frame.region, []).append(visible_region)
        self._visible_regions = {region: _compute_robust_bounds(samples) for region, samples in estimates.items()}

    def get_region(self, frame: Frame) -> Region:
        return self._visible_regions.get(frame.region) or find_visible_region(frame)


def get_best_frame_detections(file: FileResult) -> list[Detection]:
    """Return the lesions in `file.best_frame`. One that was measured in another frame has only its box."""
    detections = []
    for lesion in file.lesions:
        if box := lesion.boxes.get(file.best_frame):
            names = SHAPE_FIELDS if lesion.best_frame == file.best_frame else ("rough_location",)
            shape = {name: getattr(lesion, name) for name in names}
            detections.append(Detection(box, lesion.label, lesion.score, True, lesion.probability, **shape))
    return detections


def format_size(lesion: Detection | Lesion) -> str:
    """Return the outline's two diameters in mm, or else the box's sides. A rough location is marked, not measured."""
    if lesion.rough_location:
        return "rough location"
    if lesion.longest_diameter_mm is not None:
        return f"{lesion.longest_diameter_mm:.1f} × {lesion.perpendicular_diameter_mm:.1f} mm"
    return "{:.1f} × {:.1f} mm".format(*lesion.size_mm) if lesion.size_mm else ""


def get_display_name(label: str, classes: Sequence[str]) -> str:
    """Return `label`, or its one-based class number if no installed font can render it."""
    return label if can_render_text(label) else f"(class {classes.index(label) + 1})"


def encode_jpeg(image: Image.Image) -> bytes:
    if max(image.size) > _MAX_JPEG_SIDE:
        raise InputError(f"{image.width}×{image.height} is over JPEG's limit of {_MAX_JPEG_SIDE:,} pixels per side.")
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return buffer.getvalue()


def _has_field_of_view(frame: Frame) -> bool:
    """Distinguish a field of view that fills the frame from none at all, by detecting it against a black border."""
    padded = make_frame_from_array(np.pad(frame.region_pixels, 16))
    return find_visible_region(padded) != padded.region


def _compute_robust_bounds(regions: Iterable[Region]) -> Region:
    """Return the bounding rectangle of `regions`, ignoring the outermost 20% of each edge's values."""
    edges = np.array(list(regions))
    left, top = np.quantile(edges[:, :2], 0.2, axis=0, method="higher").tolist()
    right, bottom = np.quantile(edges[:, 2:], 0.8, axis=0, method="lower").tolist()
    return left, top, right, bottom


def _draw_detections(
    frame: Frame,
    visible_region: Region | None,
    detections: Sequence[Detection],
    classes: Sequence[str],
    out_of_distribution: bool | None,
) -> Image.Image:
    """Redact `frame`, resample it to square pixels, and draw each detection. Earlier ones are drawn on top."""
    image = redact_frame(frame, visible_region).convert("RGB")
    scale = (max(1, frame.pixel_aspect), max(1, 1 / frame.pixel_aspect))
    if frame.pixel_aspect != 1:
        image = image.resize((round(image.width * scale[0]), round(image.height * scale[1])))
    draw = ImageDraw.Draw(image)
    line_width = _get_line_width(image)
    colors = get_class_colors(classes)
    for detection in reversed(detections):
        x1, y1, x2, y2 = np.multiply(detection.box, scale * 2).tolist()
        color = colors[detection.label]
        draw.rectangle((x1, y1, x2, y2), outline=color, width=1 if detection.outline else line_width)
        if detection.outline:
            vertices = np.multiply([*detection.outline, detection.outline[0]], scale)
            draw.line(vertices.ravel().tolist(), fill=color, width=line_width)
        numbers = f" {detection.probability:.2f}, {format_size(detection)}".rstrip(", ").replace("×", "x")
        _draw_caption(image, (x1, y1), get_display_name(detection.label, classes), numbers, color)
    if out_of_distribution:
        _draw_caption(image, (0, 0), OUT_OF_DISTRIBUTION_NOTICE, "", _NOTICE_COLOR)
    return image


def _draw_caption(image: Image.Image, anchor: tuple[float, float], name: str, numbers: str, color: str) -> None:
    """Draw a caption above `anchor`, within the image. `numbers` is ASCII, since the font of `name` may lack digits."""
    padding = _get_line_width(image)
    font_size = 8 + 4 * padding
    name_font = load_font(name, font_size)
    numbers_font = load_font("0", font_size)
    name_width = name_font.getlength(name)
    width = name_width + numbers_font.getlength(numbers) + 2 * padding
    height = 1.3 * font_size
    left = max(0, min(anchor[0], image.width - width))
    top = max(0, anchor[1] - height)
    draw = ImageDraw.Draw(image)
    draw.rectangle((left, top, left + width, top + height), fill=color)
    draw.text((left + padding, top + font_size), name, fill="black", font=name_font, anchor="ls")
    draw.text((left + padding + name_width, top + font_size), numbers, fill="black", font=numbers_font, anchor="ls")


def _get_line_width(image: Image.Image) -> int:
    return max(1, round(max(image.size) / 300))

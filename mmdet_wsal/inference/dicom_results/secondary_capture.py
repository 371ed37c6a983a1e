"""The overlay as a Secondary Capture image, which every PACS can display."""

import numpy as np
from highdicom import sc
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset

from mmdet_wsal.inference.dicom_results.context import RESEARCH_NOTICE, ResultContext
from mmdet_wsal.visualization.overlays import draw_best_frame

MIN_WIDTH = 320  # pixels, for a legible caption


def build_secondary_capture(context: ResultContext) -> Dataset:
    overlay = draw_best_frame(context.path, context.file, context.metadata.classes)
    status = "Flagged" if context.file.flagged else "Not flagged"
    if context.file.frames > 1:
        status += f". Frame {context.file.best_frame + 1} of {context.file.frames}"
    capture = sc.SCImage(
        np.asarray(_append_caption(overlay, f"{status}.\n{RESEARCH_NOTICE}")),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        study_instance_uid=context.header.StudyInstanceUID,
        patient_orientation=("L", "P"),  # highdicom requires a value; `add_identity` clears it
        **context.get_instance_arguments("overlay"),
    )
    capture.ImageComments = RESEARCH_NOTICE
    capture.BurnedInAnnotation = "YES"
    reference = Dataset()
    reference.ReferencedSOPClassUID = context.header.SOPClassUID
    reference.ReferencedSOPInstanceUID = context.header.SOPInstanceUID
    if context.is_multi_frame:
        reference.ReferencedFrameNumber = context.file.best_frame + 1
    capture.SourceImageSequence = [reference]
    return capture


def _append_caption(image: Image.Image, caption: str) -> Image.Image:
    """Draw two lines of text below `image`, where they cover no tissue."""
    width = max(MIN_WIDTH, image.width)
    font_size = max(13, width // 45)
    captioned = Image.new("RGB", (width, image.height + 3 * font_size))
    captioned.paste(image)
    position = (font_size // 2, image.height + font_size // 4)
    ImageDraw.Draw(captioned).text(position, caption, fill="yellow", font=ImageFont.load_default(font_size))
    return captioned

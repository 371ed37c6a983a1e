"""Write predictions in the COCO results format, which refers to images and categories only by id."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from mmdet_wsal.formats import coco_schema as coco
from mmdet_wsal.imaging.file_search import DiscoveredFile
from mmdet_wsal.runtime.predictions import MEASUREMENT_FIELDS, Detection, Prediction
from mmdet_wsal.utils.atomic_write import open_atomic_path, write_atomic
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.text import decode_text


@dataclass(frozen=True)
class CocoIds:
    images: dict[tuple[str, int], coco.Id]  # by (image name, frame index)
    categories: dict[str, coco.Id]  # by class name


def write_coco_images(path: Path, predictions: Iterable[Prediction], classes: Sequence[str]) -> CocoIds:
    """Assign ids from 1 to the images and classes, and write them as a COCO file without annotations."""
    images = [
        coco.Image(
            id=image_id,
            file_name=prediction.image,
            width=prediction.width,
            height=prediction.height,
            frame=prediction.frame,
        )
        for image_id, prediction in enumerate(predictions, start=1)
    ]
    categories = coco.build_categories(classes)
    write_atomic(path, msgspec.json.encode(coco.File(images=images, categories=categories, annotations=[])))
    return CocoIds(
        images={(image.file_name, image.frame): image.id for image in images},
        categories={str(category.name): category.id for category in categories},
    )


def read_coco_ids(path: Path, files: Sequence[DiscoveredFile], classes: Sequence[str]) -> CocoIds:
    """Look up the ids of `files` and `classes` in a COCO file. Unlisted files are omitted; every class is required."""
    try:
        index = msgspec.json.decode(decode_text(path.read_bytes()), type=coco.FileIndex)
    except (msgspec.DecodeError, InputError, RecursionError) as error:
        raise InputError(f"{path} is not a COCO file ({error}). Pass a COCO or dataset file as --coco-ids.") from error
    category_ids = {str(category.name).strip().casefold(): category.id for category in index.categories}
    for name in classes:
        if name.casefold() not in category_ids:
            raise InputError(
                f'{path} has no category "{name}", only {", ".join(category_ids)}. Rename or add the category.'
            )
    image_ids: dict[tuple[str, int], coco.Id] = {}
    for image, file in _match_images(index.images, files, path):
        if image_ids.setdefault((file.name, image.frame), image.id) != image.id:
            raise InputError(f"{path} lists {file.name} twice. Remove one of its entries.")
    if files and not image_ids:
        raise InputError(
            f"{path} lists none of the images, such as {files[0].name}. Pass their COCO file as --coco-ids."
        )
    return CocoIds(image_ids, {name: category_ids[name.casefold()] for name in classes})


def write_coco_results(path: Path, predictions: Iterable[Prediction], ids: CocoIds) -> int:
    """Write the detections of the images in `ids`, and return the number of images omitted for lack of an id."""
    missing_id_count = 0
    separator = b""
    with open_atomic_path(path) as temp_path, temp_path.open("wb") as file:
        file.write(b"[")
        for prediction in predictions:
            image_id = ids.images.get((prediction.image, prediction.frame))
            if image_id is None:
                missing_id_count += 1
                continue
            for detection in prediction.detections:
                result = {
                    "image_id": image_id,
                    "category_id": ids.categories[detection.label],
                    "bbox": coco.build_geometry_fields(detection.box)["bbox"],
                    "score": detection.score,
                    **_get_optional_fields(detection, prediction),
                }
                file.write(separator + msgspec.json.encode(result))
                separator = b",\n"
        file.write(b"]\n")
    return missing_id_count


def _get_optional_fields(detection: Detection, prediction: Prediction) -> dict[str, object]:
    fields = {name: getattr(detection, name) for name in MEASUREMENT_FIELDS} | {
        "segmentation": detection.outline and [[value for vertex in detection.outline for value in vertex]],
        "rough_location": detection.rough_location or None,
        "out_of_distribution": prediction.out_of_distribution,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _match_images(
    images: Iterable[coco.Image], files: Sequence[DiscoveredFile], coco_path: Path
) -> Iterator[tuple[coco.Image, DiscoveredFile]]:
    """Resolve each `file_name` relative to the COCO file if that path exists, and otherwise as a path suffix."""
    files_by_basename = defaultdict(list)
    for file in files:
        files_by_basename[file.path.name].append(file)
    for image in images:
        listed_path = PurePosixPath(image.file_name.replace("\\", "/"))
        candidates = files_by_basename[listed_path.name]
        if (coco_path.parent / listed_path).exists():
            matches = [file for file in candidates if file.path.samefile(coco_path.parent / listed_path)]
        else:
            suffix = os.sep + str(Path(listed_path))
            matches = [file for file in candidates if str(file.path.absolute()).endswith(suffix)]
            if len(matches) > 1:
                raise InputError(
                    f'{coco_path}: file_name "{listed_path}" is ambiguous: it could be {matches[0].name} or '
                    f"{matches[1].name}. Include the directory in file_name."
                )
        yield from ((image, file) for file in matches)

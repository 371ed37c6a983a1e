"""Normalize the inputs of `Model.predict`: paths, arrays, the bytes of a file, and pydicom datasets."""

import copy
import sys
from collections.abc import Iterable, Iterator
from io import BytesIO
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.imaging.file_search import find_images
from mmdet_wsal.imaging.frame import Frame, make_frame_from_array
from mmdet_wsal.imaging.reading import read_frames
from mmdet_wsal.utils.errors import InputError

if TYPE_CHECKING:
    import pydicom

ImageSource: TypeAlias = Union[str, PathLike[str], NDArray[np.generic], bytes, "pydicom.Dataset"]
Images: TypeAlias = ImageSource | Iterable[ImageSource]
Source: TypeAlias = Path | NDArray[np.generic] | bytes


def expand_sources(images: Images) -> Iterator[tuple[Source, str]]:
    """Yield (source, image name) for each image, searching directories recursively. Only a path has a name."""
    is_single = isinstance(images, str | np.ndarray | bytes | bytearray | memoryview) or _is_dicom_dataset(images)
    items: Iterable[object] = images if isinstance(images, Iterable) and not is_single else [images]
    for image in items:
        if isinstance(image, np.ndarray):
            yield image.copy(), ""  # a video decoder may overwrite its buffer before a worker reads it
        elif isinstance(image, str | PathLike):
            yield from ((file.path, str(file.path)) for file in find_images([Path(image)]).images)
        elif isinstance(image, bytes | bytearray | memoryview):
            yield bytes(image), ""
        elif _is_dicom_dataset(image):
            yield _encode_dicom_dataset(image), ""
        else:
            raise InputError(
                f"Each image must be a path, a NumPy array, bytes or a pydicom dataset; got {type(image).__name__}."
            )


def read_source(source: Source) -> Iterable[Frame]:
    if isinstance(source, np.ndarray):
        return [make_frame_from_array(source)]
    return _read_frames_from_bytes(source) if isinstance(source, bytes) else read_frames(source)


def _read_frames_from_bytes(content: bytes) -> Iterator[Frame]:
    """Decode through a private temporary file, so that bytes get the same decoders and limits as a path."""
    with TemporaryDirectory(prefix="wsal-") as directory:
        path = Path(directory, "input")
        path.write_bytes(content)
        try:
            yield from read_frames(path)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "The input data")) from error


def _is_dicom_dataset(value: object) -> bool:
    module = sys.modules.get("pydicom.dataset")  # pydicom is slow to import, and the caller has if this is a dataset
    return isinstance(value, getattr(module, "Dataset", ()))


def _encode_dicom_dataset(value: object) -> bytes:
    """Serialize a dataset, which may lack a preamble and file meta information, without modifying it."""
    import pydicom

    assert isinstance(value, pydicom.Dataset)
    dataset = copy.copy(value)
    dataset.preamble = bytes(128)
    dataset.file_meta = copy.deepcopy(getattr(value, "file_meta", pydicom.FileMetaDataset()))
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if not syntax or syntax == pydicom.uid.DeflatedExplicitVRLittleEndian:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    buffer = BytesIO()
    try:
        pydicom.dcmwrite(buffer, dataset)
    except Exception as error:  # pydicom raises many types for invalid elements, and quotes their values
        raise InputError(f"The pydicom dataset cannot be serialized ({type(error).__name__}).") from error
    return buffer.getvalue()

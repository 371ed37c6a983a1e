"""Frame-by-frame decoding of a DICOM file's Pixel Data element into stored values."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames, parse_basic_offsets, parse_fragments
from pydicom.pixels import as_pixel_options, get_decoder

from mmdet_wsal.imaging.video_containers import is_video
from mmdet_wsal.utils.errors import InputError

DecodedSamples = tuple[NDArray[Any], str]  # the stored values and their photometric interpretation

_JPEG_XL_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}" for number in (110, 111, 112)}
_JPEG_FAMILY_SYNTAXES = {
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
    *_JPEG_XL_SYNTAXES,
}
_SUPPORTED_SYNTAXES = {
    *_JPEG_FAMILY_SYNTAXES,
    *uid.MPEGTransferSyntaxes,
    *uid.UncompressedTransferSyntaxes,
    uid.RLELossless,
}
_FLOAT_KEYWORD_BY_VR = {b"OF": "FloatPixelData", b"OD": "DoubleFloatPixelData"}  # VR: value representation
_EXPLICIT_VRS = {b"OB", b"OW", b"UN", *_FLOAT_KEYWORD_BY_VR}
# A start code, or the sync bytes of a transport stream with 188- or 192-byte packets.
_MPEG_SIGNATURE = re.compile(rb"\0?\0\0\x01|G.{187}G|.{4}G.{191}G", re.DOTALL)


class PixelData:
    """Reads frames from `file`, which must be positioned at the start of the Pixel Data element."""

    def __init__(self, path: Path, file: BinaryIO, header: pydicom.Dataset) -> None:
        self.path = path
        self.file = file
        self.header = header
        self.frame_count = max(1, int(header.get("NumberOfFrames") or 1))
        is_implicit, is_little_endian = header.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        inferred_syntax = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
        self.syntax = header.file_meta.get("TransferSyntaxUID") or inferred_syntax
        if self.syntax not in _SUPPORTED_SYNTAXES:
            raise InputError(
                f"{path}: the DICOM transfer syntax {self.syntax.name} isn't supported. Export it uncompressed."
            )
        # Some writers omit the VR although the transfer syntax requires it, so detect it from the bytes.
        self.vr = file.read(8)[4:6]
        self.data_offset = file.tell() + (4 if self.vr in _EXPLICIT_VRS else 0)
        self.file_size = file.seek(0, io.SEEK_END)
        self._encoded_frames: Iterator[bytes] = iter(())
        self._next_frame_index = self.frame_count

    def decode_frame(self, frame_index: int) -> DecodedSamples:
        if self.syntax in _JPEG_FAMILY_SYNTAXES:
            return _decompress_frame(self._read_encoded_frame(frame_index), self.syntax, self.header)
        options = as_pixel_options(self.header, pixel_keyword=_FLOAT_KEYWORD_BY_VR.get(self.vr, "PixelData"))
        options["pixel_vr"] = self.vr.decode() if self.vr in _EXPLICIT_VRS else "OW"
        source: Any = self.file
        if self.syntax == uid.RLELossless:
            source = encapsulate([self._read_encoded_frame(frame_index)])
            frame_index = 0
            options |= {"number_of_frames": 1, "extended_offsets": None}
        else:
            self._check_uncompressed_length()
            self.file.seek(self.data_offset)
        array, _ = get_decoder(self.syntax).as_array(source, index=frame_index, raw=True, **options)
        return array, self.header.PhotometricInterpretation

    def open_video_stream(self) -> io.BufferedIOBase:
        """Return the concatenated fragments, which form an MPEG stream."""
        self.file.seek(self.data_offset)
        parse_basic_offsets(self.file)
        spans = []
        for offset in parse_fragments(self.file)[1]:
            self.file.seek(offset + 4)
            spans.append((offset + 8, int.from_bytes(self.file.read(4), "little")))
        if not spans or sum(spans[-1]) > self.file_size:
            raise InputError(
                f"{self.path}: the video is truncated at {self.file_size:,} bytes. Copy or export it again."
            )
        stream = io.BufferedReader(_FragmentStream(self.file, spans))
        prefix = stream.read(512)
        # FFmpeg would accept any format that it supports, including a playlist that refers to other files.
        if not (is_video(prefix) or _MPEG_SIGNATURE.match(prefix)):
            raise ValueError("the pixel data is not an MPEG stream")
        return stream

    def make_truncation_error(self, complete_frame_count: int) -> InputError:
        return InputError(
            f"{self.path}: it is truncated after {complete_frame_count} of {self.frame_count} frames. Export it again."
        )

    def _check_uncompressed_length(self) -> None:
        header = self.header
        samples_per_pixel = 2 if header.PhotometricInterpretation.endswith("_422") else header.SamplesPerPixel
        bits_per_frame = header.Rows * header.Columns * samples_per_pixel * header.BitsAllocated
        complete_frame_count = 8 * (self.file_size - self.data_offset) // bits_per_frame
        if complete_frame_count < self.frame_count:
            raise self.make_truncation_error(complete_frame_count)

    def _read_encoded_frame(self, frame_index: int) -> bytes:
        """Continue from the previous frame if possible: without an offset table, only sequential access works."""
        if frame_index < self._next_frame_index:
            self.file.seek(self.data_offset)
            self._encoded_frames = generate_frames(self.file, number_of_frames=self.frame_count)
            self._next_frame_index = 0
        for encoded in self._encoded_frames:
            self._next_frame_index += 1
            if self._next_frame_index > frame_index:
                return encoded
        raise self.make_truncation_error(self._next_frame_index)


class _FragmentStream(io.RawIOBase):
    """A seekable concatenation of the (offset, length) `spans` of `file`."""

    def __init__(self, file: BinaryIO, spans: list[tuple[int, int]]) -> None:
        self.file = file
        self.spans = spans
        self.position = 0
        self.end_positions = list(accumulate(length for _, length in spans))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.end_positions[-1])[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        index = bisect_right(self.end_positions, self.position)
        if index == len(self.end_positions):
            return 0
        remaining = self.end_positions[index] - self.position
        self.file.seek(sum(self.spans[index]) - remaining)
        data = self.file.read(min(remaining, len(buffer)))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def _decompress_frame(encoded: bytes, syntax: uid.UID, header: pydicom.Dataset) -> DecodedSamples:
    """Decode with Pillow or imagecodecs. Of pydicom's lossless JPEG plugins, one is GPL and one crashes on bad data."""
    photometric = header.PhotometricInterpretation
    size = (header.Columns, header.Rows)
    if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and header.BitsStored <= 8:
        return _decode_lossy_jpeg(encoded, photometric, size)

    import imagecodecs

    # A preallocated buffer limits memory to the size that the header declares, at 3 samples of 2 bytes per pixel.
    buffer: Any = bytearray(size[0] * size[1] * 6)
    if syntax in _JPEG_XL_SYNTAXES:
        array = imagecodecs.jpegxl_decode(encoded, out=buffer)
        photometric = "RGB" if photometric in ("XYB", "YBR_FULL_422") else photometric
    elif b"\xff\xd9" not in encoded:  # the end-of-image marker, which any amount of padding may follow
        raise ValueError("a frame is truncated")
    elif syntax in uid.JPEG2000TransferSyntaxes:
        array = imagecodecs.jpeg2k_decode(encoded, out=buffer)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        array = imagecodecs.jpegls_decode(encoded, out=buffer)
    else:
        color_space = "RGB" if header.SamplesPerPixel == 3 else None  # equal for input and output: no conversion
        array = imagecodecs.jpeg8_decode(encoded, colorspace=color_space, outcolorspace=color_space, out=buffer)
    if array.shape[:2] != size[::-1]:
        raise ValueError(f"the frame's size differs from the header's {size[0]}×{size[1]}")
    if header.get("PixelRepresentation") == 1 and array.dtype.kind == "u":
        # Sign-extend from BitsStored.
        sign_bit = 1 << (header.BitsStored - 1)
        array = ((array.astype(np.int32) & (2 * sign_bit - 1)) ^ sign_bit) - sign_bit
    return array, "RGB" if photometric in ("YBR_ICT", "YBR_RCT") else photometric


def _decode_lossy_jpeg(encoded: bytes, photometric: str, size: tuple[int, int]) -> DecodedSamples:
    """The JPEG's color space markers and chroma subsampling take precedence over `photometric`."""
    image: Any = Image.open(io.BytesIO(encoded), formats=["JPEG"])
    if image.size != size:
        raise ValueError(f"the frame's size differs from the header's {size[0]}×{size[1]}")
    if len(image.getbands()) != 3:
        return np.asarray(image), photometric
    has_color_marker = {"jfif", "adobe"} & image.info.keys() or bytes(layer[0] for layer in image.layer) == b"RGB"
    if has_color_marker or photometric != "RGB":
        return np.asarray(image), "RGB"
    image.draft("YCbCr", size)  # disables color conversion
    # Subsampled components are never RGB.
    return np.asarray(image), "YBR_FULL" if len({layer[1:3] for layer in image.layer}) > 1 else "RGB"

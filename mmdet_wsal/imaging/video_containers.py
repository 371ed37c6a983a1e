"""Identification of video containers by their signature, and detection of truncated files."""

import io
import re
from pathlib import Path

from mmdet_wsal.utils.errors import InputError

# The FFmpeg demuxers that may be used. Others, such as playlists, could make it open other files.
ALLOWED_DEMUXERS = "mov,avi,matroska,asf,mpeg,mpegts,mpegvideo,h264,hevc,m4v,dv"

# Excludes HEIF and AVIF images and M4A audio, which use the same container.
_MP4_SIGNATURE = re.compile(rb"\0...(ftyp(?!avi[fs]|hei[cx]|mif1|M4A )|moov|wide|free)|....mdat", re.DOTALL)
_AVI_SIGNATURE = re.compile(rb"RIFF....AVI ", re.DOTALL)
# Group 1 starts with the segment size.
_MATROSKA_SIGNATURE = re.compile(rb"\x1a\x45\xdf\xa3.{0,200}?\x18\x53\x80\x67(.{8})", re.DOTALL)
_ASF_SIGNATURE = re.compile(rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11")  # WMV
_DV_SIGNATURE = re.compile(rb"\x1f\x07\0[\x3f\xbf]")
# The start code of a program stream or an MPEG-1/2 sequence, or the sync bytes of 188- or 192-byte transport packets.
_MPEG_SIGNATURE = re.compile(rb"\0\0\x01[\xba\xb3]|G[\0-\x1f\x40-\x5f].{186}G.{187}G|.{4}G.{191}G.{191}G", re.DOTALL)
_SIGNATURES = (_MP4_SIGNATURE, _AVI_SIGNATURE, _MATROSKA_SIGNATURE, _ASF_SIGNATURE, _DV_SIGNATURE, _MPEG_SIGNATURE)


def is_video(header: bytes) -> bool:
    """Return True if a file's first 512 bytes have a video signature. Text can match by chance, but has no NUL."""
    return b"\0" in header and any(signature.match(header) for signature in _SIGNATURES)


def check_not_truncated(path: Path, stream: io.BufferedIOBase) -> None:
    """Compare the file size with the size that the container declares. FFmpeg accepts truncated files silently."""
    stream.seek(0)
    header = stream.read(512)
    size = stream.seek(0, io.SEEK_END)
    declared_end = 0
    has_index = True
    if segment := _MATROSKA_SIGNATURE.match(header):
        # The size is an EBML variable-length integer, in which all ones means "unknown".
        byte_count = 9 - segment[1][0].bit_length()
        all_ones = 2 ** (7 * byte_count) - 1
        length = int.from_bytes(segment[1][:byte_count]) & all_ones
        declared_end = 0 if length == all_ones else segment.start(1) + byte_count + length
    elif _AVI_SIGNATURE.match(header):
        while stream.seek(declared_end) + 8 <= size and (chunk := stream.read(8)).startswith(b"RIFF"):
            declared_end += 8 + int.from_bytes(chunk[4:], "little")
    elif _MP4_SIGNATURE.match(header):
        has_index = False
        while stream.seek(declared_end) + 8 <= size and (atom := stream.read(16))[4:8].isalnum():
            has_index |= atom[4:8] == b"moov"
            length = int.from_bytes(atom[8:] if atom[:4] == b"\0\0\0\1" else atom[:4])
            declared_end += max(8, length or size - declared_end)
    if declared_end > size or not has_index:
        raise InputError(f"{path}: the video is truncated at {size:,} bytes. Copy or export it again.")

"""Read and write the model file: an fp32 ONNX model with JSON metadata, followed by optional int8 and fp16 variants.

Each variant is a complete ONNX model, stored in a protobuf field that ONNX does not define and other readers ignore.
This module parses only the top level of the protobuf message, because a full parse would copy the weights of every
variant to load one.
"""

import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from mmdet_wsal.runtime.metadata import FORMAT_VERSION, ModelMetadata
from mmdet_wsal.utils.atomic_write import open_atomic_path
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.format_version import decode_versioned_json

METADATA_KEY = "mmdet_wsal"
CHECKSUM_KEY = "mmdet_wsal.crc32"
INT16_SAFE_WEIGHTS_KEY = "mmdet_wsal.small_pairs"  # marks an int8 graph in which every weight pair sums within ±128

_GRAPH_FIELD = 7  # ModelProto.graph
_METADATA_FIELD = 14  # ModelProto.metadata_props
_VARIANT_FIELD = 7001  # (precision, model), encoded like a metadata entry
_ENTRY_KEY_FIELD = 1  # StringStringEntryProto.key
_ENTRY_VALUE_FIELD = 2  # StringStringEntryProto.value
_WIRE_TYPE_VARINT = 0
_WIRE_TYPE_BYTES = 2  # ModelProto uses no other wire types
_CHECKSUM_CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class ModelFile:
    path: Path
    metadata: ModelMetadata
    graph_spans: Mapping[str, range]  # byte range of each precision's ONNX model

    def read_graph(self, precision: str) -> bytes:
        with self.path.open("rb") as file:
            return _read_span(file, self.graph_spans[precision])


@dataclass(frozen=True)
class _FileIndex:
    """Byte ranges of the sections of a model file."""

    graph: range  # the fp32 nodes and weights, without the metadata
    metadata: dict[str, range]  # by key
    variants: dict[str, range]  # by precision
    fp32_end: int


def write_model_file(path: Path, graph: bytes, metadata: ModelMetadata, variants: Mapping[str, bytes]) -> None:
    """Write atomically. If `graph` comes from an existing model file, its metadata and checksum are replaced."""
    source = io.BytesIO(graph)
    metadata_json = msgspec.json.encode(metadata)
    checksum = _compute_checksum(source, [_build_index(source).graph])
    for section in (metadata_json, *variants.values()):
        checksum = zlib.crc32(section, checksum)
    with open_atomic_path(path) as temp_path, temp_path.open("wb") as file:
        start = 0
        for number, span in _iterate_fields(source, range(len(graph))):
            if number != _METADATA_FIELD or _parse_entry(source, span)[0] not in (METADATA_KEY, CHECKSUM_KEY):
                file.write(memoryview(graph)[start : span.stop])
            start = span.stop
        # Protobuf merges a field appended to a serialized message into that message.
        file.write(_encode_entry(_METADATA_FIELD, METADATA_KEY, metadata_json))
        file.write(_encode_entry(_METADATA_FIELD, CHECKSUM_KEY, b"%08x" % checksum))
        for precision, variant in variants.items():
            file.write(_encode_entry(_VARIANT_FIELD, precision, variant))


def read_model_file(path: Path) -> ModelFile:
    """Read the metadata, locate the graphs and verify the checksum, without loading a graph into memory."""
    hint = "Pass a file written by `wsal-cli export`."
    try:
        with path.open("rb") as file:
            index = _build_index(file)
            if METADATA_KEY not in index.metadata:
                raise InputError(f'{path} is not an mmdet-wsal model: it has no "{METADATA_KEY}" metadata. {hint}')
            metadata_json = _read_span(file, index.metadata[METADATA_KEY])
            metadata = decode_versioned_json(metadata_json, ModelMetadata, FORMAT_VERSION, path)
            if metadata.format_version > 1 or CHECKSUM_KEY in index.metadata:
                _verify_checksum(path, file, index)
        return ModelFile(path, metadata, index.variants | {"fp32": range(index.fp32_end)})
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. {hint}") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not an ONNX model, or is corrupt or truncated. {hint}") from error


def has_int16_safe_weights(graph: bytes) -> bool:
    """Return True if `graph` is marked as quantized so that int16 accumulation of product pairs cannot overflow."""
    return INT16_SAFE_WEIGHTS_KEY in _build_index(io.BytesIO(graph)).metadata


def _build_index(file: BinaryIO) -> _FileIndex:
    graph_span = range(0)
    fp32_end = 0
    entries: dict[int, dict[str, range]] = {_METADATA_FIELD: {}, _VARIANT_FIELD: {}}
    for number, span in _iterate_fields(file, range(file.seek(0, io.SEEK_END))):
        if number != _VARIANT_FIELD:
            fp32_end = span.stop
        if number == _GRAPH_FIELD:
            graph_span = span
        elif number in entries:
            key, value_span = _parse_entry(file, span)
            entries[number][key] = value_span
    return _FileIndex(graph_span, entries[_METADATA_FIELD], entries[_VARIANT_FIELD], fp32_end)


def _verify_checksum(path: Path, file: BinaryIO, index: _FileIndex) -> None:
    checksum = _compute_checksum(file, [index.graph, index.metadata[METADATA_KEY], *index.variants.values()])
    if _read_span(file, index.metadata.get(CHECKSUM_KEY, range(0))) != b"%08x" % checksum:
        raise InputError(f"{path} is corrupt or was modified: its checksum does not match. Copy or export it again.")


def _compute_checksum(file: BinaryIO, spans: Iterable[range]) -> int:
    """Return the CRC-32 of `spans`. It only has to detect corruption, and is faster than a cryptographic hash."""
    checksum = 0
    for span in spans:
        for start in range(0, len(span), _CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(_read_span(file, span[start : start + _CHECKSUM_CHUNK_BYTES]), checksum)
    return checksum


def _parse_entry(file: BinaryIO, span: range) -> tuple[str, range]:
    """Return the key of a key-value message, and the byte range of its value."""
    fields = dict(_iterate_fields(file, span))
    return _read_span(file, fields.get(_ENTRY_KEY_FIELD, range(0))).decode(), fields.get(_ENTRY_VALUE_FIELD, range(0))


def _iterate_fields(file: BinaryIO, message: range) -> Iterator[tuple[int, range]]:
    """Yield (field number, byte range of the payload) for each field of a message. A varint's range is empty."""
    position = message.start
    while position < message.stop:
        file.seek(position)
        number, wire_type = divmod(_read_varint(file), 8)
        value = _read_varint(file)
        position = file.tell() + (value if wire_type == _WIRE_TYPE_BYTES else 0)
        if number == 0 or wire_type not in (_WIRE_TYPE_VARINT, _WIRE_TYPE_BYTES) or position > message.stop:
            raise ValueError("not a ModelProto")
        yield number, range(file.tell(), position)


def _read_span(file: BinaryIO, span: range) -> bytes:
    file.seek(span.start)
    return file.read(len(span))


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)  # raises ValueError at the end of the file
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a varint")


def _encode_entry(number: int, key: str, value: bytes) -> bytes:
    entry = _encode_field(_ENTRY_KEY_FIELD, key.encode()) + _encode_field(_ENTRY_VALUE_FIELD, value)
    return _encode_field(number, entry)


def _encode_field(number: int, payload: bytes) -> bytes:
    return _encode_varint(number * 8 + _WIRE_TYPE_BYTES) + _encode_varint(len(payload)) + payload


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)

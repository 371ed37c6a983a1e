"""The `format_version` field that every stored file has."""

from pathlib import Path
from typing import TypeVar

from msgspec import Struct, json

from mmdet_wsal.utils.errors import InputError

T = TypeVar("T")


class Versioned(Struct, frozen=True):
    """Decode this before the full schema, which a file from a newer release may not match."""

    format_version: int

    def check_version(self, max_version: int, path: Path) -> None:
        if self.format_version > max_version:
            raise InputError(
                f"{path} has format version {self.format_version}, and this release reads up to {max_version}. "
                "Upgrade mmdet-wsal."
            )


def decode_versioned_json(content: bytes | str, schema: type[T], supported_version: int, path: Path) -> T:
    """Check the version first, so that a newer file asks for an upgrade instead of failing validation."""
    json.decode(content, type=Versioned).check_version(supported_version, path)
    return json.decode(content, type=schema)

"""The server's settings, and the access control that an address other than loopback requires."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from mmdet_wsal.utils.errors import InputError

MIN_TOKEN_LENGTH = 16
MAX_AE_TITLE_LENGTH = 16


class Destination(NamedTuple):
    ae_title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        ae_title, _, address = text.rpartition("@")
        host, _, port = address.rpartition(":")
        if not (ae_title and host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f'--destination must be AE_TITLE@HOST:PORT, such as ORTHANC@127.0.0.1:4242; got "{text}".')
        return cls(check_ae_title(ae_title, "--destination"), host.strip("[]"), int(port))


class Caller(NamedTuple):
    ae_title: str
    address: ipaddress.IPv4Address | ipaddress.IPv6Address | None  # None allows every address

    @classmethod
    def parse(cls, text: str) -> Self:
        ae_title, separator, address = text.partition("@")
        try:
            return cls(check_ae_title(ae_title, "--allow-caller"), ipaddress.ip_address(address) if separator else None)
        except ValueError as error:
            raise InputError(f'--allow-caller must be AE_TITLE or AE_TITLE@IP_ADDRESS; got "{text}".') from error

    def matches(self, ae_title: str, address: str) -> bool:
        return ae_title.strip() == self.ae_title and self.address in (None, ipaddress.ip_address(address))


@dataclass(frozen=True)
class DicomSettings:
    port: int
    ae_title: str
    destination: Destination
    allowed_callers: tuple[Caller, ...]  # empty allows every caller
    spool_directory: Path


@dataclass(frozen=True)
class ServerSettings:
    host: str
    port: int
    token: str | None
    max_file_bytes: int
    max_queue_length: int  # HTTP requests in progress
    max_spool_length: int  # DICOM images that wait for the model
    pixel_size: float | None
    dicom: DicomSettings | None

    def __post_init__(self) -> None:
        if self.token is not None and len(self.token) < MIN_TOKEN_LENGTH:
            raise InputError(f"The token must have at least {MIN_TOKEN_LENGTH} characters; got {len(self.token)}.")
        if is_loopback(self.host):
            return
        if not self.token:
            raise InputError(
                f"--host {self.host} is reachable from other machines. Set WSAL_TOKEN or pass --token-file."
            )
        if self.dicom and not self.dicom.allowed_callers:
            raise InputError(
                f"--host {self.host} is reachable from other machines. Name each sender: --allow-caller AE_TITLE@IP."
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_ae_title(ae_title: str, option: str) -> str:
    title = ae_title.strip()
    if not 0 < len(title) <= MAX_AE_TITLE_LENGTH or not (title.isascii() and title.isprintable()) or "\\" in title:
        raise InputError(f'{option}: an AE title must have 1 to 16 ASCII characters and no backslash; got "{title}".')
    return title

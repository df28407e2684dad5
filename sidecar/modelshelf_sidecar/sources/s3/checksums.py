"""Which of the things that S3 says about an object can be checked against its bytes."""

import base64
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...checksums.hashing import MD5, Method
from ..base import Checksum, File

_ALGORITHMS = ("CRC64NVME", "CRC32C", "CRC32", "SHA256", "SHA1", "SHA512", "MD5")
_MD5_SHAPED = re.compile(r"([0-9a-f]{32})(?:-(\d{1,5}))?")

Head = Mapping[str, Any]


def is_content_hash(etag: str) -> bool:
    """Servers in front of a plain filesystem make ETags from a file's time, or of zeros."""
    return bool(_MD5_SHAPED.fullmatch(etag)) and not etag.startswith("0" * 32)


def from_etag(file: File) -> Checksum | None:
    shaped = _MD5_SHAPED.fullmatch(file.tag)
    return Checksum(MD5, file.tag, "ETag", certain=False) if shaped and not shaped[2] else None


def from_head(
    file: File, head: Head, first_part_size: Callable[[], int], has_md5: bool = True
) -> Checksum | None:
    """`has_md5` is False for a bucket whose ETags are known to be random."""
    shaped = _MD5_SHAPED.fullmatch(file.tag)
    parts = int(shaped[2]) if shaped and shaped[2] else 0
    of_parts: tuple[str, str, str] | None = None
    for name in _ALGORITHMS:
        encoded, dash, count = head.get(f"Checksum{name}", "").partition("-")
        if not (digest := _decoded(encoded)):
            continue
        kind = head.get("ChecksumType")
        composite = dash or kind == "COMPOSITE"
        if not composite and (kind == "FULL_OBJECT" or name == "CRC64NVME" or not parts):
            return Checksum(Method(name.lower()), digest, "S3 checksum", certain=True)
        if composite:  # Else the server does not say which of the two it is.
            of_parts = name.lower(), digest, "S3 checksum"
            parts = int(count) if count.isdecimal() else parts
    # Under a KMS key or the customer's own, an ETag looks like an MD5 and is none.
    plain = has_md5 and head.get("ServerSideEncryption") in (None, "AES256")
    if not of_parts and shaped and plain and "SSECustomerAlgorithm" not in head:
        if not parts:
            return from_etag(file)
        of_parts = "md5", shaped[1], "ETag"
    if not of_parts or not parts:
        return None
    size = first_part_size() if parts > 1 else file.size
    if not size or -(-file.size // size) != parts:
        return None
    # Not certain, since the other parts need not have the first one's size.
    return Checksum(Method(of_parts[0], size), *of_parts[1:], certain=False)


def _decoded(encoded: str) -> str | None:
    with suppress(ValueError):
        return base64.b64decode(encoded, validate=True).hex()
    return None

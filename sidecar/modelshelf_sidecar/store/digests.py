"""What was found when a snapshot's files were first read, kept for `verify` and the status."""

from pathlib import Path

import msgspec

DIGESTS = "digests.json"
BYTES_A_FILE = 112  # the most that one entry takes


class FileDigest(msgspec.Struct, array_like=True, frozen=True):
    sha256: str
    against: str | None = None  # the store's checksum that it agreed with
    algorithm: str | None = None


def write_digests(folder: Path, digests: list[FileDigest]) -> None:
    (folder / DIGESTS).unlink(missing_ok=True)
    (folder / DIGESTS).write_bytes(msgspec.json.encode(digests))
    (folder / DIGESTS).chmod(0o444)


def read_digests(folder: Path, count: int) -> list[FileDigest] | None:
    """In the order of the record's files. None until they are written, or if a crash tore them."""
    try:
        digests = msgspec.json.decode((folder / DIGESTS).read_bytes(), type=list[FileDigest])
    except (OSError, msgspec.DecodeError):
        return None
    return digests if len(digests) == count else None

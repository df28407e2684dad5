"""The digests that files are checked against, many of them in one pass."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from ..base.threads import raise_if_cancelled

_PIECE_BYTES = 1 << 20


class Method(NamedTuple):
    algorithm: str  # hashlib's name for it, or crc32, crc32c or crc64nvme
    part_size: int | None = None  # If given, the digest is that of the parts' digests, as on S3.
    start: bytes = b""  # hashed before the content, as by Git


SHA256, MD5 = Method("sha256"), Method("md5")


class _Hash(Protocol):
    def update(self, data: bytes, /) -> None: ...
    def digest(self) -> bytes: ...


def digests(pieces: Iterable[bytes | memoryview], methods: Sequence[Method]) -> list[str]:
    """In hexadecimal."""
    hashes = {
        method: _InParts(method.algorithm, size)
        if (size := method.part_size)
        else _new(method.algorithm)
        for method in methods
    }
    for method, running in hashes.items():
        running.update(method.start)
    for piece in map(bytes, pieces):
        raise_if_cancelled()
        for running in hashes.values():
            running.update(piece)
    found = {method: running.digest().hex() for method, running in hashes.items()}
    return [found[method] for method in methods]


def pieces_of(path: Path) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _new(algorithm: str) -> _Hash:
    if algorithm.startswith("crc"):
        return _Crc(*_crc(algorithm))
    return hashlib.new(algorithm, usedforsecurity=False)  # or a FIPS system would refuse MD5


@cache
def _crc(algorithm: str) -> tuple[Callable[[bytes, int], int], int]:
    """A function from a piece and the value so far to the next value, and the value's bytes."""
    if algorithm == "crc32":
        return zlib.crc32, 4
    import anycrc

    name, width = {"crc32c": ("CRC32C", 4), "crc64nvme": ("CRC64-NVME", 8)}[algorithm]
    return anycrc.Model(name).calc, width


class _Crc:
    def __init__(self, extend: Callable[[bytes, int], int], width: int) -> None:
        self._extend, self._width, self._value = extend, width, 0

    def update(self, data: bytes) -> None:
        self._value = self._extend(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(self._width)


class _InParts:
    def __init__(self, algorithm: str, part_size: int) -> None:
        self._algorithm, self._part_size = algorithm, part_size
        self._whole, self._part, self._left = _new(algorithm), _new(algorithm), part_size

    def update(self, data: bytes) -> None:
        while data:
            if not self._left:
                self._whole.update(self._part.digest())
                self._part, self._left = _new(self._algorithm), self._part_size
            within, data = data[: self._left], data[self._left :]
            self._part.update(within)
            self._left -= len(within)

    def digest(self) -> bytes:
        self._whole.update(self._part.digest())
        return self._whole.digest()

"""The entries of a tar or zip file, in one shape. It blocks."""

import gzip
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import IO, Any, NamedTuple

from ...base.threads import raise_if_cancelled
from ...contract.errors import InvalidModel
from ...formats import check_not_pointer

_PIECE_BYTES = 1 << 20
_MAX_LINK_BYTES = 4096
_MAX_PADDING_BYTES = 64 << 20


class Kind(Enum):
    FILE = auto()
    FOLDER = auto()
    SYMLINK = auto()
    HARDLINK = auto()
    SPECIAL = auto()


class Entry(NamedTuple):
    name: str  # as the archive has it
    kind: Kind
    size: int
    is_program: bool
    target: str  # of a link
    pieces: Callable[[], Iterator[bytes]]  # to be read before the next entry


def entries(file: IO[bytes]) -> Iterator[Entry]:
    """It tells the format by the first bytes, since a server may have inflated a .tar.gz."""
    file.seek(0)
    check_not_pointer("it", start := file.read(64))
    file.seek(0)
    with _explained():
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            yield from _zip_entries(file)
        elif start.startswith(b"\x1f\x8b"):
            yield from _tar_entries(gzip.GzipFile(fileobj=file))
        else:
            yield from _tar_entries(file)


class _Bounded:
    """tarfile reads a header's extension into memory, however large it claims to be."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file, self.tell = file, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _PIECE_BYTES:
            raise tarfile.ReadError("a header is over 1 MiB")
        return self._file.read(size)

    def seek(self, position: int) -> int:
        if position < self._file.tell():  # A negative size would lead round in circles.
            raise tarfile.ReadError("an entry overlaps the one before")
        if isinstance(self._file, gzip.GzipFile):  # Its own seek inflates 8 KiB at a time.
            while (left := position - self.tell()) and self.read(min(left, _PIECE_BYTES)):
                raise_if_cancelled()
        return self._file.seek(position)

    def seekable(self) -> bool:
        return True


def _tar_entries(file: IO[bytes] | gzip.GzipFile) -> Iterator[Entry]:
    bounded: Any = _Bounded(file)
    tar = tarfile.TarFile(fileobj=bounded, errors="strict")
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header in memory.
        if sum(len(key) + len(value) for key, value in tar.pax_headers.items()) > _PIECE_BYTES:
            raise tarfile.ReadError("a header is over 1 MiB")
        kinds = (
            (member.isfile(), Kind.FILE),
            (member.isdir(), Kind.FOLDER),
            (member.issym(), Kind.SYMLINK),
            (member.islnk(), Kind.HARDLINK),
        )
        kind = next((kind for holds, kind in kinds if holds), Kind.SPECIAL)
        pieces = partial(_pieces, partial(tar.extractfile, member))
        runs = bool(member.mode & 0o111)
        yield Entry(member.name, kind, member.size, runs, member.linkname, pieces)
    # tarfile takes a cut or a garbled header for the end, and never gets to gzip's checksum.
    if file.tell() != tar.offset + tarfile.BLOCKSIZE or not _is_padding(file):
        raise tarfile.ReadError("it does not end as a tar file does")


def _is_padding(file: IO[bytes] | gzip.GzipFile) -> bool:
    for _ in range(_MAX_PADDING_BYTES // _PIECE_BYTES):
        piece = file.read(_PIECE_BYTES)
        if not piece or piece.strip(b"\0"):
            return not piece
    return False


def _zip_entries(file: IO[bytes]) -> Iterator[Entry]:
    archive = zipfile.ZipFile(file)
    for member in archive.infolist():
        # zipfile inflates the other methods in one step, which could take all memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile("it is compressed by another method than deflate")
        if member.flag_bits & 1:
            raise zipfile.BadZipFile("it has a password")
        name, mode = _zip_name(member), member.external_attr >> 16
        pieces = partial(_pieces, partial(archive.open, member))
        kind, target = Kind.FOLDER if name.endswith("/") else Kind.FILE, ""
        if stat.S_ISLNK(mode):
            kind, target = Kind.SYMLINK, archive.open(member).read(_MAX_LINK_BYTES).decode()
        yield Entry(name, kind, member.file_size, bool(mode & 0o111), target, pieces)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """zip on Linux and macOS writes UTF-8 without saying so, and PowerShell backslashes."""
    name = member.filename
    if member.create_system == 3 and not member.flag_bits & 0x800:
        name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _pieces(opened: Callable[[], IO[bytes] | None]) -> Iterator[bytes]:
    with _explained():
        file = opened()
        assert file
        while piece := file.read(_PIECE_BYTES):
            raise_if_cancelled()
            yield piece


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InvalidModel("it has a name that is not UTF-8") from None
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
        *(EOFError, OSError, ValueError, LookupError, OverflowError, RuntimeError),
    ) as error:
        raise InvalidModel(f"it is not a whole tar or zip file ({error!s:.100})") from None

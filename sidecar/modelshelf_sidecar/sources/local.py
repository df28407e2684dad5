"""Folders and files on this machine. They are only ever read."""

import errno
import os
import stat
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..contract.errors import UpstreamDenied, UpstreamError
from .base import Changed, Facts, File, Folder, Source

_NOTHING_THERE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}


@dataclass(frozen=True)
class LocalSource(Source):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def key(self) -> str:
        return str(self.path)

    @property
    def if_missing(self) -> str:
        return "check the path, or put s3:// before a bucket's name"

    def child(self, path: str) -> "LocalSource":
        return LocalSource(self.path / path)

    def parent(self) -> "LocalSource":
        return LocalSource(self.path.parent)

    def entries(self, prefix: str = "") -> Iterator[File | Folder]:
        names: list[str] = []
        with reading(self.path):
            if not _leads_back(self.path):
                names = sorted(name for name in os.listdir(self.path) if name.startswith(prefix))
        return filter(None, (_entry(self.path / name) for name in names))

    def walk(self) -> Iterator[File]:
        pending: list[tuple[str, frozenset[str]]] = [("", frozenset())]
        while pending:
            folder, above = pending.pop()
            if (real := os.path.realpath(self.path / folder)) in above:
                continue
            for entry in self.child(folder).entries():
                if isinstance(entry, File):
                    yield entry._replace(path=folder + entry.path)
                elif not _is_clutter(entry.path):
                    pending.append((f"{folder}{entry.path}/", above | {real}))

    def as_file(self) -> File | None:
        entry = _entry(self.path)
        return entry if isinstance(entry, File) else None

    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        data = b""
        with reading(self.path / file.path), open(self.path / file.path, "rb") as opened:
            data = os.pread(opened.fileno(), end - start, start)
        if len(data) != end - start:
            raise Changed(f"{self.path / file.path} keeps changing: wait until it is written")
        yield memoryview(data)

    def facts(self) -> Facts:
        return Facts(f"the local path {self.path}", None, f"user {os.getuid()}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Passes over a path that leads nowhere, and explains any other failure."""
    try:
        yield
    except PermissionError as error:
        raise UpstreamDenied(
            f"the sidecar may not read {error.filename or path}: give its user read access"
        ) from None
    except OSError as error:
        if error.errno not in _NOTHING_THERE:
            raise UpstreamError(f"cannot read {path}: {error.strerror}; check its volume") from None


def _entry(path: Path) -> File | Folder | None:
    with reading(path):
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            return Folder(path.name)
        if stat.S_ISREG(status.st_mode):
            # `cp -p` and build tools put the old modification time back, but not the change time.
            tag = f"{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"
            return File(path.name, status.st_size, tag)
    return None


def _leads_back(folder: Path) -> bool:
    """Whether this is a link to a folder that contains it."""
    return folder.is_symlink() and Path(os.path.realpath(folder.parent)).is_relative_to(
        os.path.realpath(folder)
    )


def _is_clutter(folder: str) -> bool:
    """Folders that tools leave among a model's files, and change while the model does not."""
    return folder.startswith(".") or folder in ("__pycache__", "lost+found")

"""A folder on this machine, or on a mount with flock."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ....contract.errors import UpstreamDenied, UpstreamError
from ....sources.base import File
from ....sources.local import LocalSource
from ....store.folder import sync
from .base import Count, CountedFile, Store

_SCRATCH = ".publish"  # A hidden folder is no part of any local model.
_PIECE_BYTES = 1 << 20


class LocalStore(Store):
    def __init__(self, folder: Path) -> None:
        self.source, self._folder = LocalSource(folder), folder

    def write_if(self, path: str, content: bytes, expected: File | None) -> bool:
        target, draft = self._folder / path, self._folder / _SCRATCH / "draft"
        with self._explained(target), self._locked():
            found = self.source.child(path).as_file()
            if (found and found.tag) != (expected and expected.tag):
                return False
            draft.write_bytes(content)
            sync(draft)
            target.parent.mkdir(exist_ok=True)
            draft.rename(target)
            sync(target.parent)
        return True

    def upload(self, path: str, file: Path, count: Count) -> None:
        with self._explained(target := self._folder / path), CountedFile(file, count) as content:
            target.parent.mkdir(parents=True, exist_ok=True)
            mode = 0o777 if file.stat().st_mode & 0o111 else 0o666
            with open(target, "xb", opener=lambda at, flags: os.open(at, flags, mode)) as copy:
                shutil.copyfileobj(content, copy, _PIECE_BYTES)
            sync(target)
            sync(target.parent)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        (self._folder / _SCRATCH).mkdir(parents=True, exist_ok=True)
        with open(self._folder / _SCRATCH / "lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                raise UpstreamError(
                    f"the volume of {self._folder} has no flock ({error.strerror}), so two "
                    "publishers could take one number: publish to another, or to its bucket"
                ) from None
            yield

    @contextmanager
    def _explained(self, target: Path) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise UpstreamDenied(
                f"this user may not write {error.filename or target}: give it that right"
            ) from None
        except OSError as error:
            raise UpstreamError(
                f"cannot write {target}: {error.strerror}; check the path and the free space"
            ) from None

"""Holding a snapshot by flock, which ends with its holder and needs no sidecar to last."""

import fcntl
import os
import weakref
from pathlib import Path
from typing import Self

from modelshelf_sidecar.contract.names import version_number
from modelshelf_sidecar.contract.wire import Loaded
from modelshelf_sidecar.shared.descriptors import allow_more_descriptors

from .encoding import local_spelling


class _Hold:
    """The one descriptor by which this process holds a snapshot. It lives while a lease has it."""

    def __init__(self, path: str) -> None:
        allow_more_descriptors()
        self._descriptor = os.open(path, os.O_RDONLY)
        # It is closed and never unlocked, because LOCK_UN would end a forked child's hold too.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        # This waits for one rename at the most, which is all that the sidecar locks it for.
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        self.status = os.fstat(self._descriptor)

    def is_at(self, path: str) -> bool:
        return os.path.samestat(self.status, os.stat(path))


_holds: weakref.WeakValueDictionary[str, _Hold] = weakref.WeakValueDictionary()
_entered: set["Lease"] = set()  # keeps those in a `with` block from being garbage-collected


class Lease:
    """A model's files, which stay at `path` until the lease is closed or this process ends.

    As with an open file, a lease outside a `with` block also ends when it is garbage-collected.
    """

    def __init__(self, answer: Loaded, hold: _Hold | None) -> None:
        self.name: str = answer["name"]
        self.path: Path = Path(local_spelling(answer["path"]))
        self.version: int = answer["version"]
        self.revision: str = answer["revision"]
        self.bytes: int = answer["bytes"]
        self.local: bool = answer["local"]
        self.hit: bool = answer["hit"]
        self._hold, self._lock_file = hold, answer["lock"]
        self._sidecar_path = answer["path"]
        self._source = answer.get("source")
        # The inode tells a copy that was damaged or deleted from the one that replaced it.
        inode = hold.status.st_ino if hold else None
        self._copy_id = self.name, self.revision, answer["path"], inode

    @property
    def _beside(self) -> Path | None:
        """The folder with the files that all versions share, if the model has versions."""
        if self._source is None:
            return self.path.parent if version_number(self.path.name) == self.version else None
        source = Path(local_spelling(self._source))
        return source if source.is_dir() and source.resolve() != self.path else None

    def _answer(self) -> Loaded:
        """For a worker, which makes a lease of it that holds nothing."""
        answer: Loaded = {
            "name": self.name,
            "path": self._sidecar_path,
            "version": self.version,
            "revision": self.revision,
            "bytes": self.bytes,
            "local": self.local,
            "hit": self.hit,
            "lock": self._lock_file,
            "lease": None,
        }
        if self._source:
            answer["source"] = self._source
        return answer

    def close(self) -> None:
        self._hold = None
        _entered.discard(self)

    def __enter__(self) -> Self:
        _entered.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Lease on {self.name!r} version {self.version} at {self.path}>"


def take_lease(answer: Loaded) -> Lease | None:
    """None if the snapshot was evicted since the answer was given."""
    if answer["lock"] is None:
        return Lease(answer, None) if os.path.exists(local_spelling(answer["path"])) else None
    lock = local_spelling(answer["lock"])
    try:
        hold = _holds.get(lock)
        if hold is None or not hold.is_at(lock):
            hold = _Hold(lock)
            if not hold.is_at(lock):
                return None
            _holds[lock] = hold
    except FileNotFoundError:
        return None
    return Lease(answer, hold)


def cache_folder_of(path: Path) -> Path | None:
    """The sidecar's cache folder that the path lies in, if any."""
    for folder in (real := path.resolve(), *real.parents):
        if os.path.exists(folder / "modelshelf.json") and os.path.isdir(folder / "snapshots"):
            return folder
    return None

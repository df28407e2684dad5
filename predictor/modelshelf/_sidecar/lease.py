"""Holding a snapshot by flock, which ends with its holder and needs no sidecar to last."""

import copy
import fcntl
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from modelshelf_sidecar.contract.wire import Loaded
from modelshelf_sidecar.shared.descriptors import allow_more_descriptors

Copy = tuple[object, ...]
Key = tuple[str, int | None]  # a name, and a version or None for the latest


class _Hold:
    """The one descriptor by which this process holds a snapshot. It lives while a lease has it."""

    def __init__(self, path: str) -> None:
        allow_more_descriptors()
        self._descriptor = os.open(path, os.O_RDONLY)
        # Closed, never unlocked: LOCK_UN would end a forked child's hold too.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        # This waits for one rename at the most, which is all that the sidecar locks it for.
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        self.status = os.fstat(self._descriptor)

    def is_at(self, path: str) -> bool:
        return os.path.samestat(self.status, os.stat(path))


_holds: weakref.WeakValueDictionary[str, _Hold] = weakref.WeakValueDictionary()
_entered: set["Lease"] = set()


class Lease:
    """A model's files, which stay at `path` until the lease is closed or this process ends.

    As with an open file, a lease outside a `with` block also ends when it is garbage-collected.
    """

    def __init__(self, answer: Loaded, hold: _Hold | None) -> None:
        self.name: str = answer["name"]
        self.path: Path = Path(answer["path"])
        self.version: int = answer["version"]
        self.revision: str = answer["revision"]
        self.bytes: int = answer["bytes"]
        self.local: bool = answer["local"]
        self.hit: bool = answer["hit"]
        self._hold, self._lock = hold, answer["lock"]
        self._own_bytes = self.bytes
        self._parts: list[tuple[Key, Lease]] = []  # the other models that it is made of
        # One revision can have a damaged or deleted copy, and then another.
        inode = hold.status.st_ino if hold else None
        self._copy: Copy = (self.name, self.revision, answer["path"], inode)

    def close(self) -> None:
        self._hold = None
        _entered.discard(self)
        for _, part in self._parts:
            part.close()

    def _add_part(self, key: Key, part: "Lease") -> None:
        """With another revision of a part, the whole is another copy."""
        self._parts.append((key, part))
        self._copy = (*self._copy, part._copy)
        distinct = {other._copy: other._own_bytes for _, other in self._all_parts()}
        self.bytes = self._own_bytes + sum(distinct.values())

    @property
    def _identity(self) -> tuple[str, str]:
        return self.name, self.revision + "".join(part.revision for _, part in self._all_parts())

    def _all_parts(self) -> Iterator[tuple[Key, "Lease"]]:
        for key, part in self._parts:
            yield key, part
            yield from part._all_parts()

    def _share(self) -> "Lease":
        """One that is closed apart from this one, without its parts."""
        twin = copy.copy(self)
        twin._parts = []
        return twin

    def __enter__(self) -> Self:
        _entered.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Lease on {self.name!r} version {self.version} at {self.path}>"


def take_lease(answer: Loaded) -> Lease | None:
    """None if the snapshot was evicted since the answer was given."""
    if (lock := answer["lock"]) is None:
        return Lease(answer, None) if os.path.exists(answer["path"]) else None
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

"""How much memory a predictor may fill: what it was given, or its share of the container's."""

import fcntl
import os
import secrets
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.sizes import Size, format_size

from .._threads.fork import after_fork
from .._threads.locks import ForkSafeLock
from .container import Capacity

_PREFIX = "modelshelf-predictor-"


class Budget:
    """Predictors without a budget of their own divide half of the capacity equally.

    Each keeps a locked file in a common folder, so that they can be counted however they end.
    """

    def __init__(self, size: Size | None, capacity: Capacity) -> None:
        self._shared = size is None
        self.bytes = self._whole = size.bytes_of(capacity.bytes) if size else capacity.bytes // 2
        self._prefix = f"{_PREFIX}{capacity.scope}-"
        self._sharers, self._joining = 1, ForkSafeLock()
        self._leave: weakref.finalize[[int], Budget] | None = None
        self.claim()
        after_fork(self, Budget._leave_in_child)

    def __str__(self) -> str:
        share = f" (a share among {self._sharers} predictors)" if self._sharers > 1 else ""
        return f"the memory budget of {format_size(self.bytes)}{share}"

    def claim(self) -> None:
        """Counts this predictor among those that share, if it is not yet."""
        with self._joining:
            if self._shared and not self._leave:
                self._join()
        self.update()

    def update(self) -> None:
        if self._leave:
            with suppress(OSError):  # Then the last count stands.
                self._sharers = max(self._count(), 1)
                self.bytes = self._whole // self._sharers

    def _leave_in_child(self) -> None:
        """A child claims a share when it first loads: one that never does should take none."""
        self._drop_membership()  # This closes only the child's descriptor, not the parent's.

    def close(self) -> None:
        self._shared = False
        if self._drop_membership():
            with suppress(OSError):
                self._count()  # which clears its file away

    def _drop_membership(self) -> bool:
        leave, self._leave = self._leave, None
        if leave:
            leave()
        return leave is not None

    def _join(self) -> None:
        name = f"{self._prefix}{secrets.token_hex(8)}"
        try:
            # A container with a read-only root still has /dev/shm.
            self._folder = Path("/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir())
            descriptor = os.open(self._folder / f".{name}", os.O_RDONLY | os.O_CREAT, 0o444)
            self._leave = weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.rename(self._folder / f".{name}", self._folder / name)  # It shows only once locked.
        except OSError as error:
            raise BadRequest(
                f"cannot count the predictors that share this memory ({error}): give memory_budget="
            ) from None

    def _count(self) -> int:
        # All are looked at, since a pod's /dev/shm outlasts the containers that left files in it.
        alive = filter(_is_alive, self._folder.glob(f"{_PREFIX}*"))
        return sum(member.name.startswith(self._prefix) for member in alive)


def _is_alive(member: Path) -> bool:
    """Also clears away the file of one that has ended."""
    with suppress(FileNotFoundError, PermissionError), open(member, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        member.unlink()
    return False

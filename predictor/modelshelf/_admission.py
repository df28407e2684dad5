"""Loads one revision into memory: guesses its size, makes room, runs the loader, measures."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.errors import (
    CacheFull,
    InvalidModel,
    ModelShelfError,
    ModelTooLarge,
)
from modelshelf_sidecar.contract.sizes import format_size

from ._gauge import Gauge
from ._lease import Lease
from ._memory import Key, Memory, Resident
from ._recent import Recent

LOADS_AT_ONCE = 4


class Admission:
    def __init__(
        self,
        memory: Memory,
        gauge: Gauge,
        loader: Callable[[Path], Any],
        size_of: Callable[[Any], int] | None,
    ) -> None:
        self._memory, self._gauge, self._loader, self._size_of = memory, gauge, loader, size_of
        self._sizes: Recent[tuple[str, str], int] = Recent(10_000)  # by name and revision
        self._last = (1, 1)  # the files' bytes and the size of the last model that was measured
        self.after_fork()

    def after_fork(self) -> None:
        self._slots = threading.Semaphore(LOADS_AT_ONCE)

    def load(self, key: Key, lease: Lease, user: int, beside: Resident | None) -> Resident:
        """`beside` is the model that it replaces, which stays until this one is ready."""
        memory = self._memory
        with self._slots:
            expected = self._expected_size(lease, beside)
            with memory.room_for(describe(lease), expected) as admit:
                resident = self._measured(lease)
                if resident.size > memory.budget.bytes and not self._size_of:
                    # A library's first use takes memory of its own, so look again before refusing.
                    memory.discard(resident)
                    resident = self._measured(lease)
                if resident.size > memory.budget.bytes:
                    memory.discard(resident)
                    raise self._too_large(lease, resident.size)
                resident.users.append(user)
                admit(key, resident)
        return resident

    def _expected_size(self, lease: Lease, beside: Resident | None) -> int:
        """Raises if it is plain that no wait would make that much room."""
        budget = self._memory.budget
        budget.update()
        known = self._sizes.get((lease.name, lease.revision), 0)
        if (least := known if self._size_of else lease.bytes) > budget.bytes:
            raise self._too_large(lease, least)
        # Like the last one for its files, but never more than that one took, unless they are more.
        last_files, last_size = self._last
        guess = min(lease.bytes * last_size // last_files, max(last_size, lease.bytes))
        expected = min(known or guess, budget.bytes)
        if beside and beside.size + expected > budget.bytes:
            raise CacheFull(
                f"{describe(lease)} does not fit in memory beside version {beside.lease.version}, "
                "which goes on serving: raise memory_budget, or evict the model and load it again"
            )
        return expected

    def _measured(self, lease: Lease) -> Resident:
        with self._gauge.loading(lease.bytes) as growth, _explained(lease):
            resident = Resident(self._loader(lease.path), lease)
        resident.growth = growth.bytes
        if self._size_of:
            try:
                with _explained(lease, "size_of= failed: "):
                    resident.size = max(int(self._size_of(resident.model)), 0)
            except InvalidModel:
                self._memory.discard(resident)
                raise
        elif growth.alone:
            resident.size = max(lease.bytes, growth.bytes)
        else:  # A share of a common growth is too rough to refuse a model on.
            resident.size = min(max(lease.bytes, growth.bytes), self._memory.budget.bytes)
        self._sizes[lease.name, lease.revision] = resident.size
        if resident.size <= self._memory.budget.bytes:
            self._last = max(lease.bytes, 1), resident.size
        return resident

    def _too_large(self, lease: Lease, size: int) -> ModelTooLarge:
        return ModelTooLarge(
            f"{describe(lease)} takes {format_size(size)}, and this predictor's whole memory "
            f"budget is {format_size(self._memory.budget.bytes)}: raise memory_budget"
        )


def describe(lease: Lease) -> str:
    return f"{lease.name!r} version {lease.version}"


@contextmanager
def _explained(lease: Lease, step: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ModelShelfError) else f"{type(error).__name__}: {error}"
        traceback.clear_frames(error.__traceback__)  # They hold half a model, and its files.
        raise InvalidModel(f"cannot load {describe(lease)}: {step}{cause}") from error

"""Loads one revision into memory: guesses its size, makes room, runs the loader, measures."""

import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import (
    CacheFull,
    InvalidModel,
    ModelShelfError,
    ModelTooLarge,
    ServerUnavailable,
)
from modelshelf_sidecar.contract.sizes import format_size
from modelshelf_sidecar.shared.bounded import BoundedDict

from .._sidecar.lease import Key, Lease
from ..runtimes._base import Model
from .cache import Memory, Resident
from .meter import Gauge, Growth

LOADS_AT_ONCE = 4


class Recipe(NamedTuple):
    """How a predictor makes a model of a lease."""

    load: Callable[[Lease], Any]
    size_of: Callable[[Any], int] | None
    built_in: bool
    batching: tuple[int, float] | None
    max_models: int | None


class Admission:
    def __init__(self, memory: Memory, gauge: Gauge, recipe: Recipe) -> None:
        self._memory, self._gauge, self._recipe = memory, gauge, recipe
        self._size_of = recipe.size_of
        self._sizes: BoundedDict[tuple[str, str], int] = BoundedDict(10_000)  # by name and revision
        self._refused: BoundedDict[tuple[str, str], int] = BoundedDict(10_000)
        self._last = (1, 1)  # the files' bytes and the size of the last model that was measured
        self.after_fork()

    def after_fork(self) -> None:
        self._slots = threading.Semaphore(
            sys.maxsize if self._gauge.is_blind else LOADS_AT_ONCE  # A server has its own limit.
        )
        # Until they are reported: how long each load waited for its turn and room, and then took.
        self.timings: deque[tuple[float, float]] = deque(maxlen=10_000)
        self._loaders: set[int] = set()  # the threads that have a slot

    def load(self, key: Key, lease: Lease, user: int, beside: Resident | None) -> Resident:
        """`beside` is the model that it replaces, which stays until this one is ready."""
        asked = time.monotonic()
        while True:
            with self._slots:
                expected = self._expected_size(lease, beside)
                if self._memory.reserve(expected):
                    with self._memory.filling(expected) as admit:
                        began = time.monotonic()
                        resident = self._fitting(lease)
                        self.timings.append((began - asked, time.monotonic() - began))
                        resident.users.append(user)
                        admit(key, resident)
                    return resident
            self._memory.wait_for_room(describe(lease), expected)  # Not in a slot: others may fit.

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """A loader that waits for another model lends its slot, or they could wait for ever."""
        if in_loader := threading.get_ident() in self._loaders:
            self._slots.release()
        try:
            yield
        finally:
            if in_loader:
                self._slots.acquire()

    def _fitting(self, lease: Lease) -> Resident:
        memory = self._memory
        resident, growth = self._measured(lease)
        # A library's first use takes memory of its own, so look again where that decides anything.
        hidden = self._recipe.built_in and growth.with_imports > lease.bytes
        if not self._size_of and (hidden or resident.size > memory.budget.bytes):
            memory.discard(resident)
            resident, _ = self._measured(lease)
        if resident.size > memory.budget.bytes:
            memory.discard(resident)
            self._refused[lease.name, lease.revision] = resident.size
            raise self._too_large(lease, resident.size)
        return resident

    def _expected_size(self, lease: Lease, beside: Resident | None) -> int:
        """Raises if it is plain that no wait would make that much room."""
        budget = self._memory.budget
        budget.claim()
        known = self._sizes.get(identity := (lease.name, lease.revision), 0)
        least = self._refused.get(identity, 0 if self._size_of else lease.bytes)
        if least > budget.bytes:
            raise self._too_large(lease, least)
        # Like the last one for its files, but never more than that one took, unless they are more.
        # An earlier revision of the same model tells more than the last one does.
        last_files, last_size = (max(beside.lease.bytes, 1), beside.size) if beside else self._last
        guess = min(lease.bytes * last_size // last_files, max(last_size, lease.bytes))
        expected = min(max(known or guess, self._least_size()), budget.bytes)
        if beside and beside.size + expected > budget.bytes:
            raise CacheFull(
                f"{describe(lease)} does not fit in memory beside version {beside.lease.version}, "
                "which goes on serving: raise memory_budget, or evict the model and load it again"
            )
        return expected

    def _measured(self, lease: Lease) -> tuple[Resident, Growth]:
        self._loaders.add(threading.get_ident())
        try:
            with self._gauge.loading(lease.bytes) as growth, _explained(lease):
                resident = Resident(self._recipe.load(lease), lease)
        finally:
            self._loaders.discard(threading.get_ident())
        own = resident.model._batching if isinstance(resident.model, Model) else None
        resident.growth, resident.batching = growth.bytes, own or self._recipe.batching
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
        resident.size = max(resident.size, self._least_size())
        return resident, growth

    def _least_size(self) -> int:
        """What makes no more than `max_models` fit."""
        most = self._recipe.max_models
        return self._memory.budget.bytes // most if most else 0

    def _too_large(self, lease: Lease, size: int) -> ModelTooLarge:
        return ModelTooLarge(
            f"{describe(lease)} takes {format_size(size)}, "
            f"which is more than {self._memory.budget}: raise memory_budget"
        )


def describe(lease: Lease) -> str:
    return f"{lease.name!r} version {lease.version}"


@contextmanager
def _explained(lease: Lease, step: str = "") -> Iterator[None]:
    try:
        yield
    except ServerUnavailable:  # It is no flaw of the model's, so no lower version is to serve.
        raise
    except Exception as error:
        cause = error if isinstance(error, ModelShelfError) else f"{type(error).__name__}: {error}"
        traceback.clear_frames(error.__traceback__)  # They hold half a model, and its files.
        raise InvalidModel(f"cannot load {describe(lease)}: {step}{cause}") from error

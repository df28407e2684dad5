"""Measures the memory that loads take, and sees that unloads give it back to the system."""

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import BadRequest

from .._threads.fork import after_fork
from .container import Capacity, container_capacity

_NOISE_BYTES = 128 << 10
# A load that imports more modules than this has grown by a library, which is no part of its model.
_FEW_MODULES = 20
_MAX_TOLERANCE_FACTOR = 8


class ProcessMemory(NamedTuple):
    resident: int
    private: int  # the same without mapped files


@dataclass(eq=False)
class Growth:
    """By how much the process has grown during one load."""

    weight: int  # its share of what loads that overlap take together
    bytes: int = 0
    with_imports: int = 0  # set in place of `bytes` if the load also imported a library
    alone: bool = True  # No other load ran beside it.
    pauses: int = 0  # how many other models its loader is waiting for


class MemoryMeter:
    """A process has one figure for all its loads. Loads that overlap divide it by their files."""

    is_remote = False  # The models are in another process, which can be slow to unload them.
    is_measured = True

    def __init__(self) -> None:
        self._reset()
        after_fork(self, MemoryMeter._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._running: list[Growth] = []
        self._last: int = 0
        self._unreturned: int = 0
        self._tolerance_factor: int = 1

    def capacity(self) -> Capacity:
        return container_capacity()

    @contextmanager
    def loading(self, file_bytes: int) -> Iterator[Growth]:
        growth, modules = Growth(max(file_bytes, 1)), len(sys.modules)
        with self._lock:
            self._divide_growth()
            self._running.append(growth)
            for running in self._running:
                running.alone &= len(self._running) == 1
        try:
            yield growth
        finally:
            self.trim()  # What the load needed only on the way is not the model's.
            with self._lock:
                self._divide_growth()
                self._running.remove(growth)
            if len(sys.modules) > modules + _FEW_MODULES:
                growth.bytes, growth.with_imports = 0, growth.bytes
            if growth.bytes < _NOISE_BYTES:
                growth.bytes = 0

    @contextmanager
    def paused(self, growth: Growth) -> Iterator[None]:
        """While a loader waits for another model, what the process gains is not its own."""
        with self._lock:
            self._divide_growth()
            growth.pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._divide_growth()
                growth.pauses -= 1

    @contextmanager
    def unloading(self, size: int, growth: int, tolerance: int) -> Iterator[None]:
        """Collects garbage once more than `tolerance` has failed to come back.

        A collection stops every thread, for a tenth of a second with torch, so it is not routine.
        A load that runs during an unload hides what comes back, which makes a collection seem due.
        So each collection that frees nothing doubles the tolerance.
        """
        before = self._in_use()
        yield
        self.trim()
        with self._lock:
            self._last -= growth  # so that the loads that are running do not seem to shrink
            self._unreturned += max(size - (before - self._in_use()), 0)
            if overdue := self._unreturned >= tolerance * self._tolerance_factor:
                self._unreturned = 0
        if overdue:
            before = self._in_use()
            gc.collect()
            self.trim()
            if tolerance:
                is_futile = before - self._in_use() < tolerance // 4
                self._tolerance_factor = (
                    min(2 * self._tolerance_factor, _MAX_TOLERANCE_FACTOR) if is_futile else 1
                )

    def _divide_growth(self) -> None:
        now, active = self.private_bytes(), [g for g in self._running if not g.pauses]
        weights = sum(growth.weight for growth in active)
        for growth in active:
            growth.bytes += (now - self._last) * growth.weight // weights
        self._last = now

    def _in_use(self) -> int:
        return _host_memory().resident

    def private_bytes(self) -> int:
        """What is in use without mapped files, whose pages come in as other models run."""
        return _host_memory().private

    def trim(self) -> None:
        # glibc keeps freed memory for itself unless it is told otherwise.
        if malloc_trim := getattr(_libc(), "malloc_trim", None):
            malloc_trim(0)


class _CudaMeter(MemoryMeter):
    """Counts what torch has allocated on the device, in place of the host's memory."""

    def __init__(self, device: str) -> None:
        try:
            import torch
        except ModuleNotFoundError:
            raise BadRequest(
                f"device={device!r} needs torch to measure it: pip install 'modelshelf[torch]'"
            ) from None
        self._cuda, self._index = torch.cuda, int(device.partition(":")[2] or 0)
        if self._index >= (count := torch.cuda.device_count()):
            raise BadRequest(f"device={device!r}, but torch finds {count} GPUs: use device='cpu'")
        super().__init__()

    def capacity(self) -> Capacity:
        properties = self._cuda.get_device_properties(self._index)
        return Capacity(properties.total_memory, f"gpu{properties.uuid}")

    def _in_use(self) -> int:
        return int(self._cuda.memory_allocated(self._index))

    private_bytes = _in_use

    def trim(self) -> None:
        self._cuda.empty_cache()
        super().trim()


class RemoteMeter(MemoryMeter):
    """For models in another process, whose memory cannot be measured from here."""

    is_remote, is_measured = True, False

    def private_bytes(self) -> int:
        return 0

    @contextmanager
    def loading(self, file_bytes: int) -> Iterator[Growth]:
        yield Growth(1)

    @contextmanager
    def unloading(self, size: int, growth: int, tolerance: int) -> Iterator[None]:
        yield


@cache
def meter_for(device: str, is_remote: bool = False) -> MemoryMeter:
    if is_remote:
        return RemoteMeter()
    return _CudaMeter(device) if device.startswith("cuda") else MemoryMeter()


def _host_memory() -> ProcessMemory:
    return memory_of(_process(os.getpid()))


def memory_of(process: Any) -> ProcessMemory:
    memory = process.memory_info()
    return ProcessMemory(memory.rss, memory.rss - getattr(memory, "shared", 0))


@cache
def _process(pid: int) -> Any:
    import psutil  # Imported late: a program that only uses the clients never needs it.

    return psutil.Process(pid)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)

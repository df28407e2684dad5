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

from modelshelf_sidecar.contract.errors import BadRequest

from .budget import Capacity, container_capacity

_NOISE_BYTES = 128 << 10
# A load that imports more modules than this has grown by a library, which is no part of its model.
_FEW_MODULES = 20
_MOST_PATIENCE = 8


@dataclass(eq=False)
class Growth:
    weight: int
    bytes: int = 0
    with_imports: int = 0  # the growth, where libraries came in too and so hide the model's
    alone: bool = True  # No other load ran beside it.


class Gauge:
    """The process has one figure for all its loads. Those that overlap divide it by their files."""

    is_blind = False

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._running: list[Growth] = []
        self._last: int = 0
        self._unreturned: int = 0
        self._patience: int = 1

    def capacity(self) -> Capacity:
        return container_capacity()

    @contextmanager
    def loading(self, file_bytes: int) -> Iterator[Growth]:
        growth, modules = Growth(max(file_bytes, 1)), len(sys.modules)
        with self._lock:
            self._attribute()
            self._running.append(growth)
            for running in self._running:
                running.alone &= len(self._running) == 1
        try:
            yield growth
        finally:
            self._trim()  # What the load needed only on the way is not the model's.
            with self._lock:
                self._attribute()
                self._running.remove(growth)
            if len(sys.modules) > modules + _FEW_MODULES:
                growth.bytes, growth.with_imports = 0, growth.bytes
            if growth.bytes < _NOISE_BYTES:
                growth.bytes = 0

    @contextmanager
    def unloading(self, size: int, growth: int, tolerance: int) -> Iterator[None]:
        """Collects garbage once more than `tolerance` has failed to come back.

        A collection stops every thread, for a tenth of a second with torch, so it is not routine.
        Loads beside an unload hide what it gives back, so each futile one doubles the tolerance.
        """
        before = self._in_use()
        yield
        self._trim()
        with self._lock:
            self._last -= growth  # so that the loads that are running do not seem to shrink
            self._unreturned += max(size - (before - self._in_use()), 0)
            if overdue := self._unreturned >= tolerance * self._patience:
                self._unreturned = 0
        if overdue:
            before = self._in_use()
            gc.collect()
            self._trim()
            if tolerance:
                is_futile = before - self._in_use() < tolerance // 4
                self._patience = min(2 * self._patience, _MOST_PATIENCE) if is_futile else 1

    def _attribute(self) -> None:
        now, weights = self._private(), sum(growth.weight for growth in self._running)
        for growth in self._running:
            growth.bytes += (now - self._last) * growth.weight // weights
        self._last = now

    def _in_use(self) -> int:
        return _host_memory()[0]

    def _private(self) -> int:
        """Without mapped files, whose pages come in as other models run."""
        return _host_memory()[1]

    def _trim(self) -> None:
        # glibc keeps freed memory for itself unless it is told otherwise.
        if trim := getattr(_libc(), "malloc_trim", None):
            trim(0)


class _CudaGauge(Gauge):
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

    _private = _in_use

    def _trim(self) -> None:
        self._cuda.empty_cache()
        super()._trim()


class _BlindGauge(Gauge):
    """For models in another process."""

    is_blind = True

    @contextmanager
    def loading(self, file_bytes: int) -> Iterator[Growth]:
        yield Growth(1)

    @contextmanager
    def unloading(self, size: int, growth: int, tolerance: int) -> Iterator[None]:
        yield


@cache
def gauge_for(device: str, is_elsewhere: bool = False) -> Gauge:
    if is_elsewhere:
        return _BlindGauge()
    return _CudaGauge(device) if device.startswith("cuda") else Gauge()


def _host_memory() -> tuple[int, int]:
    import psutil  # Imported late: a program that only uses the clients never needs it.

    memory = psutil.Process().memory_info()
    return memory.rss, memory.rss - getattr(memory, "shared", 0)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)

"""What a worker is doing, in memory that it shares with its predictor.

So the predictor can tell which tasks were running even after a crash, or while the GIL is held.
"""

import mmap
import os
import tempfile
import time
from typing import BinaryIO

MAX_RUNNING = 4096

_PID, _BEATS, _BASELINE, _CPU_TIME, _SLOTS_USED, _FIRST_SLOT = range(6)
_BYTES = 8 * (_FIRST_SLOT + MAX_RUNNING)


def unnamed_file() -> BinaryIO:
    """On Linux it needs no folder that can be written to."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("modelshelf"), "w+b")
    return tempfile.TemporaryFile()


class Activity:
    """The worker writes it, and the predictor reads it."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _BYTES)
        self._numbers = memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")
        self._free: list[int] = []

    @property
    def pid(self) -> int:
        """0 until the worker has been forked."""
        return self._numbers[_PID]

    @property
    def beats(self) -> int:
        """It rises several times a second, for as long as the worker can run Python."""
        return self._numbers[_BEATS]

    @property
    def baseline(self) -> int:
        """The bytes of the worker's memory that belong to Python and to libraries."""
        return self._numbers[_BASELINE]

    @property
    def cpu_seconds(self) -> float:
        """As of the last beat."""
        return self._numbers[_CPU_TIME] / 1e9

    def running(self) -> set[int]:
        slots = self._numbers[_FIRST_SLOT : _FIRST_SLOT + self._numbers[_SLOTS_USED]]
        return set(filter(None, slots.tolist()))

    def claim(self) -> None:
        self._numbers[_PID] = os.getpid()
        self._free = list(reversed(range(MAX_RUNNING)))

    def beat(self) -> None:
        self._numbers[_BEATS] += 1
        self._numbers[_CPU_TIME] = time.process_time_ns()

    def add_to_baseline(self, size: int) -> None:
        self._numbers[_BASELINE] += size

    def begin(self, task: int) -> int:
        """Returns the slot to give to `end`."""
        slot = self._free.pop()
        self._numbers[_FIRST_SLOT + slot] = task
        if slot >= self._numbers[_SLOTS_USED]:
            self._numbers[_SLOTS_USED] = slot + 1
        return slot

    def end(self, slot: int) -> None:
        self._numbers[_FIRST_SLOT + slot] = 0
        self._free.append(slot)

"""Decides when a loader may start: it needs a turn among the loaders, and room in memory.

A revision that has never been loaded may take any amount of memory, whatever its files suggest. To
pass the budget by one model at most, such a *first load* starts beside others only if there is room
for those to turn out large. A loader that seems stuck holds the others back for a limited time.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from modelshelf_sidecar.contract.errors import CacheFull

from .._threads.fork import after_fork
from .cache import MemoryCache, Reservation
from .config import Config
from .meter import MemoryMeter

LOADS_AT_ONCE = 4
_ASSUMED_BYTES = 1 << 30  # what a first load is taken to need, for as long as it keeps growing
_GROWTH_STEP = 8 << 20  # A smaller change in the process's memory is noise.


class Estimate(NamedTuple):
    bytes: int
    is_guess: bool  # The revision has never been measured, so this is a first load.
    scratch: int  # what its loader may need for a moment; it is worth evictions, but no wait


class Stage(Enum):
    WAITING = auto()
    RUNNING = auto()
    PAUSED = auto()  # Its loader is waiting for another model.


@dataclass(eq=False)
class Turn:
    """One load's place in the schedule. Only the scheduler changes it."""

    estimate: Estimate
    reservation: Reservation
    stage: Stage = Stage.WAITING
    pauses: int = 0  # how many models its loader is waiting for
    room_deadline: float | None = None
    started_at: float = 0
    grew_at: float = 0
    grown: int = 0  # by how many bytes the process has grown during it
    is_hung: bool = False  # It was seen overdue and stalled, so later growth is not its own.


class LoadScheduler:
    def __init__(self, cache: MemoryCache, meter: MemoryMeter, config: Config) -> None:
        self._cache, self._meter = cache, meter
        self._timing, self._clock = config.timing, config.timing.clock
        self._has_size_of = config.size_of is not None
        self._reset()
        after_fork(self, LoadScheduler._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._turns: list[Turn] = []  # in the order in which they were asked for
        self._memory_seen = 0
        self._looked_at = 0.0

    @contextmanager
    def turn(self, what: str, estimate: Estimate, is_nested: Callable[[], bool]) -> Iterator[Turn]:
        """Waits until the load may run. Reserved room that it does not fill is given back.

        `is_nested` tells whether another model's loader is waiting for this load.
        """
        turn, has_run = Turn(estimate, Reservation()), False
        with self._changed:
            self._turns.append(turn)
        try:
            while not self._start_if_there_is_room(turn, is_nested):
                self._wait_for_room(turn, what, is_nested)
            has_run = True
            yield turn
        finally:
            self._end(turn, has_run)

    @contextmanager
    def paused(self, turn: Turn, may_block: bool) -> Iterator[None]:
        """Lets other loaders run while this one waits for a model, which they may be loading.

        Afterwards it waits for its turn again, unless that would block an event loop.
        """
        with self._changed:
            turn.pauses += 1
            self._move(turn, Stage.PAUSED)
        try:
            yield
        finally:
            with self._changed:
                while may_block and turn.pauses == 1 and not self._may_run(turn):
                    self._changed.wait(self._timing.recheck)
                turn.pauses -= 1
                if not turn.pauses:
                    self._move(turn, Stage.RUNNING)

    def _start_if_there_is_room(self, turn: Turn, is_nested: Callable[[], bool]) -> bool:
        with self._changed:
            while not self._may_run(turn):
                self._changed.wait(self._timing.recheck)
            self._move(turn, Stage.RUNNING)
        # Outside our lock, as it runs unloaders.
        if self._cache.reserve(turn.reservation, turn.estimate.bytes, self._overdraft(is_nested)):
            if turn.estimate.scratch:
                self._cache.resize(turn.reservation, turn.estimate.bytes + turn.estimate.scratch)
                self._cache.trim()
            return True
        with self._changed:
            self._move(turn, Stage.WAITING)  # A smaller model may fit meanwhile.
        return False

    def _wait_for_room(self, turn: Turn, what: str, is_nested: Callable[[], bool]) -> None:
        size, recheck = turn.estimate.bytes, self._timing.recheck
        while True:
            with self._changed:
                if turn.room_deadline is None:
                    turn.room_deadline = self._clock() + self._timing.room
                elif self._clock() >= turn.room_deadline:
                    raise CacheFull(
                        f"there is no room for {what} in {self._cache.budget}, as the models that "
                        "fill it are in use or still loading: try again, or raise memory_budget"
                    )
            if self._cache.wait_for_room(size, self._overdraft(is_nested), recheck):
                return

    def _end(self, turn: Turn, has_run: bool) -> None:
        with self._changed:
            if turn not in self._turns:  # The loader has forked, and this is the child.
                return
            if len(self._running()) > 1:  # Its growth must not be put down to another load.
                self._note_growth()
            place = self._turns.index(turn)
            del self._turns[place]
            # The queue has moved, so those behind are not stuck. Loads that came later than a
            # waiting one never extend its wait, which therefore ends.
            for later in self._turns[place:] if has_run else ():
                later.room_deadline = None
            self._cache.resize(turn.reservation, 0)
            self._wake_waiters()

    def _overdraft(self, is_nested: Callable[[], bool]) -> int:
        """Paused loaders could reserve the whole budget, and leave none for the model they need.

        So that model has to fit beside only one of them.
        """
        with self._changed:
            paused = [t.reservation.bytes for t in self._turns if t.stage is Stage.PAUSED]
        return sum(paused) - max(paused) if paused and is_nested() else 0

    # The caller of each of the following holds the lock.

    def _may_run(self, turn: Turn) -> bool:
        if not self._meter.is_measured:  # A model server has its own limit, and its own memory.
            return True
        if not (running := self._running()):
            return True
        if self._clock() - self._looked_at >= self._timing.recheck:
            self._note_growth()
        if sum(not self._is_overdue(other) for other in running) >= LOADS_AT_ONCE:
            return False
        # This load may be the one model that passes the budget, so its own room can cover theirs.
        spare = max(self._cache.free, turn.estimate.bytes)
        return not turn.estimate.is_guess or sum(map(self._may_yet_take, running)) <= spare

    def _may_yet_take(self, turn: Turn) -> int:
        """How much a running load may need beyond the room that it has reserved."""
        worst = 0
        if turn.estimate.is_guess and not self._is_stalled(turn):
            worst = max(self._cache.largest, turn.grown + _ASSUMED_BYTES)
        elif turn.estimate.is_guess and not self._is_overdue(turn):
            worst = max(self._cache.largest, turn.grown)
        return max(worst - max(turn.estimate.bytes, turn.reservation.bytes), 0)

    def _note_growth(self) -> None:
        """Puts the process's growth down to the load that started last."""
        self._looked_at, in_use = self._clock(), self._meter.private_bytes()
        running = [turn for turn in self._running() if not turn.is_hung]
        if not running:
            self._memory_seen = in_use
        elif abs(change := in_use - self._memory_seen) >= _GROWTH_STEP:
            self._memory_seen = in_use
            newest = max(running, key=lambda turn: turn.started_at)
            newest.grown = max(newest.grown + change, 0)
            if change > 0:
                newest.grew_at = self._clock()
        for turn in filter(self._is_overdue, running):
            turn.is_hung = self._is_stalled(turn)
            # It no longer holds others back, so the budget must allow for what it has taken.
            if turn.grown > turn.reservation.bytes and not self._has_size_of:
                self._cache.resize(turn.reservation, turn.grown)

    def _wake_waiters(self) -> None:
        """No more than could start. The others look again by themselves, a moment later."""
        self._changed.notify(LOADS_AT_ONCE)

    def _move(self, turn: Turn, stage: Stage) -> None:
        self._note_growth()
        turn.stage, turn.is_hung = stage, False
        turn.started_at = turn.grew_at = self._clock()
        if stage is not Stage.RUNNING:
            self._wake_waiters()

    def _running(self) -> list[Turn]:
        return [turn for turn in self._turns if turn.stage is Stage.RUNNING]

    def _is_stalled(self, turn: Turn) -> bool:
        return self._clock() - turn.grew_at >= self._timing.stalled

    def _is_overdue(self, turn: Turn) -> bool:
        return self._clock() - turn.started_at >= self._timing.overdue

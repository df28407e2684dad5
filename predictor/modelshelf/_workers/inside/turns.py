"""Decides when each of a worker's calls begins.

Calls that compute run one after another, since threads that fight over the GIL lose two thirds of
their speed. Calls that wait run side by side, and no model waits long for another's call.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..._threads.pool import NO_LIMIT, ThreadPool
from ..activity import MAX_RUNNING

_TURN_SECONDS = 0.01  # A call that has run this long no longer holds other models back.
# Shares of a core. Below the first, the calls count as waiting, until the worker passes the second.
_IDLE, _BUSY = 0.2, 0.4
_LOOK_SECONDS = 0.02
_COMPUTING = 0.02  # A call that has lately had less of a core than this is waiting.
_MAX_CALLS = MAX_RUNNING - 512  # The rest is for loads.
_MAX_SHARED = MAX_RUNNING // 4  # Beyond this, each model gets one call at a time.

Work = Callable[[], None]


@dataclass(eq=False, slots=True)
class _Running:
    copy: int
    work: Work | None
    began: float
    thread: int | None = None
    used: float = 0  # the thread's processor time at the last look
    looked_at: float = 0
    was_computing: bool = True

    def computes(self, now: float) -> bool:
        if self.thread and now - self.looked_at >= _TURN_SECONDS / 2:
            before, self.used = self.used, _processor_time(self.thread)
            self.was_computing = self.used - before > _COMPUTING * (now - self.looked_at)
            self.looked_at = now
        return self.was_computing


def _processor_time(thread: int) -> float:
    """Where the system does not tell, every long call counts as waiting."""
    can_tell = hasattr(time, "pthread_getcpuclockid")
    return time.clock_gettime(time.pthread_getcpuclockid(thread)) if can_tell else 0


class Turns:
    def __init__(self) -> None:
        self._lock, self._threads = threading.Lock(), ThreadPool("call", NO_LIMIT)
        self._waiting: dict[int, deque[Work]] = {}  # by copy, in the order of their turns
        self._running: dict[int, list[_Running]] = {}
        self._count = 0
        self._newest: _Running | None = None  # if it is still running
        self._is_clear = threading.Event()  # A call that arrives now may be the next to begin.
        self._all_wait = self._had_waiting = False
        self._looked_at, self._used = time.monotonic(), time.process_time()

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, copy: int, work: Work, is_batched: bool) -> None:
        """A call that joins a batch begins at once, since it only waits for that."""
        with self._lock:
            if is_batched and self._count < _MAX_SHARED:
                self._threads.start(partial(self._run, self._begin(copy, work)))
            else:
                self._waiting.setdefault(copy, deque()).append(work)

    def look(self) -> None:
        """Begins the calls whose turn has come."""
        with self._lock:
            if (now := time.monotonic()) - self._looked_at >= _LOOK_SECONDS:
                self._note_load(now)
            while self._waiting and (running := self._next()):
                self._threads.start(partial(self._run, running))

    def wait_while_backed_up(self) -> None:
        """A thread that wakes for each new call would take the GIL from those that are ahead."""
        with self._lock:
            if not (self._waiting and self._has_turn(time.monotonic())):
                return
            self._is_clear.clear()
        self._is_clear.wait(_TURN_SECONDS)

    def _run(self, running: _Running | None) -> None:
        """The thread goes on with the next call, which spares waking another."""
        while running and running.work:
            running.used, running.looked_at = time.thread_time(), time.monotonic()
            running.thread = threading.get_ident()
            running.work()
            with self._lock:
                self._end(running)
                running = self._next()
                if not (running and self._waiting) and not self._is_clear.is_set():
                    self._is_clear.set()

    # The caller of each of the following holds the lock.

    def _next(self) -> _Running | None:
        now = time.monotonic()
        if self._has_turn(now) or self._count >= _MAX_CALLS:
            return None
        if (copy := next((c for c in self._waiting if self._may_begin(c, now)), None)) is None:
            return None
        queue = self._waiting.pop(copy)
        self._newest = self._begin(copy, queue.popleft())
        if queue:
            self._waiting[copy] = queue
        return self._newest

    def _has_turn(self, now: float) -> bool:
        """Whether the newest call keeps all others from beginning."""
        return bool(
            self._newest and now - self._newest.began < _TURN_SECONDS and not self._all_wait
        )

    def _may_begin(self, copy: int, now: float) -> bool:
        if not (own := self._running.get(copy)):
            return True
        if self._count >= _MAX_SHARED:
            return False
        return self._all_wait or not any(running.computes(now) for running in own)

    def _begin(self, copy: int, work: Work) -> _Running:
        self._running.setdefault(copy, []).append(running := _Running(copy, work, time.monotonic()))
        self._count += 1
        return running

    def _end(self, running: _Running) -> None:
        running.work = None  # It holds the request's bytes.
        self._running[running.copy].remove(running)
        if not self._running[running.copy]:
            del self._running[running.copy]
        self._count -= 1
        if running is self._newest:
            self._newest = None

    def _note_load(self, now: float) -> None:
        used = time.process_time()
        share = (used - self._used) / (now - self._looked_at)
        if share > _BUSY or not self._count:
            self._all_wait = False
        elif share < _IDLE and self._had_waiting and self._waiting:
            self._all_wait = True
        self._looked_at, self._used, self._had_waiting = now, used, bool(self._waiting)

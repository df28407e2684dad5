"""Gathers the calls on each model into batches, and gives every caller its own outcome."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import InvalidModel, ModelNotReady

from .._threads.future import Outcome
from .._threads.pool import Workers
from .cache import Resident

MAX_QUEUED = 2048  # for each model, or two batches if that is more
_MODELS_AT_ONCE = 256


class _Item(NamedTuple):
    input: Any
    outcome: Outcome[Any]
    due: float


@dataclass
class _Queue:
    items: deque[_Item]
    filled: threading.Condition


class Batcher:
    """A model has a queue and a thread only while calls wait for it. Its callers keep it loaded."""

    def __init__(self, run: Callable[[Any, list[Any]], Any]) -> None:
        self._run = run
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Resident, _Queue] = {}
        self._workers = Workers("batch", _MODELS_AT_ONCE)

    def submit(self, resident: Resident, input: Any, timeout: float | None) -> Outcome[Any]:
        assert resident.batching
        size, usual_delay = resident.batching
        max_queued = max(MAX_QUEUED, 2 * size)
        # A caller in a hurry must not time out on waiting for company.
        delay = usual_delay if timeout is None else min(usual_delay, timeout / 2)
        item = _Item(input, Outcome(), time.monotonic() + delay)
        with self._lock:
            if (queue := self._queues.get(resident)) is None:
                queue = _Queue(deque(), threading.Condition(self._lock))
                self._workers.submit(partial(self._drain, resident, queue, size))
                self._queues[resident] = queue
            if len(queue.items) >= max_queued:
                queue.items = deque(i for i in queue.items if not i.outcome.cancelled)
            if len(queue.items) >= max_queued:
                raise ModelNotReady(
                    f"{max_queued} calls are waiting for {resident.lease.name!r} already: "
                    "try again later, or send fewer at once"
                )
            queue.items.append(item)
            if len(queue.items) == size or delay < usual_delay:
                queue.filled.notify()
        return item.outcome

    def _drain(self, resident: Resident, queue: _Queue, size: int) -> None:
        while True:
            with self._lock:
                if not queue.items:
                    del self._queues[resident]
                    return
                while len(queue.items) < size:
                    if (left := min(item.due for item in queue.items) - time.monotonic()) <= 0:
                        break
                    queue.filled.wait(left)
                batch = [queue.items.popleft() for _ in range(min(len(queue.items), size))]
            self._answer(resident, [i for i in batch if i.outcome.begin()])

    def _answer(self, resident: Resident, batch: list[_Item]) -> None:
        if not batch:
            return
        try:
            outputs = self._run(resident.model, [item.input for item in batch])
            outputs = _one_each(outputs, len(batch), resident.lease.name)
        except BaseException as error:
            if len(batch) == 1:
                batch[0].outcome.fail(error)
                return
        else:
            for item, output in zip(batch, outputs, strict=True):
                item.outcome.succeed(output)
            return
        # Out here, so that no caller's error has another's as its context.
        self._answer(resident, batch[: len(batch) // 2])
        self._answer(resident, batch[len(batch) // 2 :])


def _one_each(outputs: Any, count: int, name: str) -> list[Any]:
    if isinstance(outputs, Iterable) and not isinstance(outputs, str | bytes | Mapping):
        answers = list(outputs)
        if len(answers) == count:
            return answers
        given = f"{len(answers)} answers"
    else:
        given = f"a {type(outputs).__name__}"
    raise InvalidModel(
        f"{name!r} gave {given} for a batch of {count}: with batching, what loader= returns "
        "is called with a list, and must return a list of the same length"
    )

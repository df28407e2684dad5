"""Gathers the calls on each model into batches, and gives every caller its own answer."""

import json
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import ModelNotReady

from .._protocols.signature import Call
from .._threads.fork import after_fork
from .._threads.future import Future
from .._threads.pool import ThreadPool
from ..runtimes._base import run_batch
from .loaded import LoadedModel

MAX_QUEUED = 2048  # for each model, or two batches if that is more
_MODELS_AT_ONCE = 256


@dataclass(slots=True)
class JobStats:
    """What the metrics want to know of a job."""

    began: float  # when it left the queue: its own start, or that of its last batch
    batch_sizes: list[int]  # Only the first job in a batch notes its size, so each counts once.


class _Item(NamedTuple):
    loaded: LoadedModel
    input: Any
    call: Call
    future: Future[Any]
    due: float
    stats: JobStats | None


@dataclass
class _Queue:
    items: deque[_Item]
    filled: threading.Condition


class Batcher:
    """A model, or a group of adapters, has a queue and a thread only while calls wait for it."""

    def __init__(self) -> None:
        self._threads = ThreadPool("batch", _MODELS_AT_ONCE)
        self._reset()
        after_fork(self, Batcher._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[object, _Queue] = {}

    def submit(
        self,
        loaded: LoadedModel,
        input: Any,
        call: Call,
        timeout: float | None,
        stats: JobStats | None = None,
    ) -> Future[Any]:
        assert loaded.description.batching
        size, usual_delay = loaded.description.batching
        max_queued = max(MAX_QUEUED, 2 * size)
        # A short timeout must not pass while the call waits for its batch to fill.
        delay = usual_delay if timeout is None else min(usual_delay, timeout / 2)
        item = _Item(loaded, input, call, Future(), time.monotonic() + delay, stats)
        group = id(loaded.runner._batch_group), size
        with self._lock:
            if (queue := self._queues.get(group)) is None:
                queue = _Queue(deque(), threading.Condition(self._lock))
                self._threads.start(partial(self._drain, group, queue, size))
                self._queues[group] = queue
            if len(queue.items) >= max_queued:
                queue.items = deque(i for i in queue.items if not i.future.cancelled)
            if len(queue.items) >= max_queued:
                raise ModelNotReady(
                    f"{max_queued} calls are waiting for {loaded.files.name!r} already: "
                    "try again later, or send fewer at once"
                )
            queue.items.append(item)
            if len(queue.items) == size or delay < usual_delay:
                queue.filled.notify()
        return item.future

    def _drain(self, group: object, queue: _Queue, size: int) -> None:
        while True:
            with self._lock:
                if not queue.items:
                    del self._queues[group]
                    return
                while len(queue.items) < size:
                    if (left := min(item.due for item in queue.items) - time.monotonic()) <= 0:
                        break
                    queue.filled.wait(left)
                batch = [queue.items.popleft() for _ in range(min(len(queue.items), size))]
            alike: defaultdict[object, list[_Item]] = defaultdict(list)
            for item in batch:
                if item.future.begin():
                    alike[_key_of(item.call)].append(item)
            for items in alike.values():
                _note_start(items)
                self._answer(items)

    def _answer(self, batch: list[_Item]) -> None:
        try:
            models, inputs = [i.loaded.runner for i in batch], [i.input for i in batch]
            outputs = run_batch(models, inputs, batch[0].call, batch[0].loaded.files.name)
        except BaseException as error:
            if len(batch) == 1:
                batch[0].future.fail(error)
                return
        else:
            for item, output in zip(batch, outputs, strict=True):
                item.future.succeed(output)
            return
        # Halving the batch finds the inputs that fail. This is outside the `except`, so that no
        # caller's error has another's as its context.
        self._answer(batch[: len(batch) // 2])
        self._answer(batch[len(batch) // 2 :])


def _note_start(batch: list[_Item]) -> None:
    jobs, now = [item.stats for item in batch if item.stats], time.monotonic()
    for stats in jobs:
        stats.began = now
    if jobs:
        jobs[0].batch_sizes.append(len(batch))


def _key_of(call: Call) -> object:
    """Equal for calls that may run together: of one method, with the same plain parameters."""
    try:
        return call.method, json.dumps(call.parameters, sort_keys=True) if call.parameters else ""
    except (TypeError, ValueError):
        return id(call)

"""Gives each model a copy in a worker, and each call to one of those."""

import itertools
import time

from modelshelf_sidecar.contract.errors import ModelShelfError

from ..channel import Kind
from ..payloads import Load, Opened, pack
from .records import Copy, Model, PendingCall, Task, Worker
from .workers import Workers

_COPY_RETRY_SECONDS = 60


class Dispatcher:
    def __init__(self, workers: Workers) -> None:
        self.backed_up: set[Model] = set()  # with calls or a first load still waiting
        self.resized: set[Model] = set()  # whose size has changed since the cache was told
        self._workers, self._numbers = workers, itertools.count(1)

    def dispatch(self, model: Model) -> None:
        """Sends what is waiting, and sees to it that the model has a copy for the rest."""
        while model.waiting and (copy := self._least_busy(model)):
            call = model.waiting.popleft()
            call.has_begun = call.has_begun or call.future.begin()
            if call.has_begun and not call.is_answered:
                self._send(Task(Kind.CALL, copy, call), call.payload)
        if not model.waiting and model.first_load.done:
            self.backed_up.discard(model)
            return
        self.backed_up.add(model)
        if not any(map(_is_usable, model.copies)):
            try:
                if worker := _beside_its_base(model) or self._workers.choose(model):
                    self.add_copy(model, worker)
            except ModelShelfError as error:
                self.fail(model, type(error)(f"cannot load {model}: {error}"))

    def add_copy(self, model: Model, worker: Worker) -> Copy:
        copy = Copy(next(self._numbers), model, worker, time.monotonic())
        if base := model.base:
            there = next((other for other in base.copies if other.worker is worker), None)
            copy.base = there or self.add_copy(base, worker)
            copy.base.dependents.add(copy)
        model.copies.append(copy)
        worker.copies.add(copy)
        worker.is_used = True
        self.resized.add(model)
        stamp, base_copy = model.opened and model.opened.stamp, copy.base.id if copy.base else None
        load = Load(model.files.lease._answer(), model.settings, stamp, base_copy)
        self._send(Task(Kind.LOAD, copy), pack(load))
        return copy

    def drop(self, copy: Copy) -> None:
        """Gives the copy no more calls, and unloads it once those under way have been answered."""
        if not copy.is_dropped:
            copy.is_dropped = True
            copy.model.copies.remove(copy)
            self.resized.add(copy.model)
            for dependent in list(copy.dependents):
                self.drop(dependent)
            self._unload_if_idle(copy)

    def fail(self, model: Model, error: ModelShelfError) -> None:
        """Fails the model's first load if that is under way, and the calls that wait for it."""
        if not model.first_load.done:
            model.first_load.fail(error)
        while model.waiting:
            fail_call(model.waiting.popleft(), error)
        self.backed_up.discard(model)

    def forget(self, copy: Copy) -> None:
        """For a copy that its worker no longer has."""
        copy.is_loaded = False
        self.drop(copy)
        if copy in (worker := copy.worker).copies:
            worker.copies.remove(copy)
            worker.since = time.monotonic()
            copy.unloaded.succeed(None)
            if base := copy.base:
                base.dependents.remove(copy)
                if base.is_guest and not base.dependents:
                    self.drop(base)
                if base.is_dropped:
                    self._unload_if_idle(base)
            if not (worker.copies or worker.has_ended) and (worker.only_for or worker.is_retired):
                self._workers.end(worker)

    # A worker's answers

    def call_ended(self, task: Task, has_failed: bool) -> PendingCall | None:
        """Returns the call, unless another worker has answered it."""
        copy, call, model = task.copy, task.call, task.copy.model
        assert call
        copy.tasks -= 1
        copy.used_at = model.answered_at = time.monotonic()
        if not has_failed:
            copy.succeeded_at = copy.used_at
        if model.history.last_fault or model.history.kills:
            model.history.kills = 0
            if not (has_failed or model.history.faults.backing_off(None)):
                model.history.faults.clear_all()
        if copy.is_dropped:
            self._unload_if_idle(copy)
        if model.waiting:
            self.dispatch(model)
        was_answered, call.is_answered = call.is_answered, True
        return None if was_answered else call

    def load_ended(self, task: Task, outcome: Opened | ModelShelfError) -> None:
        copy, model = task.copy, task.copy.model
        copy.tasks -= 1
        if isinstance(outcome, ModelShelfError):
            was_needed = not copy.is_dropped
            self.forget(copy)
            model.may_copy_at = time.monotonic() + _COPY_RETRY_SECONDS
            if was_needed and not any(map(_is_usable, model.copies)):
                if model.opened:
                    model.history.note_fault(outcome)
                self.fail(model, outcome)
            return
        copy.is_loaded, copy.used_at = True, time.monotonic()
        self._workers.note_imports(copy.worker, outcome.modules)
        if copy.is_dropped:
            self._unload_if_idle(copy)
            return
        if not model.first_load.done:
            model.opened = outcome._replace(modules=[])
            model.first_load.succeed(model.opened)
        self.dispatch(model)

    def _least_busy(self, model: Model) -> Copy | None:
        """The first wins a tie, so that further copies go idle when they are not needed."""
        best = None
        for copy in model.copies:
            if copy.is_loaded and _is_usable(copy) and model.opened:
                is_better = best is None or len(copy.worker.tasks) < len(best.worker.tasks)
                if is_better and copy.tasks < model.opened.jobs_at_once:
                    best = copy
        return best

    def _unload_if_idle(self, copy: Copy) -> None:
        if copy.is_loaded and not (copy.tasks or copy.dependents or copy.worker.has_ended):
            copy.is_loaded = False
            self._send(Task(Kind.UNLOAD, copy), b"")

    def _send(self, task: Task, payload: bytes) -> None:
        copy, number = task.copy, next(self._numbers)
        copy.tasks += 1
        copy.worker.tasks[number] = task
        copy.worker.process.channel.send(task.kind, number, copy.id, payload)


def fail_call(call: PendingCall, error: ModelShelfError) -> None:
    if not call.is_answered and (call.has_begun or call.future.begin()):
        call.is_answered = True
        call.future.fail(type(error)(str(error)))  # Each caller adds a traceback of its own.


def _beside_its_base(model: Model) -> Worker | None:
    if model.base is None or model.is_isolated:
        return None
    workers = (copy.worker for copy in model.base.copies)
    return next((w for w in workers if not (w.only_for or w.is_stalled or w.is_retired)), None)


def _is_usable(copy: Copy) -> bool:
    worker = copy.worker
    if copy.is_guest:
        return False
    return not worker.is_stalled or worker.only_for is not None or not copy.is_loaded

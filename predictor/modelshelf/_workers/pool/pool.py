"""The pool of workers. Each way into it takes its one lock, and its parts take none."""

import logging
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    InvalidModel,
    ModelNotReady,
    ModelShelfError,
)
from modelshelf_sidecar.model_settings.record import ModelSettings
from modelshelf_sidecar.shared.backoff import Failures
from modelshelf_sidecar.shared.bounded import BoundedDict

from ..._models.cache import MemoryCache
from ..._models.config import WorkerSettings
from ..._models.container import Capacity
from ..._sidecar.lease_tree import LeaseTree, RevisionId
from ..._threads.fork import after_fork
from ..._threads.future import Future
from ...runtimes._interface import WorkerTotals
from ..channel import Kind, Message
from ..payloads import FilesChanged, Ready, unpack
from .balancer import Balancer
from .dispatcher import Dispatcher
from .limits import START_SECONDS, TICK_SECONDS, Limits
from .records import Copy, FaultHistory, Model, PendingCall, Worker
from .recovery import Recovery
from .workers import Workers

log = logging.getLogger("modelshelf")

_REMEMBERED_REVISIONS = 10_000
_TIDY_TICKS = 5
_UNLOAD_SECONDS = 1  # A load that needs the room waits no longer for a worker to free it.


class Pool:
    def __init__(self, settings: WorkerSettings, set_up: bytes) -> None:
        self._settings, self._set_up = settings, set_up
        self._models: set[Model] = set()
        self._histories: BoundedDict[RevisionId, FaultHistory] = BoundedDict(_REMEMBERED_REVISIONS)
        self._cache: MemoryCache | None = None
        self._first_start: Future[Capacity] = Future()
        self._is_closing, self._keeps_one_ready = False, True
        self._build()
        self._workers.start(self._own_environment)
        after_fork(self, Pool._start_anew_in_child, starts_thread=True)

    def _build(self) -> None:
        self._lock = threading.Lock()
        self._workers = Workers(self._settings, self._set_up, self._listen)
        self._own_environment = self._workers.environments[None]
        self._dispatcher = Dispatcher(self._workers)
        self._recovery = Recovery(self._workers, self._dispatcher)
        self._limits = Limits(self._settings, self._workers, self._recovery)
        self._balancer = Balancer(self._workers, self._dispatcher, self._recovery)
        self._changed: list[Model] = []  # Their files are no longer those that were loaded.
        self._is_stopped = False

    # For the runtime

    def capacity(self) -> Capacity:
        """Of the device, as the first worker finds it. Raises why that one cannot start."""
        self._first_start.wait(START_SECONDS)
        if not self._first_start.done:
            raise ModelNotReady(f"no worker has started within {START_SECONDS} s: see the log")
        return self._first_start.result()

    def check_environment(self, name: str | None) -> None:
        if name not in self._workers.environments:
            known = ", ".join(self._settings.environments) or "none"
            raise InvalidModel(
                f"its modelshelf.yaml names the environment {name}, and there is no such: "
                f"add it with environments=, or name one of those there are ({known})"
            )

    def may_fork(self, environment: str | None) -> bool:
        """Whether the next model would get a worker that has no others."""
        with self._lock:
            found = self._workers.environments[environment]
            is_empty = any(not worker.copies for worker in self._workers.shared(found))
            return is_empty or self._workers.has_place(found)

    def add(
        self,
        files: LeaseTree,
        settings: ModelSettings,
        libraries: list[str],
        base: Model | None = None,
    ) -> Model:
        """Begins to load it."""
        with self._lock:
            if self._is_closing:
                raise BadRequest("this predictor is closed: make a new one")
            history = self._histories.get(files.revision_id) or FaultHistory(
                Failures(1), Failures(1)
            )
            self._histories[files.revision_id] = history
            environment = self._workers.environments[settings.environment]
            environment.share(libraries)
            self._models.add(model := Model(files, settings, environment, history, base))
            self._dispatcher.dispatch(model)
        return model

    def call(self, model: Model, payload: bytes) -> Future[Any]:
        call = PendingCall(payload, Future())
        with self._lock:
            if model.history.last_fault and (fault := model.history.faults.backing_off(None)):
                wait = fault.until - time.monotonic()
                raise ModelNotReady(f"{fault.message}; it is tried again in {wait:.1f} s")
            if model not in self._models:
                raise BadRequest(f"{model} has been unloaded: call it through its predictor")
            model.waiting.append(call)
            self._dispatcher.dispatch(model)
        return call.future

    def remove(self, model: Model) -> None:
        """Unloads all its copies, and stops a load that is under way."""
        with self._lock:
            self._models.discard(model)
            self._dispatcher.fail(model, ModelNotReady(f"{model} has been unloaded: try again"))
            copies = model.copies.copy()
            for copy in copies:
                self._stop_load_or_drop(copy)
        for copy in copies:
            if not copy.worker.is_stalled:
                copy.unloaded.wait(_UNLOAD_SECONDS)

    def private_bytes(self) -> int:
        """What the models of all workers take."""
        with self._lock:
            processes = [worker.process for worker in self._workers if worker.is_ready]
        return sum(process.bytes_beyond_baseline() for process in processes)

    def pids_of(self, model: Model) -> list[int]:
        with self._lock:
            return [copy.worker.process.activity.pid for copy in model.copies if copy.is_loaded]

    def totals(self) -> WorkerTotals:
        with self._lock:
            running = sum(worker.is_ready for worker in self._workers)
            return WorkerTotals(running, self._recovery.deaths, dict(self._limits.timeouts))

    def outage(self) -> str | None:
        with self._lock:
            error = self._workers.failure_to_start(self._own_environment)
            can_serve = any(w.is_ready and not w.is_stalled for w in self._workers)
        return str(error) if error and not can_serve else None

    def close_soon(self) -> None:
        """The workers end with the last model. It takes no lock, so a finalizer may call it."""
        self._is_closing = True

    def close(self) -> None:
        self._is_closing = True
        with self._lock:
            if self._models or self._is_stopped:  # Calls are under way.
                return
            self._is_stopped = True
            for worker in self._workers:
                self._workers.end(worker)
            waits = [environment.stop() for environment in self._workers.environments.values()]
        for wait in waits:
            wait()

    def _stop_load_or_drop(self, copy: Copy) -> None:
        worker = copy.worker
        is_running = any(task.copy is copy for task in worker.running())
        if is_running and not (copy.is_loaded or copy.model.opened):
            for task in worker.tasks.values():
                task.is_moved |= task.copy is copy
            self._recovery.replace(worker, f"was ended to stop the load of {copy.model}")
        else:
            self._dispatcher.drop(copy)

    # For the threads that read the workers' channels

    def _listen(self, worker: Worker) -> None:
        worker.process.listen(partial(self._received, worker), partial(self._ended, worker))

    def _received(self, worker: Worker, message: Message) -> None:
        value, has_failed = _unpacked(message)
        if message.kind == Kind.LOG:
            log.handle(logging.makeLogRecord(value))
            return
        with self._lock:
            call = None if worker.has_ended else self._take(worker, message, value, has_failed)
        if call:
            (call.future.fail if has_failed else call.future.succeed)(value)

    def _take(
        self, worker: Worker, message: Message, value: Any, has_failed: bool
    ) -> PendingCall | None:
        if message.kind == Kind.GROWN:
            for copy in (copy for copy in worker.copies if copy.id == message.copy):
                copy.grown, copy.first_gain = value, copy.first_gain or value
                self._dispatcher.resized.add(copy.model)
        elif not message.task:
            self._set_up_ended(worker, value)
        elif (task := worker.tasks.pop(message.task)).kind is Kind.CALL:
            return self._dispatcher.call_ended(task, has_failed)
        elif task.kind is Kind.UNLOAD:
            self._dispatcher.forget(task.copy)
        else:
            if isinstance(value, FilesChanged):
                value = ModelNotReady(f"{value}: try again")
                if not any(copy.is_loaded for copy in task.copy.model.copies):
                    self._changed.append(task.copy.model)
            elif has_failed and not isinstance(value, ModelShelfError):
                value = InvalidModel(f"cannot load {task.copy.model}: {value!r}")
            elif isinstance(value, InvalidModel) and (name := worker.environment.name):
                value = InvalidModel(f"in the environment {name}, {value}")
            self._dispatcher.load_ended(task, value)
        return None

    def _set_up_ended(self, worker: Worker, outcome: Ready | BaseException) -> None:
        if isinstance(outcome, Ready):
            self._workers.note_ready(worker)
            self._workers.note_imports(worker, outcome.modules)
            if not self._first_start.done:
                self._first_start.succeed(outcome.capacity)
            return
        name = worker.environment.name
        is_first = not (name or self._first_start.done)
        kind = InvalidModel if name else BadRequest if is_first else ModelNotReady
        where = f"in the environment {name}, " if name else ""
        self._workers.note_failed_start(worker, kind(f"{where}{outcome}"))
        self._recovery.replace(worker, "could not start")
        self._settle_first_start()

    def _ended(self, worker: Worker, code: int | None) -> None:
        with self._lock:
            if not worker.has_ended:
                self._recovery.worker_ended(worker, code)
                self._settle_first_start()

    def _settle_first_start(self) -> None:
        if not self._first_start.done:
            try:
                self._workers.start(self._own_environment)
            except ModelShelfError as error:
                self._first_start.fail(error)

    # The supervisor's thread

    def supervise(self, cache: MemoryCache) -> None:
        self._cache = cache
        threading.Thread(
            target=self._watch, args=[cache], name="modelshelf-supervisor", daemon=True
        ).start()

    def _watch(self, cache: MemoryCache) -> None:
        ticks = 0
        while not self._is_stopped:
            time.sleep(TICK_SECONDS)
            ticks += 1
            try:
                with self._lock:
                    if not self._is_stopped:
                        self._tick(cache, time.monotonic(), tidies=not ticks % _TIDY_TICKS)
                if self._is_closing:
                    self.close()
            except Exception:
                log.exception("supervising the workers failed, and goes on")

    def _tick(self, cache: MemoryCache, now: float, tidies: bool) -> None:
        for worker in self._workers:
            if not worker.has_ended:
                self._limits.check_time(worker, now)
        self._balancer.relieve(cache, now)
        if tidies or any(worker.tasks for worker in self._workers):
            self._limits.check_memory(cache.budget)
        if tidies:
            self._tidy(cache, now)
        self._update_cache(cache)

    def _tidy(self, cache: MemoryCache, now: float) -> None:
        for worker in self._workers:
            self._limits.check_leaks(worker, cache.budget)
        self._balancer.tidy(cache, now)
        for model in list(self._dispatcher.backed_up):
            for call in [call for call in model.waiting if call.future.cancelled]:
                model.waiting.remove(call)
            self._dispatcher.dispatch(model)
        # So that a first request need not wait for one, and the probes know whether one can start.
        if self._keeps_one_ready and not self._workers.responsive(self._own_environment):
            with suppress(ModelShelfError):
                self._workers.start(self._own_environment)

    def _update_cache(self, cache: MemoryCache) -> None:
        for model in list(self._dispatcher.resized):
            copies = model.copies
            extra = sum(copy.size for copy in copies[1:]) + sum(copy.grown for copy in copies)
            # One that the cache has yet to admit is left for the next tick.
            is_settled = model not in self._models or extra == model.counted_extra
            if is_settled or cache.set_extra(model.files, extra):
                model.counted_extra = extra
                self._dispatcher.resized.remove(model)
        while self._changed:
            cache.forget_files(self._changed.pop().files)

    def _start_anew_in_child(self) -> None:
        """The workers stay the parent's. The child starts its own once it needs them."""
        for worker in self._workers:
            worker.process.channel.link.close()
        for environment in self._workers.environments.values():
            environment.leave_to_parent()
        if self._is_stopped or self._cache is None:
            return
        self._keeps_one_ready = False
        self._build()
        for model in self._models:
            model.environment = self._workers.environments[model.environment.name]
            model.copies.clear()
            model.waiting.clear()
        self._models = {model for model in self._models if model.first_load.done}
        self.supervise(self._cache)


def _unpacked(message: Message) -> tuple[Any, bool]:
    """Its value, and whether that is an error."""
    try:
        return unpack(message.payload), message.kind == Kind.FAILED
    except Exception as error:
        return ModelShelfError(f"a worker's answer cannot be unpickled here: {error!r}"), True

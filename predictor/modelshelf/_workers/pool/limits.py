"""Holds the workers to the limits of time and memory, and notices one that stops answering."""

import logging
import os
from collections import Counter

import psutil

from modelshelf_sidecar.contract.errors import ModelTooLarge
from modelshelf_sidecar.contract.sizes import format_size

from ..._models.budget import Budget
from ..._models.config import WorkerSettings
from ..._models.container import container_capacity
from ..._models.meter import memory_of
from ..channel import Kind
from .records import Model, Task, Worker
from .recovery import Recovery
from .workers import Workers

log = logging.getLogger("modelshelf")

TICK_SECONDS = 0.05
# How long a worker may be silent until its calls' times are in doubt, until others take its calls,
# and until it is ended. They are in ticks, so that a pause of the whole container does not count.
_QUIET_TICKS, _STALLED_TICKS, _LOST_TICKS = 6, 20, 100
START_SECONDS = 300

MIN_WORKING_BYTES = 1 << 30  # what a worker may take besides its models, if the machine has it
_BYTES_A_REQUEST_BYTE = 16  # JSON takes that much once it is parsed, converted and answered.
_MACHINE_SHARE = 0.9
_OTHERS_BYTES = 128 << 20  # for the sidecar
_NOTABLE_BYTES = 64 << 20


class Limits:
    def __init__(self, settings: WorkerSettings, workers: Workers, recovery: Recovery) -> None:
        self._settings, self._workers, self._recovery = settings, workers, recovery
        self.timeouts: Counter[str] = Counter()  # by "load" and "call"
        self._machine, self._this_process = container_capacity().bytes, psutil.Process(os.getpid())

    def check_time(self, worker: Worker, now: float) -> None:
        if not worker.is_ready:
            if now - worker.since > START_SECONDS:
                worker.process.kill_its_fork_server()
            return
        beats, running = worker.process.activity.beats, worker.running()
        worker.silent_ticks = worker.silent_ticks + 1 if beats == worker.beats else 0
        worker.beats, worker.is_stalled = beats, worker.silent_ticks >= _STALLED_TICKS
        if worker.silent_ticks == _STALLED_TICKS and not worker.only_for:
            _log_stall(worker, running)
        is_crowded = len({task.copy.model for task in running}) > 1
        for task in running:
            task.began = task.began or now
            task.shared_ticks += 1 if is_crowded else -1
        if worker.is_stalled and worker.process.is_stopped():
            self._recovery.replace(worker, "was stopped")
        elif overdue := next((t for t in running if self._is_overdue(worker, t, now)), None):
            self._stop(worker, overdue)
        elif worker.is_stalled and not worker.only_for:
            self._work_around(worker, running)

    def check_memory(self, budget: Budget) -> None:
        """A worker is ended if it takes far more than its models, or if the machine runs short."""
        excess = {worker: _excess(worker) for worker in self._workers if worker.is_ready}
        for worker, size in excess.items():
            if size > (allowed := _working_memory(worker, budget)):
                limit = f"{format_size(allowed)} of working memory"
                self._free(worker, f"took over {limit}, which a larger memory_budget would raise")
                return
        greediest = max(excess, key=excess.__getitem__, default=None)
        if greediest and excess[greediest] > _NOTABLE_BYTES and self._is_machine_full():
            self._free(greediest, f"took {format_size(excess[greediest])}, and memory ran short")

    def check_leaks(self, worker: Worker, budget: Budget) -> None:
        for copy in worker.copies:
            allowed = max(budget.bytes // 4, _NOTABLE_BYTES)
            leaks = copy.grown - copy.first_gain > allowed or copy.grown > budget.bytes
            if leaks and not (copy.is_dropped or worker.has_ended):
                what = f"has kept {format_size(copy.grown)} of memory from its calls"
                self._recovery.contain_leak(worker, copy.model, what)
                return

    def _is_overdue(self, worker: Worker, task: Task, now: float) -> bool:
        limit = self._limit_for(task)
        if limit is None or task.began is None or now - task.began <= limit:
            return False
        opened = task.copy.model.opened
        if opened and opened.batches and now - task.copy.succeeded_at <= limit:
            return False  # It has only been waiting for earlier batches.
        # While a model holds the GIL, the calls of others take for ever too.
        is_sure = worker.only_for or worker.silent_ticks < _QUIET_TICKS
        return bool(is_sure or (task.kind is Kind.LOAD and _sole_runner(worker)))

    def _limit_for(self, task: Task) -> float | None:
        is_call = task.kind is Kind.CALL
        return self._settings.call_timeout if is_call else self._settings.load_timeout

    def _stop(self, worker: Worker, task: Task) -> None:
        if task.is_moved or task.kind is Kind.UNLOAD:  # Nobody waits for it.
            task.is_moved = True
            self._recovery.replace(worker, f"was ended, as {task.copy.model} kept it busy")
            return
        name = task.kind.name.lower()
        what = f"took over {self._limit_for(task):g} s for a {name}, which is the {name}_timeout"
        if task.shared_ticks > 0:  # Its neighbours may be what slows it down.
            self._recovery.replace(worker, f"was ended, as {task.copy.model} {what}")
        else:
            self.timeouts[name] += 1
            self._recovery.blame(worker, task.copy.model, what)

    def _work_around(self, worker: Worker, running: list[Task]) -> None:
        """Moves a stalled worker's tasks to others.

        Running loads stay at first: they often hold the GIL for seconds, and are costly to repeat.
        """
        is_lost = worker.silent_ticks >= _LOST_TICKS
        loads_may_stay = not is_lost or _sole_runner(worker)
        staying = {task for task in running if task.kind is Kind.LOAD and loads_may_stay}
        tasks = [t for t in worker.tasks.values() if not t.is_moved and t not in staying]
        self._recovery.move(tasks, set(running))
        if is_lost and all(task.copy.is_dropped for task in staying):
            self._recovery.replace(worker, "was ended, as it did not answer")

    def _free(self, worker: Worker, what: str) -> None:
        """Ends a worker that takes too much memory.

        The one model running in a shared worker is blamed only for a load, since during a call the
        memory may be what another has leaked.
        """
        is_loading = any(task.kind is Kind.LOAD for task in worker.running())
        culprit = worker.only_for or (_sole_runner(worker) if is_loading else None)
        if culprit and worker.tasks:
            self._recovery.blame(worker, culprit, what, ModelTooLarge)
        else:
            self._recovery.replace(worker, f"was ended, as it {what}")

    def _is_machine_full(self) -> bool:
        """The workers of one environment share most of what they had at their start."""
        in_use = memory_of(self._this_process).private + _OTHERS_BYTES
        shared: dict[object, int] = {}
        for worker in self._workers:
            baseline = worker.process.activity.baseline
            in_use += worker.process.bytes_beyond_baseline()
            shared[worker.environment] = max(shared.get(worker.environment, 0), baseline)
        return in_use + sum(shared.values()) > _MACHINE_SHARE * self._machine


def _log_stall(worker: Worker, running: list[Task]) -> None:
    if loading := sorted(str(task.copy.model) for task in running if task.kind is Kind.LOAD):
        log.info("%s is busy loading %s, so others take its calls", worker, ", ".join(loading))
    else:
        names = ", ".join(sorted({str(task.copy.model) for task in running})) or "no model"
        log.warning("%s does not answer, so others take its calls; it runs %s", worker, names)


def _sole_runner(worker: Worker) -> Model | None:
    models = {task.copy.model for task in worker.running()}
    return models.pop() if len(models) == 1 else None


def _excess(worker: Worker) -> int:
    """What it takes besides its libraries and its loaded models."""
    beyond = worker.process.bytes_beyond_baseline()
    if beyond <= _NOTABLE_BYTES:
        return beyond
    return beyond - sum(copy.model.measured_size for copy in worker.copies if copy.is_loaded)


def _working_memory(worker: Worker, budget: Budget) -> int:
    allowed = max(budget.bytes, MIN_WORKING_BYTES)
    for task in worker.tasks.values():
        if task.call:
            allowed += _BYTES_A_REQUEST_BYTE * len(task.call.payload)
        else:  # Loaders hold copies of the files while they build the model.
            allowed += 2 * task.copy.model.files.bytes
    return allowed

"""Gives busy models copies on idle workers, and ends the copies and workers that are not needed."""

import time
from collections import Counter
from contextlib import suppress

from modelshelf_sidecar.contract.errors import ModelShelfError

from ..._models.cache import MemoryCache
from .dispatcher import Dispatcher
from .limits import TICK_SECONDS
from .records import Model, Worker
from .recovery import Recovery
from .workers import MAX_ISOLATED, Workers

IDLE_COPY_SECONDS = 10
EMPTY_WORKER_SECONDS = 2
_SMOOTHING = 0.25  # the weight of one tick in the moving averages
_BEHIND = 0.7  # A worker gets help if it was behind at that share of the last ticks.


class Balancer:
    def __init__(self, workers: Workers, dispatcher: Dispatcher, recovery: Recovery) -> None:
        self._workers, self._dispatcher, self._recovery = workers, dispatcher, recovery
        self._cpu_seconds = time.process_time()

    def relieve(self, cache: MemoryCache, now: float) -> None:
        """Where a worker is behind, the model with the most calls waiting gets a copy elsewhere."""
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        for worker in self._workers:
            waiting = _note_load(worker, min(self._cpu_seconds - before, TICK_SECONDS))
            if worker.behind >= _BEHIND and not (worker.is_stalled or cache.is_short_of_room):
                self._copy_one(waiting, worker, cache, now)

    def _copy_one(
        self, waiting: Counter[Model], worker: Worker, cache: MemoryCache, now: float
    ) -> None:
        for model, count in waiting.most_common():
            is_hot = count > 1 or len(waiting) == 1  # Others are evicted only for a hot one.
            if _may_copy(model, now) and cache.has_room(model.size, by_evicting=is_hot):
                with suppress(ModelShelfError):
                    if target := self._idler_than(worker, model):
                        self._dispatcher.add_copy(model, target)
                        return

    def tidy(self, cache: MemoryCache, now: float) -> None:
        models = {copy.model for worker in self._workers for copy in worker.copies}
        for model in models:
            self._drop_spare_copies(model, now, all_of_them=cache.is_short_of_room)
        isolated = sorted(self._workers.isolated(), key=_last_use)
        for index, worker in enumerate(isolated):
            is_cleared = worker.only_for and not worker.only_for.is_isolated
            makes_place = len(isolated) - index > MAX_ISOLATED * 3 // 4
            is_settled = worker.is_ready and all(copy.is_loaded for copy in worker.copies)
            may_go = is_cleared or (makes_place and not worker.tasks)
            if may_go and is_settled and not worker.is_retired:
                self._recovery.retire(worker)
        for environment in self._workers.environments.values():
            workers = sorted(self._workers.responsive(environment), key=lambda w: -len(w.copies))
            for index, worker in enumerate(workers):
                # An empty one may still hold what its models have left behind.
                is_spent = worker.is_used and not worker.copies
                is_due = is_spent and now - worker.since > EMPTY_WORKER_SECONDS
                if is_due or index >= self._workers.count:
                    self._recovery.retire(worker)

    def _idler_than(self, busy: Worker, model: Model) -> Worker | None:
        if model.is_isolated:
            return self._workers.choose(model) if len(model.copies) < self._workers.count else None
        has_it = {copy.worker for copy in model.copies}
        others = [w for w in self._workers.responsive(model.environment) if w not in has_it]
        idlest = min(others, key=lambda worker: worker.load, default=None)
        if self._workers.has_place(model.environment) and not (idlest and not idlest.copies):
            return self._workers.start(model.environment)
        has_time = idlest and idlest.behind < _BEHIND and idlest.load < busy.load / 3
        return idlest if has_time else None

    def _drop_spare_copies(self, model: Model, now: float, all_of_them: bool) -> None:
        if len(model.copies) < 2:
            return
        loaded = [copy for copy in model.copies if copy.is_loaded and not copy.is_guest]
        loaded.sort(key=lambda copy: (copy.worker.is_stalled, not copy.dependents, -copy.used_at))
        for copy in (copy for copy in loaded[1:] if not copy.dependents):
            if all_of_them or (not copy.tasks and now - copy.used_at > IDLE_COPY_SECONDS):
                self._dispatcher.drop(copy)


def _note_load(worker: Worker, our_seconds: float) -> Counter[Model]:
    """Gives the calls that wait in it. `our_seconds` is this process's work since the last tick."""
    calls = [task for task in worker.tasks.values() if task.call and not task.is_moved]
    waiting = Counter(task.copy.model for task in calls if task.began is None)
    before, worker.cpu_seconds = worker.cpu_seconds, worker.process.activity.cpu_seconds
    # If the calls are less work than sending them, a copy would only add to that.
    is_behind = bool(waiting) and worker.cpu_seconds - before > 0.8 * our_seconds
    worker.load += _SMOOTHING * (len(calls) - worker.load)
    worker.behind += _SMOOTHING * (is_behind - worker.behind)
    return waiting


def _may_copy(model: Model, now: float) -> bool:
    """Adapters get no copies. Nor does a model that hangs, which would tie up another worker."""
    if model.base:
        return False
    is_answering = now - model.answered_at < IDLE_COPY_SECONDS
    is_settled = bool(model.copies) and all(copy.is_loaded for copy in model.copies)
    return is_answering and is_settled and now >= model.may_copy_at


def _last_use(worker: Worker) -> float:
    return max((copy.used_at for copy in worker.copies), default=worker.since)

"""What happens when a worker ends or stops answering, so that only the culprit fails.

Where several models share a worker, it is rarely certain which is to blame. So each that had a task
running is *isolated* for a while: it gets workers of its own, where the next fault can only be its.
"""

import logging
import signal

from modelshelf_sidecar.contract.errors import InvalidModel, ModelShelfError
from modelshelf_sidecar.shared.backoff import Backoff

from ..._models.jobs import ModelFailed
from ..channel import Kind
from .dispatcher import Dispatcher, fail_call
from .process import ending
from .records import Model, Task, Worker
from .workers import Workers

log = logging.getLogger("modelshelf")

_SUSPECTED = Backoff(10, 4, 3600)
_BLAMED = Backoff(3600, 1, 3600)
_LAST_USED = 4
_KILLS = 4  # SIGKILL may come from outside, but not this often in a row.


class Recovery:
    def __init__(self, workers: Workers, dispatcher: Dispatcher) -> None:
        self._workers, self._dispatcher = workers, dispatcher
        self.deaths = 0

    def worker_ended(self, worker: Worker, code: int | None) -> None:
        """For a worker that has crashed, or that something outside has killed."""
        how, has_crashed = f"ended with {ending(code)}", code not in (None, -signal.SIGKILL)
        if not worker.is_ready:
            self._workers.note_failed_start(worker, worker.process.flaw or f"each {how}")
        elif (model := worker.only_for) and (worker.tasks or (has_crashed and worker.copies)):
            model.history.kills += 1
            if has_crashed or model.history.kills >= _KILLS:
                self.blame(worker, model, f"crashed: its worker {how}")
                return
        elif has_crashed and worker.copies and not worker.running():
            how += f" between calls; it last ran {self._suspect_the_last(worker)}"
        self.replace(worker, how)

    def blame(
        self,
        worker: Worker,
        model: Model,
        what: str,
        kind: type[ModelShelfError] = InvalidModel,
    ) -> None:
        """Ends the worker, and fails the model's calls. `kind` is the error for a first load."""
        tasks = [task for task in worker.tasks.values() if task.copy.model is model]
        if not model.first_load.done:
            error = kind(f"cannot load {model}: it {what}")
        else:
            error = ModelFailed(f"{model} {what}")
            model.history.note_fault(error)
        log.error("%s", error)
        self._isolate(model, _BLAMED)
        self._dispatcher.fail(model, error)
        for task in tasks:
            task.is_moved = True
            if task.call:
                fail_call(task.call, error)
        self.replace(worker, f"was ended because of {model}")

    def replace(self, worker: Worker, what: str) -> None:
        """Ends the worker. Its tasks go to others, and its models are loaded again when needed."""
        running = set(worker.running())
        self.deaths += 1
        self._workers.end(worker)
        for copy in list(worker.copies):
            self._dispatcher.forget(copy)
        tasks = [task for task in worker.tasks.values() if not task.is_moved]
        worker.tasks.clear()  # They lead back to it, and would wait for a garbage collection.
        suspects = {str(task.copy.model) for task in tasks if task in running}
        if worker.is_ready and (suspects or not worker.only_for):
            again = f"; trying {', '.join(sorted(suspects))} again, each in a worker of its own"
            log.warning("%s %s%s", worker, what, again if suspects else "")
        self.move(tasks, running)

    def move(self, tasks: list[Task], running: set[Task]) -> None:
        """Gives the tasks to other workers. A call takes whichever answer comes first."""
        for task in reversed(tasks):
            task.is_moved, model = True, task.copy.model
            if task in running and not model.is_isolated:
                self._isolate(model, _SUSPECTED)
            if task.kind is Kind.LOAD:
                self._dispatcher.drop(task.copy)
            elif task.call and not task.call.is_answered:
                model.waiting.appendleft(task.call)
        for model in {task.copy.model for task in tasks}:
            self._dispatcher.dispatch(model)

    def retire(self, worker: Worker) -> None:
        """Ends the worker once its calls under way have been answered."""
        worker.is_retired = True
        for copy in list(worker.copies):
            self._dispatcher.drop(copy)
            self._dispatcher.dispatch(copy.model)
        if not (worker.copies or worker.has_ended):
            self._workers.end(worker)

    def contain_leak(self, worker: Worker, model: Model, what: str) -> None:
        """Only the end of a process is sure to free such memory. No call fails."""
        error = ModelShelfError(f"{model} {what}, so it is loaded anew, in a worker of its own")
        log.warning("%s", error)
        model.history.note_fault(error, backs_off=False)
        self._isolate(model, _BLAMED)
        self.retire(worker)

    def _suspect_the_last(self, worker: Worker) -> str:
        """A thread of one of its models has crashed, most likely of one that has just been used."""
        last = sorted(worker.copies, key=lambda copy: -copy.used_at)[:_LAST_USED]
        for copy in last:
            self._isolate(copy.model, _SUSPECTED)
        return ", ".join(str(copy.model) for copy in last)

    def _isolate(self, model: Model, backoff: Backoff) -> None:
        model.history.isolation.record(None, ModelShelfError(), backoff)
        for copy in [copy for copy in model.copies if not copy.worker.only_for]:
            self._dispatcher.drop(copy)

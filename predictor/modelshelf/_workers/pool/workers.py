"""The workers that there are, and which of them gets a model."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator

from modelshelf_sidecar.contract.errors import ModelNotReady, ModelShelfError
from modelshelf_sidecar.shared.backoff import Backoff, Failures

from ..._models.config import WorkerSettings
from ..._models.container import container_cores
from ..channel import Kind
from .environment import Environment
from .process import Process
from .records import Model, Worker

log = logging.getLogger("modelshelf")

MAX_ISOLATED = 64
_START_BACKOFF = Backoff(1, 2, 10)
_FAILED_STARTS = 5  # Fewer in a row may be bad luck.


class Workers:
    def __init__(
        self, settings: WorkerSettings, set_up: bytes, listen: Callable[[Worker], None]
    ) -> None:
        """`set_up` is each worker's first message."""
        self.count, self._set_up, self._listen = settings.count, set_up, listen
        threads = max(container_cores() // settings.count, 1)
        self.environments: dict[str | None, Environment] = {
            name: Environment(name, python, threads, settings.shares_libraries)
            for name, python in [(None, None), *settings.environments.items()]
        }
        self._all: list[Worker] = []
        self._numbers = itertools.count(1)
        self._failures: Failures[Environment] = Failures(len(self.environments))
        self._failed_starts = dict.fromkeys(self.environments.values(), 0)

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._all.copy())

    def shared(self, environment: Environment) -> list[Worker]:
        return [
            worker
            for worker in self._all
            if worker.environment is environment and not (worker.only_for or worker.is_retired)
        ]

    def responsive(self, environment: Environment) -> list[Worker]:
        return [worker for worker in self.shared(environment) if not worker.is_stalled]

    def has_place(self, environment: Environment) -> bool:
        """Whether another shared worker may start."""
        return len(self.shared(environment)) < self.count

    def isolated(self) -> list[Worker]:
        return [worker for worker in self._all if worker.only_for]

    def choose(self, model: Model) -> Worker | None:
        """For a new copy. None if the model needs a worker of its own, and there are too many."""
        environment = model.environment
        if model.is_isolated:
            return self.start(environment, model) if len(self.isolated()) < MAX_ISOLATED else None
        for worker in self.responsive(environment):
            if not worker.copies and worker.modules < len(environment.modules):
                self.end(worker)  # A new one shares the libraries that this one would import.
        workers = self.responsive(environment)
        if not workers or (self.has_place(environment) and all(w.copies for w in workers)):
            return self.start(environment)
        return min(workers, key=lambda worker: (round(worker.behind), len(worker.copies)))

    def start(self, environment: Environment, only_for: Model | None = None) -> Worker:
        self._failures.raise_if_backing_off(environment)
        try:
            process = Process(next(self._numbers), environment)
        except OSError as error:
            raise self._give_up(environment, _no_start(error.strerror)) from None
        worker = Worker(process, environment, only_for, len(environment.modules), time.monotonic())
        process.channel.send(Kind.SET_UP, payload=self._set_up)
        self._all.append(worker)
        self._listen(worker)
        return worker

    def note_ready(self, worker: Worker) -> None:
        worker.is_ready, self._failed_starts[worker.environment] = True, 0
        self._failures.clear(worker.environment)

    def note_imports(self, worker: Worker, modules: list[str]) -> None:
        had_all = worker.modules == len(worker.environment.modules)
        worker.environment.share(modules)
        if had_all:
            worker.modules = len(worker.environment.modules)

    def note_failed_start(self, worker: Worker, cause: ModelShelfError | str) -> None:
        """An error would come again, so starts back off at once. A text may be only bad luck."""
        self._failed_starts[worker.environment] += 1
        if isinstance(cause, ModelShelfError):
            self._give_up(worker.environment, cause)
        elif self._failed_starts[worker.environment] >= _FAILED_STARTS:
            self._give_up(worker.environment, _no_start(cause))

    def failure_to_start(self, environment: Environment) -> ModelShelfError | None:
        """Why the last start failed, until a worker has started again."""
        return failure.error() if (failure := self._failures.last(environment)) else None

    def end(self, worker: Worker) -> None:
        worker.has_ended = True
        self._all.remove(worker)
        worker.process.kill()

    def _give_up(self, environment: Environment, error: ModelShelfError) -> ModelShelfError:
        self._failures.record(environment, error, _START_BACKOFF)
        return error


def _no_start(cause: object) -> ModelShelfError:
    error = ModelNotReady(f"no worker can be started ({cause}): check the limits of the container")
    log.error("%s", error)
    return error

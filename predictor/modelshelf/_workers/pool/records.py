"""What the pool knows of its workers, its models and their calls. The pool's lock guards it all."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.model_settings.record import ModelSettings
from modelshelf_sidecar.shared.backoff import Failure, Failures

from ..._sidecar.lease_tree import LeaseTree
from ..._threads.future import Future
from ..channel import Kind
from ..payloads import Opened
from .environment import Environment
from .process import Process


@dataclass(eq=False, slots=True)
class FaultHistory:
    """The crashes, hangs and leaks of one revision. It is remembered after an unload."""

    isolation: Failures[None]  # While this backs off, the revision has workers of its own.
    faults: Failures[None]  # While this backs off, its calls are refused.
    last_fault: Failure | None = None
    kills: int = 0  # how often in a row something outside has killed a worker of its own

    def note_fault(self, error: ModelShelfError, backs_off: bool = True) -> None:
        self.last_fault = (self.faults if backs_off else Failures(1)).record(None, error)


@dataclass(eq=False, slots=True)
class PendingCall:
    payload: bytes
    future: Future[Any]
    has_begun: bool = False  # It was sent to a worker, so it can no longer be cancelled.
    is_answered: bool = False


@dataclass(eq=False, slots=True)
class Model:
    """A loaded model. It may be without a copy, and then gets one for its next call."""

    files: LeaseTree
    settings: ModelSettings
    environment: Environment
    history: FaultHistory
    base: "Model | None" = None  # of an adapter, which needs a copy of it in the same worker
    first_load: Future[Opened] = field(default_factory=Future)
    opened: Opened | None = None
    copies: list["Copy"] = field(default_factory=list)
    waiting: deque[PendingCall] = field(default_factory=deque)  # not yet sent to a worker
    answered_at: float = 0
    may_copy_at: float = 0  # A copy has failed to load, so none is tried until then.
    counted_extra: int = 0  # the bytes of further copies and of leaks that the cache counts

    def __str__(self) -> str:
        return str(self.files)

    @property
    def size(self) -> int:
        """Of one copy."""
        if self.opened and self.opened.given_size is not None:
            return self.opened.given_size
        return self.measured_size

    @property
    def measured_size(self) -> int:
        return max(self.files.bytes, self.opened.growth.bytes if self.opened else 0)

    @property
    def is_isolated(self) -> bool:
        return self.history.isolation.backing_off(None) is not None


@dataclass(eq=False, slots=True)
class Copy:
    """A model in one worker."""

    id: int
    model: Model
    worker: "Worker"
    used_at: float
    is_loaded: bool = False
    is_dropped: bool = False  # It gets no more calls, and is unloaded when its last has ended.
    tasks: int = 0
    succeeded_at: float = 0
    grown: int = 0  # the bytes that it has kept from its calls
    first_gain: int = 0  # the first growth, which is no leak if it loads weights late
    unloaded: Future[None] = field(default_factory=Future)
    base: "Copy | None" = None
    dependents: set["Copy"] = field(default_factory=set)

    @property
    def is_guest(self) -> bool:
        """A base in the worker of an isolated adapter. It gets no calls of its own there."""
        return self.worker.only_for not in (None, self.model)

    @property
    def size(self) -> int:
        """A guest counts without the files that it has mapped, whose pages all copies share."""
        opened = self.model.opened
        return opened.growth.bytes if self.is_guest and opened else self.model.size


@dataclass(eq=False, slots=True)
class Task:
    """A message that a worker has yet to answer."""

    kind: Kind
    copy: Copy
    call: PendingCall | None = None
    began: float | None = None  # when it was first seen running
    shared_ticks: int = 0  # those at which another model ran too, less those at which none did
    is_moved: bool = False  # Another worker has been given the same.


@dataclass(eq=False, slots=True)
class Worker:
    process: Process
    environment: Environment
    only_for: Model | None  # None if models share it
    modules: int  # how many of its environment's shared modules it has imported
    since: float  # when it was started, or else when it last became empty
    copies: set[Copy] = field(default_factory=set)  # with the dropped ones that it still has
    tasks: dict[int, Task] = field(default_factory=dict)
    is_ready: bool = False
    is_used: bool = False
    is_stalled: bool = False  # It runs no Python just now. A shared worker then gets no tasks.
    is_retired: bool = False  # It gets no models, and ends once it has none.
    has_ended: bool = False
    # What the supervisor has seen.
    beats: int = 0
    silent_ticks: int = 0
    load: float = 0  # a moving average of its calls under way
    behind: float = 0  # a moving average, from 0 to 1, of whether calls were waiting for it
    cpu_seconds: float = 0

    def __str__(self) -> str:
        return str(self.process)

    def running(self) -> list[Task]:
        return [task for n in self.process.activity.running() if (task := self.tasks.get(n))]

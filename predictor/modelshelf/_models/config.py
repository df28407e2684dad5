"""How a predictor loads and calls its models, once its arguments have been checked."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.sizes import Size
from modelshelf_sidecar.shared.backoff import Clock

from ..runtimes._base import Batching
from ..runtimes._interface import Runtime
from ..runtimes._options import Options


class Timing(NamedTuple):
    """The clock that loads and backoffs go by, and how long they wait on it, in seconds."""

    clock: Clock = time.monotonic
    room: float = 30.0  # A load that finds no room in memory for this long raises CacheFull.
    stalled: float = 1.0  # A loader that takes no more memory for this long may be stuck.
    overdue: float = 10.0  # A loader that has run for this long no longer holds others back.
    versions: float = 0.5  # A loaded model waits this long for the sidecar's list of versions.
    recheck: float = 0.1  # A load that waits looks at the clock and at memory this often.
    outdated: float = 5.0  # A load in a worker that takes this long gives way to a newer revision.


@dataclass(frozen=True)
class WorkerSettings:
    count: int
    environments: Mapping[str, str]  # each one's Python, by its name
    load_timeout: float | None
    call_timeout: float | None
    shares_libraries: bool = True  # They are imported before the fork, so all workers share them.


@dataclass(frozen=True)
class Config:
    runtime: Runtime
    options: Options
    memory_budget: Size | None
    unloader: Callable[[Any], object] | None
    size_of: Callable[[Any], int] | None
    batching: Batching | None
    timing: Timing
    idle_timeout: float | None = None
    workers: WorkerSettings | None = None

    @property
    def unloaders(self) -> list[Callable[[Any], object]]:
        """The user's runs first, while the model is still whole."""
        return [*filter(None, [self.unloader]), self.runtime._unload]

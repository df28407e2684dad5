"""Predictions by name: acquire the model, run it, release it."""

import atexit
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from modelshelf_sidecar.contract.errors import BadRequest, ModelNotFound
from modelshelf_sidecar.contract.names import parse_name, parse_version
from modelshelf_sidecar.contract.sizes import parse_size
from modelshelf_sidecar.contract.wire import Refreshed

from . import _arguments
from ._models.batching import Batcher
from ._models.budget import Budget
from ._models.cache import ON_EVENT_LOOP, Memory, Resident
from ._models.ensembles import Leasing
from ._models.loader import Admission, Recipe
from ._models.manager import Loading
from ._models.meter import gauge_for
from ._models.reporter import Link
from ._sidecar import calls
from ._sidecar.calls import Version
from ._sidecar.lease import Key, Lease
from ._sidecar.sources import Models
from ._threads.deadline import NO_DEADLINE, Deadline
from ._threads.pool import Lanes
from .runtimes._base import run_batch
from .runtimes._interface import Runtime
from .runtimes._options import Options

__all__ = ["Prediction", "Predictor"]

ASYNC_CALLS_A_MODEL = 32
ASYNC_CALLS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class Prediction:
    """A model's output, and which version gave it."""

    output: Any
    version: int
    revision: str


class Predictor:
    """Serves models by name, within a memory budget. Safe in threads, in asyncio and across forks.

    Give `sidecar=` to use a running sidecar. Or give `models=`, a repository or a mapping of names
    to sources, and it starts one, which all predictors with that `cache_dir` share.

    `loader=` turns a model's path into any object, and `predict` calls that object. Without it,
    the format is told from the files; those that can run code load only with `trust_code=True`.
    `runtime=` takes one of `modelshelf.servers`, and has the models loaded there.
    """

    def __init__(
        self,
        *,
        sidecar: str | None = None,
        token: str | None = None,
        models: Models | None = None,
        disk_budget: str | int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        memory_budget: str | int | None = None,
        loader: Callable[[Path], Any] | None = None,
        runtime: Runtime | None = None,
        unloader: Callable[[Any], object] | None = None,
        size_of: Callable[[Any], int] | None = None,
        device: str = "cpu",
        trust_code: bool = False,
        preload: Iterable[str] = (),
        max_batch_size: int | None = None,
        max_batch_delay: float | None = None,
    ) -> None:
        _arguments.check_functions(loader=loader, unloader=unloader, size_of=size_of)
        options = Options(device, trust_code)
        size = None if memory_budget is None else parse_size(memory_budget)
        first = [_key(name, None) for name in ([preload] if isinstance(preload, str) else preload)]
        built_in, runner = not (loader or runtime), _arguments.runtime(runtime, loader)
        gauge = gauge_for(options.device, runner._is_elsewhere)
        if runner._is_elsewhere:  # It has a server to itself, so it shares with no other predictor.
            size = size or parse_size("50%")
        batching = _arguments.batching(max_batch_size, max_batch_delay)
        recipe = Recipe(runner._load, size_of, built_in, batching, runner._max_models)
        self._batcher = Batcher(partial(run_batch, built_in=built_in))
        self._callers = Lanes("call", ASYNC_CALLS_A_MODEL, ASYNC_CALLS_AT_ONCE)

        with ExitStack() as undo:
            self._transport = _arguments.transport(sidecar, token, models, disk_budget, cache_dir)
            undo.callback(self._transport.close)
            runner._open(self._transport, options)
            undo.callback(runner._close)
            unloaders = [*filter(None, [unloader]), runner._unload]
            self._memory = Memory(Budget(size, gauge.capacity()), gauge, unloaders)
            self._admission = Admission(self._memory, gauge, recipe)
            leasing = Leasing(self._transport, runner._parts)
            self._loading = Loading(leasing, self._memory, self._admission)
            self._link = Link(self._transport, self._memory, self._loading, runner._timed_leases)
            if runner._is_elsewhere:  # so that the server is free for the next predictor
                undo.callback(self._loading.wind_down)
            undo.callback(self._link.close)
            undo.callback(self._memory.close)
            weakref.finalize(self, self._link.stop).atexit = False
            self._preload(first)
            self._close = undo.pop_all().close
        _open.add(self)
        if runner._is_elsewhere:  # Else the server would keep its models, and they their leases.
            atexit.register(_close_at_exit, weakref.ref(self), os.getpid())

    def predict(
        self, name: str, input: Any, version: Version = "latest", timeout: float | None = None
    ) -> Any:
        """Calls the model on `input`. `timeout` limits the wait for its turn, not the call."""
        return self._call(name, input, version, timeout)[0]

    def infer(
        self, name: str, input: Any, version: Version = "latest", timeout: float | None = None
    ) -> Prediction:
        """`predict`, with the version that answered."""
        output, lease = self._call(name, input, version, timeout)
        return Prediction(output, lease.version, lease.revision)

    async def apredict(
        self, name: str, input: Any, version: Version = "latest", timeout: float | None = None
    ) -> Any:
        """`predict`, with all the work in other threads. It may be cancelled at any point."""
        return (await self.ainfer(name, input, version, timeout)).output

    async def ainfer(
        self, name: str, input: Any, version: Version = "latest", timeout: float | None = None
    ) -> Prediction:
        deadline = Deadline(name, timeout)
        async with self._holding(name, version, deadline) as resident:
            output = await self._acall(resident, input, timeout, deadline)
        return Prediction(output, resident.lease.version, resident.lease.revision)

    @contextmanager
    def use(
        self, name: str, version: Version = "latest", timeout: float | None = None
    ) -> Iterator[Any]:
        """The loaded object, which stays loaded and on disk for the length of the block."""
        user = threading.get_ident()
        resident = self._acquire(_key(name, version), user, Deadline(name, timeout))
        try:
            yield resident.model
        finally:
            self._memory.release(resident, user)

    def load(self, name: str, version: Version = "latest", timeout: float | None = None) -> None:
        """Loads the model now, so that its first call need not wait."""
        with self.use(name, version, timeout):
            pass

    def evict(self, name: str, version: Version = None) -> list[int]:
        """Unloads one version or all, and then removes them from the cache."""
        name, number = _key(name, version)
        with self._loading.paused(name):
            self._memory.evict(name, "all" if version is None else number)
        self._loading.forgive(name)
        return self._transport.run(calls.evict(name, version))

    def refresh(self, name: str) -> Refreshed:
        """Asks the source now. What has changed is loaded, and only then swapped in."""
        name = parse_name(name)
        self._loading.forgive(name)
        try:
            refreshed = self._transport.run(calls.refresh(name))
        except ModelNotFound:
            self._loading.renew_all(name)
            raise
        self._loading.renew_all(name)
        return refreshed

    def stats(self) -> dict[str, Any]:
        """The sidecar's stats, with this predictor's own as "predictor" and "loaded"."""
        residents = dict.fromkeys(resident for _, resident in self._memory.serving())
        loaded = [
            {"name": r.lease.name, "version": r.lease.version, "revision": r.lease.revision}
            | {"bytes": r.size}
            for r in residents
        ]
        own = {"predictor": self._link.summary(), "loaded": loaded}
        return {**self._transport.run(calls.stats()), **own}

    def close(self) -> None:
        """Unloads every model. An embedded sidecar goes with the last predictor that uses it."""
        _open.discard(self)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, name: str, input: Any, version: Version, timeout: float | None
    ) -> tuple[Any, Lease]:
        """Every hit pays for this, so it builds nothing that a hit does not need."""
        user, memory = threading.get_ident(), self._memory
        deadline = NO_DEADLINE if timeout is None else Deadline(name, timeout)
        # A name that is loaded has been checked.
        plain = type(name) is str and version == "latest" and memory.acquire((name, None), user)
        resident = plain or self._acquire(_key(name, version), user, deadline)
        try:
            if not callable(model := resident.model):
                raise _not_callable(resident)
            if resident.batching:
                return deadline.wait(self._batcher.submit(resident, input, timeout)), resident.lease
            return model(input), resident.lease
        finally:
            memory.release(resident, user)

    @asynccontextmanager
    async def _holding(
        self, name: str, version: Version = "latest", deadline: Deadline = NO_DEADLINE
    ) -> AsyncIterator[Resident]:
        key, release = _key(name, version), partial(self._memory.release, user=ON_EVENT_LOOP)
        resident = self._memory.acquire(key, ON_EVENT_LOOP) or await deadline.await_(
            self._loading.request(key, ON_EVENT_LOOP), unclaimed=release
        )
        try:
            yield resident
        finally:
            release(resident)

    async def _acall(
        self,
        resident: Resident,
        input: Any,
        timeout: float | None,
        deadline: Deadline = NO_DEADLINE,
    ) -> Any:
        if not callable(resident.model):
            raise _not_callable(resident)
        if resident.batching:
            call = self._batcher.submit(resident, input, timeout)
        else:
            context = copy_context()
            call = self._callers.submit(resident, lambda: context.run(resident.model, input))
        try:
            return await deadline.await_(call)
        finally:
            # A running call cannot be stopped, so the model is held until it ends.
            if not call.done:
                self._memory.share(resident, ON_EVENT_LOOP)
                call.when_done(partial(self._memory.release, resident, ON_EVENT_LOOP))

    def _acquire(self, key: Key, user: int, deadline: Deadline) -> Resident:
        if resident := self._memory.acquire(key, user):
            return resident
        with self._admission.stepping_aside():
            loading = self._loading.request(key, user)
            return deadline.wait(loading, unclaimed=partial(self._memory.release, user=user))

    def _preload(self, keys: list[Key]) -> None:
        loads = [self._loading.request(key, ON_EVENT_LOOP) for key in keys]
        for load in loads:  # Each is let go at once, since all of them may not fit together.
            load.when_given(partial(self._memory.release, user=ON_EVENT_LOOP))
        for load in loads:
            load.result()

    def _after_fork(self) -> None:
        self._callers = Lanes("call", ASYNC_CALLS_A_MODEL, ASYNC_CALLS_AT_ONCE)
        self._memory.after_fork()
        self._loading.after_fork()
        self._batcher.after_fork()
        self._link.after_fork()


def _key(name: str, version: Version) -> Key:
    return parse_name(name), None if version == "latest" else parse_version(version)


def _not_callable(resident: Resident) -> BadRequest:
    return BadRequest(
        f"{resident.lease.name!r} was loaded as a {type(resident.model).__name__}, which "
        "cannot be called: have loader= return a function, or reach the object through use()"
    )


def _close_at_exit(reference: "weakref.ref[Predictor]", maker: int) -> None:
    if (predictor := reference()) and os.getpid() == maker:
        predictor.close()


_open: weakref.WeakSet[Predictor] = weakref.WeakSet()


def _after_fork() -> None:
    """A child keeps the loaded models, and makes its threads, locks and connections anew."""
    for predictor in _open:
        predictor._after_fork()


os.register_at_fork(after_in_child=_after_fork)

"""Predictions by name: acquire the model, run it, release it."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from modelshelf_sidecar.contract.names import EVERY_VERSION, Version, parse_name
from modelshelf_sidecar.contract.wire import Refreshed

from ._arguments import CALL_TIMEOUT, LOAD_TIMEOUT, make_config, make_transport
from ._models.budget import Budget
from ._models.cache import MemoryCache
from ._models.calling import Caller
from ._models.config import Config
from ._models.host import ModelHost, parse_key
from ._models.manager import ModelManager
from ._models.meter import MemoryMeter, meter_for
from ._models.reporter import Reporter
from ._sidecar import calls
from ._sidecar.sources import Models
from ._sidecar.transport import Transport
from ._threads.deadline import NO_DEADLINE, Deadline
from .runtimes._base import Description
from .runtimes._interface import Runtime

__all__ = ["Prediction", "Predictor"]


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

    With `workers=`, models run in that many other processes, where a crash or a hang fails only
    the model's own calls. `environments` names other Pythons for them.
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
        workers: int | None = None,
        environments: Mapping[str, str | os.PathLike[str]] | None = None,
        load_timeout: float | str | None = LOAD_TIMEOUT,
        call_timeout: float | str | None = CALL_TIMEOUT,
        idle_timeout: float | str | None = None,
    ) -> None:
        config = make_config(
            memory_budget=memory_budget,
            loader=loader,
            runtime=runtime,
            unloader=unloader,
            size_of=size_of,
            device=device,
            trust_code=trust_code,
            max_batch_size=max_batch_size,
            max_batch_delay=max_batch_delay,
            workers=workers,
            environments=environments,
            load_timeout=load_timeout,
            call_timeout=call_timeout,
            idle_timeout=idle_timeout,
        )
        connect = partial(make_transport, sidecar, token, models, disk_budget, cache_dir)
        self._open(config, connect, [preload] if isinstance(preload, str) else preload)

    @classmethod
    def _from_config(cls, config: Config, connect: Callable[[], Transport]) -> Self:
        """For the gateway, whose sidecar has settings that the public arguments cannot give."""
        predictor = cls.__new__(cls)
        predictor._open(config, connect, preload=())
        return predictor

    def _open(
        self, config: Config, connect: Callable[[], Transport], preload: Iterable[str]
    ) -> None:
        """Puts the parts together. `close` takes them apart in the opposite order."""
        first_keys = [parse_key(name, None) for name in preload]
        with ExitStack() as undo:
            meter: MemoryMeter
            if config.workers:
                from ._workers.runtime import InWorkers  # Imported late, as few programs need it.

                in_workers = InWorkers(config)
                config, meter, pool = in_workers.config, in_workers.meter, in_workers.pool
                undo.callback(pool.close)
                weakref.finalize(self, pool.close_soon).atexit = False
            else:
                meter, pool = meter_for(config.options.device, config.runtime._is_remote), None
            budget = Budget(config.memory_budget, meter.capacity())
            runtime, transport = config.runtime, connect()
            self._transport = transport
            undo.callback(transport.close)
            runtime._open(transport, config.options)
            undo.callback(runtime._close)
            cache = self._cache = MemoryCache(budget, meter, config.unloaders)
            manager = self._manager = ModelManager(transport, config, cache, meter)
            if pool:
                pool.supervise(cache)
            self._caller = Caller(cache)
            self._host = ModelHost(transport, cache, manager, self._caller, config)
            self._reporter = Reporter(transport, cache, manager, runtime._timed_leases)
            if runtime._is_remote:  # so that the server is free for the next predictor
                undo.callback(manager.wait_until_idle)
            undo.callback(self._reporter.close)
            undo.callback(cache.close)
            weakref.finalize(self, self._reporter.stop).atexit = False
            manager.preload(first_keys)
            self._close = undo.pop_all().close
        if runtime._is_remote:  # Else the server would keep the models, and the disk their files.
            atexit.register(_close_at_exit, weakref.ref(self), os.getpid())

    def predict(
        self,
        name: str,
        input: Any,
        version: Version = "latest",
        timeout: float | None = None,
        *,
        method: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Any:
        """Calls the model on `input`. `timeout` limits the wait for its turn, not the call.

        `method`, such as "predict_proba", and `parameters` take the place of the model's own.
        """
        return self._call(name, input, version, timeout, method, parameters)[0]

    def infer(
        self,
        name: str,
        input: Any,
        version: Version = "latest",
        timeout: float | None = None,
        *,
        method: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Prediction:
        """`predict`, with the version that answered."""
        output, description = self._call(name, input, version, timeout, method, parameters)
        return Prediction(output, description.version, description.revision)

    async def apredict(
        self,
        name: str,
        input: Any,
        version: Version = "latest",
        timeout: float | None = None,
        *,
        method: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Any:
        """`predict`, with all the work in other threads. It may be cancelled at any point."""
        return (
            await self.ainfer(name, input, version, timeout, method=method, parameters=parameters)
        ).output

    async def ainfer(
        self,
        name: str,
        input: Any,
        version: Version = "latest",
        timeout: float | None = None,
        *,
        method: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Prediction:
        async with self._host.hold(name, version, timeout) as model:
            output = await model.call(input, model.description.signature.call(method, parameters))
        return Prediction(output, model.description.version, model.description.revision)

    @contextmanager
    def use(
        self, name: str, version: Version = "latest", timeout: float | None = None
    ) -> Iterator[Any]:
        """The loaded object, which stays loaded and on disk for the length of the block."""
        with self._manager.using(parse_key(name, version), Deadline(name, timeout)) as loaded:
            yield loaded.model

    def load(self, name: str, version: Version = "latest", timeout: float | None = None) -> None:
        """Loads the model now, so that its first call need not wait."""
        key, user = parse_key(name, version), threading.get_ident()
        self._cache.release(self._manager.acquire(key, user, Deadline(name, timeout)), user)

    def evict(self, name: str, version: Version = None) -> list[int]:
        """Unloads one version or all, and then removes them from the cache."""
        name, asked = parse_key(name, version)
        self._manager.evict(name, EVERY_VERSION if version is None else asked)
        return self._transport.run(calls.evict(name, version))

    def refresh(self, name: str) -> Refreshed:
        """Asks the source now. What has changed is loaded, and only then swapped in."""
        return self._host.refresh(parse_name(name))

    def stats(self) -> dict[str, Any]:
        """The sidecar's stats, with this predictor's own as "predictor" and "loaded"."""
        loaded = [
            {
                "name": model.files.name,
                "version": model.description.version,
                "revision": model.description.revision,
                "bytes": model.size,
            }
            for model in dict.fromkeys(model for _, model in self._cache.serving())
        ]
        own = {"predictor": self._reporter.summary(), "loaded": loaded}
        return {**self._transport.run(calls.stats()), **own}

    def close(self) -> None:
        """Unloads every model. An embedded sidecar goes with the last predictor that uses it."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self,
        name: str,
        input: Any,
        version: Version,
        timeout: float | None,
        method: object,
        parameters: object,
    ) -> tuple[Any, Description]:
        """Every hit pays for this, so it builds nothing that a hit does not need."""
        user, cache = threading.get_ident(), self._cache
        deadline = NO_DEADLINE if timeout is None else Deadline(name, timeout)
        # A name that is loaded has been checked already.
        hit = type(name) is str and version == "latest" and cache.acquire((name, None), user)
        loaded = hit or self._manager.acquire(parse_key(name, version), user, deadline)
        try:
            about, usual_call = loaded.description, loaded.usual_call
            if method is None and parameters is None and usual_call is not None:
                return usual_call(input), about
            call = about.signature.call(method, parameters)
            if usual_call is None:
                return deadline.wait(self._caller.call(loaded, input, call, deadline)), about
            return loaded.runner._predict(input, call), about
        finally:
            cache.release(loaded, user)


def host_of(predictor: Predictor) -> ModelHost:
    """The internal interface for servers. It works for as long as the predictor is kept open."""
    return predictor._host


def _close_at_exit(reference: "weakref.ref[Predictor]", maker: int) -> None:
    if (predictor := reference()) and os.getpid() == maker:
        predictor.close()

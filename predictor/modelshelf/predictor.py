"""Predictions by name: acquire the model, run it, release it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    InvalidModel,
    ModelNotFound,
    ModelShelfError,
)
from modelshelf_sidecar.contract.names import parse_name, parse_version
from modelshelf_sidecar.contract.wire import Refreshed

from . import _calls, runtimes
from ._calls import Version
from ._embedded import EmbeddedTransport, Models
from ._lease import Lease
from ._memory import Memory
from ._transport import Transport

__all__ = ["Predictor"]


class Predictor:
    """Serves models by name, each loaded on its first call. Safe to share between threads.

    Give `sidecar=` to use a running sidecar. Or give `models=`, a repository or a mapping of names
    to sources, and it starts one, which all predictors with that `cache_dir` share.

    `loader=` turns a model's path into any object, and `predict` calls that object. Without it,
    the format is told from the files; those that can run code load only with `trust_code=True`.
    """

    def __init__(
        self,
        *,
        sidecar: str | None = None,
        token: str | None = None,
        models: Models | None = None,
        disk_budget: str | int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        loader: Callable[[Path], Any] | None = None,
        trust_code: bool = False,
    ) -> None:
        if models is not None and (sidecar, token) != (None, None):
            raise BadRequest("give models= to start a sidecar, or sidecar= and token= to use one")
        if models is None and (disk_budget, cache_dir) != (None, None):
            raise BadRequest(
                "disk_budget= and cache_dir= go with models=: a running sidecar has its own"
            )
        if loader is not None and not callable(loader):
            raise BadRequest("loader= takes a function from a path to a model")
        transport = self._transport = (
            Transport(sidecar, token)
            if models is None
            else EmbeddedTransport(models, cache_dir, disk_budget)
        )
        self._memory = Memory(
            lease=lambda name, version: transport.run(_calls.load(name, version, None)),
            load=partial(_load, loader or partial(runtimes._load, trust_code=trust_code)),
        )

    def predict(
        self, name: str, input: Any, version: Version = "latest", timeout: float | None = None
    ) -> Any:
        """Calls the model on `input`. `timeout` limits the wait for the model, not the call."""
        with self.use(name, version, timeout) as model:
            if not callable(model):
                raise BadRequest(
                    f"{name!r} was loaded as a {type(model).__name__}, which cannot be called: "
                    "have loader= return a function, or reach the object through use()"
                )
            return model(input)

    @contextmanager
    def use(
        self, name: str, version: Version = "latest", timeout: float | None = None
    ) -> Iterator[Any]:
        """The loaded object, which stays loaded and on disk for the length of the block."""
        key = parse_name(name), parse_version(version)
        resident = self._memory.acquire(key, timeout and _calls.parse_timeout(timeout))
        try:
            yield resident.model
        finally:
            self._memory.release(resident)

    def load(self, name: str, version: Version = "latest", timeout: float | None = None) -> None:
        """Loads the model now, so that its first call need not wait."""
        with self.use(name, version, timeout):
            pass

    def evict(self, name: str, version: Version = None) -> list[int]:
        """Unloads one version or all, and then removes them from the cache."""
        self._memory.evict(parse_name(name), "all" if version is None else parse_version(version))
        return self._transport.run(_calls.evict(name, version))

    def refresh(self, name: str) -> Refreshed:
        """Asks the source now. What has changed is loaded, and only then swapped in."""
        name = parse_name(name)
        try:
            refreshed = self._transport.run(_calls.refresh(name))
        except ModelNotFound:
            self._follow(name)
            raise
        self._follow(name)
        return refreshed

    def stats(self) -> dict[str, Any]:
        """The sidecar's stats, and under "loaded" the models in this predictor's memory."""
        loaded = [
            {"name": lease.name, "version": lease.version, "revision": lease.revision}
            for lease in self._memory.loaded()
        ]
        return {**self._transport.run(_calls.stats()), "loaded": loaded}

    def close(self) -> None:
        """Unloads every model. An embedded sidecar goes with the last predictor that uses it."""
        self._memory.close()
        if isinstance(self._transport, EmbeddedTransport):
            self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self, name: str) -> None:
        """Brings the loaded versions of a model in line with the sidecar's."""
        for key in self._memory.keys(name):
            try:
                self._memory.renew(key)
            except ModelNotFound:
                self._memory.forget(key)


def _load(loader: Callable[[Path], Any], lease: Lease) -> Any:
    try:
        return loader(lease.path)
    except Exception as error:
        cause = error if isinstance(error, ModelShelfError) else f"{type(error).__name__}: {error}"
        raise InvalidModel(
            f"cannot load {lease.name!r} version {lease.version} from {lease.path}: {cause}"
        ) from error

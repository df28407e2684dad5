"""Checks a Predictor's arguments, and makes the parts that depend on which were given."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.sizes import parse_size

from ._sidecar.sources import Models, source_flags
from ._sidecar.transport import Transport
from .runtimes._interface import InProcess, Runtime

DEFAULT_BATCH_SIZE = 32
DEFAULT_BATCH_DELAY = 0.005
_MAX_BATCH_DELAY = 30


def transport(
    sidecar: str | Transport | None,
    token: str | None,
    models: Models | None,
    disk_budget: str | int | None,
    cache_dir: str | os.PathLike[str] | None,
) -> Transport:
    if isinstance(sidecar, Transport):  # the gateway's
        return sidecar
    if models is None:
        if (disk_budget, cache_dir) != (None, None):
            raise BadRequest(
                "disk_budget= and cache_dir= go with models=: a running sidecar has its own"
            )
        return Transport(sidecar, token)
    if (sidecar, token) != (None, None):
        raise BadRequest("give models= to start a sidecar, or sidecar= and token= to use one")
    from ._sidecar.embedded import EmbeddedTransport  # Imported late, as only this use needs it.

    budget = None if disk_budget is None else parse_size(disk_budget)
    return EmbeddedTransport(source_flags(models), cache_dir, budget)


def batching(size: int | None, delay: float | None) -> tuple[int, float] | None:
    if size is None and delay is None:
        return None
    size = DEFAULT_BATCH_SIZE if size is None else size
    delay = DEFAULT_BATCH_DELAY if delay is None else delay
    if type(size) is not int or size < 1:
        raise BadRequest(f"max_batch_size={size!r:.40} must be a whole number, at least 1")
    if not isinstance(delay, int | float) or not 0 <= delay <= _MAX_BATCH_DELAY:
        raise BadRequest(
            f"max_batch_delay={delay!r:.40} must be from 0 to {_MAX_BATCH_DELAY} seconds: "
            "100 ms is 0.1"
        )
    return size, delay


def runtime(given: object, loader: Callable[[Path], Any] | None) -> Runtime:
    if given is None:
        return InProcess(loader)
    if not isinstance(given, Runtime):
        raise BadRequest(
            "runtime= takes one made from modelshelf.servers, such as Triton(...): "
            "give a function of your own as loader="
        )
    if loader:
        raise BadRequest("give loader= or runtime=, as each is a way to load")
    return given


def check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise BadRequest(f"{name}= takes a function, not a {type(function).__name__}")

"""Checks a Predictor's arguments, and turns them into its configuration and its transport."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.durations import parse_duration
from modelshelf_sidecar.contract.environments import parse_environments
from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.sizes import parse_size
from modelshelf_sidecar.model_settings.record import MAX_BATCH_DELAY

from ._models.config import Config, Timing, WorkerSettings
from ._sidecar.sources import Models, source_flags
from ._sidecar.transport import Transport
from .runtimes._base import DEFAULT_BATCH_DELAY, DEFAULT_BATCH_SIZE, Batching
from .runtimes._interface import InProcess, Runtime
from .runtimes._options import Options

LOAD_TIMEOUT, CALL_TIMEOUT = 600, 300
MAX_WORKERS = 256


def make_config(
    *,
    memory_budget: str | int | None = None,
    loader: Callable[[Path], Any] | None = None,
    runtime: Runtime | None = None,
    unloader: Callable[[Any], object] | None = None,
    size_of: Callable[[Any], int] | None = None,
    device: str = "cpu",
    trust_code: bool = False,
    max_batch_size: int | None = None,
    max_batch_delay: float | None = None,
    workers: int | None = None,
    environments: Mapping[str, str | os.PathLike[str]] | None = None,
    load_timeout: float | str | None = LOAD_TIMEOUT,
    call_timeout: float | str | None = CALL_TIMEOUT,
    idle_timeout: float | str | None = None,
    after_import: Callable[[], None] | None = None,
    timing: Timing | None = None,
) -> Config:
    """All but the last two are the Predictor's public arguments."""
    _check_functions(loader=loader, unloader=unloader, size_of=size_of)
    options = Options(device, trust_code, must_outlast_overwrite=True, after_import=after_import)
    budget = None if memory_budget is None else parse_size(memory_budget)
    runtime = _runtime(runtime, loader)
    if runtime._is_remote:  # It has the server's memory to itself, and shares with no predictor.
        budget = budget or parse_size("50%")
    batching = _batching(max_batch_size, max_batch_delay)
    limits = _seconds("load_timeout", load_timeout), _seconds("call_timeout", call_timeout)
    pool = _workers(workers, parse_environments(environments or {}), *limits, runtime)
    idle, timing = _seconds("idle_timeout", idle_timeout), timing or Timing()
    return Config(runtime, options, budget, unloader, size_of, batching, timing, idle, pool)


def make_transport(
    sidecar: str | None,
    token: str | None,
    models: Models | None,
    disk_budget: str | int | None,
    cache_dir: str | os.PathLike[str] | None,
) -> Transport:
    """With `models`, this starts a sidecar or joins the one that the cache folder has."""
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


def _batching(size: int | None, delay: float | None) -> Batching | None:
    if size is None and delay is None:
        return None
    size = DEFAULT_BATCH_SIZE if size is None else size
    delay = DEFAULT_BATCH_DELAY if delay is None else delay
    if type(size) is not int or size < 1:
        raise BadRequest(f"max_batch_size={size!r:.40} must be a whole number, at least 1")
    if not isinstance(delay, int | float) or not 0 <= delay <= MAX_BATCH_DELAY:
        raise BadRequest(
            f"max_batch_delay={delay!r:.40} must be from 0 to {MAX_BATCH_DELAY} seconds: "
            "100 ms is 0.1"
        )
    return Batching(size, delay)


def _workers(
    count: int | None,
    environments: dict[str, str],
    load_timeout: float | None,
    call_timeout: float | None,
    runtime: Runtime,
) -> WorkerSettings | None:
    """A model server runs the models in processes of its own, so it needs none."""
    if count is not None and (type(count) is not int or not 0 <= count <= MAX_WORKERS):
        raise BadRequest(f"workers={count!r:.40} must be a whole number from 0 to {MAX_WORKERS}")
    if count and not runtime._is_remote:
        return WorkerSettings(count, environments, load_timeout, call_timeout)
    for name, is_given in {
        "environments=": bool(environments),
        "load_timeout=": load_timeout not in (None, LOAD_TIMEOUT),
        "call_timeout=": call_timeout not in (None, CALL_TIMEOUT),
    }.items():
        if is_given and runtime._is_remote:
            raise BadRequest(f"{name} is for workers, which a model server has no use for: drop it")
        if is_given:
            raise BadRequest(f"{name} needs other processes: give workers= with 1 or more")
    return None


def _seconds(name: str, value: float | str | None) -> float | None:
    """None for no limit, which 0 stands for too."""
    seconds = parse_duration(value) if isinstance(value, str) else value
    if seconds is not None and not (type(seconds) in (int, float) and seconds >= 0):
        raise BadRequest(f"{name}={value!r:.40} must be a number of seconds, or None")
    return None if seconds in (0, math.inf) else seconds


def _runtime(given: object, loader: Callable[[Path], Any] | None) -> Runtime:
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


def _check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise BadRequest(f"{name}= takes a function, not a {type(function).__name__}")

"""What the gateway does before it says that it is ready."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial

from modelshelf_sidecar.contract.errors import ModelNotFound, ModelShelfError, SidecarUnavailable
from modelshelf_sidecar.shared.backoff import Backoff

from .._protocols.messages import for_callers, with_flags
from ._routes import Gateway

log = logging.getLogger("modelshelf")

_RETRY = Backoff(first=0.5, longest=10)
_SIDECAR_SECONDS = 0.5


async def preload(gateway: Gateway, names: Collection[str], is_required: bool) -> None:
    """Once it has ended, no outage of the sidecar or a source makes the gateway unready."""

    async def load(name: str) -> None:
        async with gateway.models.hold(name):
            pass

    async def list_source() -> None:
        with suppress(ModelNotFound):  # An empty repository may be filled later.
            await gateway.models.names()

    steps = {name: partial(load, name) for name in names}
    if is_required and not steps:
        await _keep_trying(gateway, "", list_source, is_required)
    await asyncio.gather(
        *(_keep_trying(gateway, n, step, is_required) for n, step in steps.items())
    )
    gateway.is_started = True


async def _keep_trying(
    gateway: Gateway, name: str, step: Callable[[], Awaitable[None]], is_required: bool
) -> None:
    what, pause = f"the preload {name!r}" if name else "the listing of the models", None
    while True:
        try:
            await step()
            break
        except SidecarUnavailable:  # It may start after us.
            gateway.obstacles[name] = f"{what} waits for the sidecar"
            await asyncio.sleep(_SIDECAR_SECONDS)
            continue
        except Exception as cause:  # Nobody awaits this task.
            error = cause if isinstance(cause, ModelShelfError) else ModelShelfError(repr(cause))
        if not is_required:
            log.warning("going on without %r in memory: %s", name, error)
            break
        obstacle = with_flags(f"{what} fails: {for_callers(error, name)}")
        if obstacle != gateway.obstacles.get(name):
            log.warning("not ready, as %s fails: %s", what, error)
        gateway.obstacles[name] = obstacle
        await asyncio.sleep(pause := _RETRY.after(pause))
    gateway.obstacles.pop(name, None)

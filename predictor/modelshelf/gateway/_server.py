"""The gateway as a process: it listens, preloads, and on a signal ends what it has begun."""

import asyncio
import logging
import signal
from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import partial

import uvloop

from modelshelf_sidecar.contract.addresses import Address, TcpAddress
from modelshelf_sidecar.contract.errors import ModelShelfError, SidecarUnavailable
from modelshelf_sidecar.shared.descriptors import allow_more_descriptors
from modelshelf_sidecar.shared.http_server.guard import Guard
from modelshelf_sidecar.shared.http_server.listening import listen

from .._models.host import ModelHost
from ._app import make_server
from ._limits import RequestLimiter, Timeouts
from ._routes import Gateway

log = logging.getLogger("modelshelf")

_RETRY_SECONDS = 0.5


def serve(
    models: ModelHost,
    timeouts: Timeouts,
    address: Address,
    token: str | None,
    preload: Iterable[str],
) -> None:
    allow_more_descriptors()
    guard = Guard(token, on_tcp=isinstance(address, TcpAddress), whose="gateway")
    uvloop.run(_serve(Gateway(models, timeouts), guard, address, preload))


async def _serve(gateway: Gateway, guard: Guard, address: Address, preload: Iterable[str]) -> None:
    signalled, limiter = asyncio.Event(), RequestLimiter()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)

    drain = partial(limiter.drain, gateway.timeouts.drain, hurry=signalled)
    async with AsyncExitStack() as stack:
        address = await listen(stack, make_server(gateway, guard, limiter), address, drain=drain)
        log.info("the gateway answers at %s", address)
        warming = asyncio.create_task(_warm_up(gateway, preload))
        await signalled.wait()
        signalled.clear()
        warming.cancel()
        gateway.is_started = False


async def _warm_up(gateway: Gateway, names: Iterable[str]) -> None:
    async def load(name: str) -> None:
        while True:
            try:
                async with gateway.models.hold(name):
                    return
            except SidecarUnavailable:  # It may start after us.
                await asyncio.sleep(_RETRY_SECONDS)
            except ModelShelfError as error:
                log.warning("going on without %r in memory: %s", name, error)
                return
            except Exception:  # Nobody awaits this task, and the gateway must still become ready.
                log.exception("going on without %r in memory", name)
                return

    await asyncio.gather(*map(load, names))
    gateway.is_started = True

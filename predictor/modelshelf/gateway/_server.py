"""The gateway as a process: it listens, preloads, and on a signal ends what it has begun."""

import asyncio
import logging
import signal
from contextlib import AsyncExitStack
from typing import NamedTuple

import uvloop

from modelshelf_sidecar.contract.addresses import Address, TcpAddress
from modelshelf_sidecar.shared.descriptors import allow_more_descriptors
from modelshelf_sidecar.shared.http_server.guard import Guard
from modelshelf_sidecar.shared.http_server.listening import listen

from ._app import make_server
from ._limits import RequestLimiter
from ._observer import Observer
from ._preload import preload
from ._routes import Gateway

log = logging.getLogger("modelshelf")


class Serving(NamedTuple):
    address: Address
    grpc_address: Address | None
    token: str | None
    preload: tuple[str, ...]
    requires_preload: bool
    has_access_log: bool


def serve(gateway: Gateway, how: Serving) -> None:
    allow_more_descriptors()
    uvloop.run(_serve(gateway, how))


async def _serve(gateway: Gateway, how: Serving) -> None:
    signalled, limiter = asyncio.Event(), RequestLimiter()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    guard = Guard(how.token, on_tcp=isinstance(how.address, TcpAddress), whose="gateway")
    observer, grpc_server = Observer(gateway.models, how.has_access_log), None

    async def drain() -> None:
        if grpc_server:
            grpc_server.refuse_new_calls(gateway.timeouts.drain)
        await limiter.drain(gateway.timeouts.drain, hurry=signalled)

    async with AsyncExitStack() as stack:
        if how.grpc_address:
            from ._grpc.server import GrpcServer  # Imported late, as it is an extra.

            grpc_server = GrpcServer(gateway, guard, limiter, observer)
            log.info("its gRPC port is %s", await grpc_server.listen(stack, how.grpc_address))
        server = make_server(gateway, guard, limiter, observer)
        log.info("the gateway answers at %s", await listen(stack, server, how.address, drain=drain))
        warming = asyncio.create_task(preload(gateway, how.preload, how.requires_preload))
        await signalled.wait()
        signalled.clear()
        warming.cancel()
        gateway.is_started = False

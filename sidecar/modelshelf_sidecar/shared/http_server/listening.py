"""Listening on an address, over TCP or a Unix socket."""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from aiohttp import web

from ...contract.addresses import Address, TcpAddress, UnixAddress
from ...contract.errors import BadRequest
from ...contract.owner import unlink_if_same

_GOODBYE_SECONDS = 2


async def listen(
    stack: AsyncExitStack,
    server: web.Server,
    address: Address,
    private: bool = False,
    drain: Callable[[], Awaitable[None]] | None = None,
) -> Address:
    """Returns the address that it got, which differs for port 0.

    `drain` runs when no new connection is taken, and the open ones are still read. aiohttp's own
    wait would leave a body that is on its way unread.
    """
    runner = web.ServerRunner(server, shutdown_timeout=_GOODBYE_SECONDS)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    site: web.BaseSite
    try:
        if isinstance(address, TcpAddress):
            await (site := web.TCPSite(runner, address.host, address.port, backlog=4096)).start()
            address = TcpAddress(address.host, runner.addresses[0][1])
        else:
            _refuse_live_socket(address)
            await (site := web.UnixSite(runner, address.path, backlog=4096)).start()
            stack.callback(unlink_if_same, address.path, address.path.stat())
            # A named socket is as open as loopback is: its folder decides who gets to it.
            address.path.chmod(0o600 if private else 0o666)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise BadRequest(f"cannot listen on {address}: {cause}; choose another address") from None
    if drain:
        stack.push_async_callback(drain)
        stack.push_async_callback(site.stop)
    return address


def _refuse_live_socket(address: UnixAddress) -> None:
    """asyncio replaces a socket's file, even while another server listens on it."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(address.path)) == 0:
            raise OSError("another server listens there")

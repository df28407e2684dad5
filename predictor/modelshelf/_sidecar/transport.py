"""Carries a call's requests to the sidecar: once blocking, and once for asyncio.

Each request has a connection of its own. That costs little on localhost, and it leaves nothing for
threads or event loops to share, for a fork to inherit or for a restart to break.
"""

import os
import socket
from contextlib import ExitStack
from typing import TypeVar

from modelshelf_sidecar.contract.addresses import (
    DEFAULT_ADDRESS,
    UnixAddress,
    parse_address,
    parse_token,
    read_token,
)
from modelshelf_sidecar.contract.errors import SidecarUnavailable
from modelshelf_sidecar.contract.locations import parse_path

from .calls import Call, Request, Response

T = TypeVar("T")

_CONNECT_SECONDS = 10


class _Transport:
    def __init__(self, sidecar: str | None, token: str | None) -> None:
        self.address = parse_address(
            sidecar or os.environ.get("MODELSHELF_SIDECAR", "").strip() or DEFAULT_ADDRESS
        )
        self._headers = {"Content-Type": "application/json"}
        if token is None and (token_file := os.environ.get("MODELSHELF_TOKEN_FILE", "").strip()):
            token = read_token(parse_path(token_file))
        if token:
            self._headers["Authorization"] = f"Bearer {parse_token(token)}"

    def _no_answer(self, error: Exception) -> SidecarUnavailable:
        cause = getattr(error, "strerror", None) or type(error).__name__
        return SidecarUnavailable(
            f"no answer from a sidecar at {self.address} ({cause}): "
            "start one with `modelshelf serve`, or check the address"
        )


class Transport(_Transport):
    def run(self, call: Call[T]) -> T:
        try:
            request = next(call)
            while True:
                request = call.send(self._send(request))
        except StopIteration as done:
            result: T = done.value
            return result

    def passive(self) -> "Transport":
        """A way to the same sidecar that never starts it."""
        return self

    def revive(self) -> None:
        """Starts the sidecar, if it is ours to start."""

    def close(self) -> None:
        """Nothing outlasts a call here."""

    def open_stream(self, target: str) -> socket.socket:
        """A socket that has the body of an endless answer to read."""
        import http.client

        # HTTP/1.0 has no chunks, so the socket carries the body as it is.
        lines = [f"GET {target} HTTP/1.0", *map(": ".join, self._headers.items()), "", ""]
        with ExitStack() as unless_open:
            link = unless_open.enter_context(self.connect())
            link.settimeout(_CONNECT_SECONDS)
            link.sendall("\r\n".join(lines).encode())
            with link.makefile("rb", buffering=0) as answer:
                status = answer.readline(1024)
                http.client.parse_headers(answer)
            if status.split()[1:2] != [b"200"]:
                raise SidecarUnavailable(f"{self.address} answers {status!r:.80} to {target}")
            unless_open.pop_all()
        return link

    def connect(self) -> socket.socket:
        if not isinstance(self.address, UnixAddress):
            link = socket.create_connection(
                (self.address.host, self.address.port), _CONNECT_SECONDS
            )
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return link
        link = socket.socket(socket.AF_UNIX)
        try:
            link.connect(str(self.address.path))
        except OSError:
            link.close()
            raise
        return link

    def _send(self, request: Request) -> Response:
        import http.client  # Imported late: with ssl and email, it is a third of our import time.

        address = self.address
        host = (
            ("localhost", 80) if isinstance(address, UnixAddress) else (address.host, address.port)
        )
        connection = http.client.HTTPConnection(*host)
        try:
            connection.sock = self.connect()
            connection.sock.settimeout(request.timeout)
            connection.request(request.method, request.target, request.body, self._headers)
            response = connection.getresponse()
            return Response(response.status, response.read())
        except (OSError, http.client.HTTPException) as error:
            raise self._no_answer(error) from None
        finally:
            connection.close()


class AsyncTransport(_Transport):
    async def run(self, call: Call[T]) -> T:
        try:
            request = next(call)
            while True:
                request = call.send(await self._send(request))
        except StopIteration as done:
            result: T = done.value
            return result

    async def _send(self, request: Request) -> Response:
        # Imported late, since it is most of the SDK's import time and many programs never need it.
        import aiohttp
        from yarl import URL

        address = self.address
        base, connector = str(address), None
        if isinstance(address, UnixAddress):
            base, connector = "http://localhost", aiohttp.UnixConnector(str(address.path))
        try:
            async with (
                aiohttp.ClientSession(connector=connector, headers=self._headers) as session,
                session.request(
                    request.method,
                    URL(f"{base}{request.target}", encoded=True),
                    data=request.body,
                    timeout=aiohttp.ClientTimeout(request.timeout, sock_connect=_CONNECT_SECONDS),
                    allow_redirects=False,
                ) as response,
            ):
                return Response(response.status, await response.read())
        except (OSError, aiohttp.ClientError) as error:
            raise self._no_answer(error) from None

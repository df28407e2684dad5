"""Carries a call's requests to the sidecar: once blocking, and once for asyncio.

Each request has a connection of its own. That costs little on localhost, and it leaves nothing for
threads or event loops to share, for a fork to inherit or for a restart to break.
"""

import logging
import math
import os
import select
import socket
import time
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from modelshelf_sidecar.contract.addresses import (
    DEFAULT_ADDRESS,
    UnixAddress,
    parse_address,
    parse_token,
    read_token,
)
from modelshelf_sidecar.contract.errors import SidecarUnavailable
from modelshelf_sidecar.contract.locations import parse_path

from .calls import Call, Pause, Request, Response
from .encoding import check_encodable

log = logging.getLogger("modelshelf")

T = TypeVar("T")

_CONNECT_SECONDS = 10


class Heartbeat(NamedTuple):
    """How a sidecar that is frozen is told from one that is busy with a long fetch.

    While a request waits, the sidecar is pinged every `interval` seconds. The request fails if a
    ping has no answer within `timeout` seconds.
    """

    interval: float = 1.0
    timeout: float = 5.0


class _Transport:
    def __init__(
        self, sidecar: str | None, token: str | None, heartbeat: Heartbeat | None = None
    ) -> None:
        self.address = parse_address(
            sidecar or os.environ.get("MODELSHELF_SIDECAR", "").strip() or DEFAULT_ADDRESS
        )
        if isinstance(self.address, UnixAddress):
            check_encodable(self.address.path)
        self._headers = {"Content-Type": "application/json"}
        if token is None and (token_file := os.environ.get("MODELSHELF_TOKEN_FILE", "").strip()):
            token = read_token(parse_path(token_file))
        if token:
            self._headers["Authorization"] = f"Bearer {parse_token(token)}"
        self._heartbeat = heartbeat or Heartbeat()
        self._ping = Request("GET", "/healthz", timeout=self._heartbeat.timeout)
        self._answered_at = 0.0
        self._is_frozen = False
        self.outage: str | None = None  # why the last request had no answer, until one has

    def _is_ping_due(self, request: Request) -> bool:
        """Any answer shows that the sidecar runs, so requests that wait together share a ping."""
        silence = time.monotonic() - self._answered_at
        return request is not self._ping and silence >= self._heartbeat.interval

    def _answered(self, status: int, body: bytes) -> Response:
        self._answered_at, self._is_frozen, self.outage = time.monotonic(), False, None
        return Response(status, body)

    def _no_answer(self, request: Request, error: Exception) -> SidecarUnavailable:
        if request is self._ping and isinstance(error, TimeoutError):
            message = (
                f"the sidecar at {self.address} takes connections, but has answered nothing for "
                f"{request.timeout:g} s: see whether its process is stopped, or restart it"
            )
            if not self._is_frozen:
                self._is_frozen = True
                log.warning("%s", message)
        else:
            cause = getattr(error, "strerror", None) or type(error).__name__
            message = (
                f"no answer from a sidecar at {self.address} ({cause}): "
                "start one with `modelshelf serve`, or check the address"
            )
        self.outage = message
        return SidecarUnavailable(message)


class Transport(_Transport):
    def run(self, call: Call[T]) -> T:
        try:
            step = next(call)
            while True:
                if isinstance(step, Pause):
                    time.sleep(step.seconds)
                    step = next(call)
                    continue
                try:
                    response = self._send(step)
                except SidecarUnavailable as error:
                    step = call.throw(error)
                else:
                    step = call.send(response)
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
            connection = unless_open.enter_context(self.connect())
            connection.settimeout(_CONNECT_SECONDS)
            connection.sendall("\r\n".join(lines).encode())
            with connection.makefile("rb", buffering=0) as answer:
                status = answer.readline(1024)
                http.client.parse_headers(answer)
            if status.split()[1:2] != [b"200"]:
                raise SidecarUnavailable(f"{self.address} answers {status!r:.80} to {target}")
            unless_open.pop_all()
        return connection

    def connect(self) -> socket.socket:
        if not isinstance(self.address, UnixAddress):
            connection = socket.create_connection(
                (self.address.host, self.address.port), _CONNECT_SECONDS
            )
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return connection
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(self.address.path))
        except OSError:
            connection.close()
            raise
        return connection

    def _send(self, request: Request) -> Response:
        """A subclass may add to this. Pings go straight to `_exchange`."""
        return self._exchange(request)

    def _exchange(self, request: Request) -> Response:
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
            self._wait_for_answer(connection.sock, request)
            response = connection.getresponse()
            return self._answered(response.status, response.read())
        except (OSError, http.client.HTTPException) as error:
            raise self._no_answer(request, error) from None
        finally:
            connection.close()

    def _wait_for_answer(self, connection: socket.socket, request: Request) -> None:
        deadline = time.monotonic() + (math.inf if request.timeout is None else request.timeout)
        answer = select.poll()
        answer.register(connection, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            if answer.poll(1000 * min(left, self._heartbeat.interval)):
                return
            if self._is_ping_due(request):
                try:
                    self._exchange(self._ping)
                except SidecarUnavailable:
                    # A sidecar that is stopping refuses the ping, and may still answer the request.
                    if self._is_frozen and not answer.poll(0):
                        raise
        raise TimeoutError


class AsyncTransport(_Transport):
    async def run(self, call: Call[T]) -> T:
        import asyncio  # Imported late, as a program without a loop should not pay for it.

        try:
            step = next(call)
            while True:
                if isinstance(step, Pause):
                    await asyncio.sleep(step.seconds)
                    step = next(call)
                    continue
                try:
                    response = await self._send(step)
                except SidecarUnavailable as error:
                    step = call.throw(error)
                else:
                    step = call.send(response)
        except StopIteration as done:
            result: T = done.value
            return result

    async def _send(self, request: Request) -> Response:
        import asyncio

        answer = asyncio.create_task(self._exchange(request))
        try:
            while not (await asyncio.wait([answer], timeout=self._heartbeat.interval))[0]:
                if self._is_ping_due(request):
                    try:
                        await self._exchange(self._ping)
                    except SidecarUnavailable:
                        if self._is_frozen and not answer.done():
                            raise
            return answer.result()
        finally:
            answer.cancel()

    async def _exchange(self, request: Request) -> Response:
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
                return self._answered(response.status, await response.read())
        except (OSError, aiohttp.ClientError) as error:
            raise self._no_answer(request, error) from None

"""Closes the connections whose clients keep the gateway waiting."""

import asyncio
import resource
from collections.abc import Awaitable, Callable
from itertools import islice, takewhile

from aiohttp import web

from ._limits import Timeouts

MAX_CONNECTIONS = 10_000


class Server(web.Server):
    """A connection either has a request that we work on, or it waits for its client."""

    def __init__(
        self,
        serve: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        timeouts: Timeouts,
    ) -> None:
        # A call that has not begun is dropped when its caller hangs up.
        super().__init__(serve, access_log=None, handler_cancellation=True, auto_decompress=False)
        self._timeouts, self._events = timeouts, asyncio.get_running_loop()
        # Leases and workers need descriptors too.
        self._limit = min(MAX_CONNECTIONS, abs(resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 2)
        self._open: dict[web.RequestHandler, asyncio.Transport] = {}
        # When each is closed, the earliest first: those within a request, and those between two.
        self._silent: dict[web.RequestHandler, float] = {}
        self._idle: dict[web.RequestHandler, float] = {}
        self._close_overdue()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self._open) >= self._limit:
            if (longest := self._longest_silent()) is None:
                transport.abort()
                return
            self._close(longest)
        self._open[handler] = transport
        self.await_more(handler)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self.work_on(handler)
        self._open.pop(handler, None)

    def work_on(self, connection: web.RequestHandler) -> None:
        self._silent.pop(connection, None)
        self._idle.pop(connection, None)

    def await_more(self, connection: web.RequestHandler) -> None:
        """The client is to send or read the next piece."""
        self.work_on(connection)
        if connection in self._open:
            self._silent[connection] = self._events.time() + self._timeouts.silence

    def await_next_request(self, connection: web.RequestHandler) -> None:
        self.work_on(connection)
        if connection in self._open:
            self._idle[connection] = self._events.time() + self._timeouts.keep_alive

    def _longest_silent(self) -> web.RequestHandler | None:
        kinds = (self._silent, self._timeouts.silence), (self._idle, self._timeouts.keep_alive)
        since = {c: due - limit for kind, limit in kinds for c, due in islice(kind.items(), 1)}
        return min(since, key=since.__getitem__, default=None)

    def _close_overdue(self) -> None:
        now = self._events.time()
        for waiting in self._silent, self._idle:
            for connection, _ in list(takewhile(lambda entry: entry[1] <= now, waiting.items())):
                self._close(connection)
        self._events.call_later(min(self._timeouts.silence / 4, 1), self._close_overdue)

    def _close(self, connection: web.RequestHandler) -> None:
        self.work_on(connection)
        self._open.pop(connection).abort()

"""A helper process: it decrypts many connections into buffers that it shares with the sidecar.

It has one thread, so nothing fights over its GIL. It opens no connection and writes no file, and
it ends when the sidecar's end of its standard input closes.
"""

import json
import mmap
import os
import select
import socket
import ssl
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from . import messages
from .messages import Kind
from .trust import Trust, context_for, name_of

T = TypeVar("T")

# After this long, a buffer that is only partly filled is handed over too. So the sidecar can tell
# a slow connection from a silent one.
_PATIENCE_SECONDS = 0.1
_A_MESSAGE = 0  # what a connection waits for, if it is no event on its TLS socket

# It yields what it waits for, and is told whether patience has run out.
_Steps = Generator[int, bool, None]


class _Connection:
    def __init__(self, tcp: int, channel: int, memory: int) -> None:
        self.descriptors = tcp, channel
        self._tcp, self._channel = socket.socket(fileno=tcp), socket.socket(fileno=channel)
        self._tcp.setblocking(False)
        self._buffer = memoryview(mmap.mmap(memory, messages.BUFFER_BYTES))
        os.close(memory)
        self._reached = 0
        self.steps = self._serve()
        self.waits_for = next(self.steps)

    def close(self) -> None:
        self.steps.close()
        self._tcp.close()
        self._channel.close()

    def _serve(self) -> _Steps:
        try:
            while True:
                yield _A_MESSAGE
                kind, data, self._reached, end = messages.receive(self._channel)
                if kind == Kind.SEND:
                    while data:
                        data = data[(yield from _when_ready(partial(self._tls.write, data))) :]
                    continue
                if kind == Kind.OPEN:
                    yield from self._open(*json.loads(data))
                else:
                    yield from self._fill(end if kind == Kind.FILL else self._reached + 1, end)
                messages.send(self._channel, Kind.DONE, end=self._reached)
        except (OSError, ValueError) as error:
            with suppress(OSError):
                fault = name_of(error).encode()
                messages.send(self._channel, Kind.FAILED, fault, end=self._reached)

    def _open(self, host: str, trust: list[Any]) -> _Steps:
        self._tcp = self._tls = context_for(Trust(*trust)).wrap_socket(
            self._tcp, server_hostname=host, do_handshake_on_connect=False
        )
        yield from _when_ready(self._tls.do_handshake)

    def _fill(self, least: int, end: int) -> _Steps:
        read: Callable[..., Any] = self._tls.read  # Given a buffer, it returns a count.
        buffer, start = self._buffer, self._reached
        while True:
            try:
                while self._reached < least and (
                    count := read(end - self._reached, buffer[self._reached :])
                ):
                    self._reached += count
                return
            except ssl.SSLWantReadError:
                event = select.POLLIN
            except ssl.SSLWantWriteError:
                event = select.POLLOUT
            if (yield event) and self._reached > start:
                return


def _when_ready(attempt: Callable[[], T]) -> Generator[int, bool, T]:
    while True:
        try:
            return attempt()
        except ssl.SSLWantReadError:
            yield select.POLLIN
        except ssl.SSLWantWriteError:
            yield select.POLLOUT


class _Loop:
    def __init__(self, sidecar: socket.socket) -> None:
        self._sidecar, self._poller = sidecar, select.poll()
        self._poller.register(sidecar, select.POLLIN)
        self._owners: dict[int, _Connection] = {}  # by each of their descriptors
        self._reading: set[_Connection] = set()

    def run(self) -> None:
        patient_until = 0.0
        while True:
            events = dict(self._poller.poll(_PATIENCE_SECONDS * 1000 if self._reading else None))
            has_news = events.pop(self._sidecar.fileno(), 0)
            for connection in {self._owners[descriptor] for descriptor in events}:
                if events.get(connection.descriptors[1], 0) & ~select.POLLIN:  # It has hung up.
                    self._close(connection)
                else:
                    self._advance(connection, False)
            if has_news and not self._accept():
                return
            if time.monotonic() > patient_until:
                patient_until = time.monotonic() + _PATIENCE_SECONDS
                for connection in list(self._reading):
                    self._advance(connection, True)

    def _accept(self) -> bool:
        """False once the sidecar is gone."""
        data, descriptors, *_ = socket.recv_fds(self._sidecar, 1, 3)
        if data == messages.PING:
            self._sidecar.sendall(data)
        elif data:
            connection = _Connection(*descriptors)
            self._owners |= dict.fromkeys(connection.descriptors, connection)
            self._poller.register(connection.descriptors[1], select.POLLIN)
        return bool(data)

    def _advance(self, connection: _Connection, is_late: bool) -> None:
        try:
            wanted = connection.steps.send(is_late)
        except StopIteration:
            self._close(connection)
            return
        if wanted != connection.waits_for:
            self._watch(connection, wanted)

    def _watch(self, connection: _Connection, wanted: int) -> None:
        tcp, channel = connection.descriptors
        connection.waits_for = wanted
        self._poller.register(channel, 0 if wanted else select.POLLIN)  # A hang-up always shows.
        if wanted:
            self._poller.register(tcp, wanted)
            self._reading.add(connection)
        elif connection in self._reading:
            self._poller.unregister(tcp)
            self._reading.remove(connection)

    def _close(self, connection: _Connection) -> None:
        self._watch(connection, _A_MESSAGE)
        self._poller.unregister(connection.descriptors[1])
        for descriptor in connection.descriptors:
            del self._owners[descriptor]
        connection.close()


def main() -> None:
    sidecar = socket.socket(fileno=0)
    with suppress(ConnectionError):
        sidecar.sendall(b".")
        _Loop(sidecar).run()

"""One open connection, whether this process reads it or a TLS helper does."""

import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol


class Link(Protocol):
    def send(self, request: bytes) -> None: ...

    def receive(self, most: int) -> bytes:
        """What has come so far, which is nothing only at the end."""

    def buffer(self, size: int) -> memoryview:
        """One for `fill`, of at most that size."""

    def fill(self, buffer: memoryview, start: int, end: int) -> int:
        """Reads into that part of the buffer, and gives the count, which is 0 only at the end."""

    def close(self) -> None: ...


class SocketLink:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def send(self, request: bytes) -> None:
        self._socket.sendall(request)

    def receive(self, most: int) -> bytes:
        return self._socket.recv(most)

    def buffer(self, size: int) -> memoryview:
        return memoryview(bytearray(size))

    def fill(self, buffer: memoryview, start: int, end: int) -> int:
        if isinstance(self._socket, ssl.SSLSocket):
            return _decrypt_into(self._socket, buffer[start:end])
        return self._socket.recv_into(buffer[start:end])

    def close(self) -> None:
        self._socket.close()


def _decrypt_into(link: ssl.SSLSocket, buffer: memoryview) -> int:
    """Waits for one record, and then reads all that have come in as tight a loop as can be."""
    read: Callable[..., Any] = link.read  # Given a buffer, it returns a count.
    filled, wanted = link.recv_into(buffer), len(buffer)
    if 0 < filled < wanted:
        stall_seconds = link.gettimeout()
        link.setblocking(False)
        try:
            with suppress(ssl.SSLWantReadError):
                while filled < wanted and (count := read(wanted - filled, buffer[filled:])):
                    filled += count
        finally:
            link.settimeout(stall_seconds)
    return filled

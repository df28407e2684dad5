"""Messages over the socket between a predictor and one of its workers."""

import socket
import struct
import threading
from collections import deque
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

_HEADER = struct.Struct("<BQQQ")  # a message's kind, task and copy, and its payload's length
_READ_BYTES = 1 << 16


class Kind(IntEnum):
    # To a worker. Each is a task, which gets one answer.
    SET_UP = 1
    LOAD = 2
    CALL = 3
    UNLOAD = 4
    # From a worker.
    DONE = 5
    FAILED = 6
    GROWN = 7  # A model has taken memory in its calls.
    LOG = 8


class Message(NamedTuple):
    kind: int
    task: int = 0
    copy: int = 0  # which of the worker's models it is about
    payload: bytes | bytearray = b""  # a pickle; a bytearray if it was too large for one read


class Channel:
    """Any thread may send, and one receives."""

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self._lock = threading.Lock()
        self._unsent: deque[memoryview] = deque()
        self._unread = b""
        self._is_receiving = False

    @property
    def is_busy(self) -> bool:
        """Whether a large message is on its way in or out."""
        return self._is_receiving or bool(self._unsent)

    def send(self, kind: Kind, task: int = 0, copy: int = 0, payload: bytes = b"") -> None:
        """It never blocks, since the other side may hang, and never fails if that has ended."""
        header = _HEADER.pack(kind, task, copy, len(payload))
        with self._lock:
            sent, is_writing = 0, bool(self._unsent)
            try:
                if not is_writing:
                    sent = self.link.sendmsg([header, payload], (), socket.MSG_DONTWAIT)
            except BlockingIOError:
                pass
            except OSError:
                return
            if sent == len(header) + len(payload):
                return
            self._unsent += (
                memoryview(header)[sent:],
                memoryview(payload)[max(sent - len(header), 0) :],
            )
            if not is_writing:
                threading.Thread(target=self._write, name="modelshelf-send", daemon=True).start()

    def receive(self) -> list[Message]:
        """Waits for some bytes, and gives the messages that they begin. Raises EOFError."""
        data, start, messages = self._unread + self._read(), 0, []
        while len(data) - start >= _HEADER.size:
            kind, task, copy, length = _HEADER.unpack_from(data, start)
            start += _HEADER.size + length
            payload = data[start - length : start]
            messages.append(Message(kind, task, copy, self._completed(payload, length)))
        self._unread = data[start:]
        return messages

    def stop_reading(self) -> None:
        """What has arrived can still be read."""
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)

    def _read(self) -> bytes:
        with suppress(OSError):
            if data := self.link.recv(_READ_BYTES):
                return data
        raise EOFError

    def _completed(self, start: bytes, length: int) -> bytes | bytearray:
        if len(start) == length:
            return start
        self._is_receiving, whole = True, bytearray(length)
        whole[: len(start)] = start
        rest = memoryview(whole)[len(start) :]
        with suppress(OSError):
            while count := self.link.recv_into(rest):
                if not (rest := rest[count:]):
                    self._is_receiving = False
                    return whole
        raise EOFError

    def _write(self) -> None:
        while True:
            with suppress(OSError):
                self.link.sendall(self._unsent[0])
            with self._lock:
                self._unsent.popleft()
                if not self._unsent:
                    return

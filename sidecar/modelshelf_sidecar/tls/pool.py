"""The sidecar's side of the helpers: it starts them, and hands them connections."""

import ctypes
import itertools
import json
import mmap
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ..base.logs import log
from . import messages
from .messages import Kind
from .trust import Trust

_CLOSE_ON_EXEC = 1
_MOST_HELPERS = 4  # Together they decrypt faster than the kernel writes to one file.
_START_SECONDS, _PING_SECONDS, _RETRY_SECONDS = 10, 5, 60
_PROGRAM = (
    f"import sys; sys.path.append(sys.argv[1]); from {__package__}.helper import main; main()"
)


class TlsFault(OSError):
    def __init__(self, reason: str) -> None:
        self.reason = reason


class HelperLink:
    """A TLS connection that a helper holds. One thread at a time may use it."""

    def __init__(self, channel: socket.socket, buffer: memoryview) -> None:
        self._channel, self._buffer = channel, buffer
        self._fault = ""  # A kept exception would form a circle that holds on to the buffer.

    def shake_hands(self, host: str, trust: Trust) -> None:
        self._ask(Kind.OPEN, json.dumps([host, trust]).encode())

    def send(self, request: bytes) -> None:
        messages.send(self._channel, Kind.SEND, request)

    def buffer(self, size: int) -> memoryview:
        return self._buffer[:size]

    def fill(self, buffer: memoryview, start: int, end: int) -> int:
        return self._ask(Kind.FILL, b"", start, end) - start

    def receive(self, most: int) -> bytes:
        return bytes(self._buffer[: self._ask(Kind.FILL_ONCE, b"", 0, most)])

    def close(self) -> None:
        self._channel.close()

    def _ask(self, kind: Kind, data: bytes, start: int = 0, end: int = 0) -> int:
        """What came before a fault is given first, and the next call raises."""
        reached = start
        if not self._fault:
            with suppress(BrokenPipeError):  # The helper has failed, and its answer says why.
                messages.send(self._channel, kind, data, start, end)
            answer, fault, _, reached = messages.receive(self._channel)
            self._fault = fault.decode() if answer == Kind.FAILED else ""
        if self._fault and reached <= start:
            raise TlsFault(self._fault)
        return reached


class _Helper:
    """It starts when it is first needed, and again if it has died or is stuck."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._retry_at = 0.0

    def take(self, descriptors: list[int]) -> bool:
        with self._lock:
            if self._running:
                with suppress(OSError):
                    return bool(socket.send_fds(self._running[1], [b"."], descriptors))
                self._stop()
            if time.monotonic() >= self._retry_at:
                try:
                    return bool(socket.send_fds(self._start(), [b"."], descriptors))
                except OSError as error:
                    log.warning(
                        "cannot use a TLS helper process, so the sidecar decrypts: %s", error
                    )
                    self._stop()
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
            return False

    def stop_if_stuck(self) -> None:
        with self._lock:
            if self._running:
                control = self._running[1]
                with suppress(OSError):
                    control.settimeout(_PING_SECONDS)
                    control.sendall(messages.PING)
                    if control.recv(1):
                        return
                log.warning("a TLS helper process does not answer, so another takes its place")
                self._stop()

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-S", "-c", _PROGRAM, str(Path(__file__).parents[2])]
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours).settimeout(_START_SECONDS)
            # In a session of its own, a Ctrl-C does not end it before the sidecar has drained.
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
            on_failure.pop_all()
        self._running = process, ours
        if not ours.recv(1):
            raise ChildProcessError("it ended at its start")
        return ours

    def _stop(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()


# Only Linux has shared memory that leaves no file behind and needs no mount.
_LIBC = ctypes.CDLL(None, use_errno=True)
_CAN_SHARE = hasattr(_LIBC, "memfd_create")
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" and _CAN_SHARE else 0
HELPERS = [_Helper() for _ in range(min(_CORES, _MOST_HELPERS))]
_in_turn = itertools.cycle(HELPERS)


def hand_over(
    tcp: socket.socket, host: str, trust: Trust, stall_seconds: float
) -> HelperLink | None:
    """A helper begins TLS on its own copy of the socket. None if it cannot.

    The caller's own handshake then has the last word, since the cause may lie with the helper:
    it reads the files of CAs later than the sidecar did, and they may be gone by then.
    """
    helper = next(_in_turn)
    try:
        return _link_through(helper, tcp, host, trust, stall_seconds)
    except TimeoutError:  # The silence is the server's, or the helper's.
        helper.stop_if_stuck()
        raise
    except OSError:
        return None


def _link_through(
    helper: _Helper, tcp: socket.socket, host: str, trust: Trust, stall_seconds: float
) -> HelperLink | None:
    ours, theirs = socket.socketpair()
    with ExitStack() as on_failure:
        on_failure.enter_context(ours).settimeout(tcp.gettimeout())
        with theirs, open(_shared_memory(), "r+b", buffering=0) as memory:
            memory.truncate(messages.BUFFER_BYTES)
            link = HelperLink(ours, memoryview(mmap.mmap(memory.fileno(), messages.BUFFER_BYTES)))
            if not helper.take([tcp.fileno(), theirs.fileno(), memory.fileno()]):
                return None
        link.shake_hands(host, trust)
        ours.settimeout(stall_seconds)
        on_failure.pop_all()
    return link


def _shared_memory() -> int:
    """From the C library, since conda's Python is built without `os.memfd_create`."""
    descriptor: int = _LIBC.memfd_create(b"tls", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor

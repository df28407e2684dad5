"""One worker's process, as the predictor sees it."""

import logging
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

from modelshelf_sidecar.contract.errors import ModelShelfError

from ..._models.meter import memory_of
from ..._threads.future import Future
from ..activity import Activity, unnamed_file
from ..channel import Channel, Message
from .environment import Environment

log = logging.getLogger("modelshelf")

_CODE_SECONDS = 30  # The fork server tells an exit code only once it has done its imports.


class Process:
    """Messages can be sent at once, and wait in the socket until it has been forked."""

    def __init__(self, number: int, environment: Environment) -> None:
        self._code: Future[int | None] = Future()
        self._handle: psutil.Process | None = None
        ours, theirs = socket.socketpair()
        with theirs, unnamed_file() as shared:
            self.channel, self.activity = Channel(ours), Activity(shared.fileno())
            self._server = environment.fork(
                number, [theirs.fileno(), shared.fileno()], self._exited
            )

    def __str__(self) -> str:
        return f"the worker {self.activity.pid or 'that was starting'}"

    def listen(
        self, on_message: Callable[[Message], None], on_end: Callable[[int | None], None]
    ) -> None:
        """`on_end` gets the exit code if that is known, which is negative for a signal."""

        def read() -> None:
            try:
                while True:
                    for message in self.channel.receive():
                        on_message(message)
                    message = Message(0)  # so that a large answer is not kept
            except EOFError:
                pass
            except Exception:
                log.exception("cannot make sense of %s, which is therefore ended", self)
            self.kill()
            self._code.wait(_CODE_SECONDS)
            self.channel.link.close()
            on_end(self._code.result() if self._code.done else None)

        threading.Thread(target=read, name="modelshelf-worker", daemon=True).start()

    @property
    def flaw(self) -> ModelShelfError | None:
        """What is wrong with its environment, if that is why it never started."""
        return self._server.flaw

    def bytes_beyond_baseline(self) -> int:
        """What its models and their calls take."""
        with suppress(psutil.Error):
            if handle := self._found():
                return max(memory_of(handle).private - self.activity.baseline, 0)
        return 0

    def is_stopped(self) -> bool:
        """As by SIGSTOP."""
        with suppress(psutil.Error):
            if handle := self._found():
                return handle.status() == psutil.STATUS_STOPPED
        return False

    def kill(self) -> None:
        self.channel.stop_reading()  # One that is not yet forked ends when it finds this.
        with suppress(psutil.Error):
            if handle := self._found():
                handle.kill()

    def kill_its_fork_server(self) -> None:
        self._server.kill()

    def _found(self) -> psutil.Process | None:
        """psutil makes sure that the pid has not gone to another process."""
        if self._handle is None and self.activity.pid and not self._code.done:
            self._handle = psutil.Process(self.activity.pid)
        return self._handle

    def _exited(self, code: int | None) -> None:
        self._code.succeed(code)
        self.channel.stop_reading()


def ending(code: int | None) -> str:
    """`SIGSEGV` or `the exit code 3`."""
    if code is None:
        return "no known cause"
    return f"the exit code {code}" if code >= 0 else _signal_name(-code)


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"the signal {number}")

"""One Python that workers run in, and the process that forks them."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache

from modelshelf_sidecar.contract.errors import InvalidModel, ModelNotReady, ModelShelfError

from .. import libraries
from ..activity import unnamed_file

OnExit = Callable[[int | None], None]  # It gets the exit code, or None if that is not known.

_NO_MODELSHELF = 3
_START = f"""
import json, sys
path = json.loads(sys.argv[1])
sys.path[:] = path or filter(None, sys.path)
try:
    from modelshelf._workers.inside.fork_server import serve
except (ImportError, SyntaxError):
    sys.exit({_NO_MODELSHELF})
serve(tells_build=not path)
"""
_STOP_SECONDS = 5
GREETING_SECONDS = 30


class Environment:
    """The pool's lock guards it."""

    def __init__(self, name: str | None, python: str | None, threads: int, shares: bool) -> None:
        """Without a name and a Python, it is the predictor's own."""
        self.name, self._python, self._threads, self._shares = name, python, threads, shares
        self.modules: dict[str, None] = {}  # those that a new worker has, in the order of import
        self._server: ForkServer | None = None

    def share(self, modules: Iterable[str]) -> None:
        """Has these imported for the workers that are forked from now on."""
        if self._shares and (new := [name for name in modules if name not in self.modules]):
            self.modules |= dict.fromkeys(new)
            if self._server:
                self._server.ask(new)

    def fork(self, worker: int, descriptors: list[int], on_exit: OnExit) -> "ForkServer":
        """It does not wait. If no worker comes of it, the socket among the descriptors closes."""
        if not (self._server and self._server.is_running):
            self._server = ForkServer(self._command(), self._variables(), self.name)
            self._server.ask(list(self.modules))
        self._server.ask([], worker, descriptors, on_exit)
        return self._server

    def stop(self) -> Callable[[], None]:
        """Ends its workers too. Returns a function that waits for that."""
        server, self._server = self._server, None
        return server.stop() if server else lambda: None

    def leave_to_parent(self) -> None:
        if self._server:
            self._server.link.close()

    def _command(self) -> list[str]:
        flags = ["-X", "utf8"] if sys.flags.utf8_mode else []
        path = None if self._python else list(map(str, sys.path))
        return [self._python or sys.executable, *flags, "-c", _START, json.dumps(path)]

    def _variables(self) -> dict[str, str]:
        """The operator's own settings of the thread pools win."""
        return dict.fromkeys(libraries.THREAD_VARIABLES, str(self._threads)) | dict(os.environ)


class ForkServer:
    def __init__(self, command: list[str], variables: dict[str, str], name: str | None) -> None:
        self.is_running = True
        self.flaw: ModelShelfError | None = None  # why it can never give a worker
        self._name, self._lock = name, threading.Lock()
        self._on_exit: dict[int, OnExit] = {}
        self.link, theirs = socket.socketpair()
        with theirs:
            try:
                # In a session of its own, since a Ctrl-C is for the predictor to deal with.
                self._process = subprocess.Popen(
                    command, stdin=theirs.fileno(), env=variables, start_new_session=True
                )
            except OSError:
                self.link.close()
                raise
        self._reader = threading.Thread(target=self._read, name="modelshelf-forks", daemon=True)
        self._reader.start()

    def ask(
        self,
        modules: list[str],
        worker: int = 0,
        descriptors: Iterable[int] = (),
        on_exit: OnExit | None = None,
    ) -> None:
        with self._lock:
            if on_exit and self.is_running:
                self._on_exit[worker] = on_exit
            elif on_exit:
                on_exit(None)
        # In a file, since the socket could fill while it imports.
        with suppress(OSError), unnamed_file() as request:
            request.write(json.dumps({"modules": modules, "worker": worker}).encode())
            request.seek(0)
            socket.send_fds(
                self.link, [b"."], [request.fileno(), *descriptors], socket.MSG_DONTWAIT
            )

    def kill(self) -> None:
        """With its group, since an environment's Python may be a script that starts another."""
        with suppress(OSError):
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> Callable[[], None]:
        def wait() -> None:
            self._reader.join(_STOP_SECONDS)
            self.kill()  # if it is still importing

        with suppress(OSError):
            self.link.shutdown(socket.SHUT_WR)
        return wait

    def _read(self) -> None:
        fits = is_late = False
        with suppress(OSError, ValueError):
            lines, greeting = _lines(self.link), select.poll()
            greeting.register(self.link, select.POLLIN)
            if is_late := not greeting.poll(GREETING_SECONDS * 1000):
                self.kill()
            build = json.loads(next(lines, b""))["build"]
            fits = build is None or build == _own_build()
            for news in map(json.loads, lines if fits else ()):
                with self._lock:
                    self._on_exit.pop(news["worker"])(news["code"])
        self.link.close()
        code = self._process.wait()
        if not fits and (code >= 0 or is_late):
            self.flaw = self._unfit(code)
        with self._lock:
            self.is_running = False
            for on_exit in self._on_exit.values():
                on_exit(None)

    def _unfit(self, code: int) -> ModelShelfError:
        if self._name is None:
            return ModelNotReady(f"the workers' Python ends with the code {code}: see the log")
        lacks = {_NO_MODELSHELF: "no modelshelf, or an old one", 0: "another build of modelshelf"}
        return InvalidModel(
            f"the environment {self._name} has {lacks.get(code, 'no Python that starts')}: it "
            "needs Python 3.11 or newer, and a pip install of the same modelshelf that runs here"
        )


def _lines(link: socket.socket) -> Iterator[bytes]:
    """Not by `makefile`, which would keep the socket open in a forked child."""
    unread = b""
    while data := link.recv(4096):
        *lines, unread = (unread + data).split(b"\n")
        yield from lines


_own_build = cache(libraries.own_build)

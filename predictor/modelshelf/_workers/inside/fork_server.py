"""The process that imports the libraries once, and forks the workers of one environment.

It runs no model and has one thread, so it always notices the end of the predictor, and then ends
the workers. Each request to it is one byte with descriptors: a file of JSON, and for a new worker
its socket and its `Activity`. It answers with lines of JSON.
"""

import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from .. import libraries
from ..activity import Activity
from ..channel import Channel
from .worker import Worker

_PR_SET_PDEATHSIG = 1


def serve(tells_build: bool) -> NoReturn:
    server = _ForkServer(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with suppress(OSError):  # The predictor has ended.
        server.tell(build=libraries.own_build() if tells_build else None)
        server.run()
    server.end_workers()
    os._exit(0)


class _ForkServer:
    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._workers: dict[int, int] = {}  # the predictor's number for each, by its pid
        self._signals, self._signalled = socket.socketpair()
        self._signalled.setblocking(False)
        signal.set_wakeup_fd(self._signalled.fileno(), warn_on_full_buffer=False)
        # A service manager signals all processes at once, and the drain needs the workers.
        for number in signal.SIGCHLD, signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: None)

    def run(self) -> None:
        while True:
            ready, _, _ = select.select([self._link, self._signals], [], [])
            if self._signals in ready:
                self._signals.recv(4096)
                self._reap()
            if self._link in ready:
                has_request, descriptors, _, _ = socket.recv_fds(self._link, 1, 3)
                if not has_request:
                    return
                self._handle(*descriptors)

    def tell(self, **news: Any) -> None:
        self._link.sendall(json.dumps(news).encode() + b"\n")

    def end_workers(self) -> None:
        for pid in self._workers:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            _end_group(pid)

    def _handle(self, request_file: int, *descriptors: int) -> None:
        with open(request_file, "rb") as file:
            request = json.load(file)
        _import(request["modules"])
        if descriptors:
            gc.freeze()  # A collection in a worker would copy each page that it goes through.
            parent = os.getpid()
            try:
                if not (pid := os.fork()):
                    self._become_worker(parent, *descriptors)
                self._workers[pid] = request["worker"]
            except OSError as error:
                print(f"modelshelf: cannot fork a worker: {error.strerror}", file=sys.stderr)
                self.tell(worker=request["worker"], code=None)
        for descriptor in descriptors:
            os.close(descriptor)

    def _reap(self) -> None:
        for pid in list(self._workers):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if has_ended:
                _end_group(pid)
                self.tell(worker=self._workers.pop(pid), code=os.waitstatus_to_exitcode(status))

    def _become_worker(self, parent: int, link_descriptor: int, activity_file: int) -> NoReturn:
        try:
            os.setpgid(0, 0)  # so that the processes that its models start end with it
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for own in self._link, self._signals, self._signalled:
                own.close()
            _tie_to(parent)
            _draw_new_seeds()
            link, activity = socket.socket(fileno=link_descriptor), Activity(activity_file)
            link.set_inheritable(False)
            os.close(activity_file)
            os.register_at_fork(after_in_child=lambda: _detach(link))
            Worker(Channel(link), activity).serve()
        finally:
            os._exit(1)


def _import(modules: list[str]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name in modules:
            if name not in sys.modules:
                with suppress(Exception):  # A worker that needs it says why it fails.
                    importlib.import_module(name)


def _end_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _tie_to(parent: int) -> None:
    """On Linux it ends with its parent, and is the first to be ended for lack of memory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != parent:
        os._exit(1)


def _draw_new_seeds() -> None:
    """Else all workers would sample the same numbers."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _detach(link: socket.socket) -> None:
    """A process that a model forks must not answer in the worker's name, and ends as any other."""
    link.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

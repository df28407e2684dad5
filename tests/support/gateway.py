"""`modelshelf gateway` as a real process."""

import asyncio
import os
import re
import socket
import threading
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from modelshelf import Client
from modelshelf.gateway._app import make_server
from modelshelf.gateway._limits import RequestLimiter, Timeouts
from modelshelf.gateway._observer import Observer
from modelshelf.gateway._routes import Gateway as Served
from modelshelf.predictor import host_of
from modelshelf_sidecar.contract.addresses import TcpAddress
from modelshelf_sidecar.contract.owner import read_owner
from modelshelf_sidecar.shared.http_server.guard import Guard
from modelshelf_sidecar.shared.http_server.listening import listen

from . import forks
from .helpers import free_port, until
from .sidecar import ask, environment, metrics_in, run

LOADER = "--loader", "support.loaders:load"


class Gateway:
    def __init__(self, flags, cache, env=None, host="127.0.0.1", port=None, wrapper=()):
        self.cache, self.host, self.port = cache, host, port or free_port()
        self._flags, self._env, self._log = flags, env or {}, cache.with_suffix(".log")
        self._wrapper = wrapper

    def start(self):
        command = [forks.COMMAND, "gateway", "--listen", f"{self.host}:{self.port}", *self._flags]
        with self._log.open("w") as log:
            self.process = forks.popen(
                [*self._wrapper, *command],
                env=environment({"MODELSHELF_CACHE_DIR": self.cache, **self._env}),
                imports=forks.ml_libraries,
                cwd=Path(__file__).parent.parent,
                stderr=log,
            )
        until(lambda: self.process.poll() is not None or "answers at" in self.log, seconds=60)
        assert self.process.poll() is None, self.log
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def own_sidecar(self):
        return Client(read_owner(self.cache)["address"])

    @property
    def grpc_address(self):
        return re.search(r"its gRPC port is ([\w.:]+)", self.log)[1]

    def metrics(self):
        """By names like "requests_total:200:m"."""
        return metrics_in(self.get("/metrics"))

    def status(self, name):
        """What `modelshelf status` prints."""
        return run("status", name, "--sidecar", read_owner(self.cache)["address"]).stdout

    @property
    def workers(self):
        """Only they have the memory that they share with the gateway, and lead a group."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(OSError):
                is_leader = os.getpgid(process.pid) == process.pid != os.getsid(process.pid)
                if (
                    is_leader
                    and "memfd:modelshelf" in Path(f"/proc/{process.pid}/maps").read_text()
                ):
                    found.append(process)
        return found

    def send(self, target, body, length=0):
        """Gives the socket of a POST, with its answer unread. A length of None is for chunks."""
        size = (
            "Transfer-Encoding: chunked"
            if length is None
            else f"Content-Length: {length or len(body)}"
        )
        link = socket.create_connection((self.host, self.port), timeout=60)
        with suppress(ConnectionError):
            link.sendall(
                f"POST {target} HTTP/1.1\r\nHost: localhost\r\n{size}\r\n\r\n".encode() + body
            )
        return link

    def get(self, target, headers=None):
        return ask(self.port, "GET", target, None, headers, self.host)

    def post(self, target, body=None, headers=None):
        return ask(self.port, "POST", target, body, headers, self.host)

    def predict(self, name, instances):
        return self.post(f"/v1/models/{name}:predict", {"instances": instances})

    def infer(self, name, *inputs, **more):
        """Each input is a name, a datatype, a shape and the data."""
        tensors = [dict(zip(("name", "datatype", "shape", "data"), i, strict=True)) for i in inputs]
        return self.post(f"/v2/models/{name}/infer", {"inputs": tensors, **more})


@contextmanager
def in_this_process(predictor, **timeouts):
    """A gateway with other timeouts than the command's. Gives its port."""
    with asyncio.Runner() as runner:
        stack, stop = AsyncExitStack(), asyncio.Event()

        async def start():
            gateway = Served(host_of(predictor), Timeouts(**timeouts))
            observer = Observer(gateway.models, has_access_log=False)
            server = make_server(gateway, Guard(None, on_tcp=True), RequestLimiter(), observer)
            return await listen(stack, server, TcpAddress("127.0.0.1", 0))

        port, loop = runner.run(start()).port, runner.get_loop()
        (thread := threading.Thread(target=loop.run_until_complete, args=[stop.wait()])).start()
        try:
            yield port
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            runner.run(stack.aclose())

"""`modelshelf gateway` as a real process."""

from pathlib import Path

from modelshelf import Client
from modelshelf_sidecar.contract.owner import read_owner

from . import forks
from .helpers import free_port, until
from .sidecar import ask, environment

LOADER = "--loader", "support.loaders:load"


class Gateway:
    def __init__(self, flags, cache, env=None, host="127.0.0.1", port=None):
        self.cache, self.host, self.port = cache, host, port or free_port()
        self._flags, self._env, self._log = flags, env or {}, cache.with_suffix(".log")

    def start(self):
        command = [forks.COMMAND, "gateway", "--listen", f"{self.host}:{self.port}", *self._flags]
        with self._log.open("w") as log:
            self.process = forks.popen(
                command,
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

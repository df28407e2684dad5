"""NVIDIA Triton, in its explicit mode, over HTTP."""

import json
import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from urllib3 import BaseHTTPResponse

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    InvalidModel,
    ModelShelfError,
    ServerUnavailable,
)

from .._protocols import tensors as protocol
from .._protocols.signature import Call, Spec
from .._sidecar.lease import Lease
from .._sidecar.lease_tree import Key
from ..runtimes._tensors import SpecifiedModel, Tensors
from ._driver import UNLOAD_SECONDS, ModelServer, NotLoaded, Registration
from ._http import Http, TooSlow
from ._triton_layout import Layout, steps
from ._triton_pause import RequestPause

_LOADS_AT_ONCE = 4  # Triton has as many threads for them, and twice as many for HTTP.
_INDEX_TRIES = 5
_ONE_USE = {"Connection": "close"}
_NOT_THERE = re.compile(r"unknown model|is not found|no available versions|not at ready state")
_IN_BINARY = {"parameters": {"binary_data_output": True}}


class Triton(ModelServer):
    """`folder` is the server's --model-repository, and `address` its HTTP port."""

    def __init__(
        self,
        address: str = "localhost:8000",
        *,
        folder: str | os.PathLike[str],
        max_models: int | None = None,
        load_timeout: float = 300,
        call_timeout: float = 300,
    ) -> None:
        self._http = Http(address, "localhost:8000", self._no_answer)
        self._pause, self._loads = RequestPause(), threading.Semaphore(_LOADS_AT_ONCE)
        self._stuck: set[str] = set()
        what = f"Triton at {self._http.origin}"
        super().__init__(what, folder, max_models, load_timeout, call_timeout)

    def _steps(self, lease: Lease) -> list[Key]:
        named = [(s["model_name"], s["model_version"]) for s in steps(Layout.of(lease).config())]
        return [(name, int(version) if version.isdecimal() else None) for name, version in named]

    def _lay_out(self, registration: Registration) -> None:
        lease, step_names = registration.lease, [step.name for step in registration.steps]
        Layout.of(lease).write(registration.folder, lease.version, step_names)

    def _register(self, registration: Registration) -> "_TritonModel":
        name, seconds = registration.name, self._load_timeout
        try:
            if self._ask("GET", f"/v2/models/{name}/ready", seconds).status != 200:
                self._load_in_a_slot(name)
            self._check_load(described := self._ask("GET", f"/v2/models/{name}", seconds))
        except TooSlow:
            raise self._hung() from None
        return _TritonModel(self, registration, described.json())

    def _load_in_a_slot(self, name: str) -> None:
        """One that hangs keeps its slot, as it keeps its threads in the server."""
        if len(self._stuck) == _LOADS_AT_ONCE or not self._loads.acquire(
            timeout=self._load_timeout
        ):
            raise ServerUnavailable(
                f"{self._what} is busy with {_LOADS_AT_ONCE} loads that do not end: "
                "see its log, and restart it"
            )
        is_stuck = False
        try:
            self._pause.begin()
            target = f"/v2/repository/models/{name}/load"
            self._check_load(self._http.ask("POST", target, self._load_timeout, None, _ONE_USE))
        except TooSlow:
            is_stuck = name not in self._stuck
            self._stuck.add(name)
            raise
        finally:
            if not is_stuck:
                self._loads.release()

    def _ask(
        self,
        method: str,
        target: str,
        seconds: float,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> BaseHTTPResponse:
        with self._pause.request():
            return self._http.ask(method, target, seconds, body, {**(headers or {}), **_ONE_USE})

    def _check_load(self, answer: BaseHTTPResponse) -> None:
        if answer.status == 200:
            return
        cause = _error(answer)
        if answer.status in (404, 405, 503) or "explicit model load" in cause:
            raise ServerUnavailable(
                f"{self._what} loads no model ({cause}): "
                "check the address, and start it with --model-control-mode=explicit"
            )
        advice = f"; see the server's log, and that {self._folder} is its --model-repository"
        raise InvalidModel(f"Triton says: {cause}{advice * ('failed to poll' in cause)}")

    def _unregister(self, name: str) -> None:
        def states() -> set[str]:
            for _ in range(_INDEX_TRIES):  # It fails if a file goes while it lists the folder.
                index = self._ask("POST", "/v2/repository/index", UNLOAD_SECONDS, b"{}")
                if index.status == 200:
                    break
            else:
                raise self._no_answer(f"its index fails: {_error(index)}")
            own = (entry.get("state") for entry in index.json() if entry["name"] == name)
            return set(own) - {None, "UNAVAILABLE"}

        with suppress(TooSlow):
            if "LOADING" in states():  # An unload would wait for it, and block one more thread.
                raise self._hung()
            if name in self._stuck:
                self._stuck.remove(name)
                self._loads.release()
            self._ask("POST", f"/v2/repository/models/{name}/unload", UNLOAD_SECONDS)
            if self._wait(lambda: not states(), UNLOAD_SECONDS):  # It answers before it is done.
                return
        raise self._no_answer(f"it is still unloading {name}")

    def _infer(self, name: str, tensors: Tensors) -> dict[str, Any]:
        body, headers = protocol.encode(_IN_BINARY, "inputs", tensors, in_binary=tensors)
        try:
            answer = self._ask(
                "POST", f"/v2/models/{name}/infer", self._call_timeout, body, headers
            )
        except TooSlow:
            raise self._too_slow() from None
        if answer.status == 200:
            head, binary = protocol.split(answer.data, answer.headers.get(protocol.JSON_LENGTH))
            outputs = msgspec.convert(json.loads(head)["outputs"], list[protocol.Tensor])
            return protocol.decode(outputs, binary)
        if _NOT_THERE.search(cause := _error(answer)) and name in cause:
            raise NotLoaded
        kind = {400: BadRequest, 503: ServerUnavailable}.get(answer.status, ModelShelfError)
        raise kind(f"Triton says: {cause}")


class _TritonModel(SpecifiedModel):
    def __init__(self, server: Triton, registration: Registration, described: Any) -> None:
        self._server, self._registration = server, registration
        if unknown := {spec["datatype"] for spec in described["inputs"]} - protocol.DTYPES.keys():
            raise InvalidModel(
                f"it takes {min(unknown)}, which NumPy lacks: export it with FP32 inputs"
            )
        # Only Triton knows which inputs are optional.
        inputs = {n: s._replace(is_required=False) for n, s in _specs(described["inputs"]).items()}
        self._specify(inputs, _specs(described["outputs"]))

    def _run_named(self, tensors: Tensors, call: Call) -> dict[str, Any]:
        server, registration = self._server, self._registration
        return server._call(registration, lambda: server._infer(registration.name, tensors))


def _specs(tensors: list[Any]) -> dict[str, Spec]:
    return {
        t["name"]: Spec.of(protocol.DTYPES.get(t["datatype"]), t["shape"], True) for t in tensors
    }


def _error(answer: BaseHTTPResponse) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(answer.data)["error"])[:2000]
    return f"HTTP {answer.status}"

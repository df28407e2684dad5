"""TorchServe, over its management and inference APIs."""

import json
import os
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from urllib3 import BaseHTTPResponse

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    InvalidModel,
    ModelShelfError,
    ServerUnavailable,
)
from modelshelf_sidecar.contract.locations import parse_path

from .._protocols.http import HttpAnswer, HttpRequest
from .._protocols.signature import Call, Signature
from .._sidecar.transport import Transport
from ..runtimes._base import RuntimeModel
from ..runtimes._mirror import Mirror
from ..runtimes._options import Options
from ..runtimes._torchserve.settings import content_type, read_properties, read_settings
from ._driver import UNLOAD_SECONDS, ModelServer, NotLoaded, Registration
from ._http import Http, TooSlow

_PARAMETERS = {
    "batchSize": "batch_size",
    "maxBatchDelay": "max_batch_delay",
    "minWorkers": "initial_workers",
    "responseTimeout": "response_timeout",
    "startupTimeout": "startup_timeout",
}


class TorchServe(ModelServer):
    """`address` is its inference port, and it must see `folder` under the same path."""

    def __init__(
        self,
        address: str = "localhost:8080",
        *,
        management: str = "localhost:8081",
        folder: str | os.PathLike[str],
        config_properties: str | os.PathLike[str] | None = None,
        key_file: str | os.PathLike[str] | None = None,
        max_models: int | None = None,
        load_timeout: float = 300,
        call_timeout: float = 300,
    ) -> None:
        self._inference = Http(address, "localhost:8080", self._no_answer)
        self._management = Http(management, "localhost:8081", self._no_answer)
        what = f"TorchServe at {self._inference.origin} and {self._management.origin}"
        super().__init__(what, folder, max_models, load_timeout, call_timeout)
        self._properties = read_properties(config_properties)
        self._key_file = None if key_file is None else parse_path(key_file)

    def _open(self, transport: Transport, options: Options) -> None:
        if not options.trust_code:
            raise BadRequest(
                "TorchServe runs each model's code: if you trust it, give trust_code=True"
            )
        super()._open(transport, options)

    def _lay_out(self, registration: Registration) -> None:
        read_settings(registration.lease.path, {})
        Mirror().add(registration.lease.path, registration.folder)

    def _register(self, registration: Registration) -> "_Endpoint":
        # The server would look its own properties up under our name for the model.
        numbers = read_settings(
            registration.folder, self._properties, registration.lease.name
        ).numbers
        query = {
            "url": registration.folder.resolve(),
            "model_name": registration.name,
            "synchronous": "true",
            "initial_workers": 1,
            **{_PARAMETERS[key]: number for key, number in numbers.items()},
        }
        try:
            answer = self._manage("POST", f"/models?{urlencode(query)}", self._load_timeout)
        except TooSlow:
            raise self._hung() from None
        if answer.status == 404:
            raise ServerUnavailable(
                f"{self._what} does not find the model ({_message(answer)}): "
                f"check management=, and that it sees {self._folder} under that path"
            )
        if answer.status not in (200, 409):  # 409: it has restored the model from its snapshot.
            raise InvalidModel(f"TorchServe says: {_message(answer)}; its model_log.log says why")
        return _Endpoint(self, registration)

    def _unregister(self, name: str) -> None:
        with suppress(TooSlow):
            if self._manage("DELETE", f"/models/{name}", UNLOAD_SECONDS).status in (200, 404):
                return
        raise self._no_answer(f"it is still unloading {name}")

    def _manage(self, method: str, target: str, seconds: float) -> BaseHTTPResponse:
        answer = self._management.ask(method, target, seconds, headers=self._key("management"))
        if answer.status == 405:
            raise ServerUnavailable(
                f"{self._what} takes no models: start it with --enable-model-api"
            )
        return self._authorized(answer)

    def _predict(self, name: str, input: Any) -> Any:
        """A whole HTTP request is passed on, and gets a whole answer."""
        request = input
        if not isinstance(request, HttpRequest):
            request = HttpRequest({"content-type": content_type(input)}, _encoded(input))
        target = f"/predictions/{name}?{request.query}".removesuffix("?")
        headers = {**request.headers, **self._key("inference")}
        try:
            answer = self._inference.ask("POST", target, self._call_timeout, request.body, headers)
        except TooSlow:
            raise self._too_slow() from None
        if self._authorized(answer).status < 300:
            output = _decoded(answer.data)
            if request is not input:
                return output
            is_typed = "content-type" in answer.headers
            return HttpAnswer(answer.data if is_typed else output, answer.headers, answer.status)
        if answer.status == 404 and name in _message(answer):
            raise NotLoaded
        kind = BadRequest if answer.status < 500 else ModelShelfError
        raise kind(f"TorchServe answered {answer.status}: {_message(answer)}")

    def _key(self, kind: str) -> dict[str, str]:
        """Read each time, since the server writes new keys when it starts or renews them."""
        if not self._key_file:
            return {}
        try:
            return {
                "Authorization": f"Bearer {json.loads(self._key_file.read_bytes())[kind]['key']}"
            }
        except (OSError, ValueError, LookupError, TypeError):
            raise self._no_answer(f"{self._key_file} has no {kind} key") from None

    def _authorized(self, answer: BaseHTTPResponse) -> BaseHTTPResponse:
        if answer.status == 400 and b"InvalidKeyException" in answer.data:
            raise ServerUnavailable(
                f"{self._what} wants a current key: give its key_file.json as key_file=, "
                "or start it with --disable-token-auth"
            )
        return answer


class _Endpoint(RuntimeModel):
    _signature = Signature("handler")

    def __init__(self, server: TorchServe, registration: Registration) -> None:
        self._server, self._registration = server, registration

    def _predict(self, input: Any, call: Call) -> Any:
        server, name = self._server, self._registration.name
        return server._call(self._registration, lambda: server._predict(name, input))

    def _batch(self, items: list[Any], call: Call) -> list[Any]:
        raise BadRequest("TorchServe makes its own batches: leave max_batch_size= out")


def _encoded(input: Any) -> bytes:
    if isinstance(input, bytes | bytearray | str):
        return input.encode() if isinstance(input, str) else bytes(input)
    try:
        return json.dumps(input, default=lambda array: array.tolist()).encode()
    except (TypeError, ValueError, AttributeError):
        raise BadRequest("TorchServe takes bytes, text, or what JSON can hold") from None


def _decoded(body: bytes) -> Any:
    """TorchServe does not say which it is."""
    with suppress(ValueError):
        return json.loads(body)
    with suppress(ValueError):
        return body.decode()
    return body


def _message(answer: BaseHTTPResponse) -> str:
    said = _decoded(answer.data)
    return f"{said.get('message', said) if isinstance(said, dict) else said!s:.1000}"

"""`POST /predictions/NAME`, as TorchServe has it."""

from collections.abc import Mapping
from typing import Any

from .._inference import run
from .._models.jobs import LocalModel
from .._protocols.http import HttpAnswer, HttpRequest
from .._protocols.inputs import model_input
from .._protocols.outputs import as_json
from .._protocols.signature import Signature
from ._routes import Answer, GatewayRequest, Route, json_answer

# They are about one connection, or hold the gateway's own token.
_NOT_PASSED_ON = frozenset(
    {"connection", "keep-alive", "transfer-encoding", "upgrade", "expect", "host", "authorization"}
    | {"content-length", "content-encoding", "accept-encoding", "modelshelf-version"}
)


async def predict(request: GatewayRequest) -> Answer:
    return await request.run(_predict, _passed_on(request.headers), request.query)


def _predict(model: LocalModel, body: bytes, given: dict[str, str], query: str) -> Answer:
    sent, signature = HttpRequest(given, body, query), model.description.signature
    input = sent if signature.kind == "handler" else _input(signature, sent)
    answer = run(model, input, signature.call(), in_rows=False)
    output, headers, status = answer if isinstance(answer, HttpAnswer) else (answer, {}, 200)
    if isinstance(output, str):
        content, kind = output.encode(), "text/plain; charset=utf-8"
    elif isinstance(output, bytes | bytearray):
        content, kind = bytes(output), "application/octet-stream"
    else:
        content, kind = json_answer(as_json(signature, output, None)).body, "application/json"
    return Answer(content, {"content-type": kind} | _passed_on(headers), int(status))


async def ping(request: GatewayRequest) -> Answer:
    if request.gateway.why_not_ready:
        return json_answer({"status": "Unhealthy"}, 503)
    return json_answer({"status": "Healthy"})


ROUTES = [
    Route(
        "POST PUT",
        r"/predictions/(?P<name>[^/]+)(?:(?:/versions|/labels)?/(?P<version>[^/]+))?",
        predict,
        is_prediction=True,
    ),
    Route("GET HEAD", "/ping", ping, is_open=True),
]


def _input(signature: Signature, sent: HttpRequest) -> Any:
    """A form's one field is the input, and several are inputs by name."""
    takes_files = signature.kind in ("images", "sounds")
    values = {
        name: field.as_files() if takes_files else field.for_model()
        for name, field in sent.fields().items()
    }
    return model_input(signature, values if len(values) > 1 else next(iter(values.values())))


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    lower = (
        (str(name).lower(), " ".join(str(value).splitlines())) for name, value in headers.items()
    )
    return {name: value for name, value in lower if name not in _NOT_PASSED_ON}

"""`POST /predictions/NAME`, as TorchServe has it."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from .._inference import run
from .._protocols.http import HttpAnswer, HttpRequest
from .._protocols.inputs import model_input
from .._protocols.outputs import as_json
from .._protocols.signature import Signature
from ._routes import GatewayRequest, Route, json_response

# They are about one connection, or hold the gateway's own token.
_NOT_PASSED_ON = frozenset(
    {"connection", "keep-alive", "transfer-encoding", "upgrade", "expect", "host", "authorization"}
    | {"content-length", "content-encoding", "accept-encoding"}
)


async def predict(request: GatewayRequest) -> web.Response:
    sent = HttpRequest(_passed_on(request.headers), request.body, request.query)
    async with request.hold() as model:
        signature = model.description.signature
        input = sent if signature.kind == "handler" else _input(signature, sent)
        answer = await run(model, input, signature.call(), in_rows=False)
    output, headers, status = answer if isinstance(answer, HttpAnswer) else (answer, {}, 200)
    if isinstance(output, str):
        response = web.Response(text=output)
    elif isinstance(output, bytes | bytearray):
        response = web.Response(body=output)
    else:
        response = json_response(as_json(signature, output, None))
    response.set_status(status)
    response.headers.update(_passed_on(headers))
    return response


async def ping(request: GatewayRequest) -> web.Response:
    is_ready = request.gateway.is_ready
    return json_response(
        {"status": "Healthy" if is_ready else "Unhealthy"}, 200 if is_ready else 503
    )


ROUTES = [
    Route("POST PUT", r"/predictions/(?P<name>[^/]+)(?:/(?P<version>[^/]+))?", predict),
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

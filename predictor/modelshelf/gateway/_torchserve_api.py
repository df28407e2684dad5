"""`POST /predictions/NAME`, as TorchServe has it."""

import email
import email.policy
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest

from .._protocols.payloads import plain
from ._inference import hold, run
from ._routes import GatewayRequest, Route, json_response, parse_json

_FIELDS = (b"data=", b"body=")  # where handlers look for their input


async def predict(request: GatewayRequest) -> web.Response:
    async with hold(request) as model:
        input = _input(request, is_handler=model.description.kind == "handler")
        output = await run(model, input, in_rows=False)
    if isinstance(output, str):
        return web.Response(text=output)
    return web.Response(body=output) if isinstance(output, bytes) else json_response(plain(output))


async def ping(request: GatewayRequest) -> web.Response:
    is_ready = request.gateway.is_ready
    return json_response(
        {"status": "Healthy" if is_ready else "Unhealthy"}, 200 if is_ready else 503
    )


ROUTES = [
    Route("POST PUT", r"/predictions/(?P<name>[^/]+)(?:/(?P<version>[^/]+))?", predict),
    Route("GET HEAD", "/ping", ping, is_open=True),
]


def _input(request: GatewayRequest, is_handler: bool) -> Any:
    """A handler gets bytes unless their type is named. Other models get what the bytes hold."""
    named, body = request.headers.get("Content-Type", ""), request.body
    if (kind := named.partition(";")[0].strip().lower()).endswith("json"):
        return parse_json(body)
    if kind == "multipart/form-data":
        body = _only_part(named, body)
    elif kind == "application/x-www-form-urlencoded" and body.startswith(_FIELDS):
        body = unquote_to_bytes(body.partition(b"=")[2].replace(b"+", b" "))
    if not (is_handler or kind.startswith("text/")):
        with suppress(BadRequest):
            if isinstance(parsed := parse_json(body), list | dict):
                return parsed
    if kind.startswith("text/") or not is_handler:
        with suppress(UnicodeDecodeError):
            return body.decode("utf-8-sig")
    return body


def _only_part(content_type: str, body: bytes) -> bytes:
    head = f"Content-Type: {content_type}\r\n\r\n".encode("utf-8", "replace")
    form = email.message_from_bytes(head + body, policy=email.policy.HTTP)
    parts = [part.get_payload(decode=True) for part in form.iter_parts()]
    if len(parts) != 1 or not isinstance(parts[0], bytes):
        raise BadRequest(f"the form has {len(parts)} fields: send one, or JSON")
    return parts[0]

"""Joins the routes to aiohttp, behind the guard and the limits."""

import asyncio
import logging
import re
from urllib.parse import unquote

from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest, ModelShelfError, status_of
from modelshelf_sidecar.contract.names import parse_name, parse_version
from modelshelf_sidecar.shared.http_server.guard import Guard
from modelshelf_sidecar.shared.http_server.listening import EXTRA_HEADERS, read_body

from . import _open_inference, _predict_api, _torchserve_api
from ._limits import MAX_BODY_BYTES, Traffic
from ._routes import Call, Gateway, Route, json_response

log = logging.getLogger("modelshelf")

BODY_SECONDS = 120

_ROUTES = [*_open_inference.ROUTES, *_predict_api.ROUTES, *_torchserve_api.ROUTES]
_NOT_SERVED = re.compile("/v[12]/models/.+(/config|/stats|/metadata|:explain)")
_NO_ROUTE = (
    "there is no such route: POST to /v2/models/NAME/infer, /v1/models/NAME:predict "
    "or /predictions/NAME"
)


def make_server(gateway: Gateway, guard: Guard, traffic: Traffic) -> web.Server:
    async def answer(request: web.BaseRequest) -> web.Response:
        route, parts = _find(request)
        if route.is_probe:
            return await route.handler(Call(gateway, "", None, request.headers, b""))
        guard.check(request.headers)
        name = parse_name(unquote(parts["name"], errors="surrogateescape")) if parts else ""
        version = parse_version(unquote(parts.get("version") or "latest"))
        with traffic.admitted(name):
            with traffic.carrying(min(request.content_length or 0, MAX_BODY_BYTES)):
                body = await _body(request)
            with traffic.carrying(len(body)):
                return await route.handler(Call(gateway, name, version, request.headers, body))

    async def serve(request: web.BaseRequest) -> web.Response:
        try:
            response = await answer(request)
        except (Exception, SystemExit) as error:  # One model's sys.exit must not end the rest.
            response = _failure(request, error)
        if traffic.is_draining:
            response.force_close()
        return response

    # A call that has not begun is dropped when its caller hangs up.
    return web.Server(serve, access_log=None, handler_cancellation=True)


def _find(request: web.BaseRequest) -> tuple[Route, dict[str, str]]:
    path = request.rel_url.raw_path
    if missing := _NOT_SERVED.fullmatch(path):
        raise web.HTTPNotFound(
            text=f"{missing[1]} is not served: GET /v2/models/NAME gives a model's tensors"
        )
    for route in _ROUTES:
        if found := route.path.fullmatch(path):
            if request.method not in route.methods:
                text = f"use {' or '.join(route.methods)} here"
                raise web.HTTPMethodNotAllowed(request.method, route.methods, text=text)
            return route, found.groupdict()
    raise web.HTTPNotFound(text=_NO_ROUTE)


async def _body(request: web.BaseRequest) -> bytes:
    try:
        async with asyncio.timeout(None if request.content.is_eof() else BODY_SECONDS):
            return await read_body(request, MAX_BODY_BYTES)
    except web.HTTPRequestEntityTooLarge as error:
        error.text = f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB: send less at once"
        raise
    except (TimeoutError, ConnectionError, web.RequestPayloadError):
        raise BadRequest(
            f"the body was cut short or garbled, or took over {BODY_SECONDS} s: send it again"
        ) from None


def _failure(request: web.BaseRequest, error: BaseException) -> web.Response:
    kind, status, message = type(error).__name__, 500, str(error)[:2000]
    if isinstance(error, ModelShelfError):
        status = status_of(error)
    elif isinstance(error, web.HTTPException):
        status, message = error.status, error.text or error.reason
    else:  # It is the model's own, whose author needs to see where.
        log.exception("failed on %s %r", request.method, request.path)
        message = f"the model failed with {kind}: {message}"
    is_torchserve = request.rel_url.raw_path.startswith("/predictions/")
    form = (
        {"code": status, "type": kind, "message": message} if is_torchserve else {"error": message}
    )
    response = json_response(form, status)
    response.headers.update(EXTRA_HEADERS.get(status, {}))
    if isinstance(error, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = error.headers["Allow"]
    return response

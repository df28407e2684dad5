"""Joins the routes to aiohttp, behind the guard and the limits."""

import asyncio
from functools import partial
from urllib.parse import unquote

from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.names import parse_name, parse_version
from modelshelf_sidecar.shared.http_server.guard import Guard
from modelshelf_sidecar.shared.http_server.listening import read_body
from modelshelf_sidecar.shared.http_server.router import Router

from . import _mlflow_api, _open_inference, _predict_api, _torchserve_api
from ._errors import error_response
from ._limits import MAX_BODY_BYTES, RequestLimiter
from ._routes import Gateway, GatewayRequest, Route

_NO_ROUTE = (
    "there is no such route: POST to /v2/models/NAME/infer, /v1/models/NAME:predict, "
    "/predictions/NAME or /invocations/NAME"
)


async def _not_served(ending: str, request: GatewayRequest) -> web.Response:
    raise web.HTTPNotFound(
        text=f"{ending} is not served: GET /v2/models/NAME gives a model's tensors"
    )


_NOT_SERVED = [
    Route("GET HEAD POST PUT", f"/v[12]/models/.+{end}", partial(_not_served, end), is_open=True)
    for end in ("/config", "/stats", "/metadata", ":explain")
]
# Those that are not served come first, or their endings would be taken for a part of a name.
_PROTOCOLS = _open_inference, _predict_api, _torchserve_api, _mlflow_api
_ROUTES = [*_NOT_SERVED, *(route for protocol in _PROTOCOLS for route in protocol.ROUTES)]


def make_server(gateway: Gateway, guard: Guard, limiter: RequestLimiter) -> web.Server:
    router: Router[Route] = Router(_NO_ROUTE)
    for route in _ROUTES:
        # A slash may end any path but those that are not served, as `team/config/` is a name.
        slash = "" if route in _NOT_SERVED else "/?"
        router.add(route.methods.split(), route.path + slash, route)

    async def answer(
        request: web.BaseRequest, route: Route, name: str, version: str
    ) -> web.Response:
        number, query = parse_version(unquote(version)), request.rel_url.raw_query_string
        with limiter.counting_request(name):
            with limiter.counting_bytes(min(request.content_length or 0, MAX_BODY_BYTES)):
                body = await _body(request, gateway.timeouts.body)
            with limiter.counting_bytes(len(body)):
                return await route.handler(
                    GatewayRequest(gateway, name, number, request.headers, body, query)
                )

    async def serve(request: web.BaseRequest) -> web.Response:
        name = ""
        try:
            route, parts = router.find(request)
            if route.is_open:
                response = await route.handler(GatewayRequest(gateway, "", None, {}, b""))
            else:
                guard.check(request.headers)
                name = parse_name(unquote(parts["name"], errors="surrogateescape")) if parts else ""
                response = await answer(request, route, name, parts.get("version") or "latest")
        except (Exception, SystemExit) as error:  # One model's sys.exit must not end the rest.
            response = error_response(request, name, error)
        if limiter.is_draining:
            response.force_close()
        return response

    # A call that has not begun is dropped when its caller hangs up.
    return web.Server(serve, access_log=None, handler_cancellation=True)


async def _body(request: web.BaseRequest, seconds: float) -> bytes:
    try:
        async with asyncio.timeout(None if request.content.is_eof() else seconds):
            return await read_body(request, MAX_BODY_BYTES)
    except web.HTTPRequestEntityTooLarge as error:
        error.text = f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB: send less at once"
        raise
    except (TimeoutError, ConnectionError, web.RequestPayloadError):
        raise BadRequest(
            f"the body was cut short or garbled, or took over {seconds:g} s: send it again"
        ) from None

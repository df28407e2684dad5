"""Joins the routes to aiohttp, behind the guard and the limits."""

import traceback
from functools import partial
from urllib.parse import unquote

from aiohttp import web

from modelshelf_sidecar.contract.names import parse_name, parse_version
from modelshelf_sidecar.shared.http_server.guard import Guard
from modelshelf_sidecar.shared.http_server.router import Router

from . import (
    _mlflow_api,
    _open_inference,
    _operator_api,
    _predict_api,
    _sources_api,
    _torchserve_api,
)
from ._connections import Server
from ._errors import error_answer
from ._limits import RequestLimiter
from ._observer import HUNG_UP, Observer
from ._routes import REQUEST_ID_HEADER, VERSION_HEADER, Answer, Gateway, GatewayRequest, Route
from ._transfer import Transfer

_NO_ROUTE = (
    "there is no such route: POST to /v2/models/NAME/infer, /v1/models/NAME:predict, "
    "/predictions/NAME or /invocations/NAME"
)
_NO_ANSWER = Answer(b"", {}, HUNG_UP)


async def _not_served(ending: str, request: GatewayRequest) -> Answer:
    raise web.HTTPNotFound(
        text=f"{ending} is not served: GET /v2/models/NAME gives a model's tensors"
    )


_NOT_SERVED = [
    Route("GET HEAD POST PUT", f"/v[12]/models/.+{end}", partial(_not_served, end), is_open=True)
    for end in ("/config", "/stats", "/metadata", ":explain")
]
# Those that are not served come first, or their endings would be taken for a part of a name.
_PROTOCOLS = _open_inference, _sources_api, _predict_api, _torchserve_api, _mlflow_api
_ROUTES = [*_NOT_SERVED, *(route for protocol in _PROTOCOLS for route in protocol.ROUTES)]


def make_server(
    gateway: Gateway, guard: Guard, limiter: RequestLimiter, observer: Observer
) -> web.Server:
    router: Router[Route] = Router(_NO_ROUTE)
    for route in (*_ROUTES, *_operator_api.routes(observer.metrics.text)):
        # A slash may end any path but those that are not served, as `team/config/` is a name.
        slash = "" if route in _NOT_SERVED else "/?"
        is_shared = route in _sources_api.ROUTES  # `team/source` is a name too.
        router.add(route.methods.split(), route.path + slash, route, is_shared)

    async def handle(
        route: Route, parts: dict[str, str], asked: GatewayRequest, transfer: Transfer
    ) -> Answer:
        if route.is_open:
            return await route.handler(asked)
        guard.check(asked.headers)
        if parts:
            asked.name = parse_name(unquote(parts["name"], errors="surrogateescape"))
            asked.version = parse_version(unquote(parts.get("version") or "latest"))
        asked.body = await transfer.read()
        try:
            with limiter.counting_place(asked.name):
                found = await route.handler(asked)
        finally:
            if asked.left_running:
                transfer.keep_until(asked.left_running)
        transfer.keep(found)
        return found

    async def answer(request: web.BaseRequest, transfer: Transfer) -> Answer:
        asked = GatewayRequest(gateway, request.headers, request.rel_url.raw_query_string)
        route, found, error = None, _NO_ANSWER, None
        try:
            route, parts = router.find(request)
            found = await handle(route, parts, asked, transfer)
        except Exception as caught:
            found = error_answer(request, asked.name, error := caught)
            # The frames hold the body, in a reference cycle.
            traceback.clear_frames(caught.__traceback__)
        finally:
            request_id = observer.id_for(request.headers.get(REQUEST_ID_HEADER) or found.request_id)
            if route and route.is_prediction:
                observer.count(asked, found.status, error)
            if not route or (route.is_logged and not route.is_open):
                observer.log(
                    asked, f"{request.method} {request.rel_url.raw_path}", found.status, request_id
                )
            error = None  # This frame is in its traceback.
        told = (VERSION_HEADER, asked.served_by), (REQUEST_ID_HEADER, request_id)
        headers = {**found.headers, **{name: str(v) for name, v in told if v is not None}}
        return Answer(found.body, headers, found.status)

    async def serve(request: web.BaseRequest) -> web.StreamResponse:
        server.work_on(connection := request.protocol)
        try:
            with limiter.counting_request() as held:
                transfer = Transfer(request, server, limiter, held, gateway.timeouts.body)
                return await transfer.write(await answer(request, transfer))
        finally:
            server.await_next_request(connection)

    server = Server(serve, gateway.timeouts)
    return server

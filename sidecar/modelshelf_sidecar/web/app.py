"""Joins the routes to aiohttp: parses what comes in, and words every answer and error as JSON."""

import asyncio
import logging
import re
from codecs import BOM_UTF8
from collections import defaultdict
from contextlib import aclosing, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ..contract.errors import BadRequest, ModelShelfError, status_of
from ..contract.names import parse_name
from ..contract.wire import Problem, problem
from ..store.volume import explained
from . import openapi
from .guard import Guard
from .routes import EVENTS, ROUTES, EventStream, Route, Service

log = logging.getLogger(__name__)

_EXTRA_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def main_app(service: Service, guard: Guard, started: asyncio.Event) -> web.Application:
    app = web.Application()
    _add_routes(app, service, ROUTES, _Door(guard, started))
    return app


def ops_app(service: Service) -> web.Application:
    app = web.Application()
    _add_routes(app, service, [route for route in ROUTES if route.probe], None)
    return app


class _Door(NamedTuple):
    guard: Guard
    started: asyncio.Event


def _add_routes(
    app: web.Application, service: Service, routes: list[Route], door: _Door | None
) -> None:
    """Without middleware, which would cost a hit a tenth of its time."""
    handlers: defaultdict[str, dict[str, Handler]] = defaultdict(dict)
    for route in routes:
        handler = _served(_handler(service, route), None if route.probe else door)
        handlers[route.path] |= dict.fromkeys([route.method, *["HEAD"] * route.probe], handler)
    if door:
        handlers["/openapi.json"] = dict.fromkeys(["GET", "HEAD"], _served(_openapi, door))
    for path, by_method in handlers.items():
        # aiohttp's own pattern for a part leaves out names with braces.
        resource = app.router.add_resource(re.sub(r"{(\w+)}", r"{\1:[^/]+}", path))
        for method, handler in by_method.items():
            resource.add_route(method, handler)
        resource.add_route("*", partial(_other_method, ",".join(sorted(by_method))))
    app.router.add_route("*", r"/{anything:[\s\S]*}", _no_route)


def _handler(service: Service, route: Route) -> Handler:
    body_type, query_type = route.takes("body"), route.takes("query")
    decode = msgspec.json.Decoder(body_type).decode
    streams = route.takes("return") is EventStream

    async def handle(request: web.Request) -> web.StreamResponse:
        arguments: dict[str, Any] = {**request.match_info}
        if "name" in arguments:
            arguments["name"] = parse_name(arguments["name"])
        try:
            if body_type:
                body = await _body(request, route.max_body)
                arguments["body"] = decode(body.removeprefix(BOM_UTF8).decode().strip() or "{}")
            if query_type:
                arguments["query"] = msgspec.convert(dict(request.query), query_type, strict=False)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise BadRequest(
                f"the request is not valid: {error!s:.200}; /openapi.json has its JSON form"
            ) from None
        try:
            answer = await route.handler(service, **arguments)
        except OSError as error:
            raise explained(error) from error
        return await _stream(request, answer) if streams else _json(answer)

    return handle


async def _body(request: web.Request, limit: int) -> bytes:
    if (content := request.content).is_eof() and content.total_bytes <= limit:
        return content.read_nowait()  # It came with the head, as a hit's does.
    if (size := request.content_length or 0) > limit:  # aiohttp would first read up to the limit.
        raise web.HTTPRequestEntityTooLarge(limit, size)
    return await request.clone(client_max_size=limit).read()


async def _stream(request: web.Request, events: EventStream) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": EVENTS, "Cache-Control": "no-cache"})
    async with aclosing(events):
        with suppress(ConnectionError):
            async for event in events:
                await response.prepare(request)  # Only now, when it is sure to miss no event.
                data = event and msgspec.json.encode(event.data).decode()
                text = f"event: {event.kind}\ndata: {data}" if event else ":"
                await response.write(f"{text}\n\n".encode())
    return response


_document = cache(openapi.document)


async def _openapi(request: web.Request) -> web.Response:
    return _json(_document())


def _served(handler: Handler, door: _Door | None) -> Handler:
    async def serve(request: web.Request) -> web.StreamResponse:
        try:
            if door:
                door.guard.check(request)
                if not door.started.is_set():
                    await door.started.wait()
            return await handler(request)
        except Exception as error:
            return _answer_to(error, request)

    return serve


def _answer_to(error: Exception, request: web.Request) -> web.Response:
    if isinstance(error, ModelShelfError):
        status = status_of(error)
        return _failure(problem(error), status, _EXTRA_HEADERS.get(status))
    if isinstance(error, web.HTTPException):
        return _failure(problem(BadRequest(error.text or error.reason)), error.status)
    if isinstance(error, ConnectionError | web.RequestPayloadError):
        return _failure(
            problem(BadRequest("the body was cut short or garbled: send it again")), 400
        )
    log.exception("failed on %s %r", request.method, request.path)
    message = f"the sidecar failed with {type(error).__name__}: please report it"
    return _failure(problem(ModelShelfError(message)), 500)


async def _no_route(request: web.Request) -> web.Response:
    message = "there is no such route: see /openapi.json, and write a name's slash as %2F"
    return _failure({"code": "not_found", "message": message}, 404)


async def _other_method(allowed: str, request: web.Request) -> web.Response:
    return _failure(problem(BadRequest(f"use {allowed} here")), 405, {"Allow": allowed})


def _failure(error: Problem, status: int, headers: dict[str, str] | None = None) -> web.Response:
    # A local file's name need not be UTF-8, and a message may quote it.
    error["message"] = error["message"].encode("utf-8", "replace").decode()
    return _json({"error": error}, status, headers)


def _json(answer: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(answer)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")

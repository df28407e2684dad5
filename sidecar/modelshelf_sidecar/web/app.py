"""Joins the routes to aiohttp: parses what comes in, and words every answer and error as JSON."""

import asyncio
import logging
import re
from contextlib import aclosing, suppress
from functools import cache
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ..contract.errors import BadRequest, ModelShelfError, status_of
from ..contract.names import parse_name
from ..contract.wire import Problem, problem
from ..store.volume import explained_disk_errors
from . import openapi
from .guard import Guard
from .routes import EVENTS, ROUTES, EventStream, Route, Service

log = logging.getLogger(__name__)

_EXTRA_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def main_app(service: Service, guard: Guard, started: asyncio.Event) -> web.Application:
    app = ops_app(service)

    def guarded(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            guard.check(request)
            await started.wait()
            return await handler(request)

        return handle

    for route in ROUTES:
        if not route.probe:
            # aiohttp's own pattern for a part leaves out names with braces.
            pattern = re.sub(r"{(\w+)}", r"{\1:[^/]+}", route.path)
            app.router.add_route(route.method, pattern, guarded(_handler(service, route)))
    app.router.add_get("/openapi.json", guarded(_openapi))
    return app


def ops_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json])
    for route in ROUTES:
        if route.probe:
            app.router.add_get(route.path, _handler(service, route))
    return app


def _handler(service: Service, route: Route) -> Handler:
    body_type, query_type = route.takes("body"), route.takes("query")
    streams = route.takes("return") is EventStream

    async def handle(request: web.Request) -> web.StreamResponse:
        arguments: dict[str, Any] = dict(request.match_info)
        if "name" in arguments:
            arguments["name"] = parse_name(arguments["name"])
        try:
            if body_type:
                text = (await _body(request, route.max_body)).decode("utf-8-sig").strip()
                arguments["body"] = msgspec.json.decode(text or "{}", type=body_type)
            if query_type:
                arguments["query"] = msgspec.convert(dict(request.query), query_type, strict=False)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise BadRequest(
                f"the request is not valid: {error!s:.200}; /openapi.json has its JSON form"
            ) from None
        with explained_disk_errors():
            answer = await route.handler(service, **arguments)
        return await _stream(request, answer) if streams else _json(answer)

    return handle


async def _body(request: web.Request, limit: int) -> bytes:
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


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ModelShelfError as error:
        status = status_of(error)
        return _failure(problem(error), status, _EXTRA_HEADERS.get(status))
    except web.HTTPException as error:
        return _refusal(error)
    except (ConnectionError, web.RequestPayloadError):
        return _failure(
            problem(BadRequest("the body was cut short or garbled: send it again")), 400
        )
    except Exception as error:
        log.exception("failed on %s %r", request.method, request.path)
        message = f"the sidecar failed with {type(error).__name__}: please report it"
        return _failure(problem(ModelShelfError(message)), 500)


def _refusal(error: web.HTTPException) -> web.Response:
    """aiohttp's own refusals, in our form."""
    if error.status == 404:
        message = "there is no such route: see /openapi.json, and write a name's slash as %2F"
        return _failure({"code": "not_found", "message": message}, 404)
    if allowed := error.headers.get("Allow"):
        return _failure(problem(BadRequest(f"use {allowed} here")), 405, {"Allow": allowed})
    return _failure(problem(BadRequest(error.text or error.reason)), error.status)


def _failure(error: Problem, status: int, headers: dict[str, str] | None = None) -> web.Response:
    # A local file's name need not be UTF-8, and a message may quote it.
    error["message"] = error["message"].encode("utf-8", "replace").decode()
    return _json({"error": error}, status, headers)


def _json(answer: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(answer)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")

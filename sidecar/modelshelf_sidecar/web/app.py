"""Joins the routes to aiohttp: parses what comes in, and words every answer and error as JSON."""

import asyncio
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
from aiohttp import web

from ..base.logs import log
from ..contract.errors import BadRequest, ModelShelfError, status_of
from ..contract.names import parse_name
from ..contract.wire import Problem, problem
from ..shared.http_server.guard import Guard
from ..shared.http_server.listening import EXTRA_HEADERS, read_body
from ..store.volume import explained
from . import openapi, page
from .routes import MEDIA_TYPES, ROUTES, Access, EventStream, Html, Route, Service

Handler = Callable[[web.BaseRequest, dict[str, Any]], Awaitable[web.StreamResponse]]


class Door(NamedTuple):
    """What a request passes, unless its route is open to all."""

    guard: Guard | None
    started: asyncio.Event


def make_server(service: Service, door: Door) -> web.Server:
    """Without a guard it has only the probes and the metrics.

    It is aiohttp's bare server, since an application's router and hooks cost a tenth of a hit.
    """
    paths: defaultdict[str, dict[str, tuple[Handler, Door | None]]] = defaultdict(dict)
    for route in ROUTES:
        if door.guard or route.access in (Access.PROBE, Access.SCRAPE):
            is_open = route.access in (Access.PROBE, Access.PUBLIC)
            served = _handler(service, route), None if is_open else door
            paths[route.path][route.method] = served
            if route.access is not Access.GUARDED:
                paths[route.path]["HEAD"] = served
    if door.guard:
        paths["/openapi.json"] = dict.fromkeys(["GET", "HEAD"], (_openapi, door))
    table = [
        (re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/]+)", re.escape(path))).fullmatch, methods)
        for path, methods in paths.items()
    ]

    async def serve(request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        for matches, methods in table:  # noqa: B007 (The methods are used below.)
            if found := matches(path):
                break
        else:
            message = "there is no such route: see /openapi.json, and write a name's slash as %2F"
            return _failure({"code": "not_found", "message": message}, 404)
        if request.method not in methods:
            allowed = ",".join(sorted(methods))
            return _failure(problem(BadRequest(f"use {allowed} here")), 405, {"Allow": allowed})
        handler, door = methods[request.method]
        try:
            if door:
                if door.guard:
                    door.guard.check(request.headers)
                if not door.started.is_set():
                    await door.started.wait()
            return await handler(request, found.groupdict())
        except Exception as error:
            return _answer_to(error, request)

    return web.Server(serve, access_log=None)


def _handler(service: Service, route: Route) -> Handler:
    body_type, query_type = route.takes("body"), route.takes("query")
    decode = msgspec.json.Decoder(body_type).decode
    streams, media_type = (kind := route.takes("return")) is EventStream, MEDIA_TYPES.get(kind)
    headers = {"Content-Type": media_type or "", **(page.HEADERS if kind is Html else {})}

    async def handle(request: web.BaseRequest, arguments: dict[str, Any]) -> web.StreamResponse:
        if "name" in arguments:  # Bytes that are not UTF-8 stay unprintable, and so are refused.
            arguments["name"] = parse_name(unquote(arguments["name"], errors="surrogateescape"))
        elif "id" in arguments:
            arguments["id"] = unquote(arguments["id"])
        try:
            if body_type:
                body = await read_body(request, route.max_body)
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
        if streams:
            return await _stream(request, answer, headers)
        return web.Response(body=answer, headers=headers) if media_type else _json(answer)

    return handle


async def _stream(
    request: web.BaseRequest, events: EventStream, headers: dict[str, str]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={**headers, "Cache-Control": "no-cache"})
    async with aclosing(events):
        with suppress(ConnectionError):
            async for event in events:
                await response.prepare(request)  # Only now, when it is sure to miss no event.
                data = event and msgspec.json.encode(event.data).decode()
                text = f"event: {event.kind}\ndata: {data}" if event else ":"
                await response.write(f"{text}\n\n".encode())
    return response


_document = cache(openapi.document)


async def _openapi(request: web.BaseRequest, arguments: dict[str, Any]) -> web.Response:
    return _json(_document())


def _answer_to(error: Exception, request: web.BaseRequest) -> web.Response:
    if isinstance(error, ModelShelfError):
        status = status_of(error)
        return _failure(problem(error), status, EXTRA_HEADERS.get(status))
    if isinstance(error, web.HTTPException):
        return _failure(problem(BadRequest(error.text or error.reason)), error.status)
    if isinstance(error, ConnectionError | web.RequestPayloadError):
        return _failure(
            problem(BadRequest("the body was cut short or garbled: send it again")), 400
        )
    log.exception("failed on %s %r", request.method, request.path)
    message = f"the sidecar failed with {type(error).__name__}: please report it"
    return _failure(problem(ModelShelfError(message)), 500)


def _failure(error: Problem, status: int, headers: dict[str, str] | None = None) -> web.Response:
    # A local file's name need not be UTF-8, and a message may quote it.
    error["message"] = error["message"].encode("utf-8", "replace").decode()
    return _json({"error": error}, status, headers)


def _json(answer: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(answer)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")

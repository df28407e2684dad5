"""Joins the routes to aiohttp: parses what comes in, and words every answer and error as JSON."""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import cache
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import web

from ..base.logs import log
from ..contract.errors import BadRequest, ModelShelfError
from ..contract.names import parse_name
from ..shared import page
from ..shared.http_server.guard import Guard
from ..shared.http_server.router import ErrorAnswer, Router, answer_for
from ..store.volume import explained
from . import openapi
from .routes import MEDIA_TYPES, ROUTES, EventStream, Html, Protection, Route, Service

Handler = Callable[[web.BaseRequest, dict[str, Any]], Awaitable[web.StreamResponse]]


def make_server(service: Service, guard: Guard | None, started: asyncio.Event) -> web.Server:
    """Without a guard it has only the probes and the metrics."""
    router = Router[tuple[Handler, bool]](
        "there is no such route: see /openapi.json, and write a name's slash as %2F"
    )
    for route in ROUTES:
        if guard or route.protection in (Protection.PROBE, Protection.SCRAPE):
            is_open = route.protection in (Protection.PROBE, Protection.PUBLIC)
            methods = [route.method, *(["HEAD"] if route.protection != Protection.GUARDED else [])]
            pattern = re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/]+)", re.escape(route.path))
            router.add(methods, pattern, (_handler(service, route), is_open))
    if guard:
        router.add(["GET", "HEAD"], re.escape("/openapi.json"), (_openapi, False))

    async def serve(request: web.BaseRequest) -> web.StreamResponse:
        try:
            (handler, is_open), arguments = router.find(request)
            if guard and not is_open:
                guard.check(request.headers)
            if not (is_open or started.is_set()):
                await started.wait()
            return await handler(request, arguments)
        except Exception as error:
            return _error_response(error, request)

    return web.Server(serve, access_log=None)


def _handler(service: Service, route: Route) -> Handler:
    body_type, query_type = route.takes("body"), route.takes("query")
    no_query = query_type and query_type()  # Converting an empty one would slow every hit.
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
                body = await _read_body(request, route.max_body)
                arguments["body"] = decode(body.removeprefix(BOM_UTF8).decode().strip() or "{}")
            if query_type:
                given = dict(request.query) if request.query_string else None
                arguments["query"] = (
                    msgspec.convert(given, query_type, strict=False) if given else no_query
                )
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise BadRequest(
                f"the request is not valid: {error!s:.200}; /openapi.json has its JSON form"
            ) from None
        try:
            answer = await route.handler(service, **arguments)
        except (OSError, UnicodeEncodeError) as error:
            raise explained(error) from error
        if streams:
            return await _stream(request, answer, headers)
        return web.Response(body=answer, headers=headers) if media_type else _json(answer)

    return handle


async def _read_body(request: web.BaseRequest, limit: int) -> bytes:
    if (content := request.content).is_eof() and content.total_bytes <= limit:
        return content.read_nowait()  # It came with the head, as a hit's does.
    if (size := request.content_length or 0) > limit:  # aiohttp would first read up to the limit.
        raise web.HTTPRequestEntityTooLarge(limit, size)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return await request.clone(client_max_size=limit).read()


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


def _error_response(error: Exception, request: web.BaseRequest) -> web.Response:
    if isinstance(error, ConnectionError | web.RequestPayloadError):
        error = BadRequest("the body was cut short or garbled: send it again")
    if not (answer := answer_for(error)):
        log.exception("failed on %s %r", request.method, request.path)
        message = f"the sidecar failed with {type(error).__name__}: please report it"
        answer = ErrorAnswer(500, ModelShelfError.code, message, {})
    # A local file's name need not be UTF-8, and a message may quote it.
    message = answer.message.encode("utf-8", "replace").decode()
    return _json(
        {"error": {"code": answer.code, "message": message}}, answer.status, answer.headers
    )


def _json(answer: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(answer)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")

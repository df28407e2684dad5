"""Reads a request's body and writes its answer, counting the bytes that each really holds."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.sizes import format_size

from .._protocols.tensors import JSON_LENGTH
from .._threads.future import Future
from ._connections import Server
from ._limits import MAX_BODY_BYTES, Held, RequestLimiter
from ._routes import Answer

SMALL_BYTES = 1 << 16
_PIECE_BYTES = 1 << 18
# What Python takes for a value, a list and a dict, which are counted by these letters.
_JSON_COSTS = {b",": 40, b"[": 80, b"{": 200}
_CSV_COSTS = {b",": 64, b";": 64, b"\t": 64, b"\n": 144}
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # blanks, and byte order marks


class Transfer:
    """Of one request."""

    __slots__ = ("_held", "_limiter", "_request", "_seconds", "_server")

    def __init__(
        self,
        request: web.BaseRequest,
        server: Server,
        limiter: RequestLimiter,
        held: Held,
        seconds: float,
    ) -> None:
        self._request, self._server, self._seconds = request, server, seconds
        self._limiter, self._held = limiter, held

    async def read(self) -> bytes:
        content, encoding = self._request.content, self._request.headers.get("Content-Encoding")
        if content.is_eof() and content.total_bytes <= SMALL_BYTES and not encoding:
            body = content.read_nowait()  # It came with the head.
        else:
            body = await self._read_in_pieces((encoding or "").strip().lower())
        size = len(body) + self._parsed_size(body)
        if size > (limit := self._limiter.max_bytes_a_request):
            raise _too_large(
                f"the body would take {format_size(size)} once it is parsed, and the limit is "
                f"{format_size(limit)}: send fewer values at once, or send them as binary tensors"
            )
        self._limiter.hold(self._held, min(size + len(body), limit))  # A worker is sent a copy.
        return body

    def keep(self, answer: Answer) -> None:
        """Counts the answer in place of the body. A small one goes into the socket at once."""
        size = min(len(answer.body), self._limiter.max_bytes_a_request)
        self._limiter.hold(self._held, size if size > SMALL_BYTES else 0)

    def keep_until(self, job: Future[Any]) -> None:
        self._limiter.hold_until(self._held, job)

    async def write(self, answer: Answer) -> web.StreamResponse:
        is_small = len(answer.body) <= SMALL_BYTES
        response = (
            web.Response(body=answer.body, status=answer.status, headers=answer.headers)
            if is_small
            else web.StreamResponse(status=answer.status, headers=answer.headers)
        )
        if self._limiter.is_draining:
            response.force_close()
        if not is_small:
            try:
                async with asyncio.timeout(self._seconds):
                    await self._write_in_pieces(response, memoryview(answer.body))
            except (TimeoutError, ConnectionError):
                if self._request.transport:
                    self._request.transport.abort()
        return response

    async def _write_in_pieces(self, response: web.StreamResponse, body: memoryview) -> None:
        response.content_length = len(body)
        await response.prepare(self._request)
        for start in range(0, len(body), _PIECE_BYTES):
            self._server.await_more(self._request.protocol)
            await response.write(bytes(body[start : start + _PIECE_BYTES]))

    async def _read_in_pieces(self, encoding: str) -> bytes:
        request, pieces, size = self._request, [], 0
        _check_size(request.content_length or 0)
        if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
            raise BadRequest(f"the encoding {encoding!r:.40} is not served: use gzip, or none")
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        received = self._received()
        try:
            async with asyncio.timeout(self._seconds):
                async for piece in (
                    received if encoding in ("", "identity") else _inflated(received)
                ):
                    _check_size(size := size + len(piece))
                    self._limiter.hold(self._held, size)
                    pieces.append(piece)
        except (TimeoutError, ConnectionError, web.RequestPayloadError, zlib.error):
            raise BadRequest(
                f"the body was cut short, garbled or slower than {self._seconds:g} s: send it again"
            ) from None
        finally:
            self._server.work_on(request.protocol)
        return b"".join(pieces)

    async def _received(self) -> AsyncIterator[bytes]:
        while True:
            self._server.await_more(self._request.protocol)
            if not (piece := await self._request.content.readany()):
                return
            yield piece

    def _parsed_size(self, body: bytes) -> int:
        """An estimate, since only the model's worker parses it."""
        if len(body) <= SMALL_BYTES // 16:
            return 0
        headers, costs = self._request.headers, _JSON_COSTS
        kind, length = headers.get("Content-Type", "").lower(), headers.get(JSON_LENGTH, "")
        if "csv" in kind:
            costs = _CSV_COSTS
        elif "form" not in kind and body[:1024].lstrip(_BEFORE_JSON)[:1] not in b"[{":
            return 0
        end = int(length) if length.isdecimal() and len(length) < 12 else len(body)
        return sum(cost * body.count(letter, 0, end) for letter, cost in costs.items())


async def _inflated(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A little at a time, since a few bytes can stand for a great many."""
    stream = None
    async for data in pieces:
        while True:
            if stream is None or stream.eof:
                # gzip and zlib have headers, and some clients send "deflate" without one.
                has_header = data[0] == 0x1F or data[0] & 0x0F == 8
                stream = zlib.decompressobj(32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
            yield (piece := stream.decompress(data, _PIECE_BYTES))
            await asyncio.sleep(0)
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            if not data and (stream.eof or len(piece) < _PIECE_BYTES):
                break
    if stream and not stream.eof:
        raise zlib.error


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise _too_large(
            f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB: send less at once"
        )


def _too_large(message: str) -> web.HTTPException:
    return web.HTTPRequestEntityTooLarge(0, 0, text=message)

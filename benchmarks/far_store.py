"""A stand-in for S3 that is as slow to answer as S3 is, which no server on loopback would be.

It lists and reads, and checks no signature. Every object is a stretch of one file of noise, so a
hundred thousand models take no disk. Bodies go by sendfile, which leaves the cores to the client.
"""

import asyncio
import hashlib
import multiprocessing
import os
import socket
import tempfile
from bisect import bisect_left
from contextlib import contextmanager, suppress
from urllib.parse import parse_qsl, unquote, urlsplit

from support.helpers import MiB

BUCKET = "models"
FIRST_BYTE_SECONDS, BYTES_A_SECOND = 0.030, 90e6  # the second, for each connection

_NOISE_BYTES, _BURST, _PAGE = 64 * MiB, MiB, 1000
_DATE = "2025-06-01T00:00:00.000Z", "Sun, 01 Jun 2025 00:00:00 GMT"


@contextmanager
def far_store(sizes, delay=FIRST_BYTE_SECONDS):
    """Serves keys of these sizes from a process of its own, and gives its address."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(_Store(sizes, delay).serve(listener))
        )
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


class _Store:
    def __init__(self, sizes, delay):
        self._sizes, self._keys, self._delay = sizes, sorted(sizes), delay
        self._noise = tempfile.TemporaryFile()  # noqa: SIM115 (It lasts as long as the process.)
        self._noise.write(os.urandom(_NOISE_BYTES))
        self._noise.flush()

    async def serve(self, listener):
        listener.setblocking(False)
        conversations = set()
        while True:
            link, _ = await asyncio.get_running_loop().sock_accept(listener)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            conversations.add(task := asyncio.create_task(self._converse(link)))
            task.add_done_callback(conversations.discard)

    async def _converse(self, link):
        loop, head = asyncio.get_running_loop(), b""
        with link, suppress(ConnectionError):
            while received := await loop.sock_recv(link, 1 << 16):
                if (head := head + received).endswith(b"\r\n\r\n"):
                    await asyncio.sleep(self._delay)
                    await self._answer(link, *head.decode().strip().split("\r\n"))
                    head = b""

    async def _answer(self, link, first_line, *header_lines):
        method, target, _ = first_line.split()
        url = urlsplit(target)
        key = unquote(url.path).removeprefix(f"/{BUCKET}").removeprefix("/")
        if not key:
            body = self._listing(dict(parse_qsl(url.query))).encode()
            return await _send(link, 200, {}, len(body), body * (method == "GET"))
        if (size := self._sizes.get(key)) is None:
            return await _send(link, 404, {}, 0)
        headers = {"ETag": _etag(key), "Last-Modified": _DATE[1], "Accept-Ranges": "bytes"}
        start, end = 0, size
        for line in header_lines:
            if line.lower().startswith("range:"):
                first, last = line.partition("=")[2].split("-")
                start, end = int(first), min(int(last or size) + 1, size)
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        await _send(link, 206 if "Content-Range" in headers else 200, headers, end - start)
        loop = asyncio.get_running_loop()
        began, at = loop.time(), start
        while method == "GET" and at < end:
            offset = at % _NOISE_BYTES
            count = min(_BURST, end - at, _NOISE_BYTES - offset)
            await asyncio.sleep(began + (at + count - start) / BYTES_A_SECOND - loop.time())
            at += await loop.sock_sendfile(link, self._noise, offset, count)
        return None

    def _listing(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        after = query.get("continuation-token") or query.get("marker") or ""
        index, entries = bisect_left(self._keys, max(prefix, after + "\0" * bool(after))), []
        while more := index < len(self._keys) and (key := self._keys[index]).startswith(prefix):
            if len(entries) == _PAGE:
                break
            if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
                entries.append(
                    f"<CommonPrefixes><Prefix>{key[: cut + 1]}</Prefix></CommonPrefixes>"
                )
                index = bisect_left(self._keys, key[: cut + 1] + "\x7f")
            else:
                fields = {"Key": key, "LastModified": _DATE[0], "ETag": _etag(key)}
                entries.append(_xml(Contents=_xml(**fields, Size=self._sizes[key])))
                index += 1
        paging = _xml(IsTruncated=str(more).lower())
        paging += _xml(NextContinuationToken=self._keys[index - 1]) if more else ""
        return _xml(ListBucketResult=_xml(Name=BUCKET) + paging + "".join(entries))


def _etag(key):
    """Not shaped like an MD5, which it is not."""
    return f'"{hashlib.sha1(key.encode()).hexdigest()}"'


def _xml(**fields):
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


async def _send(link, status, headers, length, body=b""):
    lines = [f"HTTP/1.1 {status} -", *map(": ".join, headers.items()), f"Content-Length: {length}"]
    await asyncio.get_running_loop().sock_sendall(
        link, "\r\n".join([*lines, "\r\n"]).encode() + body
    )

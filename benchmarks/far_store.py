"""A stand-in for S3 that is as slow to answer as S3 is, which no server on loopback would be.

It lists and reads, and checks no signature. An object is a real file or a stretch of one file of
noise, so a hundred thousand models take no disk. Bodies go by sendfile, which leaves the cores to
the client.
"""

import asyncio
import hashlib
import multiprocessing
import os
import socket
import subprocess
import tempfile
from bisect import bisect_left
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import trustme

from support.helpers import MiB, accepts, free_port, until

BUCKET = "models"
FIRST_BYTE_SECONDS, BYTES_A_SECOND = 0.030, 90e6  # the second, for each connection

_NOISE_BYTES, _BURST, _PAGE = 64 * MiB, MiB, 1000
_DATE = "2025-06-01T00:00:00.000Z", "Sun, 01 Jun 2025 00:00:00 GMT"
_NGINX = """
daemon off;
user {user} {group};
pid nginx.pid;
error_log stderr crit;
worker_processes auto;
events {{ worker_connections 4096; }}
http {{
  access_log off;
  upstream store {{ server {store}; keepalive 512; }}
  server {{
    listen 127.0.0.1:{port} ssl backlog=4096 reuseport;
    ssl_certificate own.pem;
    ssl_certificate_key own.pem;
    ssl_prefer_server_ciphers on;
    ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
    location / {{
      proxy_pass http://store;
      proxy_http_version 1.1;
      proxy_set_header Connection "";
      proxy_buffering off;
      proxy_buffer_size 256k;
      proxy_buffers 4 256k;
    }}
  }}
}}
"""


@contextmanager
def far_store(objects, delay=FIRST_BYTE_SECONDS):
    """Serves each key's file, or noise of its size, from another process. Gives the address."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(_Store(objects, delay).serve(listener))
        )
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


@contextmanager
def under_tls(store):
    """Puts nginx in front of a store, and gives the variables that lead there."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, port, authority = Path(temporary), free_port(), trustme.CA()
        authority.cert_pem.write_to_path(bundle := folder / "ca.pem")
        own = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        own.write_to_path(folder / "own.pem")
        for needed in "var/tmp/nginx", "var/log/nginx":
            (folder / needed).mkdir(parents=True)
        owner = {"user": folder.owner(), "group": folder.group()}
        settings = _NGINX.format(port=port, store=urlsplit(store).netloc, **owner)
        (folder / "nginx.conf").write_text(settings)
        command = [os.environ["NGINX"], "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command, env={}) as nginx:  # To nginx, NGINX means something else.
            try:
                until(lambda: accepts(port))
                yield {"AWS_ENDPOINT_URL": f"https://127.0.0.1:{port}", "AWS_CA_BUNDLE": bundle}
            finally:
                nginx.terminate()


class _Store:
    def __init__(self, objects, delay):
        files = {key: file for key, file in objects.items() if isinstance(file, Path)}
        self._files = {key: file.open("rb") for key, file in files.items()}
        self._sizes = objects | {key: file.stat().st_size for key, file in files.items()}
        self._keys, self._delay = sorted(objects), delay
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
        file, length = (
            (self._files[key], size) if key in self._files else (self._noise, _NOISE_BYTES)
        )
        while method == "GET" and at < end:
            offset = at % length
            count = min(_BURST, end - at, length - offset)
            await asyncio.sleep(began + (at + count - start) / BYTES_A_SECOND - loop.time())
            at += await loop.sock_sendfile(link, file, offset, count)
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

"""Web servers in a thread: one with a chosen lack of manners, and a stand-in for the Hub."""

import hashlib
import json
from urllib.parse import unquote, urlencode, urlsplit

from .helpers import free_port
from .relay import Handler, InThread, Request


class Site(InThread):
    """It has one file, and no HEAD."""

    def __init__(self, data=b"", tls=None):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.data, self.requests, self.headers = data, [], {}
        self.has_ranges, self.has_etag, self.framing = True, True, "length"
        self.cuts = 0  # how many of the next whole bodies end halfway
        self.start()

    def answer(self, request):
        return self.file(request, self.data)

    def file(self, request, data):
        etag = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if self.has_etag else {}
        if not (self.has_ranges and "Range" in request.headers):
            return 200, etag | self.headers, data
        end = min(int(request.headers["Range"].rpartition("-")[2]) + 1, len(data))
        span = {"Content-Range": f"bytes {request.start}-{end - 1}/{len(data)}"}
        return 206, etag | span | self.headers, data[request.start : end]


class _Handler(Handler):
    def do_GET(self):
        site, request = self.server, Request(self.command, self.path, dict(self.headers))
        site.requests.append(request)
        status, headers, body = site.answer(request)
        framing = {
            "length": {"Content-Length": len(body)},
            "chunks": {"Transfer-Encoding": "chunked"},
            "close": {"Connection": "close"},
        }
        self.send_response_only(status)
        for name, value in (headers | framing[site.framing]).items():
            self.send_header(name, value)
        self.end_headers()
        if site.framing == "chunks":
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        if site.cuts and "Range" not in request.headers:
            site.cuts -= 1
            body, self.close_connection = body[: len(body) // 2], True
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


class Hub(Site):
    """One repo. As on the Hub, large files lie on another host, behind a signed redirect."""

    repo = "acme/m"
    uri = f"hf://{repo}"

    def __init__(self):
        super().__init__()
        self.storage = Site()
        self.storage.answer = self._stored
        self.storage_url = self.storage.url  # or this server's own address and /stored
        self.branches, self._commits, self._large = {}, {}, {}
        self.page_size, self.gated_for_all_but = 1000, None
        self.quota, self.api_calls = None, 0  # in one window of 5 minutes, which never ends

    def put(self, files, branch="main"):
        earlier = self._commits.get(self.branches.get(branch), {})
        files = {p: d.encode() if isinstance(d, str) else d for p, d in (earlier | files).items()}
        commit = self.branches[branch] = hashlib.sha1(b"%d" % len(self._commits)).hexdigest()
        self._commits[commit] = {path: data for path, data in files.items() if data is not None}
        return commit

    def delete(self, *paths):
        self.put(dict.fromkeys(paths))

    def answer(self, request):
        if not (self.quota and request.target.startswith("/api/")):
            return self._answer(request)
        self.api_calls += 1
        limits = {
            "RateLimit": f'"api";r={max(self.quota - self.api_calls, 0)};t=300',
            "RateLimit-Policy": f'"fixed window";"api";q={self.quota};w=300',
        }
        if self.api_calls > self.quota:
            return 429, limits, b""
        status, headers, body = self._answer(request)
        return status, headers | limits, body

    def stop(self):
        self.storage.stop()
        super().stop()

    def _answer(self, request):
        path, token = urlsplit(request.target).path, self.gated_for_all_but
        is_shut_out = token and request.headers.get("Authorization") != f"Bearer {token}"
        if path.startswith("/stored/"):
            return self._stored(request)
        if f"/{self.repo}/" not in path:
            return 401, {}, b""
        kind, revision, *file = map(unquote, path.partition(f"/{self.repo}/")[2].split("/", 2))
        if (commit := self.branches.get(revision, revision)) not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if kind == "revision":
            return 200, {}, json.dumps({"sha": commit}).encode()
        if kind == "tree":
            return self._tree(request, self._commits[commit], is_shut_out)
        if is_shut_out:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if len(data := self._commits[commit][file[0]]) < 1000:
            return self.file(request, data)
        self._large[name := hashlib.sha256(data).hexdigest()] = data
        signed = urlencode({"Signature": "secret", "range": request.headers.get("Range", "")})
        return 302, {"Location": f"{self.storage_url}/{name}?{signed}"}, b"Found"

    def _stored(self, request):
        """An address that was asked for with a range is good for that range alone."""
        if request.query.get("range") not in (None, request.headers.get("Range")):
            return 403, {}, b"Auth failed: invalid range"
        return self.file(request, self._large[urlsplit(request.target).path.rpartition("/")[2]])

    def _tree(self, request, files, is_shut_out):
        entries = [{"type": "directory", "path": p.split("/")[0]} for p in files if "/" in p]
        for path, data in files.items():
            oid = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
            entries.append({"type": "file", "path": path, "size": len(data), "oid": oid})
            if len(data) >= 1000:
                oid = "*" * 64 if is_shut_out else hashlib.sha256(data).hexdigest()
                entries[-1] |= {"oid": "0" * 40, "lfs": {"oid": oid, "size": len(data)}}
        start = int(request.query.get("cursor", 0))
        end, here = start + self.page_size, f"http://{request.headers['Host']}"
        link = f'<{here}{urlsplit(request.target).path}?cursor={end}>; rel="next"'
        return (
            200,
            {"Link": link} if end < len(entries) else {},
            json.dumps(entries[start:end]).encode(),
        )

"""Stands between a sidecar and a real server, to count requests and to inject faults."""

import http.client
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from .helpers import free_port


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    connection: object = None
    body: bytes | None = None

    @property
    def query(self):
        return {name: values[0] for name, values in parse_qs(urlsplit(self.target).query).items()}

    @property
    def key(self):
        """Relative to the test's prefix, and empty for a listing."""
        return unquote(urlsplit(self.target).path).partition("/models/")[2]

    @property
    def is_read(self):
        return self.method == "GET" and bool(self.key)

    @property
    def start(self):
        return int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])


@dataclass
class Answer:
    """Sent in place of the server's."""

    status: int
    code: str = "Injected"
    headers: dict = field(default_factory=dict)
    body: bytes | None = None


CUT = "cut"  # half of the body, and then the connection closes
STALL = "stall"  # half of the body, and then silence
FLIP = "flip"  # the body with its first byte changed


@dataclass
class Edit:
    """The server's answer, with each of these texts replaced, and without these headers."""

    replacements: dict = field(default_factory=dict)
    without: str | None = None

    def __call__(self, headers, body):
        for old, new in self.replacements.items():
            body = body.replace(old.encode(), new.encode())
            headers = {name: str(value).replace(old, new) for name, value in headers.items()}
        kept = (name for name in headers if not (self.without and self.without in name.lower()))
        return {name: headers[name] for name in kept}, body


class Gate:
    """Holds the requests that match, until it is opened."""

    def __init__(self, matches):
        self._matches, self._opened, self.reached = matches, threading.Event(), threading.Event()

    def __call__(self, request):
        if self._matches(request):
            self.reached.set()
            self._opened.wait(120)

    def wait(self):
        assert self.reached.wait(20), "no request reached the gate"

    def open(self):
        self._opened.set()


class InThread(ThreadingHTTPServer):
    request_queue_size = 256

    def start(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A sidecar hangs up when it is killed, and on a body that it does not want."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


class Relay(InThread):
    def __init__(self, upstream_port, tls=None):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.upstream_port = upstream_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests, self._gates = [], []
        self.fault = lambda request: None  # may change the request, and return a fault
        self.start()

    def answer(self, request, forward):
        return self.amend(request, *forward(request))

    def amend(self, request, status, headers, body):
        return status, headers, body

    def reads(self, key=""):
        return [r for r in self.requests if r.is_read and r.key.startswith(key)]

    def listings(self):
        return [r for r in self.requests if "list-type" in r.query]

    def gate(self, matches):
        self.fault = gate = Gate(matches)
        self._gates.append(gate)
        return gate

    def gate_reads(self, key, past=-1):
        return self.gate(lambda r: r.is_read and r.key.startswith(key) and r.start > past)

    def stop(self):
        for gate in self._gates:
            gate.open()
        super().stop()


class _Handler(Handler):
    def do_GET(self):
        request = Request(self.command, self.path, dict(self.headers), self)
        if "Content-Length" in self.headers:
            request.body = self.rfile.read(int(self.headers["Content-Length"]))
            request.headers.pop("Expect", None)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if isinstance(fault, Answer):
            body = fault.body or f"<Error><Code>{fault.code}</Code></Error>".encode()
            status, headers = fault.status, {"Content-Length": len(body), **fault.headers}
        else:
            status, headers, body = self.server.answer(request, self._forward)
        if isinstance(fault, Edit):
            headers, body = fault(headers, body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if fault in (CUT, STALL):
            body, self.close_connection = body[: len(body) // 2], True
        if fault == FLIP:
            body = bytes([body[0] ^ 1]) + body[1:]
        if self.command != "HEAD":
            self.wfile.write(body)
        if fault == STALL:
            self.rfile.read(1)  # until the sidecar hangs up

    do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = do_GET

    def do_CONNECT(self):
        self.server.requests.append(Request(self.command, self.path, dict(self.headers)))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {upstream: self.connection, self.connection: upstream}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def _forward(self, request):
        # The Host header passes unchanged, so signatures stay valid.
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        target = urlsplit(request.target)._replace(scheme="", netloc="").geturl()
        upstream.request(request.method, target, request.body, request.headers)
        response = upstream.getresponse()
        body = response.read()
        upstream.close()
        hop = ("connection", "transfer-encoding", "content-length")
        headers = {name: value for name, value in response.getheaders() if name.lower() not in hop}
        length = response.getheader("Content-Length", len(body))
        return response.status, {**headers, "Content-Length": length}, body

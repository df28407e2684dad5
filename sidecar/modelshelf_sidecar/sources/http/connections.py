"""GET requests on connections that stay open. urllib3 dials, through TLS and proxies."""

import re
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException
from urllib.parse import unquote

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection, ProxyConfig

from ...tls.pool import HELPERS, hand_over
from ...tls.trust import Trust, context_for, name_of
from ..retry import USUAL_RETRIES
from .answer import Answer, NoAnswer
from .dns import HostName
from .links import Link, SocketLink

CONNECT_SECONDS = 5

_IDLE_SECONDS = 12  # S3 closes a connection that is idle for about 20.
_MAX_IDLE = 192
_LARGE_READ = 2 << 20  # From here on, a TLS helper saves more than the messages to it cost.


class _IdleLinks:
    """Connections that can take another request. Any thread may use them."""

    def __init__(self) -> None:
        self._links: deque[tuple[float, Link]] = deque()  # the longest idle first
        self._sweeping = threading.Lock()

    def take(self) -> Link | None:
        with suppress(IndexError):
            return self._links.pop()[1]
        return None

    def keep(self, link: Link) -> None:
        if len(self._links) >= _MAX_IDLE:
            link.close()
            return
        self._links.append((time.monotonic(), link))
        if self._sweeping.acquire(blocking=False):
            threading.Thread(target=self._sweep, daemon=True).start()

    def drop(self, idle_for: float = 0) -> None:
        with suppress(IndexError):  # There are none left.
            while self._links[0][0] <= time.monotonic() - idle_for:
                self._links.popleft()[1].close()

    def _sweep(self) -> None:
        while self._links:
            time.sleep(_IDLE_SECONDS / 3)
            self.drop(_IDLE_SECONDS)
        self._sweeping.release()


class Connections:
    """To one origin, such as https://host:9000."""

    def __init__(
        self,
        origin: str,
        trust: Trust,
        proxy: str | None,
        stall_seconds: float = USUAL_RETRIES.stall_seconds,
    ) -> None:
        self._stall_seconds = stall_seconds
        self._origin = urllib3.util.parse_url(origin)
        is_secure = origin.startswith("https") or (proxy or "").startswith("https")
        self._trust, self._tls = trust, context_for(trust) if is_secure else None
        self._idle, self._idle_in_helpers = _IdleLinks(), _IdleLinks()
        self._proxy = None
        self._for_proxy: dict[str, str] = {}
        if proxy:
            self._proxy = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
            login = self._proxy.auth and unquote(self._proxy.auth)
            self._for_proxy = urllib3.make_headers(proxy_basic_auth=login)
        self._has_tls_proxy = bool(self._proxy and self._proxy.scheme == "https")
        self._first_host = HostName(_host_and_port(self._proxy or self._origin)[0])
        self._forwards = bool(proxy) and self._origin.scheme == "http"  # Else it is a tunnel.
        # A helper speaks one layer of TLS, and such a proxy adds a second.
        self._can_use_helpers = bool(HELPERS and self._tls) and not self._has_tls_proxy
        self._before_target = origin if self._forwards else ""
        self._headers = {"Host": self._origin.netloc or "", "User-Agent": "modelshelf"}
        self._headers |= {"Accept-Encoding": "identity"}
        self._headers |= self._for_proxy if self._forwards else {}

    @contextmanager
    def get(self, target: str, headers: Mapping[str, str]) -> Iterator[Answer]:
        lines = "".join(
            f"{name}: {value}\r\n" for name, value in (self._headers | {**headers}).items()
        )
        request = f"GET {self._before_target}{target} HTTP/1.1\r\n{lines}\r\n".encode()
        in_helper = self._can_use_helpers and _bytes_asked(headers) >= _LARGE_READ
        idle = self._idle_in_helpers if in_helper else self._idle
        link, answer = self._ask(request, idle, in_helper)
        try:
            yield answer
        except OSError as error:
            raise NoAnswer(name_of(error)) from None
        finally:
            if answer.is_read and answer.keeps_open:
                idle.keep(link)
            else:
                link.close()

    def drop_idle(self) -> None:
        self._idle.drop()
        self._idle_in_helpers.drop()

    def _ask(self, request: bytes, idle: _IdleLinks, in_helper: bool) -> tuple[Link, Answer]:
        if link := idle.take():
            with suppress(OSError, NoAnswer):
                link, answer = _exchange(link, request)
                if answer.status != 408:  # which is how some servers say goodbye
                    return link, answer
                link.close()
            idle.drop()  # It had gone stale, so the others will have too.
        try:
            return _exchange(self._dial(in_helper), request)
        except (OSError, HTTPException, urllib3.exceptions.HTTPError) as error:
            refusal = re.search(r"Tunnel connection failed: \d+", str(error))
            through = ", through the proxy" if self._proxy else ""
            raise NoAnswer(f"{refusal[0] if refusal else name_of(error)}{through}") from None

    def _dial(self, in_helper: bool) -> Link:
        if in_helper and (link := self._dial_for_helper()):
            return link
        connection = self._connect(with_tls=bool(self._tls))
        connection.settimeout(self._stall_seconds)
        return SocketLink(connection)

    def _dial_for_helper(self) -> Link | None:
        with self._connect(with_tls=False) as tcp:
            host = _host_and_port(self._origin)[0].rstrip(".")
            return hand_over(tcp, host, self._trust, self._stall_seconds)

    def _connect(self, with_tls: bool) -> socket.socket:
        if self._proxy and self._has_tls_proxy:  # urllib3 checks that one by its host.
            return self._connect_to(_host_and_port(self._proxy)[0], with_tls)
        if not (addresses := self._first_host.addresses()):
            raise NoAnswer(f"the {'proxy' if self._proxy else 'host'}'s name is not known")
        for address in addresses[:-1]:
            with suppress(urllib3.exceptions.ConnectTimeoutError):  # or refused, or unreachable
                return self._connect_to(address, with_tls)
        return self._connect_to(addresses[-1], with_tls)

    def _connect_to(self, address: str, with_tls: bool) -> socket.socket:
        origin, first = self._origin, self._proxy or self._origin
        port = _host_and_port(first)[1]
        connection: HTTPConnection
        if with_tls:
            connection = HTTPSConnection(
                address,
                port,
                server_hostname=None if self._proxy else _host_and_port(origin)[0],
                timeout=CONNECT_SECONDS,
                ssl_context=self._tls,
                proxy=self._proxy,
                proxy_config=self._proxy and ProxyConfig(self._tls, False, None, None),
            )
        else:
            connection = HTTPConnection(address, port, timeout=CONNECT_SECONDS)
        if self._proxy and not self._forwards:
            connection.set_tunnel(*_host_and_port(origin), self._for_proxy, first.scheme or "http")
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        connected: socket.socket = connection.sock
        return connected


def _exchange(link: Link, request: bytes) -> tuple[Link, Answer]:
    try:
        link.send(request)
        return link, Answer(link)
    except BaseException:
        link.close()
        raise


def _bytes_asked(headers: Mapping[str, str]) -> int:
    span = re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", ""))
    return int(span[2]) + 1 - int(span[1]) if span else 0


def _host_and_port(url: urllib3.util.Url) -> tuple[str, int]:
    return (url.host or "").strip("[]"), url.port or (443 if url.scheme == "https" else 80)

"""GET requests to any host: proxies, redirects, rate limits and compressed bodies."""

import os
import threading
import time
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from urllib3 import make_headers

from ...contract.errors import UpstreamError
from ...contract.locations import escaped, origin_of
from ...shared.bounded import BoundedDict
from ...tls.trust import Trust
from ..retry import Interrupted
from .answer import Answer, NoAnswer
from .connections import Connections
from .faults import silence
from .rate_limits import Quota

PIECE_BYTES = 512 << 10

_REDIRECTS = {301, 302, 303, 307, 308}
_MAX_REDIRECTS = 10
_SHORTCUT_SECONDS = 60

# Where an address leads, and until when that is taken for granted.
_shortcuts: BoundedDict[str, tuple[Future[str], float]] = BoundedDict(1000)
_choosing = threading.Lock()


class Request(NamedTuple):
    url: str
    address: str  # for messages
    credentials: Mapping[str, str]  # headers that go to the url's own origin alone
    stall_seconds: float
    trust: Trust | None = None  # for that origin too, in place of the usual one
    quota: str = ""  # the one of the server's rate limits that counts it, if that is known


class Reached(NamedTuple):
    answer: Answer
    url: str


@contextmanager
def get(request: Request, headers: Mapping[str, str], shortcut: bool = False) -> Iterator[Reached]:
    """One try. `shortcut` is for the ranges of a file, which then share one look at its redirects.

    A request without it follows them anew, and so ends what was remembered.
    """
    if shortcut and (url := _destination(request)) != request.url:
        with _followed(request, url, headers) as reached:
            if reached.answer.status < 400:  # Else its signature may have expired.
                yield reached
                return
        shortcut = False
    if not shortcut:
        _shortcuts.pop(request.url, None)
    with _followed(request, request.url, headers) as reached:
        yield reached


def range_header(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}"}


def basic_auth(login: str) -> dict[str, str]:
    pair = login if ":" in login else login and f"{login}:"
    return make_headers(basic_auth=pair.encode().decode("latin-1"))


def piece_size(file_size: int) -> int:
    """Small files get a smaller buffer, since many more of them are read at once."""
    return PIECE_BYTES if file_size > 4 * PIECE_BYTES else PIECE_BYTES // 4


def inflated(pieces: Iterable[memoryview], address: str) -> Generator[memoryview, None, None]:
    """From gzip or deflate, in pieces of a bounded size."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        for rest in map(bytes, pieces):
            while rest:
                if inflater.eof:  # A gzip file may be several in a row.
                    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
                yield memoryview(inflater.decompress(rest, PIECE_BYTES))
                rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield memoryview(inflater.flush())
    except zlib.error:
        pass
    if not inflater.eof:
        raise Interrupted(
            f"{address} is not the whole gzip that its Content-Encoding says: upload it again"
        )


def proxy_for(origin: str) -> str | None:
    parts, proxies = urlsplit(origin), getproxies()
    for exempt in proxies.get("no", "").split(","):
        with suppress(ValueError):  # A range such as 10.0.0.0/8, which urllib does not know.
            if ip_address(parts.hostname or "") in ip_network(exempt.strip(), strict=False):
                return None
    return None if proxy_bypass(parts.netloc) else proxies.get(parts.scheme) or proxies.get("all")


def _destination(request: Request) -> str:
    """The first of a file's ranges finds it, and the others wait for that."""
    with _choosing:
        found, until = _shortcuts.get(request.url, (None, 0))
        is_ours = False
        if found is None or time.monotonic() >= until:
            found, is_ours = Future(), True
            _shortcuts[request.url] = found, time.monotonic() + _SHORTCUT_SECONDS
    if is_ours:
        try:
            found.set_result(_find_destination(request))
        except BaseException as error:
            _shortcuts.pop(request.url, None)
            found.set_exception(error)
    return found.result()


def _find_destination(request: Request) -> str:
    """It asks for no range, since the Hub may sign an address for only the range that was asked."""
    with _followed(request, request.url, {}, up_to_signed=True) as (answer, url):
        if answer.status < 400:
            return url
    _shortcuts.pop(request.url, None)
    return request.url  # The caller asks there itself, and explains the refusal.


@contextmanager
def _followed(
    request: Request, url: str, headers: Mapping[str, str], up_to_signed: bool = False
) -> Iterator[Reached]:
    """With `up_to_signed` it stops before another host's address with a query, which is a file."""
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            with _ask(request, url, headers) as answer:
                is_last = answer.status not in _REDIRECTS or "location" not in answer.headers
                if not is_last:
                    url = _redirected(request, url, answer)
                    answer.start_of_body()  # so that the connection can stay
                    is_last = up_to_signed and "?" in url and not _is_own(request, url)
                if is_last:
                    yield Reached(answer, url)
                    return
    except NoAnswer as error:
        _shortcuts.pop(request.url, None)
        raise silence(f"cannot read {request.address}", origin_of(url), error) from None
    raise UpstreamError(
        f"{request.address} redirects more than {_MAX_REDIRECTS} times: check the address"
    )


@contextmanager
def _ask(request: Request, url: str, headers: Mapping[str, str]) -> Iterator[Answer]:
    origin, parts = origin_of(url), urlsplit(url)
    quota = Quota(origin, request.quota or parts.path.removeprefix("/").partition("/")[0])
    waited = quota.wait(request.address)
    own, trust = (request.credentials, request.trust) if _is_own(request, url) else ({}, None)
    connections = _connections(origin, request.stall_seconds, trust or usual_trust())
    target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
    with connections.get(target, {**headers, **own}) as answer:
        quota.note(answer, request.address, waited)
        yield answer


def _is_own(request: Request, url: str) -> bool:
    return origin_of(url) == origin_of(request.url)


def _redirected(request: Request, url: str, answer: Answer) -> str:
    with suppress(ValueError):
        parts = urlsplit(urljoin(url, escaped(answer.headers["location"].encode("latin-1"))))
        if parts.scheme in ("https", urlsplit(url).scheme) and parts.hostname and parts.port != 0:
            return parts.geturl()
    raise UpstreamError(
        f"{request.address} redirects to no web address, or from https:// to http://, which is "
        "not safe to follow: give the file's own address"
    )


@lru_cache(256)
def _connections(origin: str, stall_seconds: float, trust: Trust) -> Connections:
    proxy = proxy_for(origin)
    if (proxy or "").lower().startswith("socks"):
        raise UpstreamError(f"the proxy for {origin} is a SOCKS proxy: give an HTTP one, or none")
    try:
        return Connections(origin, trust, proxy, stall_seconds)
    except OSError:
        raise UpstreamError(
            f"{trust.bundle} holds no certificates: mend or unset REQUESTS_CA_BUNDLE"
        ) from None
    except ValueError:
        raise NoAnswer("its host or its proxy is no valid address") from None


def usual_trust() -> Trust:
    """The system's CAs or SSL_CERT_FILE, and the bundle that `requests` reads."""
    return Trust(os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE", ""))

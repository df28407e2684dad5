"""GET requests to any host: proxies, redirects, rate limits and compressed bodies."""

import os
import re
import time
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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
from ..retry import TRIES, Interrupted
from .connections import Answer, Connections, NoAnswer
from .faults import silence

PIECE_BYTES = 512 << 10

_REDIRECTS = {301, 302, 303, 307, 308}
_MAX_REDIRECTS = 10
_SHORTCUT_SECONDS = 60
_LONGEST_WAIT, _LONGEST_QUIET = 60, 600  # in seconds

# Where an address led, and until when that is taken for granted.
_shortcuts: BoundedDict[str, tuple[str, float]] = BoundedDict(1000)
# By origin and first folder, since the Hub limits its API and its files apart.
_quiet_until: BoundedDict[tuple[str, str], float] = BoundedDict(1000)


class Request(NamedTuple):
    url: str
    address: str  # for messages
    credentials: Mapping[str, str]  # headers that go to the url's own origin alone
    stall_seconds: float
    trust: Trust | None = None  # for that origin too, in place of the usual one


class Reached(NamedTuple):
    answer: Answer
    url: str


@contextmanager
def get(request: Request, headers: Mapping[str, str], shortcut: bool = False) -> Iterator[Reached]:
    """One try. With `shortcut` it skips the redirects that the last request has followed."""
    # A request without `shortcut` follows them anew, and so ends what was remembered.
    url, until = (_shortcuts.get if shortcut else _shortcuts.pop)(request.url, ("", 0))
    url = url if shortcut and time.monotonic() < until else request.url
    try:
        with ExitStack() as stack:
            for turn in range(_MAX_REDIRECTS + 1):
                answer = stack.enter_context(_ask(request, url, headers))
                if answer.status in _REDIRECTS and "location" in answer.headers:
                    url = _redirected(request, url, answer)
                elif answer.status >= 400 and not turn and url != request.url:
                    url = request.url  # A signed redirect has expired.
                else:
                    if shortcut and turn and answer.status < 300:
                        _shortcuts[request.url] = url, time.monotonic() + _SHORTCUT_SECONDS
                    yield Reached(answer, url)
                    return
                answer.start_of_body()  # so that the connection can stay
                stack.close()
    except NoAnswer as error:
        _shortcuts.pop(request.url, None)
        raise silence(f"cannot read {request.address}", origin_of(url), error) from None
    raise UpstreamError(
        f"{request.address} redirects more than {_MAX_REDIRECTS} times: check the address"
    )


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


@contextmanager
def _ask(request: Request, url: str, headers: Mapping[str, str]) -> Iterator[Answer]:
    origin, parts = origin_of(url), urlsplit(url)
    limited = origin, parts.path.removeprefix("/").partition("/")[0]
    if (wait := _quiet_until.get(limited, 0) - time.monotonic()) > _LONGEST_WAIT:
        raise _limited(request, origin, wait)
    time.sleep(max(wait, 0))
    is_own = origin == origin_of(request.url)
    own, trust = (request.credentials, request.trust) if is_own else ({}, None)
    connections = _connections(origin, request.stall_seconds, trust or usual_trust())
    target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
    with connections.get(target, {**headers, **own}) as answer:
        if answer.status in (429, 503) and (rest := min(_rest(answer), _LONGEST_QUIET)):
            _quiet_until[limited] = max(time.monotonic() + rest, _quiet_until.get(limited, 0))
            if wait > _LONGEST_WAIT / TRIES:  # Else all the tries together would wait far longer.
                raise _limited(request, origin, rest)
        yield answer


def _limited(request: Request, origin: str, seconds: float) -> UpstreamError:
    return UpstreamError(
        f"cannot read {request.address}: {origin} limits the rate of requests, and asks for "
        f"{seconds:.0f} s more of rest; try again then, and poll less often or sign in"
    )


def _rest(answer: Answer) -> float:
    """The seconds for which a server that limits our rate asks us to wait."""
    spent = re.search(r"\br=0;\s*t=(\d{1,9})", answer.headers.get("ratelimit", ""))
    after = re.fullmatch(r"(\d{1,9})", answer.headers.get("retry-after", ""))
    return int(found[1]) if (found := spent or after) else 0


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

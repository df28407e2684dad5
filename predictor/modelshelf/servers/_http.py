"""Requests to a model server."""

import re
from collections.abc import Callable, Mapping

import urllib3

from modelshelf_sidecar.contract.errors import BadRequest, ModelShelfError

_CONNECT_SECONDS = 5
_KEPT_CONNECTIONS = 64
_ADDRESS = re.compile(r"(?:(https?)://)?([\w.-]+|\[[0-9a-f:]+\]):(\d{1,5})/?", re.ASCII | re.I)


class TooSlow(Exception):
    pass


def parse_server(address: str, example: str) -> tuple[str, str]:
    """Its scheme, and its host with the port."""
    found = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    if not found or int(found[3]) > 65535:
        raise BadRequest(f"the server's address must be a host and a port, such as {example}")
    return (found[1] or "http").lower(), f"{found[2]}:{found[3]}"


class Http:
    def __init__(
        self, address: str, example: str, no_answer: Callable[[object], ModelShelfError]
    ) -> None:
        self.origin = "://".join(parse_server(address, example))
        self._pool = urllib3.connection_from_url(self.origin, maxsize=_KEPT_CONNECTIONS)
        self._no_answer = no_answer

    def ask(
        self,
        method: str,
        target: str,
        seconds: float,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> urllib3.BaseHTTPResponse:
        timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=max(seconds, 0.001))
        try:
            return self._pool.urlopen(method, target, body, headers, retries=False, timeout=timeout)
        except urllib3.exceptions.ReadTimeoutError:
            raise TooSlow from None
        except urllib3.exceptions.HTTPError as error:
            raise self._no_answer(type(error).__name__) from None

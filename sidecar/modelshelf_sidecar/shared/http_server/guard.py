"""Who may call: the token, and the rules that keep web pages out."""

import hmac
from collections.abc import Mapping
from functools import lru_cache

from ...contract.addresses import is_loopback
from ...contract.errors import Forbidden, Unauthorized


class Guard:
    def __init__(self, token: str | None, on_tcp: bool, whose: str = "sidecar") -> None:
        self._token = token and token.encode()
        self._on_tcp, self._whose = on_tcp, whose

    def check(self, headers: Mapping[str, str]) -> None:
        host = headers.get("Host", "localhost").lower()
        origin = headers.get("Origin")
        # An image or a script tag sends no Origin, and its GET can cost listings.
        from_other_site = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if from_other_site or (origin is not None and origin.lower().partition("://")[2] != host):
            raise Forbidden("requests from a web page of another origin are refused")
        if self._token:
            scheme, _, sent = headers.get("Authorization", "").partition(" ")
            matches = hmac.compare_digest(sent.strip().encode("utf-8", "replace"), self._token)
            if scheme.lower() != "bearer" or not matches:
                raise Unauthorized(
                    f"the {self._whose}'s token is missing or wrong: "
                    "send `Authorization: Bearer TOKEN` "
                    "(--token-file on the command line, token= in Python)"
                )
        elif self._on_tcp and not _is_local(host):
            # A page whose own name resolves to 127.0.0.1 passes for the same origin.
            raise Forbidden(
                f"without a token, the {self._whose} answers only to localhost or a loopback "
                "address: call it so, or give it --token-file"
            )


@lru_cache(64)
def _is_local(host: str) -> bool:
    without_port = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(without_port)

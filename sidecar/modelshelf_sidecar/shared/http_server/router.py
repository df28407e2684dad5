"""From a request to its route, and from an error to its status."""

import re
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from aiohttp import web

from ...contract.errors import BadRequest, ModelShelfError, status_of

T = TypeVar("T")

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Router(Generic[T]):
    """For aiohttp's bare server, since an application's router and hooks cost a tenth of a hit."""

    def __init__(self, if_unknown: str) -> None:
        self._if_unknown = if_unknown
        self._paths: dict[re.Pattern[str], dict[str, T]] = {}
        self._shared: set[re.Pattern[str]] = set()

    def add(self, methods: Iterable[str], path: str, target: T, is_shared: bool = False) -> None:
        """`path` is a pattern for the whole path, still escaped. The first that matches wins.

        One that `is_shared` leaves requests with other methods to the later ones.
        """
        self._paths.setdefault(re.compile(path), {}).update(dict.fromkeys(methods, target))
        if is_shared:
            self._shared.add(re.compile(path))

    def find(self, request: web.BaseRequest) -> tuple[T, dict[str, str]]:
        """The route's target, and the pattern's named groups. Raises aiohttp's 404 or 405."""
        path = request.rel_url.raw_path
        for pattern, targets in self._paths.items():
            if found := pattern.fullmatch(path):
                if request.method in targets:
                    return targets[request.method], found.groupdict()
                if pattern not in self._shared:
                    text = f"use {' or '.join(targets)} here"
                    raise web.HTTPMethodNotAllowed(request.method, targets, text=text)
        raise web.HTTPNotFound(text=self._if_unknown)


class ErrorAnswer(NamedTuple):
    """Each server puts this into a body of its own form."""

    status: int
    code: str
    message: str
    headers: dict[str, str]


def answer_for(error: BaseException) -> ErrorAnswer | None:
    """None for an error that is neither ours nor aiohttp's, and so is a bug."""
    if isinstance(error, ModelShelfError):
        status = status_of(error)
        return ErrorAnswer(status, error.code, str(error), _HEADERS_BY_STATUS.get(status, {}))
    if isinstance(error, web.HTTPException):
        code = "not_found" if error.status == 404 else BadRequest.code
        allowed = {"Allow": error.headers["Allow"]} if error.status == 405 else {}
        return ErrorAnswer(error.status, code, error.text or error.reason, allowed)
    return None

"""What the protocols' modules declare their routes with, and what a handler is given."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest

from .._protocols.repository import Repository
from ..predictor import Predictor

# Clients differ in whether they escape a name's slash, so a name is all up to what follows it.
MODEL = r"(?P<name>.+?)(?:/versions/(?P<version>[^/]+))?"


class Gateway:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.repository = predictor, Repository(predictor)
        self.is_ready = False


@dataclass(slots=True)
class Call:
    gateway: Gateway
    name: str
    version: int | None
    headers: Mapping[str, str]
    body: bytes


Handler = Callable[[Call], Awaitable[web.Response]]


class Route(NamedTuple):
    methods: tuple[str, ...]
    path: re.Pattern[str]
    handler: Handler
    is_probe: bool  # It needs no token, and answers under any load.


def route(methods: str, path: str, handler: Handler, is_probe: bool = False) -> Route:
    return Route(tuple(methods.split()), re.compile(f"{path}/?"), handler, is_probe)


def parse_json(body: bytes, **hooks: Any) -> Any:
    """With NaN and Infinity, as TensorFlow Serving has them."""
    try:
        return json.loads(body, **hooks)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None


def json_response(answer: object, status: int = 200) -> web.Response:
    body = json.dumps(answer).encode()
    return web.Response(body=body, status=status, content_type="application/json")

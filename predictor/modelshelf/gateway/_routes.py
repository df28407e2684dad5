"""What the protocols' modules declare their routes with, and what a handler is given."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest

from .._models.host import ModelHost
from ._limits import Timeouts

# Clients differ in whether they escape a name's slash, so a name is all up to what follows it.
MODEL = r"(?P<name>.+?)(?:/versions/(?P<version>[^/]+))?"


@dataclass
class Gateway:
    models: ModelHost
    timeouts: Timeouts
    is_ready: bool = False


@dataclass(slots=True)
class GatewayRequest:
    gateway: Gateway
    name: str  # empty if the route names no model
    version: int | None
    headers: Mapping[str, str]
    body: bytes


class Route(NamedTuple):
    methods: str  # with spaces between them
    path: str  # a pattern, which may have the groups `name` and `version`
    handler: Callable[[GatewayRequest], Awaitable[web.Response]]
    is_open: bool = False  # It needs no token, and answers under any load.


def parse_json(body: bytes, **hooks: Any) -> Any:
    """With NaN and Infinity, as TensorFlow Serving has them."""
    try:
        return json.loads(body, **hooks)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None


def json_response(answer: object, status: int = 200) -> web.Response:
    body = json.dumps(answer).encode()
    return web.Response(body=body, status=status, content_type="application/json")

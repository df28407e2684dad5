"""What the protocols' modules declare their routes with, and what a handler is given."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import web

from .._models.host import ModelHandle, ModelHost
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
    query: str = ""

    def hold(self) -> AbstractAsyncContextManager[ModelHandle]:
        """The model that the request names, loaded for the length of the block."""
        models, timeouts = self.gateway.models, self.gateway.timeouts
        return models.hold(self.name, self.version, timeouts.model, timeouts.sidecar)


class Route(NamedTuple):
    methods: str  # with spaces between them
    path: str  # a pattern, which may have the groups `name` and `version`
    handler: Callable[[GatewayRequest], Awaitable[web.Response]]
    is_open: bool = False  # It needs no token, and answers under any load.


def json_response(answer: object, status: int = 200) -> web.Response:
    body = json.dumps(answer).encode()
    return web.Response(body=body, status=status, content_type="application/json")

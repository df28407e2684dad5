"""What the protocols' modules declare their routes with, and what a handler is given.

Workers import those modules for their jobs, so none of them imports aiohttp.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import ModelNotReady
from modelshelf_sidecar.contract.names import Version

from .._inference import serving
from .._models.host import ModelHandle, ModelHost
from .._threads.future import Future
from ._limits import Timeouts

# Clients differ in whether they escape a name's slash, so a name is all up to what follows it.
MODEL = r"(?P<name>.+?)(?:/(?:versions|labels)/(?P<version>[^/]+))?"
VERSION_HEADER = "Modelshelf-Version"


class Answer(NamedTuple):
    body: bytes
    headers: Mapping[str, str]
    status: int = 200


@dataclass
class Gateway:
    models: ModelHost
    timeouts: Timeouts
    is_started: bool = False  # It has tried its preloads, and is not yet stopping.

    def check_alive(self) -> None:
        if outage := self.models.outage():
            raise ModelNotReady(outage)

    @property
    def why_not_ready(self) -> str | None:
        return self.models.outage() if self.is_started else "the gateway is preloading or stopping"


@dataclass(slots=True)
class GatewayRequest:
    gateway: Gateway
    name: str  # empty if the route names no model
    version: Version
    headers: Mapping[str, str]
    body: bytes
    query: str = ""
    left_running: Future[Any] | None = None  # its job, if the caller has hung up on that
    served_by: int | None = None  # the version that its job ran on

    def hold(self) -> AbstractAsyncContextManager[ModelHandle]:
        """The model that the request names, loaded for the length of the block."""
        models, timeouts = self.gateway.models, self.gateway.timeouts
        return models.hold(self.name, self.version, timeouts.model, timeouts.sidecar)

    async def versions(self) -> list[int]:
        """The one that the request names, or else all. It raises if there is none."""
        models = self.gateway.models
        if (number := await models.number_of(self.name, self.version)) is None:
            return await models.versions(self.name)
        await models.versions(self.name, number)
        return [number]

    async def run(self, job: Callable[..., Answer], *arguments: Any) -> Answer:
        """Runs `job(model, body, *arguments)` where the model is, so no body is parsed here."""
        async with self.hold() as model:
            self.served_by = model.description.version
            try:
                return await model.run(serving, job, self.body, *arguments)
            finally:
                if model.last_job and not model.last_job.done:
                    self.left_running = model.last_job


class Route(NamedTuple):
    methods: str  # with spaces between them
    path: str  # a pattern, which may have the groups `name` and `version`
    handler: Callable[[GatewayRequest], Awaitable[Answer]]
    is_open: bool = False  # It needs no token, and answers under any load.


def json_answer(answer: object, status: int = 200) -> Answer:
    return Answer(json.dumps(answer).encode(), {"Content-Type": "application/json"}, status)

"""What the protocols' modules declare their routes with, and what a handler is given.

Workers import those modules for their jobs, so none of them imports aiohttp.
"""

import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from modelshelf_sidecar.contract.errors import ModelNotReady
from modelshelf_sidecar.contract.names import Version

from .._inference import serving_timed
from .._models.host import ModelHandle, ModelHost
from .._threads.future import Future
from ._limits import Timeouts

# Clients differ in whether they escape a name's slash, so a name is all up to what follows it.
MODEL = r"(?P<name>.+?)(?:/(?:versions|labels)/(?P<version>[^/]+))?"
VERSION_HEADER = "Modelshelf-Version"
REQUEST_ID_HEADER = "X-Request-Id"


class Answer(NamedTuple):
    body: bytes
    headers: Mapping[str, str]
    status: int = 200
    request_id: str | None = None  # if the body had one


@dataclass
class Gateway:
    models: ModelHost
    timeouts: Timeouts
    has_own_sidecar: bool = False
    is_started: bool = False  # Its preloads are done, and it is not yet stopping.
    obstacles: dict[str, str] = field(default_factory=dict)  # to its preloads, by name

    def check_alive(self) -> None:
        if outage := self.models.outage():
            raise ModelNotReady(outage)

    @property
    def why_not_ready(self) -> str | None:
        if self.is_started:
            return self.models.outage()
        return next(iter(self.obstacles.values()), "the gateway is preloading or stopping")


@dataclass(slots=True)
class GatewayRequest:
    """It is filled in as the request goes on, so the log has what was known when that ended."""

    gateway: Gateway
    headers: Mapping[str, str]
    query: str = ""
    body: bytes = b""
    name: str = ""  # empty if the route names no model
    version: Version = None
    began: float = field(default_factory=time.monotonic)
    had_to_load: bool = False
    served_by: int | None = None  # the version that its job ran on
    queue_seconds: float | None = None
    batch_sizes: Sequence[int] = ()
    left_running: Future[Any] | None = None  # its job, if the caller has hung up on that

    def hold(self) -> AbstractAsyncContextManager[ModelHandle]:
        """The model that the request names, loaded for the length of the block."""
        models, timeouts = self.gateway.models, self.gateway.timeouts
        self.had_to_load = not models.is_loaded(self.name, self.version)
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
            self.served_by, submitted = model.description.version, time.monotonic()
            try:
                answer, began, sizes = await model.run(serving_timed, job, self.body, *arguments)
                self.queue_seconds, self.batch_sizes = max(began - submitted, 0), sizes
                return cast(Answer, answer)
            finally:
                if model.last_job and not model.last_job.done:
                    self.left_running = model.last_job


class Route(NamedTuple):
    methods: str  # with spaces between them
    path: str  # a pattern, which may have the groups `name` and `version`
    handler: Callable[[GatewayRequest], Awaitable[Answer]]
    is_open: bool = False  # It needs no token, and answers under any load.
    is_prediction: bool = False  # Only those are counted.
    is_logged: bool = True  # Scrapes and the page's polls are not, and nor are the open routes.


def json_answer(answer: object, status: int = 200) -> Answer:
    return Answer(json.dumps(answer).encode(), {"Content-Type": "application/json"}, status)

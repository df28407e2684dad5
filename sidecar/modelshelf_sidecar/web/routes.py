"""The routes. One declaration gives each its handler, its body's parser and its OpenAPI entry."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, NewType, TypeVar

from msgspec import Meta, Struct

from ..base.events import Event
from ..contract import wire
from ..contract.errors import ModelNotReady
from ..contract.names import Version, parse_name, parse_version
from ..service.shelf import Shelf
from ..shared import page
from ..status import totals
from ..status.metrics import Metrics
from ..status.models import ModelStatuses
from ..status.page_data import LivePage, PageData
from ..status.page_table import Group, Sort

MAX_SECONDS = 366 * 24 * 3600
MAX_PAGE = 1000
MAX_BODY_BYTES = 64 << 10
MAX_REPORT_BYTES = 32 << 20

EventStream = AsyncGenerator[Event | None, None]
Exposition = NewType("Exposition", bytes)
Html = NewType("Html", bytes)
# Any other answer is JSON.
MEDIA_TYPES: dict[object, str] = {
    EventStream: "text/event-stream",
    Exposition: "text/plain; version=0.0.4; charset=utf-8",
    Html: "text/html; charset=utf-8",
}
LeaseSeconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]


class Empty(Struct, forbid_unknown_fields=True):
    pass


class LoadBody(Empty):
    version: Version = None
    lease_seconds: LeaseSeconds | None = None
    timeout: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] | None = None


class EvictBody(Empty):
    version: Version = None


class RefreshBody(Empty):
    wait: bool = False


class VerifyBody(Empty):
    name: str | None = None


class SourceBody(Empty):
    uri: str


class RenewBody(Empty):
    lease_seconds: LeaseSeconds


class HoldBody(RenewBody):
    lock: str


class PageQuery(Struct):
    all: bool = False
    brief: bool = False
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = MAX_PAGE


class LoadQuery(Struct):
    update: bool = False  # not in the body, where earlier releases would refuse it


class ModelQuery(Struct):
    source: bool = False


class EventsQuery(Struct):
    predictor: Annotated[str, Meta(max_length=64)] = ""


class PageDataQuery(Struct):
    search: Annotated[str, Meta(max_length=1000)] = ""
    group: Group = "all"
    page: Annotated[int, Meta(ge=0)] = 0
    sort: Sort = "state"


# The names that /openapi.json has given these two, from which clients may have been generated.
PageData.__name__, PageDataQuery.__name__ = "Sight", "SightQuery"


@dataclass
class Service:
    shelf: Shelf
    statuses: ModelStatuses
    metrics: Metrics
    page: LivePage
    why_not_ready: str | None = "the sidecar is reading its cache folder or preloading"


Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)


class Protection(Enum):
    GUARDED = auto()  # It needs the token, and waits for the start.
    SCRAPE = auto()  # The same, and it is on --ops-listen too, with no token.
    PUBLIC = auto()  # It holds no data, so it needs no token and does not wait.
    PROBE = auto()  # The same, and it is on --ops-listen too.


@dataclass(frozen=True)
class Route:
    """The handler takes the service, then by keyword the path's parts and `body` or `query`."""

    method: str
    path: str
    handler: Handler
    protection: Protection
    max_body: int

    def takes(self, argument: str) -> Any:
        return self.handler.__annotations__.get(argument)


ROUTES: list[Route] = []


def route(
    method: str,
    path: str,
    protection: Protection = Protection.GUARDED,
    max_body: int = MAX_BODY_BYTES,
) -> Callable[[H], H]:
    def register(handler: H) -> H:
        ROUTES.append(Route(method, path, handler, protection, max_body))
        return handler

    return register


@route("POST", "/v1/models/{name}/load")
async def load(service: Service, name: str, body: LoadBody, query: LoadQuery) -> wire.Loaded:
    """Gives the path of a model's files, fetching them if need be. An `update` is not a use."""
    version = parse_version(body.version)
    return await service.shelf.load(
        name, version, body.lease_seconds, body.timeout, not query.update
    )


@route("POST", "/v1/models/{name}/evict")
async def evict(service: Service, name: str, body: EvictBody) -> wire.Evicted:
    """Removes one version from the cache, or all of them. A local model is only forgotten."""
    if body.version is None:
        return {"evicted": await service.shelf.evict(name)}
    return {"evicted": await service.shelf.evict(name, parse_version(body.version))}


@route("POST", "/v1/models/{name}/refresh")
async def refresh(service: Service, name: str, body: RefreshBody) -> wire.Refreshed:
    """Asks the source now, and answers when any change is on disk or, with `wait`, in service."""
    return await service.shelf.refresh(name, body.wait)


@route("PUT", "/v1/models/{name}/pin")
async def pin(service: Service, name: str, body: Empty) -> wire.Pinned:
    """Fetches the model's latest, and keeps whichever version is the latest on disk."""
    return {"name": name, "pinned": True, "changed": await service.shelf.pin(name)}


@route("DELETE", "/v1/models/{name}/pin")
async def unpin(service: Service, name: str) -> wire.Pinned:
    """Ends a pin, if there is one."""
    return {"name": name, "pinned": False, "changed": await service.shelf.unpin(name)}


@route("PUT", "/v1/models/{name}/source")
async def add(service: Service, name: str, body: SourceBody) -> wire.Added:
    """Lets the name lead to an address under an --allow-source prefix, also after a restart."""
    return {"name": name, "added": True, "changed": await service.shelf.add(name, body.uri)}


@route("DELETE", "/v1/models/{name}/source")
async def remove(service: Service, name: str) -> wire.Added:
    """Removes a model that was added, with its pin and its cached files."""
    return {"name": name, "added": False, "changed": await service.shelf.remove(name)}


@route("POST", "/v1/verify")
async def verify(service: Service, body: VerifyBody) -> wire.Verified:
    """Reads the cached files of one model or of all, and withdraws what is damaged."""
    return await service.shelf.verify(None if body.name is None else parse_name(body.name))


@route("POST", "/v1/leases")
async def begin_lease(service: Service, body: HoldBody) -> wire.TimedLease:
    """Takes a timed lease on the very snapshot whose `lock` an earlier answer gave."""
    return await service.shelf.lease(body.lock, body.lease_seconds)


@route("PUT", "/v1/leases/{id}")
async def renew_lease(service: Service, id: str, body: RenewBody) -> wire.TimedLease:
    """Makes a timed lease last `lease_seconds` from now."""
    return service.shelf.leases.renew(id, body.lease_seconds)


@route("DELETE", "/v1/leases/{id}")
async def end_lease(service: Service, id: str) -> wire.TimedLease:
    """Ends a timed lease."""
    return service.shelf.leases.end(id)


@route("GET", "/v1/models")
async def list_models(service: Service, query: PageQuery) -> wire.ModelPage:
    """Lists the models named or loaded so far or, with `all`, all that the source has."""
    return await service.statuses.page(query.all, query.brief, query.after, query.limit)


@route("GET", "/v1/models/{name}")
async def describe_model(service: Service, name: str, query: ModelQuery) -> wire.ModelStatus:
    """Gives a model's versions, state and holders. With `source`, it asks for the versions anew."""
    return await service.statuses.model(name, query.source)


@route("GET", "/v1/stats")
async def stats(service: Service) -> wire.Stats:
    """Gives the disk's use and the counters."""
    return totals.stats(service.shelf)


@route("GET", "/v1/events")
async def events(service: Service, query: EventsQuery) -> EventStream:
    """Streams server-sent events: `revision`, and for predictors `report` and `release`."""
    shelf = service.shelf
    return shelf.predictors.connect(query.predictor) if query.predictor else shelf.events.listen()


@route("PUT", "/v1/predictors/{id}", max_body=MAX_REPORT_BYTES)
async def report(service: Service, id: str, body: wire.Report) -> wire.ReportAnswer:
    """Takes the state of a predictor that listens to the events. For the SDK alone."""
    return {"outdated": service.shelf.reports.receive(id, body)}


@route("GET", "/v1/overview")
async def overview(service: Service, query: PageDataQuery) -> PageData:
    """Gives all that the page shows. For the page alone."""
    return await service.page.data(query.search, query.group, query.page, query.sort)


@route("GET", "/", Protection.PUBLIC)
async def show_page(service: Service) -> Html:
    """Gives the live page, which asks for the token if one is needed."""
    return Html(page.HTML)


@route("GET", "/metrics", Protection.SCRAPE)
async def metrics(service: Service) -> Exposition:
    """Gives the counters, for Prometheus."""
    return Exposition(service.metrics.text())


@route("GET", "/healthz", Protection.PROBE)
async def healthz(service: Service) -> wire.Probe:
    """Answers as long as the sidecar runs and has its cache folder."""
    service.shelf.folder.restore()
    return {"status": "ok"}


@route("GET", "/readyz", Protection.PROBE)
async def readyz(service: Service) -> wire.Probe:
    """Answers 200 once the cache folder is read and the preloads are done."""
    if service.why_not_ready:
        raise ModelNotReady(f"{service.why_not_ready}: ask again")
    return {"status": "ok"}

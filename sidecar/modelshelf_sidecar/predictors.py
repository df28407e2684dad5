"""The predictors that are connected, and what they have in memory."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from .cache import Cache
from .contract.errors import BadRequest, ModelNotFound
from .contract.wire import Outdated, PredictorStats, Report, Served, Serving
from .events import Event, Events
from .inventory import Inventory
from .resolver import Resolver
from .snapshot import Snapshot


class Predictors:
    def __init__(
        self, inventory: Inventory, cache: Cache, resolver: Resolver, events: Events
    ) -> None:
        self.hits = 0
        self._inventory, self._cache, self._resolver = inventory, cache, resolver
        self._events = events
        self._summaries: dict[str, PredictorStats] = {}
        self._served: dict[str, dict[str, list[Served]]] = {}  # by predictor, and then by name
        self._streams: dict[str, object] = {}

    async def attend(self, predictor: str) -> AsyncGenerator[Event | None, None]:
        """The event stream. A predictor is known for as long as it listens, however it ends."""
        stream = self._streams[predictor] = object()
        try:
            async with aclosing(self._events.listen()) as events:
                async for event in events:
                    yield event
        finally:
            if self._streams.get(predictor) is stream:  # Else it has connected again.
                for known in (self._streams, self._summaries, self._served, self._inventory.loaded):
                    known.pop(predictor, None)

    def report(self, predictor: str, report: Report) -> list[Outdated]:
        """Returns what it should ask for again, so that no missed event leaves it behind."""
        if predictor not in self._streams:
            raise ModelNotFound("no such predictor is listening: open /v1/events?predictor= first")
        if report["predictor"]["id"] != predictor or report["new_hits"] < 0:
            raise BadRequest("the report must have the route's id, and new_hits of at least 0")
        earlier = self._served.get(predictor, {})
        self.hits += report["new_hits"]
        self._summaries[predictor] = report["predictor"]
        served = self._served[predictor] = {}
        loaded = self._inventory.loaded[predictor] = {}
        outdated: list[Outdated] = []
        for entry in report["models"]:
            name = entry["name"]
            served.setdefault(name, []).append(entry)
            if snapshot := self._snapshot(entry):
                loaded[snapshot.id] = entry["busy"]
                before = (e["hits"] for e in earlier.get(name, ()) if e["asked"] == entry["asked"])
                if entry["busy"] or entry["hits"] != next(before, 0):
                    self._cache.touch(snapshot)
            model = self._resolver.model(name)
            wanted = model.serving(entry["asked"]) if model else None
            revision = wanted.revision if wanted else None
            if entry["revision"] not in (None, revision):
                outdated.append({"name": name, "asked": entry["asked"], "revision": revision})
        return outdated

    def summaries(self) -> list[PredictorStats]:
        return list(self._summaries.values())

    def serving(self, name: str) -> list[Serving]:
        return [
            {
                "id": predictor,
                "host": self._summaries[predictor]["host"],
                "pid": self._summaries[predictor]["pid"],
                "asked": entry["asked"],
                "version": entry["version"],
                "revision": entry["revision"],
                "loading": entry["loading"],
                "error": entry["error"],
            }
            for predictor, served in self._served.items()
            for entry in served.get(name, ())
        ]

    def _snapshot(self, entry: Served) -> Snapshot | None:
        model = self._resolver.model(entry["name"])
        snapshots = model.snapshots if model else ()
        return next((s for s in snapshots if s.revision == entry["revision"]), None)

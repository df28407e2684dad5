"""The predictors that are connected, and what they have in memory."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial

from .contract.errors import BadRequest, CacheFull, ModelNotFound, ModelNotReady, error_for
from .contract.wire import Outdated, PredictorStats, Problem, Report, Served, Serving
from .events import Event, Events
from .inventory import Inventory
from .resolver import Resolver
from .snapshot import Snapshot
from .usage import Usage

MAX_SWAP_SECONDS = 600
_RECONNECT_SECONDS = 1.0  # how long after our start a predictor may still be unknown
_BYSTANDER_SECONDS = 5.0  # how long one that did not have the model is waited for
_LOOK_AGAIN_SECONDS = 0.1


class Predictors:
    def __init__(
        self, inventory: Inventory, resolver: Resolver, usage: Usage, events: Events
    ) -> None:
        self.hits = 0
        self._inventory, self._resolver = inventory, resolver
        self._usage, self._events = usage, events
        self._summaries: dict[str, PredictorStats] = {}
        self._served: dict[str, dict[str, list[Served]]] = {}  # by predictor, and then by name
        self._streams: dict[str, object] = {}
        self._began = time.monotonic()

    async def attend(self, predictor: str) -> AsyncGenerator[Event | None, None]:
        """The event stream. A predictor is known for as long as it listens, however it ends."""
        stream = self._streams[predictor] = object()
        try:
            async with aclosing(self._events.listen()) as events:
                async for event in events:
                    yield event
        finally:
            if self._streams.get(predictor) is stream:  # Else it has connected again.
                self._forget(predictor)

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
        self._inventory.leases_in_memory[predictor] = set(report.get("leases", ()))
        self._inventory.names_in_memory[predictor] = {
            entry["name"] for entry in report["models"] if entry["revision"]
        }
        outdated: list[Outdated] = []
        for entry in report["models"]:
            name = entry["name"]
            served.setdefault(name, []).append(entry)
            if snapshot := self._snapshot(entry):
                loaded[snapshot.id] = entry["busy"] or loaded.get(snapshot.id, False)
                before = (e["hits"] for e in earlier.get(name, ()) if e["asked"] == entry["asked"])
                if entry["busy"] or entry["hits"] != next(before, 0):
                    self._usage.note(name, snapshot)
            if self._is_outdated(entry):
                revision = self._wanted_revision(entry)
                outdated.append({"name": name, "asked": entry["asked"], "revision": revision})
        return outdated

    async def until_swapped(self, name: str) -> None:
        """Returns when every predictor that has the model loaded has what serves now."""
        await asyncio.sleep(self._began + _RECONNECT_SECONDS - time.monotonic())
        deadline = time.monotonic() + MAX_SWAP_SECONDS
        hear = partial(self._hear_from_all, name, time.monotonic() + _BYSTANDER_SECONDS, deadline)
        await hear()  # These reports may have been written before the change.
        while behind := await hear() or self._behind(name):
            if time.monotonic() >= deadline:
                raise ModelNotReady(
                    f"the predictor {self._label(behind[0])} has not swapped {name!r} within "
                    f"{MAX_SWAP_SECONDS} s: `modelshelf status` shows what each one serves"
                )
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)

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
                "error": None if self._error_is_past(entry) else entry["error"],
            }
            for predictor, entry in self._entries(name)
        ]

    def failure(self, name: str) -> Problem | None:
        """Why some predictor cannot load what the sidecar has for it."""
        return next(filter(None, (self._failure(entry) for _, entry in self._entries(name))), None)

    def without_room(self) -> set[str]:
        """The models whose new revision does not fit in memory beside the one that serves."""
        return {
            name
            for served in self._served.values()
            for name, entries in served.items()
            for entry in entries
            if entry["error"] and entry["revision"]
            if (failure := self._failure(entry)) and failure["code"] == CacheFull.code
        }

    async def _hear_from_all(self, name: str, for_all: float, deadline: float) -> list[str]:
        """Asks for new reports. Returns the predictors with this model that gave none in time."""
        old = {predictor: self._served.get(predictor) for predictor in self._streams}
        self._events.publish(Event("report", {}))
        while True:
            silent = [p for p in self._streams if p in old and self._served.get(p) is old[p]]
            if time.monotonic() >= for_all:
                silent = [predictor for predictor in silent if name in (old[predictor] or ())]
            if not silent or time.monotonic() >= deadline:
                return silent
            await asyncio.sleep(_LOOK_AGAIN_SECONDS / 10)

    def _behind(self, name: str) -> list[str]:
        """Those that have yet to swap. Raises once only those that cannot are left."""
        entries = list(self._entries(name))
        behind = [(p, e) for p, e in entries if e["loading"] or self._is_outdated(e)]
        failures = [(p, failure) for p, e in behind if (failure := self._failure(e))]
        if failures and len(failures) == len(behind):
            predictor, failure = failures[0]
            raise error_for(
                failure["code"],
                f"the predictor {self._label(predictor)} has not swapped: {failure['message']}",
            )
        return [predictor for predictor, _ in behind]

    def _entries(self, name: str) -> Iterator[tuple[str, Served]]:
        return ((p, entry) for p, served in self._served.items() for entry in served.get(name, ()))

    def _label(self, predictor: str) -> str:
        summary = self._summaries.get(predictor)
        return repr(f"{summary['host']}:{summary['pid']}" if summary else predictor)

    def _wanted_revision(self, entry: Served) -> str | None:
        wanted = self._resolver.serving(entry["name"], entry["asked"])
        return wanted.revision if wanted else None

    def _is_outdated(self, entry: Served) -> bool:
        wanted = self._resolver.serving(entry["name"], entry["asked"])
        return entry["revision"] is not None and not (wanted and _is_loaded_from(entry, wanted))

    def _failure(self, entry: Served) -> Problem | None:
        setback = entry.get("setback")
        if not setback or setback["revision"] != self._wanted_revision(entry):
            return None
        if not (setback["revision"] or entry["revision"]):  # a miss that we ourselves refused
            return None
        return {"code": setback["code"], "message": entry["error"] or ""}

    def _error_is_past(self, entry: Served) -> bool:
        """After a rollback, say, a predictor has no cause to try again and learn better."""
        return entry["revision"] is not None and not self._is_outdated(entry)

    def _snapshot(self, entry: Served) -> Snapshot | None:
        model = self._resolver.model(entry["name"])
        return (
            next((s for s in model.snapshots if _is_loaded_from(entry, s)), None) if model else None
        )

    def _forget(self, predictor: str) -> None:
        inventory = self._inventory
        for known in (self._streams, self._summaries, self._served):
            known.pop(predictor, None)
        inventory.loaded.pop(predictor, None)
        inventory.leases_in_memory.pop(predictor, None)
        inventory.names_in_memory.pop(predictor, None)


def _is_loaded_from(entry: Served, snapshot: Snapshot) -> bool:
    """A damaged copy and the one that heals it have the same revision."""
    return entry["revision"] == snapshot.revision and entry.get("path") in (None, snapshot.path)

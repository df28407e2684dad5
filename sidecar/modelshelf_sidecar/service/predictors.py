"""The predictors that are connected, and what they have in memory."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial

from ..base import logs
from ..base.counters import Timing
from ..base.events import Event, Events
from ..cache.index import Inventory
from ..contract.errors import BadRequest, CacheFull, ModelNotFound, ModelNotReady, error_for
from ..contract.wire import News, Outdated, PredictorStats, Problem, Report, Served, Serving
from ..store.snapshot import Snapshot
from .models import Resolver
from .usage import Usage

MAX_SWAP_SECONDS = 600
_RECONNECT_SECONDS = 1.0  # how long after our start a predictor may still be unknown
_BYSTANDER_SECONDS = 5.0  # how long one that did not have the model is waited for
_LOOK_AGAIN_SECONDS = 0.1


class Predictors:
    def __init__(
        self, inventory: Inventory, resolver: Resolver, usage: Usage, events: Events
    ) -> None:
        self.hits = self.misses = self.evictions = self.failed_revisions = 0
        self.failures: Counter[str] = Counter()  # of calls, by code
        self.load_time, self.wait_time = Timing(), Timing()
        self._inventory, self._resolver = inventory, resolver
        self._usage, self._events = usage, events
        self._summaries: dict[str, PredictorStats] = {}
        self._served: dict[str, dict[str, list[Served]]] = {}  # by predictor, and then by name
        self._outdated: dict[str, set[str]] = {}  # the names, by predictor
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
        if report["predictor"]["id"] != predictor or not all(map(_is_count, _numbers(report))):
            raise BadRequest("the report must have the route's id, and no count below 0")
        earlier = self._served.get(predictor, {})
        self.hits += report["new_hits"]
        if news := report.get("news"):
            self._count(news)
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
            if entry["error"]:
                self._tell_once(predictor, entry, earlier.get(name, []))
            if self._is_outdated(entry):
                revision = self._wanted_revision(entry)
                outdated.append({"name": name, "asked": entry["asked"], "revision": revision})
        self._outdated[predictor] = {entry["name"] for entry in outdated}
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

    def outdated(self) -> set[str]:
        return set().union(*self._outdated.values())

    def without_room(self) -> set[str]:
        """The models whose new revision does not fit in memory beside the one that serves."""
        return {
            name
            for predictor, names in self._outdated.items()
            for name in names
            for entry in self._served[predictor][name]
            if entry["error"] and entry["revision"]
            if (failure := self._failure(entry)) and failure["code"] == CacheFull.code
        }

    def _count(self, news: News) -> None:
        self.misses += news["misses"]
        self.evictions += news["evictions"]
        for code, count in news["failures"].items():
            self.failures[error_for(code, "").code] += count  # so that the codes stay few
        for seconds in news["load_seconds"]:
            self.load_time.note(seconds)
        for seconds in news["wait_seconds"]:
            self.wait_time.note(seconds)

    def _tell_once(self, predictor: str, entry: Served, earlier: list[Served]) -> None:
        setback = entry.get("setback")
        # Without a revision it is our own refusal, which is in the log already.
        if setback and setback["revision"] and all(e.get("setback") != setback for e in earlier):
            self.failed_revisions += 1
            told = f"in the predictor {self._label(predictor)}: {entry['error']}"
            logs.note("failure", entry["name"], told, code=setback["code"])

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
        for known in (self._streams, self._summaries, self._served, self._outdated):
            known.pop(predictor, None)
        inventory.loaded.pop(predictor, None)
        inventory.leases_in_memory.pop(predictor, None)
        inventory.names_in_memory.pop(predictor, None)


def _numbers(report: Report) -> Iterator[float]:
    yield from (report["new_hits"], report["predictor"]["models"])
    yield from (report["predictor"]["memory"]["budget"], report["predictor"]["memory"]["used"])
    if news := report.get("news"):
        yield from (news["misses"], news["evictions"], *news["load_seconds"], *news["wait_seconds"])
        yield from news["failures"].values()


def _is_count(number: float) -> bool:
    return 0 <= number < 2**63


def _is_loaded_from(entry: Served, snapshot: Snapshot) -> bool:
    """A damaged copy and the one that heals it have the same revision."""
    return entry["revision"] == snapshot.revision and entry.get("path") in (None, snapshot.path)

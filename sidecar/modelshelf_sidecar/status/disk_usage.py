"""Goes through all models, to say which are in use and what each takes of the disk.

A holder's flock shows only to a system call, so this is done in steps between hits, and the more
seldom the longer it takes.
"""

import heapq
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal, NamedTuple, TypedDict, get_args
from unicodedata import normalize

from ..base.tasks import SingleFlight, in_steps
from ..contract.wire import RequestError, Traffic
from ..service.shelf import Shelf
from ..store.snapshot import Snapshot
from .models import ModelStatuses

Use = Literal["fetching", "in_use", "pinned", "idle", "absent"]
USES: tuple[Use, ...] = get_args(Use)

_NAMED_SEGMENTS = 120
_BETWEEN_HITS = 32
_PROBLEM_SECONDS = 3600
_REST = 15  # The pause after a count is so many times as long as the count took.
_LONGEST_REST = 5
_FAILING_SECONDS = 300


class Segment(TypedDict):
    """One snapshot's share of the disk or, without a name, that of `count` small ones."""

    name: str | None
    use: Use
    bytes: int
    count: int


class Entry(NamedTuple):
    name: str
    folded: str  # for a search
    use: Use
    has_problem: bool
    bytes: int
    requests: int
    errors: int
    seconds: float


@dataclass(frozen=True)
class Usage:
    segments: list[Segment]
    entries: list[Entry]  # those with a problem first, and then by use and name
    totals: dict[str, int]  # by use, and as "problem"
    counted_at: float  # in seconds since the epoch
    fresh_until: float


def folded(text: str) -> str:
    """For a search. macOS writes accents apart from their letters, so they are joined first."""
    return normalize("NFC", text).casefold()


def recent_failure(traffic: Traffic | None) -> RequestError | None:
    failure = traffic["last_failure"] if traffic else None
    return failure if failure and failure["at"] > time.time() - _FAILING_SECONDS else None


class DiskUsage:
    def __init__(self, shelf: Shelf, statuses: ModelStatuses) -> None:
        self._shelf, self._statuses = shelf, statuses
        self._last: Usage | None = None
        self._flight: SingleFlight[None, Usage] = SingleFlight("a count of the disk's use")

    async def current(self) -> Usage:
        if not self._last or self._last.fresh_until < time.monotonic():
            self._last = await self._flight.join(None, self._count)
        return self._last

    async def _count(self) -> Usage:
        began = time.monotonic()
        segments, uses = await self._snapshots()
        groups: dict[str, list[Entry]] = {group: [] for group in ("problem", *USES)}
        totals = dict.fromkeys(groups, 0)
        async for name in in_steps(self._statuses.names_with_failed(), _BETWEEN_HITS):
            use = self.use_of_model(name, lambda snapshot: uses.get(snapshot.id, "idle"))
            has_problem = self._has_problem(name, use)
            entry = Entry(name, folded(name), use, has_problem, *self._figures(name))
            groups["problem" if has_problem else use].append(entry)
            totals[use] += 1
            totals["problem"] += has_problem
        entries = [entry for group in groups.values() for entry in group]
        now = time.monotonic()
        rest = min(_REST * (now - began), _LONGEST_REST)
        return Usage(segments, entries, totals, time.time() - (now - began), now + rest)

    async def _snapshots(self) -> tuple[list[Segment], dict[str, Use]]:
        """A file that several share counts for the first."""
        index = self._shelf.index
        uses: dict[str, Use] = {}
        largest: list[tuple[int, str, Use]] = []
        sizes, counts, seen = Counter[Use](), Counter[Use](), set[str]()
        async for snapshot in in_steps(index.snapshots.values(), _BETWEEN_HITS):
            if not index.has(snapshot):
                continue
            use = uses[snapshot.id] = self.use_of(snapshot)
            if snapshot.folder:
                costs = self._shelf.cache.costs_of(snapshot)
                size = sum(size for item, size in costs.items() if item not in seen)
                seen.update(costs)
                heapq.heappush(largest, (size, index.model_of(snapshot).name, use))
                if len(largest) > _NAMED_SEGMENTS:
                    size, _, use = heapq.heappop(largest)
                    sizes[use] += size
                    counts[use] += 1
        named = sorted(largest, key=itemgetter(1))
        segments = [Segment(name=name, use=use, bytes=size, count=1) for size, name, use in named]
        segments += (Segment(name=None, use=u, bytes=sizes[u], count=counts[u]) for u in counts)
        return sorted(segments, key=lambda segment: USES.index(segment["use"])), uses

    def _has_problem(self, name: str, use: Use) -> bool:
        """An absent model is not polled, so its error would never end, and expires instead."""
        check = state.check if (state := self._shelf.table.get(name)) else None
        is_past = use == "absent" and check and check.at < time.time() - _PROBLEM_SECONDS
        is_failing = recent_failure(self._shelf.predictors.traffic(name)) is not None
        return is_failing or (not is_past and bool(self._statuses.error(name)))

    def _figures(self, name: str) -> tuple[int, int, int, float]:
        """What the table can be sorted by."""
        model, traffic = self._shelf.table.cached(name), self._shelf.predictors.traffic(name)
        size = sum(snapshot.size for snapshot in model.snapshots) if model else 0
        if traffic is None:
            return size, 0, 0, 0
        return size, traffic["requests"], traffic["errors"], traffic["recent_seconds"] or 0

    def use_of(self, snapshot: Snapshot) -> Use:
        holder = next(self._shelf.index.holders(snapshot), None)
        return "pinned" if holder == "pin" else "in_use" if holder else "idle"

    def use_of_model(self, name: str, use_of: Callable[[Snapshot], Use]) -> Use:
        shelf = self._shelf
        if name in shelf.table.fetching:
            return "fetching"
        model = shelf.table.cached(name)
        found = set(map(use_of, model.snapshots)) if model else set()
        if "pinned" in found:
            return "pinned"
        if "in_use" in found or shelf.predictors.have_loaded(name):  # A local one has no lock.
            return "in_use"
        return "idle" if found else "absent"

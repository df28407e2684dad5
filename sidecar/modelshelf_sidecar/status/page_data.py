"""All that the page shows, in one answer whose size does not grow with the cache."""

import time
from itertools import islice
from typing import TypedDict

from ..base.logs import Line, Tail
from ..contract.wire import Stats
from ..service.shelf import Shelf
from . import verdicts
from .disk_usage import DiskUsage, Segment
from .history import History, Span
from .models import ModelStatuses
from .page_table import Group, PageTable, Sort, Table
from .totals import blocked_on_disk, stats
from .verdicts import Verdict

_FETCHES = 8


class Fetch(TypedDict):
    name: str
    version: int
    title: str  # with the version as text, since JavaScript would round a long number
    bytes: int
    fetched: int
    waiting: bool


class PageData(TypedDict):
    now: float
    source: str
    health: list[Verdict]
    disk: Verdict
    memory: Verdict
    slowest: str | None
    stats: Stats
    segments: list[Segment]
    history: list[Span]
    fetches: list[Fetch]
    fetches_under_way: int
    table: Table
    events: list[Line]
    failures: list[Line]


class LivePage:
    def __init__(self, shelf: Shelf, statuses: ModelStatuses, source: str) -> None:
        self.history, self.tail = History(shelf.counters), Tail()
        self._shelf, self._source = shelf, source
        self._disk_usage = DiskUsage(shelf, statuses)
        self._table = PageTable(statuses, self._disk_usage)

    async def data(self, search: str, group: Group, page: int, sort: Sort) -> PageData:
        shelf, usage = self._shelf, await self._disk_usage.current()
        table = await self._table.table(usage, search, group, page, sort)
        counters, history = shelf.counters, self.history.spans()
        disk = verdicts.of_disk(history, len(blocked_on_disk(shelf)))
        has_predictors = bool(shelf.predictors.reports())
        memory = verdicts.of_memory(history, len(shelf.reports.without_room()), has_predictors)
        missing_roots = islice(shelf.lookups.missing_roots.values(), 5)
        return {
            "now": time.time(),
            "source": self._source,
            "health": verdicts.of_all(missing_roots, usage.entries, disk, memory, history),
            "disk": disk,
            "memory": memory,
            "slowest": verdicts.slowest(usage.entries),
            "stats": stats(self._shelf),
            "segments": usage.segments,
            "history": history,
            "fetches": self._fetches(),
            "fetches_under_way": counters.fetches_waiting + counters.fetches_running,
            "table": table,
            "events": list(self.tail.lines),
            "failures": list(self.tail.failures),
        }

    def _fetches(self) -> list[Fetch]:
        fetching = self._shelf.table.fetching
        return [
            {
                "name": name,
                "version": progress.revision.version,
                "title": f"{name}, version {progress.revision.version}",
                "bytes": progress.revision.size,
                "fetched": progress.fetched,
                "waiting": progress.is_waiting,
            }
            for name, state in islice(fetching.items(), _FETCHES)
            for progress in state.fetches
        ]

"""All that the page shows, in one answer whose size does not grow with the cache."""

import time
from itertools import islice
from typing import Literal, TypedDict

from ..base.logs import Line, Tail
from ..contract.wire import Problem, Stats
from ..service.shelf import Shelf
from .disk_usage import DiskUsage, Entry, Segment, Use
from .history import History, Span
from .models import ModelStatuses
from .totals import stats

ROWS = 25
_FETCHES = 8

Group = Use | Literal["all", "problem"]


class Row(TypedDict):
    name: str
    use: Use
    local: bool
    version: int | None
    bytes: int | None
    format: str | None
    predictors: int
    checked: float | None
    error: Problem | None


class Table(TypedDict):
    rows: list[Row]
    page: int
    rows_a_page: int
    matches: int
    totals: dict[str, int]


class Fetch(TypedDict):
    name: str
    version: int
    bytes: int
    fetched: int
    waiting: bool


class PageData(TypedDict):
    now: float
    source: str
    stats: Stats
    segments: list[Segment]
    history: list[Span]
    fetches: list[Fetch]
    fetches_under_way: int
    table: Table
    events: list[Line]


class LivePage:
    def __init__(self, shelf: Shelf, statuses: ModelStatuses, source: str) -> None:
        self.history, self.tail = History(shelf.counters), Tail()
        self._shelf, self._statuses, self._source = shelf, statuses, source
        self._disk_usage = DiskUsage(shelf, statuses)

    async def data(self, search: str, group: Group, page: int) -> PageData:
        usage, wanted = await self._disk_usage.current(), search.strip().casefold()
        found = [entry for entry in usage.entries if wanted in entry.folded]
        if group != "all":
            found = [e for e in found if (e.has_problem if group == "problem" else e.use == group)]
        page = min(page, max(len(found) - 1, 0) // ROWS)
        counters = self._shelf.counters
        return {
            "now": time.time(),
            "source": self._source,
            "stats": stats(self._shelf),
            "segments": usage.segments,
            "history": self.history.spans(),
            "fetches": self._fetches(),
            "fetches_under_way": counters.fetches_waiting + counters.fetches_running,
            "table": {
                "rows": list(map(self._row, found[page * ROWS : (page + 1) * ROWS])),
                "page": page,
                "rows_a_page": ROWS,
                "matches": len(found),
                "totals": usage.totals | {"all": len(usage.entries)},
            },
            "events": list(self.tail.lines),
        }

    def _fetches(self) -> list[Fetch]:
        fetching = self._shelf.table.fetching
        return [
            {
                "name": name,
                "version": progress.revision.version,
                "bytes": progress.revision.size,
                "fetched": progress.fetched,
                "waiting": progress.is_waiting,
            }
            for name, state in islice(fetching.items(), _FETCHES)
            for progress in state.fetches
        ]

    def _row(self, entry: Entry) -> Row:
        status = self._statuses.status(entry.name)
        versions = (snapshot["version"] for snapshot in status["snapshots"])
        return {
            "name": entry.name,
            "use": entry.use,
            "local": status["state"] == "local",
            "version": max(versions, default=None)
            if status["latest"] is None
            else status["latest"],
            "bytes": status["bytes"],
            "format": status["format"],
            "predictors": len({p["id"] for p in status["predictors"] if p["revision"]}),
            "checked": status["last_checked"],
            "error": status["last_error"] if entry.has_problem else None,
        }

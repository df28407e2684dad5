"""All that the page shows, in one answer whose size does not grow with the cache."""

import time
from itertools import islice
from typing import Literal, TypedDict

from ..base.logs import Line, Tail
from ..contract.wire import Problem, Stats
from ..service.shelf import Shelf
from .disk_usage import Census, Entry, Segment, Use
from .history import History, Span
from .models import Reports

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


class Sight(TypedDict):
    now: float
    source: str
    stats: Stats
    segments: list[Segment]
    history: list[Span]
    fetches: list[Fetch]
    fetches_under_way: int
    table: Table
    events: list[Line]


class Overview:
    def __init__(self, shelf: Shelf, reports: Reports, source: str) -> None:
        self.history, self.tail = History(shelf), Tail()
        self._shelf, self._reports, self._source = shelf, reports, source
        self._census = Census(shelf, reports)

    async def sight(self, search: str, group: Group, page: int) -> Sight:
        count, wanted = await self._census.count(), search.strip().casefold()
        found = [entry for entry in count.entries if wanted in entry.folded]
        if group != "all":
            found = [e for e in found if (e.has_problem if group == "problem" else e.use == group)]
        page = min(page, max(len(found) - 1, 0) // ROWS)
        return {
            "now": time.time(),
            "source": self._source,
            "stats": self._reports.stats(),
            "segments": count.segments,
            "history": self.history.spans(),
            "fetches": self._fetches(),
            "fetches_under_way": self._shelf.fetcher.under_way,
            "table": {
                "rows": list(map(self._row, found[page * ROWS : (page + 1) * ROWS])),
                "page": page,
                "rows_a_page": ROWS,
                "matches": len(found),
                "totals": count.totals | {"all": len(count.entries)},
            },
            "events": list(self.tail.lines),
        }

    def _fetches(self) -> list[Fetch]:
        running = self._shelf.fetcher.running
        return [
            {
                "name": name,
                "version": progress.revision.version,
                "bytes": progress.revision.size,
                "fetched": progress.fetched,
                "waiting": progress.is_waiting,
            }
            for name in islice(running, _FETCHES)
            for progress in running[name]
        ]

    def _row(self, entry: Entry) -> Row:
        status = self._reports.status(entry.name)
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

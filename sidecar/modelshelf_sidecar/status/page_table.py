"""The page's table of models. Its order is that of the last count, and its rows are current."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, TypedDict

from ..base.tasks import SingleFlight
from ..contract.errors import ModelShelfError
from ..contract.wire import ModelStatus, Problem, Serving, SnapshotStatus, asked_in
from ..shared.text import first_few
from .disk_usage import DiskUsage, Entry, Usage, Use, folded, recent_failure
from .models import ModelStatuses

ROWS = 25
_LISTING_SECONDS = 1

Group = Use | Literal["all", "problem"]
Sort = Literal["state", "name", "size", "requests", "errors", "time"]

_ORDERS: dict[Sort, Callable[[Entry], Any]] = {
    "name": lambda entry: entry.folded,
    "size": lambda entry: -entry.bytes,
    "requests": lambda entry: -entry.requests,
    "errors": lambda entry: -entry.errors,
    "time": lambda entry: -entry.seconds,
}
_HOLDERS = {"pin": "pinned", "sidecar": "being checked", "process": "leased by a process"}


class Row(TypedDict):
    name: str
    use: Use
    local: bool
    version: int | None
    serves: str | None  # as text, since JavaScript would round a long number
    holders: list[str]  # for each version here, who has it
    why_not_newest: str | None
    bytes: int | None
    format: str | None
    predictors: int
    requests: int | None
    errors: int | None
    seconds: float | None
    checked: float | None
    error: Problem | None


class Table(TypedDict):
    rows: list[Row]
    page: int
    rows_a_page: int
    matches: int
    totals: dict[str, int]
    counted_at: float
    if_empty: str


class PageTable:
    def __init__(self, statuses: ModelStatuses, disk_usage: DiskUsage) -> None:
        self._statuses, self._disk_usage = statuses, disk_usage
        self._listing: SingleFlight[None, list[str]] = SingleFlight("a listing for the page")

    async def table(self, usage: Usage, search: str, group: Group, page: int, sort: Sort) -> Table:
        wanted = folded(search.strip())
        named = [entry for entry in usage.entries if wanted in entry.folded]
        found = [
            e for e in named if group in ("all", e.use) or (group == "problem" and e.has_problem)
        ]
        if sort in _ORDERS:
            found.sort(key=_ORDERS[sort])
        page = min(page, max(len(found) - 1, 0) // ROWS)
        return {
            "rows": list(map(self._row, found[page * ROWS : (page + 1) * ROWS])),
            "page": page,
            "rows_a_page": ROWS,
            "matches": len(found),
            "totals": usage.totals | {"all": len(usage.entries)},
            "counted_at": usage.counted_at,
            "if_empty": "" if found else await self._where_else(wanted, named),
        }

    async def _where_else(self, wanted: str, named: list[Entry]) -> str:
        if not wanted:
            return "No model is in this group." if named else "No model has been asked for yet."
        if named:
            return f"None in this group matches. Under All: {first_few([e.name for e in named])}."
        with suppress(TimeoutError, ModelShelfError):
            async with asyncio.timeout(_LISTING_SECONDS):
                names = await self._listing.join(None, self._statuses.names_at_source)
            if there := list(islice((n for n in names if wanted in folded(n)), 1000)):
                return f"At the source, but not yet asked for on this machine: {first_few(there)}."
            return "No model matches, here or at the source."
        return "None that was asked for here matches, and the source has not said what it has."

    def _row(self, entry: Entry) -> Row:
        status, usage = self._statuses.status(entry.name), self._disk_usage
        traffic, serving = status.get("traffic"), _versions_that_serve(status)
        error = status["last_error"] if entry.has_problem or status["snapshots"] else None
        if not error and (failure := recent_failure(traffic)):
            error = {"code": ModelShelfError.code, "message": failure["message"]}
        return {
            "name": entry.name,
            "use": usage.use_of_model(entry.name, usage.use_of),
            "local": status["state"] == "local",
            "version": max(serving, default=None),
            "serves": " and ".join(map(str, serving)) or None,
            "holders": [_holders(snapshot, status) for snapshot in status["snapshots"][-10:]],
            "why_not_newest": _why_not_newest(status, serving),
            "bytes": status["bytes"],
            "format": status["format"],
            "predictors": len({p["id"] for p in status["predictors"] if p["revision"]}),
            "requests": traffic["requests"] if traffic else None,
            "errors": traffic["errors"] if traffic else None,
            "seconds": traffic["recent_seconds"] if traffic else None,
            "checked": status["last_checked"],
            "error": error,
        }


def _versions_that_serve(status: ModelStatus) -> list[int]:
    """The latest as predictors have loaded it, which is not always the one on disk."""
    following = [p for p in status["predictors"] if asked_in(p) is None]
    if loaded := {p["version"] for p in following if p["version"] is not None}:
        return sorted(loaded)
    if any(p["error"] for p in following):
        return []
    here = [snapshot["version"] for snapshot in status["snapshots"]]
    return sorted(here)[-1:] if status["latest"] is None else [status["latest"]]


def _holders(snapshot: SnapshotStatus, status: ModelStatus) -> str:
    version, held_by = snapshot["version"], snapshot["held_by"]
    having = [p for p in status["predictors"] if p["revision"] == snapshot["revision"]]
    places = list(dict.fromkeys(map(_place, having)))
    parts = [f"loaded in {first_few(places)}"] if places else []
    others = (holder for holder in held_by if not (holder == "process" and places))
    parts += dict.fromkeys(_HOLDERS.get(holder, "under a timed lease") for holder in others)
    labels = [label for label, at in status.get("labels", {}).items() if at["version"] == version]
    return (
        f"version {version}{f' ({first_few(labels)})' * bool(labels)}: {', '.join(parts) or 'idle'}"
    )


def _place(predictor: Serving) -> str:
    workers = ", ".join(map(str, predictor.get("workers", ())))
    return f"{predictor['host']}:{predictor['pid']}" + f" (worker {workers})" * bool(workers)


def _why_not_newest(status: ModelStatus, serving: list[int]) -> str | None:
    latest, newest = status["latest"], max(status["versions"], default=0)
    has_failed = any(p["error"] for p in status["predictors"] if asked_in(p) is None)
    if latest is None:  # It may have been evicted, as nothing holds what has failed to load.
        if not (has_failed and serving):
            return None
        return f"the latest cannot be loaded; {serving[-1]} serves"
    if serving != [latest]:
        instead = f"{' and '.join(map(str, serving))} serves" if serving else "none serves"
        return f"{latest} {'cannot be loaded' if has_failed else 'is being loaded'}; {instead}"
    if status["held_below"] is not None:
        return f"{status.get('held_by', 'LATEST')} holds it below version {status['held_below']}"
    if newest <= latest:
        return None
    if status["fetches"]:
        return f"{newest} is being fetched; {latest} serves"
    if status["last_error"]:
        return f"{newest} cannot be used; {latest} serves"
    return f"{newest} is new, and takes over once a second poll has seen it"

"""Takes the predictors' reports, and compares what they have loaded with what serves.

A report is a predictor's whole state, and its answer is all that the predictor should load again.
So an event only makes that happen sooner, and a lost one leaves no predictor behind.
"""

from collections.abc import Callable, Iterator

from ...base import logs
from ...base.counters import Counters
from ...contract.errors import BadRequest, CacheFull, ModelNotFound, error_for
from ...contract.wire import Outdated, Problem, Report, Served, Serving, asked_in
from ...store.snapshot import Snapshot
from ..model_table import ModelTable
from .registry import LastReport, Predictors, PredictorState


class Reports:
    def __init__(
        self,
        predictors: Predictors,
        table: ModelTable,
        record_use: Callable[[str, Snapshot], None],
        counters: Counters,
    ) -> None:
        self._predictors, self._table = predictors, table
        self._record_use, self._counters = record_use, counters

    def receive(self, predictor: str, report: Report) -> list[Outdated]:
        if not (state := self._predictors.get(predictor)):
            raise ModelNotFound("no such predictor is listening: open /v1/events?predictor= first")
        if report["predictor"]["id"] != predictor or not all(map(_is_count, _numbers(report))):
            raise BadRequest("the report must have the route's id, and no count below 0")
        self._count(report)
        state.traffic.update(report.get("traffic", {}))
        new = LastReport(report["predictor"], {}, {}, set(report.get("leases", ())), set())
        outdated: list[Outdated] = []
        failed = [e for e in report["models"] if _has_new_failure(e, state.entries(e["name"]))]
        for entry in report["models"]:
            name = entry["name"]
            new.models.setdefault(name, []).append(entry)
            if snapshot := self._snapshot(entry):
                new.is_busy[snapshot.id] = entry["busy"] or new.is_busy.get(snapshot.id, False)
                if _was_used(entry, state.entries(name)):
                    self._record_use(name, snapshot)
            if self.is_outdated(entry):
                new.outdated.add(name)
                revision = self._wanted_revision(entry)
                outdated.append({"name": name, "asked": entry["asked"], "revision": revision})
                if label := entry.get("label"):
                    outdated[-1]["label"] = label
        self._predictors.store(state, new)
        for entry in failed:
            self._log_failure(state, entry)
        return outdated

    def serving(self, name: str) -> list[Serving]:
        reports = self._predictors.reports()
        return [self._serving(r, entry) for r in reports for entry in r.models.get(name, ())]

    def first_failure(self, name: str) -> Problem | None:
        """Why some predictor cannot load what the sidecar has for it."""
        failures = (self.failure(entry) for _, entry in self._predictors.entries(name))
        return next(filter(None, failures), None)

    def outdated(self) -> set[str]:
        return {name for report in self._predictors.reports() for name in report.outdated}

    def without_room(self) -> set[str]:
        """The models whose new revision does not fit in memory beside the one that serves."""
        return {
            name
            for report in self._predictors.reports()
            for name in report.outdated
            for entry in report.models[name]
            if entry["error"] and entry["revision"]
            if (failure := self.failure(entry)) and failure["code"] == CacheFull.code
        }

    def is_outdated(self, entry: Served) -> bool:
        wanted = self._table.serving(entry["name"], asked_in(entry))
        return entry["revision"] is not None and not (wanted and _is_loaded_from(entry, wanted))

    def failure(self, entry: Served) -> Problem | None:
        """Its failure to load the revision that serves now, or a crash of that in a worker."""
        failed, wanted = entry.get("setback"), self._wanted_revision(entry)
        # Nothing holds a revision that has failed, so it may be evicted while the old one serves.
        was_evicted = wanted is None and entry["revision"] is not None
        if not failed or (failed["revision"] != wanted and not was_evicted):
            return None
        if not (failed["revision"] or entry["revision"]):  # a miss that we ourselves refused
            return None
        return {"code": failed["code"], "message": entry["error"] or ""}

    def _serving(self, report: LastReport, entry: Served) -> Serving:
        serving: Serving = {
            "id": report.summary["id"],
            "host": report.summary["host"],
            "pid": report.summary["pid"],
            "asked": entry["asked"],
            "version": entry["version"],
            "revision": entry["revision"],
            "loading": entry["loading"],
            "error": None if self._is_error_past(entry) else entry["error"],
        }
        if label := entry.get("label"):
            serving["label"] = label
        if "workers" in entry:
            serving["workers"] = entry["workers"]
        return serving

    def _count(self, report: Report) -> None:
        memory = self._counters.memory
        memory.hits += report["new_hits"]
        if not (news := report.get("news")):
            return
        memory.misses += news["misses"]
        memory.evictions += news["evictions"]
        self._counters.reloads += max(news.get("reloads", news["evictions"]), 0)
        for code, count in news["failures"].items():
            memory.failures[error_for(code, "").code] += count  # so that the codes stay few
        for seconds in news["load_seconds"]:
            self._counters.load_time.observe(seconds)
        for seconds in news["wait_seconds"]:
            memory.queue_wait.observe(seconds)

    def _log_failure(self, state: PredictorState, entry: Served) -> None:
        failed = entry["setback"]
        assert failed
        self._counters.load_failures += 1
        message = f"in the predictor {state.label}: {entry['error']}"
        logs.event("failure", entry["name"], message, code=failed["code"])

    def _wanted_revision(self, entry: Served) -> str | None:
        wanted = self._table.serving(entry["name"], asked_in(entry))
        return wanted.revision if wanted else None

    def _is_error_past(self, entry: Served) -> bool:
        """After a rollback, say, a predictor has no cause to try again, and so keeps its error."""
        is_current = entry["revision"] is not None and not self.is_outdated(entry)
        return is_current and not self.failure(entry)

    def _snapshot(self, entry: Served) -> Snapshot | None:
        model = self._table.cached(entry["name"])
        snapshots = model.snapshots if model else ()
        return next((s for s in snapshots if _is_loaded_from(entry, s)), None)


def _was_used(entry: Served, earlier: list[Served]) -> bool:
    """Whether it was called since the last report. The hold that an update takes is no call."""
    same = (
        e for e in earlier if (asked_in(e), e["revision"]) == (asked_in(entry), entry["revision"])
    )
    hits_before = next((e["hits"] for e in same), 0)
    return (entry["busy"] and not entry["loading"]) or entry["hits"] != hits_before


def _has_new_failure(entry: Served, earlier: list[Served]) -> bool:
    """One without a revision is our own refusal, which is in the log already."""
    if not (entry["error"] and (failed := entry.get("setback")) and failed["revision"]):
        return False
    return all(other.get("setback") != failed for other in earlier)


def _numbers(report: Report) -> Iterator[float]:
    yield from (report["new_hits"], report["predictor"]["models"])
    yield from (report["predictor"]["memory"]["budget"], report["predictor"]["memory"]["used"])
    if news := report.get("news"):
        yield from (news["misses"], news["evictions"], *news["load_seconds"], *news["wait_seconds"])
        yield from news["failures"].values()


def _is_count(number: float) -> bool:
    return 0 <= number < 2**63


def _is_loaded_from(entry: Served, snapshot: Snapshot) -> bool:
    """A damaged copy and the one that replaces it have the same revision, but not the same path."""
    return entry["revision"] == snapshot.revision and entry.get("path") in (None, snapshot.path)

"""Asks predictors to unload idle models when the disk is full.

A loaded model keeps its files leased, even when no call has used it for days.
"""

from ...cache.disk_cache import ChooseVictims
from ...cache.index import Index
from ...shared.backoff import Clock
from ...store.snapshot import Snapshot
from .registry import PendingReports, Predictors

_REPORT_SECONDS = 0.5  # how long predictors get to send a new report
_UNLOAD_SECONDS = 1.0  # how long they get to unload a model, before another is chosen


class UnloadRequests:
    """For one reservation's wait. The disk cache calls it each time it finds too little idle."""

    def __init__(self, predictors: Predictors, index: Index, clock: Clock) -> None:
        self._predictors, self._index, self._clock = predictors, index, clock
        self._pending: PendingReports | None = None
        self._reports_due = 0.0
        self._asked_at: dict[Snapshot, float] = {}

    def __call__(self, choose_victims: ChooseVictims) -> None:
        if not self._predictors.reports() or self._is_waiting_for_reports():
            return
        now = self._clock()

        def may_go(snapshot: Snapshot) -> bool:
            in_time = now - self._asked_at.get(snapshot, now) < _UNLOAD_SECONDS
            return (in_time and self._is_idle_in_memory(snapshot)) or self._index.is_idle(snapshot)

        victims = choose_victims(may_go)
        if victims is None:
            self._asked_at.clear()
        for snapshot in victims or ():
            if snapshot not in self._asked_at and self._is_idle_in_memory(snapshot):
                self._asked_at[snapshot] = now
                self._predictors.ask_to_unload(snapshot.path)

    def _is_waiting_for_reports(self) -> bool:
        """The last reports may be a second old, and victims are to go by their present use."""
        if self._pending is None:
            self._pending = self._predictors.ask_for_reports()
            self._reports_due = self._clock() + _REPORT_SECONDS
        return self._clock() < self._reports_due and bool(self._pending.silent())

    def _is_idle_in_memory(self, snapshot: Snapshot) -> bool:
        """Whether, as far as we know, only predictors that are not using it hold it."""
        reports = self._predictors.reports()
        busy = [report.is_busy[snapshot.id] for report in reports if snapshot.id in report.is_busy]
        if not busy or any(busy):
            return False
        holders = self._index.holders(snapshot)
        others = (h for h in holders if not any(h in report.leases for report in reports))
        return next(others, "") == "process"

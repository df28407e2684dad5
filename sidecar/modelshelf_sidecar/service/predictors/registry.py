"""One record for each connected predictor, with what it last reported."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.events import Event, Events
from ...contract.wire import PredictorStats, RequestError, Served, Traffic
from ...shared.bounded import BoundedDict


class LastReport(NamedTuple):
    summary: PredictorStats
    models: dict[str, list[Served]]  # by name
    is_busy: dict[str, bool]  # for each snapshot that it has loaded, whether a call is using that
    leases: set[str]  # the timed leases that end when it unloads their models
    outdated: set[str]  # the names for which it has another revision than it should


@dataclass(eq=False)
class PredictorState:
    id: str
    stream: object = field(default_factory=object)  # stands for its newest connection
    report: LastReport | None = None
    traffic: BoundedDict[str, Traffic] = field(default_factory=lambda: BoundedDict(50_000))

    @property
    def label(self) -> str:
        summary = self.report.summary if self.report else None
        return repr(f"{summary['host']}:{summary['pid']}" if summary else self.id)

    def entries(self, name: str) -> list[Served]:
        return self.report.models.get(name, []) if self.report else []


class Predictors:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._states: dict[str, PredictorState] = {}
        self._news = asyncio.Event()

    def __iter__(self) -> Iterator[PredictorState]:
        return iter(self._states.values())

    def get(self, predictor: str) -> PredictorState | None:
        return self._states.get(predictor)

    def reports(self) -> list[LastReport]:
        return [state.report for state in self if state.report]

    def entries(self, name: str) -> Iterator[tuple[PredictorState, Served]]:
        return ((state, entry) for state in self for entry in state.entries(name))

    def traffic(self, name: str) -> Traffic | None:
        """Of all that are connected together."""
        parts = [state.traffic[name] for state in self if name in state.traffic]
        if len(parts) <= 1:
            return parts[0] if parts else None
        return {
            "requests": sum(part["requests"] for part in parts),
            "errors": sum(part["errors"] for part in parts),
            "failures": sum(part["failures"] for part in parts),
            "recent_seconds": max(filter(None, (p["recent_seconds"] for p in parts)), default=None),
            "last_error": _newest(part["last_error"] for part in parts),
            "last_failure": _newest(part["last_failure"] for part in parts),
        }

    def have_loaded(self, name: str) -> bool:
        return any(entry["revision"] for _, entry in self.entries(name))

    async def connect(self, predictor: str) -> AsyncGenerator[Event | None, None]:
        """The event stream. A predictor is known for as long as it listens, however it ends."""
        state = self._states.setdefault(predictor, PredictorState(predictor))
        stream = state.stream = object()
        try:
            async with aclosing(self._events.listen()) as events:
                async for event in events:
                    yield event
        finally:
            if state.stream is stream:  # Otherwise it has connected again.
                del self._states[predictor]
                self._tell_waiters()

    def store(self, state: PredictorState, report: LastReport) -> None:
        state.report = report
        self._tell_waiters()

    def ask_for_reports(self) -> "PendingReports":
        self._events.publish(Event("report", {}))
        return PendingReports(self, {state: state.report for state in self})

    def ask_to_unload(self, path: str) -> None:
        self._events.publish(Event("release", {"path": path}))

    async def wait_for_news(self, seconds: float) -> None:
        """Returns when a predictor has reported or left, or after that time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()

    def _tell_waiters(self) -> None:
        self._news.set()
        self._news.clear()


def _newest(errors: Iterable[RequestError | None]) -> RequestError | None:
    return max(filter(None, errors), key=lambda error: error["at"], default=None)


class PendingReports(NamedTuple):
    predictors: Predictors
    earlier: dict[PredictorState, LastReport | None]

    def silent(self) -> list[PredictorState]:
        """Those that are still connected, and have not reported since they were asked."""
        return [
            state
            for state, report in self.earlier.items()
            if state.report is report and self.predictors.get(state.id) is state
        ]

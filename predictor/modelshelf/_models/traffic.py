"""Each model's requests and errors at a server, kept for the reports to the sidecar."""

import time
from dataclasses import dataclass

from modelshelf_sidecar.contract.wire import RequestError, Traffic
from modelshelf_sidecar.shared.bounded import BoundedDict

_REMEMBERED_MODELS = 50_000
_WEIGHT = 0.1  # of one request in the moving average
_MAX_MESSAGE = 500


@dataclass(slots=True)
class _Counts:
    requests: int = 0
    errors: int = 0
    failures: int = 0
    recent_seconds: float | None = None
    last_error: RequestError | None = None
    last_failure: RequestError | None = None


class TrafficCounts:
    """The server's event loop writes, and the reporter's thread reads."""

    def __init__(self) -> None:
        self._counts: BoundedDict[str, _Counts] = BoundedDict(_REMEMBERED_MODELS)
        self._unreported: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._counts

    def count_answer(self, name: str, seconds: float | None) -> None:
        """`seconds` is None if it waited for a load, which says nothing of the model."""
        counts = self._one_more(name)
        if seconds is not None:
            before = seconds if counts.recent_seconds is None else counts.recent_seconds
            counts.recent_seconds = before + _WEIGHT * (seconds - before)
        self._unreported.add(name)

    def count_error(self, name: str, status: int, message: str) -> None:
        counts = self._one_more(name)
        counts.errors += 1
        counts.last_error = {"status": status, "message": message[:_MAX_MESSAGE], "at": time.time()}
        if status >= 500 or status == 422:  # Other statuses are the caller's mistakes.
            counts.failures, counts.last_failure = counts.failures + 1, counts.last_error
        self._unreported.add(name)

    def report_all_again(self) -> None:
        self._unreported.update(list(self._counts))

    def take_unreported(self) -> dict[str, Traffic]:
        names = [self._unreported.pop() for _ in range(len(self._unreported))]
        return {name: _as_reported(c) for name in names if (c := self._counts.get(name))}

    def _one_more(self, name: str) -> _Counts:
        if (counts := self._counts.get(name)) is None:
            counts = self._counts[name] = _Counts()
        counts.requests += 1
        return counts


def _as_reported(counts: _Counts) -> Traffic:
    return {
        "requests": counts.requests,
        "errors": counts.errors,
        "failures": counts.failures,
        "recent_seconds": counts.recent_seconds,
        "last_error": counts.last_error,
        "last_failure": counts.last_failure,
    }

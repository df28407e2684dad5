"""How far a fetch has come, for the status, the counters and the log."""

from ..base import logs
from ..base.counters import ByteCount, Counters
from ..contract.sizes import format_size
from ..shared.backoff import Clock
from ..store.snapshot import Snapshot
from .plan import FetchPlan


class Progress:
    """As a context manager, it counts the fetch among those under way."""

    def __init__(self, plan: FetchPlan, counters: Counters, clock: Clock) -> None:
        self.revision, self.downloaded = plan.revision, ByteCount(counters.fetched)
        self.is_waiting = True  # for its turn, or for space
        self._already_here = plan.revision.size - plan.missing_bytes
        self._counters, self._clock, self._since = counters, clock, clock()

    @property
    def fetched(self) -> int:
        return self._already_here + self.downloaded.bytes

    def __enter__(self) -> None:
        self._counters.fetches_waiting += 1

    def __exit__(self, *_: object) -> None:
        if self.is_waiting:
            self.begin()
        self._counters.fetches_running -= 1

    def begin(self) -> None:
        counters, now = self._counters, self._clock()
        counters.disk.queue_wait.observe(now - self._since)
        counters.fetches_waiting -= 1
        counters.fetches_running += 1
        self.is_waiting, self._since = False, now

    def finish(self, name: str, snapshot: Snapshot, is_refetch: bool) -> None:
        counters, seconds, cause = self._counters, self._clock() - self._since, logs.cause.get()
        counters.fetches += 1
        counters.refetches += is_refetch
        if self.revision.is_remote:
            counters.bytes_saved += max(self.revision.size - self.downloaded.bytes, 0)
        counters.fetch_time.observe(seconds)
        logs.event(
            "fetch",
            name,
            f"fetched {name!r} version {snapshot.version}{' again' * is_refetch} for {cause}: "
            f"{format_size(snapshot.size)} in {seconds:.2f} s",
            version=snapshot.version,
            bytes=snapshot.size,
            seconds=round(seconds, 3),
            reason=cause,
        )

"""A predictor's background tie to its sidecar: it reports what is loaded, and heeds events.

No call ever waits for it, and it reconnects for as long as the predictor is open.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import suppress

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.contract.wire import News, PredictorStats, Report, Served
from modelshelf_sidecar.shared.backoff import Failure

from .._sidecar import calls
from .._sidecar.lease import Key, Lease
from .._sidecar.transport import Transport
from .cache import Memory, Resident
from .manager import Loading

log = logging.getLogger("modelshelf")

_TICK_SECONDS = 0.1  # how soon a load or unload is reported
_REPORT_SECONDS = 1.0  # how soon hits are
_RECONNECT_SECONDS = 0.5
_SILENCE_SECONDS = 30.0  # The sidecar writes something every second.


class Link:
    def __init__(
        self, transport: Transport, memory: Memory, loading: Loading, timed_leases: set[str]
    ) -> None:
        self._timed_leases = timed_leases
        self._transport, self._revive = transport.passive(), transport.revive
        self._memory, self._loading = memory, loading
        self._stream: socket.socket | None = None
        self._stopping = threading.Event()
        self._start()

    def after_fork(self) -> None:
        if self._stream:
            self._stream.close()  # This copy would keep the parent listed after its end.
        if not self._stopping.is_set():
            self._stopping = threading.Event()
            self._start()

    def stop(self) -> None:
        """Takes no lock but its event's, so that a finalizer may call it."""
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        self._thread.join(2)  # for its last report, but not for a sidecar that hangs

    def summary(self) -> PredictorStats:
        memory = self._memory
        return {
            "id": self._id,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "memory": {"budget": memory.budget.bytes, "used": memory.used},
            "models": memory.count,
            "hits": memory.hits,
            "misses": self._loading.misses,
            "evictions": memory.evictions,
        }

    def _start(self) -> None:
        self._id = secrets.token_hex(6)
        self._reported_hits = self._reported_misses = self._reported_evictions = 0
        self._thread = threading.Thread(target=self._run, name="modelshelf-link", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        failure: Failure | None = None
        while not self._stopping.is_set():
            try:
                if not (failure and failure.is_fresh):
                    failure = self._revive_sidecar(failure)
                with self._transport.open_stream(f"/v1/events?predictor={self._id}") as stream:
                    self._stream = stream
                    self._listen(stream)
            except (ModelShelfError, OSError, ValueError) as error:
                log.debug("no link to the sidecar: %s", error)
            except Exception:  # Without this thread, the disk would fill for good.
                log.exception("the link to the sidecar failed, and starts again")
            if not self._stopping.wait(_RECONNECT_SECONDS):
                self._keep_to_budget()
        self._memory.close()  # in case the predictor was dropped without being closed

    def _revive_sidecar(self, earlier: Failure | None) -> Failure | None:
        """Hits need no sidecar, so without this none would come back to poll for new versions."""
        try:
            self._revive()
        except ModelShelfError as error:
            log.warning("cannot start the sidecar again: %s", error)
            return Failure.of(error, earlier)
        return None

    def _listen(self, stream: socket.socket) -> None:
        stream.settimeout(_TICK_SECONDS)
        unread, heard_at, due = b"", time.monotonic(), 0.0
        settled: Report | None = None  # the last report, if its answer asked for nothing
        while not self._stopping.is_set() and time.monotonic() - heard_at < _SILENCE_SECONDS:
            with suppress(TimeoutError):
                if not (received := stream.recv(1 << 16)):
                    return
                *events, unread = (unread + received).split(b"\n\n")
                heard_at = time.monotonic()
                if any([self._heed(event) for event in events]):  # noqa: C419 (all must be heeded)
                    due, settled = 0.0, None
            early = _REPORT_SECONDS - _TICK_SECONDS if self._memory.changed else 0
            if time.monotonic() >= due - early:
                self._keep_to_budget()
                settled = self._report(unless=settled)
                due = time.monotonic() + _REPORT_SECONDS
        if self._stopping.is_set():
            self._report(unless=settled)

    def _heed(self, event: bytes) -> bool:
        """True if it calls for a report."""
        kind, _, data = event.removeprefix(b"event: ").partition(b"\ndata: ")
        if kind == b"release":
            self._memory.give_way(json.loads(data)["path"])
        return kind in (b"revision", b"report")

    def _keep_to_budget(self) -> None:
        self._memory.budget.update()
        self._memory.trim()

    def _report(self, unless: Report | None) -> Report | None:
        self._memory.changed = False
        summary = self.summary()
        new_hits = summary["hits"] - self._reported_hits
        report: Report = {"predictor": summary, "new_hits": new_hits, "models": self._served()}
        if news := self._news(summary):
            report["news"] = news
        if self._timed_leases:  # Else it is left out, since an earlier sidecar would refuse it.
            report["leases"] = sorted(self._timed_leases.copy())
        if report == unless and not news:
            return unless
        outdated = self._transport.run(calls.report(report))
        self._reported_hits, self._reported_misses = summary["hits"], summary["misses"]
        self._reported_evictions = summary["evictions"]
        for entry in outdated if not self._stopping.is_set() else ():
            self._loading.renew_soon((entry["name"], entry["asked"]), entry["revision"])
        return None if outdated else report

    def _news(self, summary: PredictorStats) -> News | None:
        timings = self._loading.take_timings()
        news: News = {
            "misses": summary["misses"] - self._reported_misses,
            "evictions": summary["evictions"] - self._reported_evictions,
            "wait_seconds": [waited for waited, _ in timings],
            "load_seconds": [took for _, took in timings],
            "failures": self._loading.take_failures(),
        }
        return news if any(news.values()) else None

    def _served(self) -> list[Served]:
        loading, behind = self._loading.in_progress(), dict(self._loading.behind)
        residents: dict[Key, Resident | None] = dict.fromkeys([*loading, *behind])
        residents |= self._memory.serving()

        def entry(key: Key, lease: Lease | None, whole: Key) -> Served:
            resident, setback = residents[whole], behind.get(whole)
            if setback and key != whole:  # The whole's setback is that of the part which differs.
                tried = setback.parts.get(key)
                setback = (
                    setback._replace(revision=tried) if lease and tried != lease.revision else None
                )
            return {
                "name": key[0],
                "asked": key[1],
                "version": lease.version if lease else None,
                "revision": lease.revision if lease else None,
                "hits": resident.hits if resident else 0,
                "busy": bool(resident and resident.users),
                "loading": whole in loading,
                "error": setback.failure.message[:1000] if setback else None,
                "path": str(lease.path) if lease else None,
                "setback": setback.on_the_wire() if setback else None,
            }

        served = []
        for whole, resident in residents.items():
            served.append(entry(whole, resident.lease if resident else None, whole))
            served += (
                entry(*part, whole) for part in (resident.lease._all_parts() if resident else ())
            )
        return served

"""The background thread that keeps a predictor and its sidecar in step.

It sends the predictor's whole state whenever that changes. The sidecar answers with the keys that
are out of date, so a lost event or a restart leaves nobody behind. No call ever waits for this.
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
from modelshelf_sidecar.contract.wire import News, PredictorStats, Report, Served, asked_in
from modelshelf_sidecar.shared.backoff import Failures

from .._sidecar import calls
from .._sidecar.lease_tree import Key, LeaseTree
from .._sidecar.transport import Transport
from .._threads.fork import after_fork
from .cache import MemoryCache
from .jobs import ModelInWorker
from .loaded import LoadedModel
from .manager import ModelManager
from .state import LoadFailure

log = logging.getLogger("modelshelf")

_TICK_SECONDS = 0.1  # how soon a load or an unload is reported
_REPORT_SECONDS = 1.0  # how soon hits are reported
_RECONNECT_SECONDS = 0.5
_SILENCE_SECONDS = 30.0  # The sidecar writes to the event stream every second.
_LAST_REPORT_SECONDS = 2


class Reporter:
    def __init__(
        self,
        transport: Transport,
        cache: MemoryCache,
        manager: ModelManager,
        timed_leases: set[str],
    ) -> None:
        self._transport, self._revive = transport.passive(), transport.revive
        self._cache, self._manager, self._timed_leases = cache, manager, timed_leases
        self._failed_starts: Failures[None] = Failures(1)
        self._stream: socket.socket | None = None
        self._start()
        after_fork(self, Reporter._restart_in_child, starts_thread=True)

    def stop(self) -> None:
        """Takes no lock but its event's, so that a finalizer may call it."""
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        self._thread.join(_LAST_REPORT_SECONDS)

    def summary(self) -> PredictorStats:
        cache = self._cache
        return {
            "id": self._id,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "memory": {"budget": cache.budget.bytes, "used": cache.used},
            "models": cache.count,
            "hits": cache.hits,
            "misses": self._manager.counters.misses,
            "evictions": cache.evictions,
        }

    def _start(self) -> None:
        self._id = secrets.token_hex(6)
        self._reported_hits = self._reported_misses = self._reported_evictions = 0
        self._reported_changes = self._reported_reloads = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="modelshelf-reporter", daemon=True)
        self._thread.start()

    def _restart_in_child(self) -> None:
        if self._stream:
            self._stream.close()  # This copy would keep the parent listed after its end.
        if not self._stopping.is_set():
            self._start()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._keep_to_budget()
                self._revive_sidecar()
                with self._transport.open_stream(f"/v1/events?predictor={self._id}") as stream:
                    self._stream = stream
                    self._listen(stream)
            except (ModelShelfError, OSError, ValueError) as error:
                log.debug("no connection to the sidecar: %s", error)
            except BaseException:  # Without this thread, the disk would fill for good.
                log.exception("reporting to the sidecar failed, and starts again")
            self._stopping.wait(_RECONNECT_SECONDS)
        self._cache.close()  # in case the predictor was dropped without being closed

    def _revive_sidecar(self) -> None:
        """Hits need no sidecar, so nothing else would restart one to poll for new versions."""
        if self._failed_starts.backing_off(None):
            return
        try:
            self._revive()
            self._failed_starts.clear_all()
        except ModelShelfError as error:
            log.warning("cannot start the sidecar again: %s", error)
            self._failed_starts.record(None, error)

    def _listen(self, stream: socket.socket) -> None:
        stream.settimeout(_TICK_SECONDS)
        self._manager.counters.traffic.report_all_again()  # The sidecar may be a new one.
        unread, heard_at, due = b"", time.monotonic(), 0.0
        settled: Report | None = None  # the last report, if its answer asked for nothing
        while not self._stopping.is_set() and time.monotonic() - heard_at < _SILENCE_SECONDS:
            with suppress(TimeoutError):
                if not (received := stream.recv(1 << 16)):
                    return
                *events, unread = (unread + received).split(b"\n\n")
                heard_at = time.monotonic()
                for event in events:
                    if self._handle(event):
                        due, settled = 0.0, None
            has_changed = self._changes() != self._reported_changes
            if time.monotonic() >= due - (_REPORT_SECONDS - _TICK_SECONDS if has_changed else 0):
                self._keep_to_budget()
                settled = self._report(unless=settled)
                due = time.monotonic() + _REPORT_SECONDS
        if self._stopping.is_set():
            self._report(unless=settled)

    def _handle(self, event: bytes) -> bool:
        """Returns True if the event calls for a report."""
        kind, _, data = event.removeprefix(b"event: ").partition(b"\ndata: ")
        if kind == b"release":
            self._cache.evict_if_idle(json.loads(data)["path"])
        return kind in (b"revision", b"report")

    def _keep_to_budget(self) -> None:
        self._cache.budget.update()
        self._cache.trim()
        self._manager.evict_unused()
        self._manager.update_dependents()

    def _changes(self) -> int:
        return self._cache.changes + self._manager.counters.changes

    def _report(self, unless: Report | None) -> Report | None:
        """Sends a report unless it equals that one. Returns it, if the answer asks for nothing."""
        self._reported_changes = self._changes()
        summary = self.summary()
        new_hits = summary["hits"] - self._reported_hits
        report: Report = {"predictor": summary, "new_hits": new_hits, "models": self._served()}
        if news := self._news(summary):
            report["news"] = news
        if self._timed_leases:  # Else it is left out, since an earlier sidecar would refuse it.
            report["leases"] = sorted(self._timed_leases.copy())
        if traffic := self._manager.counters.traffic.take_unreported():
            report["traffic"] = traffic
        if report == unless and not news:
            return unless
        outdated = self._transport.run(calls.report(report))
        self._reported_hits, self._reported_misses = summary["hits"], summary["misses"]
        self._reported_evictions = summary["evictions"]
        self._reported_reloads += news["reloads"] if news else 0
        for entry in outdated if not self._stopping.is_set() else ():
            self._manager.update_soon((entry["name"], asked_in(entry)), entry["revision"])
        return None if outdated else report

    def _news(self, summary: PredictorStats) -> News | None:
        failures, times = self._manager.counters.take_unreported()
        news: News = {
            "misses": summary["misses"] - self._reported_misses,
            "evictions": summary["evictions"] - self._reported_evictions,
            "reloads": self._cache.reloads - self._reported_reloads,
            "wait_seconds": [load.waited for load in times],
            "load_seconds": [load.took for load in times],
            "failures": failures,
        }
        return news if any(news.values()) else None

    def _served(self) -> list[Served]:
        """An entry for each key that is loaded, loading or failed, and for each of its steps."""
        loading, failures = self._manager.loading(), self._manager.failures()
        models: dict[Key, LoadedModel | None] = dict.fromkeys([*loading, *failures])
        models |= self._cache.serving()
        served = []
        for key, loaded in models.items():
            files, failed = loaded.files if loaded else None, failures.get(key)
            served.append(_entry(key, files, loaded, key in loading, failed))
            for step_key, step in files.all_steps() if files else ():
                step_failed = _failure_of_step(failed, step_key, step)
                served.append(_entry(step_key, step, loaded, key in loading, step_failed))
        return served


def _entry(
    key: Key,
    files: LeaseTree | None,
    loaded: LoadedModel | None,
    is_loading: bool,
    failed: LoadFailure | None,
) -> Served:
    (name, asked), version = key, files.version if files else None
    entry: Served = {
        "name": name,
        "asked": version if isinstance(asked, str) else asked,
        "version": version,
        "revision": files.lease.revision if files else None,
        "hits": loaded.hits if loaded else 0,
        "busy": bool(loaded and loaded.users),
        "loading": is_loading,
        "error": failed.failure.message[:1000] if failed else None,
        "path": files.lease._sidecar_path if files else None,
        "setback": (
            {"revision": failed.attempt.revision, "code": failed.failure.kind.code}
            if failed
            else None
        ),
    }
    if isinstance(asked, str):
        entry["label"] = asked
    if loaded and isinstance(runner := loaded.runner, ModelInWorker):
        entry["workers"] = runner._worker_pids()
    return entry


def _failure_of_step(failed: LoadFailure | None, key: Key, step: LeaseTree) -> LoadFailure | None:
    """An ensemble's failure is also that of each step that was tried with another revision."""
    if failed is None or (tried := dict(failed.attempt.steps).get(key)) == step.lease.revision:
        return None
    return failed._replace(attempt=failed.attempt._replace(revision=tried))

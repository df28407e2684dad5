"""The counters, for Prometheus. No label holds a name, and nothing here walks the cache."""

import time
from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client import Metric, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.registry import Collector

from ..service.shelf import Shelf
from ..shared.metrics import By, counter, gauge
from .totals import outdated, refresh_blocked

# Each is there from the start, since `increase` misses the first count of a new series.
_CODES = (
    *("bad_request", "not_found", "invalid_model", "checksum_mismatch", "upstream_denied"),
    *("upstream_unavailable", "cache_full", "not_ready", "too_large", "internal"),
    "server_unavailable",
)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics(Collector):
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._process = ProcessCollector(registry=None)
        self._version = version("modelshelf")

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield gauge("build_info", "Always 1.", By("version", {self._version: 1}))
        yield from self._both_tiers()
        yield from self._fetches()
        yield from self._updates()
        for histogram in self._shelf.counters.histograms:
            yield from histogram.collect()
        yield from self._process.collect()

    def _both_tiers(self) -> Iterator[Metric]:
        shelf, counters, usage = self._shelf, self._shelf.counters, self._shelf.cache.usage()
        disk, memory = counters.disk, counters.memory
        predictors = [report.summary for report in shelf.predictors.reports()]
        loaded = sum(predictor["models"] for predictor in predictors)

        budget = _tiers(usage["budget"], sum(p["memory"]["budget"] for p in predictors))
        used = _tiers(usage["used"], sum(p["memory"]["used"] for p in predictors))
        leases = {"timed": len(shelf.leases), "pin": len(shelf.table.pins), "loaded": loaded}
        yield counter("hits", "Requests that a tier had.", _tiers(disk.hits, memory.hits))
        yield counter("misses", "Requests that it lacked.", _tiers(disk.misses, memory.misses))
        yield counter("evictions", "Models removed.", _tiers(disk.evictions, memory.evictions))
        yield counter(
            "failures",
            "Misses that ended in an error, and requests that a model failed on.",
            By("code", {code: disk.failures[code] + memory.failures[code] for code in _CODES}),
        )
        yield counter(
            "load_failures", "Revisions that a predictor failed on.", counters.load_failures
        )
        yield gauge("budget_bytes", "For memory, of all predictors.", budget)
        yield gauge("used_bytes", "For memory, by all predictors.", used)
        yield gauge("reserved_bytes", "Disk that running fetches have taken.", usage["reserved"])
        yield gauge("models", "Models held.", _tiers(shelf.index.models_present, loaded))
        yield gauge("leases", "Holds that the sidecar knows of.", By("kind", leases))
        yield gauge("predictors", "Predictors that are connected.", len(predictors))

    def _fetches(self) -> Iterator[Metric]:
        counters = self._shelf.counters
        under_way = {"waiting": counters.fetches_waiting, "running": counters.fetches_running}
        yield counter("fetched_bytes", "Read from sources.", counters.fetched.bytes)
        yield counter("saved_bytes", "Not read, as they were here.", counters.bytes_saved)
        yield counter("refetches", "Fetches of what was evicted for room.", counters.refetches)
        yield gauge("fetches", "Fetches under way.", By("state", under_way))

    def _updates(self) -> Iterator[Metric]:
        shelf = self._shelf
        now, blocked = time.time(), len(refresh_blocked(shelf))
        yield counter("polls", "Polls made.", shelf.counters.polls)
        yield counter("poll_failures", "Polls that met an outage.", shelf.counters.poll_failures)
        yield gauge("outdated_models", "Serving an older version.", len(outdated(shelf)))
        yield gauge("refresh_blocked_models", "Those of them that lack room.", blocked)
        if shelf.poller.is_on:
            yield gauge(
                "oldest_check_timestamp_seconds",
                "The last poll of the model that has waited longest.",
                shelf.poller.oldest_check or now,
            )


def _tiers(on_disk: float, in_memory: float) -> By:
    return By("tier", {"disk": on_disk, "memory": in_memory})

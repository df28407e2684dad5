"""The counters, for Prometheus. No label holds a name, and nothing here walks the cache."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ..base.counters import BOUNDS, Timing
from ..service.shelf import Shelf

T = TypeVar("T")

# Each is there from the start, since `increase` misses the first count of a new series.
_CODES = (
    *("bad_request", "not_found", "invalid_model", "checksum_mismatch", "upstream_denied"),
    *("upstream_unavailable", "cache_full", "not_ready", "too_large", "internal"),
    "server_unavailable",
)
_BUCKETS = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]


class By(NamedTuple, Generic[T]):
    """A value for each value of a label."""

    label: str
    values: Mapping[str, T]


class Metrics(Collector):
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._process = ProcessCollector(registry=None)
        self._version = version("modelshelf")

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield _gauge("build_info", "Always 1.", By("version", {self._version: 1}))
        yield from self._both_tiers()
        yield from self._fetches()
        yield from self._updates()
        yield from self._process.collect()

    def _both_tiers(self) -> Iterator[Metric]:
        shelf, memory, disk = self._shelf, self._shelf.predictors, self._shelf.room.disk_stats()
        predictors = memory.summaries()
        loaded = sum(predictor["models"] for predictor in predictors)

        budget = _tiers(disk["budget"], sum(p["memory"]["budget"] for p in predictors))
        used = _tiers(disk["used"], sum(p["memory"]["used"] for p in predictors))
        leases = {"timed": len(shelf.leases), "pin": len(shelf.inventory.pinned), "loaded": loaded}
        yield _counter("hits", "Requests that a tier had.", _tiers(shelf.hits, memory.hits))
        yield _counter("misses", "Requests that it lacked.", _tiers(shelf.misses, memory.misses))
        yield _counter(
            "evictions", "Models removed.", _tiers(shelf.cache.evictions, memory.evictions)
        )
        yield _counter(
            "failures",
            "Misses that ended in an error, in either tier.",
            By("code", {code: shelf.failures[code] + memory.failures[code] for code in _CODES}),
        )
        yield _counter(
            "load_failures", "Revisions that a predictor failed on.", memory.failed_revisions
        )
        yield _gauge("budget_bytes", "For memory, of all predictors.", budget)
        yield _gauge("used_bytes", "For memory, by all predictors.", used)
        yield _gauge("reserved_bytes", "Disk that running fetches have taken.", disk["reserved"])
        yield _gauge("models", "Models held.", _tiers(shelf.inventory.models_present, loaded))
        yield _gauge("leases", "Holds that the sidecar knows of.", By("kind", leases))
        yield _gauge("predictors", "Predictors that are connected.", len(predictors))
        yield _histogram("miss_seconds", "A caller's wait on a disk miss.", shelf.miss_time)
        yield _histogram("load_seconds", "From disk into a predictor.", memory.load_time)
        yield _histogram(
            "queue_wait_seconds",
            "A fetch's or a load's wait for its turn and its room.",
            _tiers(shelf.fetcher.wait_time, memory.wait_time),
        )

    def _fetches(self) -> Iterator[Metric]:
        fetcher = self._shelf.fetcher
        under_way = {"waiting": fetcher.waiting, "running": fetcher.under_way - fetcher.waiting}
        yield _counter("fetched_bytes", "Read from sources.", fetcher.meter.bytes)
        yield _counter("saved_bytes", "Not read, as they were here.", fetcher.bytes_saved)
        yield _counter("refetches", "Fetches of what was evicted for room.", fetcher.refetches)
        yield _gauge("fetches", "Fetches under way.", By("state", under_way))
        yield _histogram("fetch_seconds", "From a fetch's turn to its end.", fetcher.fetch_time)

    def _updates(self) -> Iterator[Metric]:
        shelf = self._shelf
        now, blocked = time.time(), len(shelf.refresh_blocked())
        yield _counter("polls", "Polls made.", shelf.poller.polls)
        yield _counter("poll_failures", "Polls that met an outage.", shelf.refresher.outages)
        yield _gauge("outdated_models", "Serving an older version.", len(shelf.outdated()))
        yield _gauge("refresh_blocked_models", "Those of them that lack room.", blocked)
        if shelf.poller.is_on:
            yield _gauge(
                "oldest_check_timestamp_seconds",
                "The last poll of the model that has waited longest.",
                shelf.poller.oldest_check or now,
            )


def _tiers(on_disk: T, in_memory: T) -> By[T]:
    return By("tier", {"disk": on_disk, "memory": in_memory})


def _series(given: object) -> tuple[list[str], list[tuple[list[str], Any]]]:
    """The labels' names, and each series' labels and value."""
    if isinstance(given, By):
        return [given.label], [([label], value) for label, value in given.values.items()]
    return [], [([], given)]


def _plain(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    given: float | By[Any],
) -> Metric:
    names, series = _series(given)
    family = kind(f"modelshelf_{name}", meaning, labels=names)
    for labels, value in series:
        family.add_metric(labels, value)
    return family


_counter = partial(_plain, CounterMetricFamily)
_gauge = partial(_plain, GaugeMetricFamily)


def _histogram(name: str, meaning: str, given: Timing | By[Timing]) -> Metric:
    names, series = _series(given)
    family = HistogramMetricFamily(f"modelshelf_{name}", meaning, labels=names)
    for labels, timing in series:
        buckets = zip(_BUCKETS, accumulate(timing.counts), strict=True)
        family.add_metric(labels, list(buckets), timing.total)
    return family

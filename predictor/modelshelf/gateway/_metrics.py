"""The gateway's counts, for Prometheus. Every request pays for them, so they are plain numbers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from modelshelf_sidecar.shared.metrics import By, counter, gauge

from .._models.host import ModelHost

MAX_MODELS = 1000  # with series of their own
OTHERS = ".other"  # for the models past that; no name starts with a dot
UNKNOWN = ""  # for the names that are not known to be a model's

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60
_BATCH_SIZES = 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024


class Histogram:
    __slots__ = ("_bounds", "_counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        edges = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(edges, accumulate(self._counts), strict=True))


class Metrics(Collector):
    def __init__(self, models: ModelHost) -> None:
        self.queue_seconds, self.batch_sizes = Histogram(_SECONDS), Histogram(_BATCH_SIZES)
        self.waits_timed_out = 0
        self._models, self._process = models, ProcessCollector(registry=None)
        self._series: dict[str, tuple[Counter[int], Histogram]] = {}
        for label in UNKNOWN, OTHERS:
            self._add_series(label)

    def count_request(self, model: str, status: int, seconds: float) -> None:
        if (series := self._series.get(model)) is None:
            has_room = len(self._series) - 2 < MAX_MODELS
            series = self._add_series(model) if has_room else self._series[OTHERS]
        series[0][status] += 1
        series[1].observe(seconds)

    def text(self) -> bytes:
        """It may run in another thread than the counting."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        series = dict(self._series)
        requests = CounterMetricFamily(
            "modelshelf_requests", "Requests for a prediction.", labels=["model", "code"]
        )
        seconds = HistogramMetricFamily(
            "modelshelf_request_seconds", "From a request's head to its answer.", labels=["model"]
        )
        for model, (statuses, times) in series.items():
            for status, count in sorted(dict(statuses).items()):
                requests.add_metric([model, str(status)], count)
            seconds.add_metric([model], times.buckets(), times.sum)
        yield from (requests, seconds)
        yield _histogram(
            "request_queue_seconds", "The wait for a loaded model.", self.queue_seconds
        )
        yield _histogram("batch_size", "The calls in one batch.", self.batch_sizes)
        yield from self._of_models()
        yield from self._process.collect()

    def _of_models(self) -> Iterator[Metric]:
        totals = self._models.totals()
        loads = {"loaded": totals.loads, "failed": totals.failed_loads}
        timeouts = {"load": 0, "call": 0, **totals.workers.timeouts, "wait": self.waits_timed_out}
        yield counter("model_loads", "Loads into memory.", By("result", loads))
        yield counter(
            "timeouts", "Loads, calls and waits that took too long.", By("kind", timeouts)
        )
        deaths = "Workers that ended by themselves, or were ended for a fault."
        yield counter("worker_deaths", deaths, totals.workers.deaths)
        yield gauge("workers", "Worker processes.", totals.workers.running)

    def _add_series(self, model: str) -> tuple[Counter[int], Histogram]:
        series = self._series[model] = Counter({200: 0}), Histogram(_SECONDS)
        return series


def _histogram(name: str, meaning: str, values: Histogram) -> Metric:
    return HistogramMetricFamily(f"modelshelf_{name}", meaning, values.buckets(), values.sum)

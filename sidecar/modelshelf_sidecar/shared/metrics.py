"""Plain numbers as Prometheus' metrics, for the sidecar and the gateway."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily


class By(NamedTuple):
    """A value for each value of a label."""

    label: str
    values: Mapping[str, float]


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    given: float | By,
) -> Metric:
    if not isinstance(given, By):
        return kind(f"modelshelf_{name}", meaning, value=given)
    family = kind(f"modelshelf_{name}", meaning, labels=[given.label])
    for label, value in given.values.items():
        family.add_metric([label], value)
    return family


counter = partial(_family, CounterMetricFamily)
gauge = partial(_family, GaugeMetricFamily)

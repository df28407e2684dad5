"""A sound model's latency while other models crash and hang, beside the same with none."""

import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from gateway import gateway
from harness import alternate, spread
from support.helpers import write
from support.hostile import LOADER
from support.s3 import isolate_environment

SECONDS, ROUNDS, CALLS_A_SECOND = 10, 3, 100
HARMS = {
    "none": [],
    "crashes": ["call segfault", "load segfault"],
    "hangs": ["call sleep", "load sleep"],
    "spins with the GIL": ["call spin"],
}
names = (f"bad{number}" for number in itertools.count())


def percentiles(served, models, harms):
    """Calls go out on a schedule, so a stall counts for all that it delays."""

    def call(due):
        assert served.predict("sound", [0]).json == {"predictions": [1]}
        return time.perf_counter() - due

    def harm(text):
        """A model that the gateway has not met, so that it shares a worker."""
        write(models, {f"{(name := next(names))}/w": text})
        with suppress(OSError):
            served.predict(name, [0])

    calls, start, texts = [], time.perf_counter(), itertools.cycle(harms)
    with ThreadPoolExecutor(256) as threads:
        for number in range(SECONDS * CALLS_A_SECOND):
            time.sleep(max((due := start + number / CALLS_A_SECOND) - time.perf_counter(), 0))
            calls.append(threads.submit(call, due))
            if harms and number % (2 * CALLS_A_SECOND) == 0:
                threads.submit(harm, next(texts))
    times = [done.result() for done in calls]
    return statistics.median(times), statistics.quantiles(times, n=100)[98], max(times)


if __name__ == "__main__":
    isolate_environment()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write(Path(scratch, "models"), {"sound/w": "1"})
        limits = "--load-timeout", "2s", "--call-timeout", "2s"
        with gateway(folder, *LOADER, *limits) as ours:
            ways = {
                name: partial(percentiles, ours, folder, texts) for name, texts in HARMS.items()
            }
            found = alternate(ways, ROUNDS)
    alone = statistics.median(figures[1] for figures in found["none"])
    for name, rounds in found.items():
        median, high, highest = zip(*rounds, strict=True)
        print(f"\n{name}\n  median {spread(median, 'ms')}\n  slowest {spread(highest, 'ms')}")
        print(
            f"  99th percentile {spread(high, 'ms')}: {statistics.median(high) / alone:.3g} times"
        )

"""A sidecar with 20,000 of 100,000 models cached, beside one with 200."""

import copy
import http.client
import itertools
import os
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil

from far_store import BUCKET, far_store
from harness import Results, alternate, seconds, spread
from modelshelf import Client
from support.helpers import KiB, MiB, accepts, until
from support.s3 import isolate_environment
from support.sidecar import Sidecar

MODELS, FEW, MANY = 100_000, 200, 20_000
FILES = {"config.json": KiB, "model.onnx": 8 * KiB}
ROUNDS = 7


def name(number):
    return f"customer-{number:06}"


class Filled:
    """A sidecar whose budget holds just so many models, all of them cached."""

    def __init__(self, count, folder, store):
        self.count, self._next = count, itertools.count(count)
        flags = "--models", f"s3://{BUCKET}", "--disk-budget", "20GiB"
        self.sidecar = sidecar = Sidecar(flags, folder / f"cache{count}", store).start()
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(sidecar.path, map(name, range(count))))
        self.await_quiet()
        used = sidecar.client.stats()["disk"]["used"]
        sidecar.process.terminate()
        sidecar.process.wait()
        sidecar.start("--disk-budget", used + 4 * KiB)

    def copied(self, cache, env):
        """Another of the same, with its sidecar stopped. Filling it anew would take minutes."""
        subprocess.run(["cp", "-a", self.sidecar.cache, cache], check=True)
        twin = copy.copy(self)
        twin.sidecar = Sidecar(self.sidecar.flags, cache, env).start()
        twin.sidecar.stop()
        twin._next = itertools.count(self.count)
        return twin

    def hit(self):
        """The median of some, on models from all over the cache."""
        link = self._connect()
        numbers = random.sample(range(self.count // 2, self.count), 100) * 5
        return statistics.median(seconds(partial(load, link, n, hit=True)) for n in numbers)

    def evicting_miss(self):
        link, before = self._connect(), self.sidecar.client.stats()["evictions"]
        times = []
        for _ in range(10):
            times.append(seconds(partial(load, link, next(self._next), hit=False)))
            time.sleep(0.03)  # for its check and its flush
        assert self.sidecar.client.stats()["evictions"] >= before + 9
        return statistics.median(times)

    def restart(self):
        sidecar = self.sidecar
        sidecar.stop()
        began = time.perf_counter()
        sidecar.launch()
        until(lambda: accepts(sidecar.port), seconds=60)
        stats = sidecar.client.stats()  # A request waits for the start.
        assert sidecar.ask("GET", "/readyz").status == 200
        assert stats["models"] >= self.count - 10
        return time.perf_counter() - began

    def memory(self):
        return psutil.Process(self.sidecar.process.pid).memory_info().rss / MiB

    def walk(self):
        def stat_all():
            for parent, folders, files in os.walk(self.sidecar.cache):
                for entry in folders + files:
                    os.lstat(os.path.join(parent, entry))

        return seconds(stat_all)

    def hits_during(self, work):
        """Their times, while another process does the work."""
        link, times = self._connect(), []
        with ProcessPoolExecutor(1) as process:
            working = process.submit(work, self.sidecar.url)
            while not working.done():
                times.append(seconds(partial(load, link, self.count - 1, hit=True)))
                time.sleep(0.001)
        return times, working.result()

    def _connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.sidecar.port)

    def await_quiet(self):
        def is_quiet():
            return psutil.Process(self.sidecar.process.pid).cpu_percent(1) < 10

        until(is_quiet, seconds=900)


def load(link, number, hit):
    link.request("POST", f"/v1/models/{name(number)}/load")
    assert (b'"hit":true' if hit else b'"hit":false') in link.getresponse().read()


def survey(url):
    """What an operator or a dashboard asks for."""
    client = Client(url)
    for _ in range(20):
        client.stats()
    took = seconds(client.models)
    link = http.client.HTTPConnection(url.removeprefix("http://"))
    link.request("GET", "/v1/models?all=true&limit=100")  # It lists all names at the source.
    assert link.getresponse().status == 200
    return took


def watch(url, duration=20):
    """A scrape and the page, four times a second. Returns the seconds that each answer took."""
    link, times = http.client.HTTPConnection(url.removeprefix("http://")), {}

    def get(target):
        link.request("GET", target)
        (response := link.getresponse()).read()
        assert response.status == 200

    for _ in range(4 * duration):
        for target in "/metrics", "/v1/overview?search=99":
            times.setdefault(target, []).append(seconds(partial(get, target)))
        time.sleep(0.25)
    return times


def slowest_percent(times):
    return statistics.quantiles(times, n=100)[-1]


def all_keys():
    return {f"{name(n)}/1/{file}": size for n in range(MODELS) for file, size in FILES.items()}


def measure(results, few, tenth, many):
    for what, way in {"hit": Filled.hit, "evicting miss": Filled.evicting_miss}.items():
        times = alternate({"ours": partial(way, many), f"{FEW} cached": partial(way, few)}, ROUNDS)
        results.compare(f"{what}, {MANY:,} cached", times.pop("ours"), times, "ms", at_most=1.5)

    ways = {"ours": many.restart, "walking the folder": many.walk, "tenth": tenth.restart}
    times = alternate(ways, 3)
    growth = statistics.median(times["ours"]) / statistics.median(times.pop("tenth"))
    results.compare(f"restart, {MANY:,} cached", times.pop("ours"), times, at_most=2)
    results.check("  over a restart with a tenth as many", growth, at_most=11)

    waits, listing = many.hits_during(survey)
    print(f"\nlisting {MANY:,} models takes {listing:.2f} s")
    results.check("  over a tenth as many", listing / tenth.hits_during(survey)[1], at_most=15)
    slow = slowest_percent(waits)
    results.check("hits during stats and listings, 99th percentile in ms", slow * 1e3, at_most=20)
    results.check("  the slowest, in ms", max(waits) * 1e3, at_most=100)
    waits, answers = many.hits_during(watch)
    for target, times in answers.items():
        print(f"{target} takes {spread(times, 'ms')}")
    slow = slowest_percent(waits)
    results.check("hits during scrapes and the page, 99th percentile in ms", slow * 1e3, at_most=20)
    results.check("  the slowest, in ms", max(waits) * 1e3, at_most=100)
    results.check("the sidecar's memory after all that, MiB", many.memory(), at_most=250)


@contextmanager
def one_round(scratch, earlier):
    """For against.py. The earlier code fills a folder, and each gets a copy."""

    def measure(code):
        if code not in copies:
            copies[code] = filled.copied(scratch / f"copy{len(copies)}", code.env | env)
        many = copies[code]
        os.sync()
        try:
            figures = {(f"restart, {MANY:,} cached", "s"): many.restart()}
            many.await_quiet()
            figures["hit", "ms"] = statistics.median(many.hit() for _ in range(3))
            figures["evicting miss", "ms"] = statistics.median(
                many.evicting_miss() for _ in range(3)
            )
            waits, figures["listing all that are cached", "s"] = many.hits_during(survey)
            figures["hits during stats and listings, 99th percentile", "ms"] = slowest_percent(
                waits
            )
            waits, answers = many.hits_during(partial(watch, duration=3))
            figures |= {(target, "ms"): statistics.median(answers[target]) for target in answers}
            figures["hits during those two, 99th percentile", "ms"] = slowest_percent(waits)
            return figures | {("the sidecar's memory after all that", "MiB"): many.memory()}
        finally:
            many.sidecar.stop()

    with far_store(all_keys(), delay=0) as store:
        env, copies = {"AWS_ENDPOINT_URL": store}, {}
        filled = Filled(MANY, scratch, earlier.env | env)
        filled.sidecar.stop()
        yield measure


if __name__ == "__main__":
    isolate_environment()
    outcome = Results("scale")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # With no delay, which would hide what the number of models costs.
        env = {"AWS_ENDPOINT_URL": stack.enter_context(far_store(all_keys(), delay=0))}
        caches = []
        for size in (FEW, MANY // 10, MANY):
            caches.append(Filled(size, scratch, env))
            stack.callback(caches[-1].sidecar.kill)
        measure(outcome, *caches)
    outcome.exit()

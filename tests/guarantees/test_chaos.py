"""Predictors under load, while models change, the store misbehaves and processes are killed.

`--seed` fixes the test's choices, though not the timing. `--kills` makes the run longer.
"""

import random
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from guarantees.chaos.publisher import BUSY, SIZES, Publisher
from support.forks import popen
from support.helpers import MiB, allocated, until
from support.relay import CUT, FLIP, STALL, Answer
from support.sidecar import OFTEN, environment

pytestmark = pytest.mark.also_on_minio

BUDGET = 48 * MiB
CALLERS = 3


class Weather:
    """What the store does to requests."""

    def __init__(self, seed):
        self.kind, self._chance = "fair", random.Random(seed)

    def __call__(self, request):
        if self.kind == "down":
            return Answer(503, "SlowDown")
        if self.kind == "denying":
            return Answer(403, "AccessDenied")
        if self.kind == "fair" or self._chance.random() > 0.25:
            return None
        # Without a checksum of the user's, a changed byte is found only just after a cold load.
        summed = request.is_read and "summed/" in request.key and request.key.endswith("/w")
        faults = [Answer(500), Answer(503, "SlowDown"), CUT, FLIP if summed else CUT]
        return STALL if self._chance.random() < 0.02 else self._chance.choice(faults)


class Callers:
    def __init__(self, address, log):
        self._address, self._log, self._started = address, log, 0
        log.touch()
        self._processes = [self._start() for _ in range(CALLERS)]

    def replace(self, index):
        assert self._processes[index].poll() is None
        self._processes[index].kill()
        self._processes[index].wait()
        self._processes[index] = self._start()

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def noted(self, kind):
        lines = (line.split(" ", 2) for line in self._log.read_text().split("\n")[:-1])
        return [text for noted, _, text in lines if noted == kind]

    def _start(self):
        self._started += 1
        command = [
            sys.executable,
            "-m",
            "guarantees.chaos.caller",
            self._address,
            self._log,
            str(self._started),
        ]
        return popen(command, cwd=Path(__file__).parents[1], env=environment({}))


@pytest.mark.long
@pytest.mark.timeout(0)
@pytest.mark.heavy
def test_no_caller_notices(serve, bucket, relay, tmp_path, pytestconfig, request):
    chance = random.Random(pytestconfig.option.seed)
    publisher = Publisher(bucket, chance)
    relay.fault = weather = Weather(pytestconfig.option.seed)
    flags = "--models", bucket.uri, "--disk-budget", BUDGET, "--ready-file", "READY", *OFTEN
    sidecar = serve(*flags)
    callers = Callers(sidecar.url, tmp_path / "callers.log")
    request.addfinalizer(callers.stop)
    until(lambda: len(callers.noted("answer")) >= CALLERS * len(BUSY))
    kills, fullest, start_seconds = Counter(), 0, 0.1

    while kills.total() < pytestconfig.option.kills:
        weather.kind = chance.choice(["fair"] * 3 + ["rough"] * 5 + ["down", "denying"])
        for _ in range(3):
            publisher.act()
            time.sleep(chance.uniform(0, 0.2))
            fullest = max(fullest, sidecar.allocated())
        relay.requests.clear()
        if (victim := chance.choice(["sidecar", "predictor"])) == "predictor":
            callers.replace(chance.randrange(CALLERS))
        else:
            sidecar.kill()
            assert "Traceback" not in sidecar.log
            fullest = max(fullest, allocated(sidecar.cache))
            if chance.random() < 0.2:
                sidecar.launch()
                time.sleep(chance.uniform(0.3, 1) * start_seconds)
                sidecar.kill()
                kills["starting sidecar"] += 1
            began = time.monotonic()
            sidecar.start()
            start_seconds = time.monotonic() - began
        kills[victim] += 1
        assert fullest <= BUDGET

    weather.kind, final = "fair", {}
    for name in SIZES:
        publisher.follow_highest(name)
        final[name] = publisher.release(name)

    def all_have_the_last(name):
        wanted = [int(final[name].split(":")[1])] * CALLERS
        return [entry["version"] for entry in sidecar.status(name)["predictors"]] == wanted

    until(lambda: all(map(all_have_the_last, BUSY)), seconds=90)
    until(lambda: {*callers.noted("answer")} >= {*final.values()}, seconds=90)
    callers.stop()
    until(sidecar.is_tidy, seconds=60)

    answers = set(callers.noted("answer"))
    refusals = Counter(text.split()[0] for text in callers.noted("refused"))
    calls = sum(map(int, callers.noted("calls")))
    print(f"\n{dict(kills)=} {calls=} {len(answers)=} {dict(refusals)=} {fullest / BUDGET=:.3f}")
    assert callers.noted("violation") == []
    assert answers - publisher.published == set()
    assert sidecar.ask("POST", "/v1/verify").json["damaged"] == []

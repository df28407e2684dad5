"""A gateway under load, while hostile models do their worst and workers are killed.

`--seed` fixes the test's choices, though not the timing. `--kills` makes the run longer.
"""

import itertools
import random
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from support.helpers import has_ended, until
from support.hostile import CRASHES, HANGS, LOADER, RAISES
from support.sidecar import OFTEN

SOUND = [f"sound{number}" for number in range(8)]
HARMS = [f"{when} {harm}" for when in ("load", "call") for harm in (*CRASHES, *RAISES, *HANGS)]
HARMS += ["call leak", "call eat", "load eat"]
_FLAGS = "--workers", 2, "--load-timeout", "4s", "--call-timeout", "4s", "--idle-timeout", "2s"


@pytest.mark.long
@pytest.mark.timeout(0)
@pytest.mark.heavy
def test_no_sound_model_notices(sidecar, bucket, gateway, background, pytestconfig):
    chance, stop = random.Random(pytestconfig.option.seed), threading.Event()
    versions, counts, family = dict.fromkeys(SOUND, 1), Counter(), set()
    bucket.put({f"{name}/1/w": str(index * 1_000_000 + 1) for index, name in enumerate(SOUND)})
    sidecar.restart(*OFTEN)
    served = gateway("--sidecar", sidecar.url, "--memory-budget", "200MiB", *LOADER, *_FLAGS)

    def call_sound_models(chance):
        while not stop.is_set():
            index, number = chance.randrange(len(SOUND)), chance.randrange(1000)
            reply = served.predict(SOUND[index], [number])
            assert reply.status == 200, reply.json
            version = reply.json["predictions"][0] - number - index * 1_000_000
            assert 1 <= version <= versions[SOUND[index]]
            counts["sound calls"] += 1
            time.sleep(0.005)

    def call_hostile_models(chance, caller):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            name, harm = f"bad{caller}-{number}", chance.choice(HARMS)
            bucket.put({f"{name}/w": harm})
            for _ in range(10 if harm == "call leak" else 2):
                reply = served.predict(name, [0])
                assert (reply.status == 200) == (harm == "call leak"), (harm, reply.json)
                assert reply.status == 200 or name in reply.json["error"]
            counts["hostile models"] += 1

    callers = [background(call_sound_models, random.Random(chance.random())) for _ in range(4)]
    callers += [background(call_hostile_models, random.Random(chance.random()), n) for n in (0, 1)]
    try:
        while counts["kills"] < pytestconfig.option.kills and not any(c.done() for c in callers):
            time.sleep(chance.uniform(0.1, 0.6))
            name = chance.choice(SOUND)
            versions[name] += 1
            text = str(SOUND.index(name) * 1_000_000 + versions[name])
            bucket.put({f"{name}/{versions[name]}/w": text})
            with suppress(psutil.NoSuchProcess):
                worker = chance.choice(until(lambda: served.workers))
                family |= {*served.workers, parent := worker.parent()}
                is_orphan = parent is None or parent.ppid() != served.process.pid
                victim = parent if chance.random() < 0.03 and not is_orphan else worker
                victim.send_signal(
                    signal.SIGSTOP
                    if victim is worker and chance.random() < 0.05
                    else signal.SIGKILL
                )
                counts["kills"] += 1
    finally:
        stop.set()
    for caller in callers:
        caller.result(90)

    def is_empty():
        [report] = sidecar.client.stats()["predictors"]
        return (report["models"], report["memory"]["used"], len(served.workers)) == (0, 0, 1)

    until(is_empty, seconds=60)
    assert {
        sidecar.ask("POST", f"/v1/models/{name}/evict").status for name in sidecar.cached()
    } == {200}
    assert sidecar.client.stats()["models"] == 0
    served.process.terminate()
    assert served.process.wait(20) == 0
    assert not [one for one in family if one and one.is_running() and not has_ended(one.pid)]
    assert "supervising the workers failed" not in served.log
    print(f"\n{dict(counts)}")

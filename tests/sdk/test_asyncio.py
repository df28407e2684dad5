"""`apredict` never blocks its loop, and can be cancelled at any stage."""

import asyncio
import threading

import pytest

from modelshelf import ModelInUse, ModelNotFound, ModelNotReady, Predictor
from support.helpers import until


class Stages:
    """A model that can be stopped while it loads and while it runs."""

    def __init__(self, stop_at=None):
        self.stop_at, self.reached, self.go_on = stop_at, threading.Event(), threading.Event()
        self.threads = set()

    def load(self, path):
        self._pass("load")
        return self.run

    def run(self, input):
        self._pass("run")
        return input

    def _pass(self, stage):
        self.threads.add(threading.current_thread())
        if stage == self.stop_at:
            self.reached.set()
            self.go_on.wait(60)


def evicts(predictor):
    try:
        return predictor.evict("m") == [1]
    except ModelInUse:
        return False


def test_nothing_runs_on_the_loop(sidecar, bucket):
    bucket.put({"m/3/w": "w"})
    stages = Stages()

    async def main(predictor):
        assert await asyncio.gather(*(predictor.apredict("m", i) for i in range(50))) == [
            *range(50)
        ]
        with pytest.raises(ModelNotFound):
            await predictor.apredict("absent", 1)
        return await predictor.ainfer("m", "x")

    with Predictor(sidecar=sidecar.url, loader=stages.load) as predictor:
        answer = asyncio.run(main(predictor))
        assert predictor.evict("m") == [3]

    assert (answer.output, answer.version) == ("x", 3)
    assert threading.current_thread() not in stages.threads


@pytest.mark.parametrize("stage", ["fetch", "load", "run"])
@pytest.mark.parametrize("batching", [{}, {"max_batch_size": 1}])
def test_cancelled_at_any_stage_it_leaks_nothing(sidecar, bucket, relay, stage, batching):
    bucket.put({"m/w": "w"})
    stages, gate = Stages(stop_at=stage), relay.gate_reads("m/" if stage == "fetch" else "none")

    async def main(predictor):
        leaving = [asyncio.create_task(predictor.apredict("m", i)) for i in range(3)]
        staying = asyncio.create_task(predictor.apredict("m", "stays"))
        await asyncio.to_thread((gate if stage == "fetch" else stages).reached.wait, 20)
        for task in leaving:
            task.cancel()
        await asyncio.wait(leaving)
        assert all(task.cancelled() for task in leaving)
        if stage == "run":
            assert not evicts(predictor)
        gate.open()
        stages.go_on.set()
        return await staying

    with Predictor(sidecar=sidecar.url, loader=stages.load, **batching) as predictor:
        assert asyncio.run(main(predictor)) == "stays"
        until(lambda: evicts(predictor))
        assert predictor.stats()["predictor"]["memory"]["used"] == 0


def test_cancelled_at_every_turn_of_the_loop(sidecar, bucket):
    bucket.put({"m/w": "w"})

    async def main(predictor):
        for pause in range(60):
            call = asyncio.create_task(predictor.apredict("m", 1))
            await asyncio.sleep(pause / 2000)
            call.cancel()
            await asyncio.wait([call])
            await asyncio.to_thread(predictor.load, "m")
            await asyncio.to_thread(until, lambda: evicts(predictor))

    with Predictor(sidecar=sidecar.url, loader=Stages().load) as predictor:
        asyncio.run(main(predictor))
        assert predictor.stats()["loaded"] == []


def test_a_timeout_ends_the_wait_and_not_the_load_or_a_running_call(sidecar, bucket):
    bucket.put({"m/w": "w"})
    stages = Stages(stop_at="load")

    async def main(predictor):
        with pytest.raises(ModelNotReady):
            await predictor.apredict("m", 1, timeout=0.05)
        stages.go_on.set()
        await asyncio.to_thread(until, lambda: predictor.stats()["loaded"])
        stages.__init__(stop_at="run")
        asyncio.get_running_loop().call_later(0.7, stages.go_on.set)
        return await predictor.apredict("m", 2, timeout=0.5)

    with Predictor(sidecar=sidecar.url, loader=stages.load) as predictor:
        assert asyncio.run(main(predictor)) == 2


def test_a_slow_model_takes_no_others_threads(sidecar, bucket):
    bucket.put({"slow/slow": "w", "fast/w": "w"})
    stages = Stages(stop_at="run")

    async def main(predictor):
        slow = asyncio.gather(*(predictor.apredict("slow", i) for i in range(300)))
        await asyncio.to_thread(stages.reached.wait, 20)
        fast = await predictor.apredict("fast", 1, timeout=20)
        stages.go_on.set()
        return fast, await slow

    def load(path):
        return stages.run if (path / "slow").exists() else str

    with Predictor(sidecar=sidecar.url, loader=load) as predictor:
        assert asyncio.run(main(predictor)) == ("1", [*range(300)])

"""One budget over all workers, measured in them."""

import asyncio

import psutil
import pytest

from modelshelf import ModelShelfError
from modelshelf._models.container import Capacity
from modelshelf._workers.pool import limits
from support import hostile
from support.helpers import MiB, until, write


def counted(served):
    return until(lambda: served.own_sidecar.stats()["predictors"])[0]["memory"]["used"]


def loaded(served):
    return served.get("/v2/models").json["models"]


def resident(served):
    return sum(worker.memory_info().rss for worker in served.workers)


def test_all_workers_share_one_budget(shelf):
    models = dict.fromkeys("abcde", "40 MiB")
    served = shelf(models, "--memory-budget", "100MiB", workers=2)

    pids = {served.predict(name, [{}]).json["predictions"][0]["pid"] for name in models}

    assert len(pids) >= 2
    assert loaded(served) == ["d", "e"]
    until(lambda: 78 * MiB < counted(served) < 100 * MiB)


def test_a_model_may_take_more_than_one_workers_share(shelf):
    served = shelf({"large": "80 MiB", "huge": "120 MiB"}, "--memory-budget", "100MiB", workers=2)

    assert served.predict("large", [0]).json == {"predictions": [80]}
    assert "--memory-budget" in served.predict("huge", [0]).json["error"]


def test_an_idle_model_is_unloaded_and_its_memory_goes_back(shelf, calling):
    served = shelf({"sound": "1", "idle": "200 MiB"}, "--idle-timeout", "1s")

    with calling(served):
        before = resident(served)
        assert served.predict("idle", [0]).status == 200
        assert resident(served) > before + 190 * MiB
        until(lambda: loaded(served) == ["sound"])
        until(lambda: resident(served) < before + 30 * MiB)

    assert served.predict("idle", [0]).json == {"predictions": [200]}


def test_what_a_model_leaks_in_its_calls_is_counted_and_freed(shelf, calling):
    served = shelf({"sound": "1", "leaky/7": "call leak"}, "--memory-budget", "400MiB")
    assert served.predict("sound", [0]).status == 200

    for _ in range(8):
        assert served.predict("leaky", [0]).status == 200
    until(lambda: counted(served) > 48 * MiB)

    with calling(served):
        while "'leaky' version 7 has kept" not in served.log:
            assert served.predict("leaky", [0]).status == 200
    until(lambda: counted(served) < 100 * MiB)
    assert "'sound' version 1 has kept" not in served.log


def test_a_worker_is_ended_before_its_container_runs_out(serve, attach, tmp_path, monkeypatch):
    sidecar = serve("--models", write(tmp_path / "m", {"bad/w": "call eat", "sound/w": "1"}))
    small = Capacity(psutil.Process().memory_info().rss + 700 * MiB, "")
    monkeypatch.setattr(limits, "container_capacity", lambda: small)
    predictor = attach(sidecar, hostile.load, workers=1, memory_budget="8GiB")

    with pytest.raises(ModelShelfError, match=r"'bad' version 1 took .* and memory ran short"):
        predictor.predict("bad", [0])

    assert predictor.predict("sound", [0]) == [1]


def test_weights_that_come_with_the_first_call_are_counted_and_stay(shelf):
    served = shelf({"lazy": "1"}, "--memory-budget", "256MiB")

    first = served.predict("lazy", [{"keep": 100}]).json["predictions"][0]["pid"]
    until(lambda: counted(served) > 95 * MiB)

    assert served.predict("lazy", [{"sleep": 0.5}]).json["predictions"][0]["pid"] == first
    assert "has kept" not in served.log


def test_a_neighbours_leak_and_a_large_answer_are_not_a_models_own(serve, attach, tmp_path):
    def loader(path):
        model = hostile.load(path)
        return lambda input: b"x" * input if isinstance(input, int) else model(input)

    sidecar = serve("--models", write(tmp_path / "m", {"leaky/w": "1", "sound/w": "2"}))
    predictor = attach(sidecar, loader, workers=1, memory_budget="256MiB")
    predictor.load("leaky")
    predictor.load("sound")

    async def overlap():
        slow = asyncio.create_task(predictor.apredict("sound", [{"sleep": 1}]))
        await predictor.apredict("leaky", [{"keep": 80, "sleep": 0.1}])
        await slow

    asyncio.run(overlap())
    for _ in range(5):
        assert len(predictor.predict("sound", 80 * MiB)) == 80 * MiB

    sizes = {model["name"]: model["bytes"] for model in predictor.stats()["loaded"]}
    assert sizes["sound"] < 16 * MiB

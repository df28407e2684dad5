"""Loaders that load other models, and loaders that hang or end the program."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelshelf import CacheFull, InvalidModel
from support.helpers import until, write


@pytest.fixture
def models(tmp_path):
    """A model's file names the model that its loader needs."""
    needs = {f"tuned{i}": "base" for i in range(200)} | {"base": "", "other": ""}
    needs |= {"top": "upper", "upper": "lower", "lower": "base"}
    needs |= {"hen": "egg", "egg": "hen", "itself": "itself"}
    files = {f"{name}/1/needs": text.ljust(8) for name, text in needs.items()}
    return write(tmp_path / "models", files)


@pytest.fixture
def local(serve, models):
    return serve("--models", models)


def directly(predictor, name):
    predictor.load(name)


def through_asyncio(predictor, name):
    asyncio.run(predictor.apredict(name, None))


def through_a_thread(predictor, name):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(predictor.load, name).result()


@pytest.fixture
def nesting(local, timed):
    def make(fetch=directly, before=lambda path: None, size=1, **options):
        def load(path):
            before(path)
            if needed := (path / "needs").read_text().strip():
                fetch(predictor, needed)
            return lambda _: path.parent.name

        predictor = timed(local, loader=load, size_of=lambda model: size, **options)
        return predictor

    return make


def predict_all(predictor, names):
    async def main():
        calls = (predictor.apredict(name, None, timeout=30) for name in names)
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("fetch", "count", "options"),
    [
        (directly, 64, {}),
        (directly, 200, {}),
        (directly, 200, {"memory_budget": 40}),  # The waiting loaders reserve all of that.
        (through_asyncio, 200, {}),
        # Nothing tells such a thread from any other, so its load waits until loaders are overdue.
        (through_a_thread, 140, {"timing": {"stalled": 0.01, "overdue": 0.02}}),
    ],
)
def test_any_number_of_loaders_may_wait_for_another_model(nesting, fetch, count, options):
    names, all_missed = [f"tuned{i}" for i in range(count)], threading.Event()

    def wait_for_all_misses(path):
        if not all_missed.is_set():
            until(lambda: predictor.stats()["predictor"]["misses"] >= count)
            all_missed.set()

    predictor = nesting(fetch, wait_for_all_misses, **options)

    assert predict_all(predictor, [*names, "other"]) == [*names, "other"]


def test_loaders_nest_several_deep_beside_many_others(nesting):
    names = ["top", *(f"tuned{i}" for i in range(70)), "lower"]

    assert predict_all(nesting(), names) == names


@pytest.mark.parametrize("names", [["itself"], ["hen"], ["hen", "egg"]])
def test_loaders_that_need_each_other_get_an_error(nesting, names):
    predictor = nesting()

    for error in predict_all(predictor, names):
        assert isinstance(error, InvalidModel)
        assert "waits for itself: end that circle" in str(error)
    assert predictor.stats()["predictor"]["memory"]["used"] == 0


def test_a_nested_load_that_cannot_fit_beside_its_loader_raises_cache_full(nesting):
    predictor = nesting(size=600, memory_budget=1000, timing={"room": 0.1})
    predictor.load("other")  # From this one, it knows what such models take.

    with pytest.raises(CacheFull, match="no room for 'base'"):
        predictor.load("lower", timeout=10)
    assert predictor.predict("other", None, timeout=10) == "other"


def test_a_stuck_loader_keeps_nobody_waiting_for_room_for_ever(nesting, background):
    is_stuck, go_on = threading.Event(), threading.Event()

    def stick(path):
        if path.parent.name == "tuned0":
            is_stuck.set()
            go_on.wait(60)

    timing = {"room": 0.1, "stalled": 0.01}
    predictor = nesting(lambda *_: None, stick, size=600, memory_budget=1000, timing=timing)
    predictor.load("other")
    stuck = background(predictor.predict, "tuned0", None)
    assert is_stuck.wait(20)

    with pytest.raises(CacheFull, match="raise memory_budget"):
        predictor.load("base", timeout=10)
    go_on.set()
    assert stuck.result() == "tuned0"


def test_four_stuck_loaders_hold_others_back_only_until_they_are_overdue(nesting, background):
    stuck, go_on, now = [], threading.Event(), [0]

    def stick(path):
        if "tuned" in path.parent.name:
            stuck.append(path)
            go_on.wait(60)

    predictor = nesting(before=stick, memory_budget="100GiB", timing={"clock": lambda: now[0]})
    loads = [background(predictor.load, f"tuned{i}") for i in range(4)]
    until(lambda: len(stuck) == 4)

    now[0] += 10

    assert predictor.predict("other", None, timeout=10) == "other"
    go_on.set()
    assert [load.result() for load in loads] == [None] * 4


@pytest.mark.parametrize("end", [SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError()])
def test_a_loader_that_ends_the_program_fails_an_update_like_any_other(
    nesting, local, models, caplog, end
):
    tries = []

    def end_in_version_2(path):
        if path.name == "2":
            tries.append(path)
            raise end

    predictor = nesting(before=end_in_version_2, timing={"clock": lambda: 0})
    predictor.load("base")
    write(models, {"base/2/needs": ""})
    local.client.refresh("base")

    error = until(lambda: local.status("base")["last_error"], seconds=10)
    cause = f"cannot load 'base' version 2: {type(end).__name__}"
    assert (error["code"], cause in error["message"]) == ("invalid_model", True)
    until(lambda: cause in caplog.text)
    with pytest.raises(InvalidModel, match=cause):
        predictor.load("base", version=2)
    assert (len(tries), predictor.infer("base", None).version) == (1, 1)


def test_an_unloader_that_calls_sys_exit_stops_nothing(nesting, caplog):
    predictor = nesting(size=1, memory_budget=1, unloader=lambda model: sys.exit(3))

    assert [predictor.predict(name, None) for name in ("base", "other")] == ["base", "other"]
    assert "the unloader failed on 'base'" in caplog.text

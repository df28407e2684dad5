"""Bursts of models whose size nothing tells in advance."""

import threading
from contextlib import suppress

import pytest

from modelshelf import CacheFull
from support.helpers import MiB, until, write


@pytest.fixture
def local(serve, tmp_path):
    names = [*(f"big{i}" for i in range(16)), "small", "hung"]
    return serve("--models", write(tmp_path / "models", {f"{n}/1/w": "w" * 40 for n in names}))


@pytest.mark.parametrize("small_comes_first", [False, True])
def test_each_burst_passes_the_budget_by_one_model_at_most(
    local, timed, background, small_comes_first
):
    alive, peaks = [], []

    def load(path):
        alive.append(size := MiB if path.parent.name == "small" else 200 * MiB)
        peaks.append(sum(alive))
        with suppress(threading.BrokenBarrierError):  # It gives loads every chance to overlap.
            three_at_once.wait(0.1)
        return size

    predictor = timed(
        local,
        {"stalled": 60, "overdue": 60},
        loader=load,
        size_of=int,
        unloader=alive.remove,
        memory_budget="256MiB",
    )
    if small_comes_first:
        three_at_once = threading.Barrier(1)
        predictor.load("small")
    for burst in range(8), range(8, 16):
        three_at_once = threading.Barrier(3)
        for done in [background(predictor.load, f"big{i}") for i in burst]:
            done.result()
        predictor.evict("small")
        predictor.load("small")

    assert max(peaks) <= (256 + 200) * MiB


@pytest.mark.heavy
def test_the_process_itself_stays_within_that_even_if_loaders_stall(local, program):
    peak = program().do(f"""
        import time
        from concurrent.futures import ThreadPoolExecutor
        import psutil

        def load(path):
            weights = b"w" * (1 if path.parent.name == "small" else 50 << 20)
            grown.append(rss() - before)
            time.sleep(0.05 if len(grown) > 1 else 1.3)  # The first seems stuck for a while.
            return weights

        rss = lambda: psutil.Process().memory_info().rss
        predictor = Predictor(sidecar={local.url!r}, loader=load, memory_budget="64MiB")
        predictor.stats()
        before, grown = rss(), []
        for burst in range(4), range(4, 8):
            list(ThreadPoolExecutor(8).map(predictor.load, (f"big{{i}}" for i in burst)))
            predictor.load("small")
        answer = max(grown)
    """)

    assert peak < (64 + 50) * MiB


def test_what_a_hung_load_has_taken_counts_in_the_budget(local, timed, background):
    is_hung, go_on, now = threading.Event(), threading.Event(), [0]

    def load(path):
        if path.parent.name == "hung":
            weights = b"w" * (80 * MiB)
            is_hung.set()
            go_on.wait(60)
            del weights
        return str

    def passing_time():
        now[0] += 5
        return small.done()

    predictor = timed(local, {"clock": lambda: now[0]}, loader=load, memory_budget="40MiB")
    hung = background(predictor.load, "hung")
    assert is_hung.wait(20)

    small = background(predictor.load, "small")
    until(passing_time)

    assert isinstance(small.exception(), CacheFull)
    go_on.set()
    hung.result()
    assert predictor.predict("small", 1) == "1"


@pytest.mark.parametrize(("budget", "seconds"), [("8GiB", 0), ("256MiB", 1)])
def test_a_hung_first_load_does_not_stop_others(local, timed, background, budget, seconds):
    is_hung, go_on, now = threading.Event(), threading.Event(), [0]

    def load(path):
        if path.parent.name == "hung":
            is_hung.set()
            go_on.wait(60)
        return str

    def passing_time():
        now[0] += seconds
        return small.done()

    predictor = timed(local, {"clock": lambda: now[0]}, loader=load, memory_budget=budget)
    hung = background(predictor.load, "hung")
    assert is_hung.wait(20)

    small = background(predictor.predict, "small", 1)
    until(passing_time)

    assert (small.result(), hung.done()) == ("1", False)
    go_on.set()

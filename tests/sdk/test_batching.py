import asyncio
import threading

import pytest

from modelshelf import InvalidModel, ModelNotReady, Predictor
from modelshelf._models.batching import MAX_QUEUED
from support.helpers import MiB, write


@pytest.fixture
def batching(serve, tmp_path):
    sidecar, made = serve("--models", write(tmp_path / "models", {"a/w": "a", "b/w": "b"})), []

    def make(model, size, delay):
        options = {"max_batch_size": size, "max_batch_delay": delay, "preload": ["a", "b"]}
        made.append(Predictor(sidecar=sidecar.url, loader=lambda path: model, **options))
        return made[-1]

    yield make
    for predictor in made:
        predictor.close()


@pytest.mark.parametrize("callers", ["threads", "asyncio"])
def test_a_thousand_calls_with_large_answers_and_bad_items(batching, background, callers):
    sizes = []

    def model(items):
        sizes.append(len(items))
        for item in items:
            if item % 20 == 7:
                raise ValueError(item)
        return [item.to_bytes(4) * (MiB // 4) for item in items]

    def brief(answer):
        return len(answer), int.from_bytes(answer[-4:])

    def call(item):
        try:
            return brief(predictor.predict("a", item))
        except ValueError as error:
            return error.args, error.__context__

    async def acall(item):
        try:
            return brief(await predictor.apredict("a", item))
        except ValueError as error:
            return error.args, error.__context__

    async def all_at_once():
        return await asyncio.gather(*map(acall, range(1000)))

    predictor = batching(model, size=16, delay=0.1)
    if callers == "threads":
        outcomes = [future.result() for future in [background(call, i) for i in range(1000)]]
    else:
        outcomes = asyncio.run(all_at_once())

    assert outcomes == [((i,), None) if i % 20 == 7 else (MiB, i) for i in range(1000)]
    assert max(sizes) == 16


def test_a_full_batch_goes_at_once_and_models_do_not_mix(batching, background):
    predictor = batching(lambda items: [sorted(items)] * len(items), size=2, delay=30)

    calls = [
        background(predictor.predict, item[0], item, timeout=20)
        for item in ("a1", "b1", "a2", "b2")
    ]

    assert [call.result() for call in calls] == [["a1", "a2"], ["b1", "b2"]] * 2


def test_a_lone_call_goes_after_the_delay(batching):
    assert batching(lambda items: [items], size=8, delay=0.01).predict("a", 1) == [1]


def test_a_timeout_below_the_delay_sends_the_batch_early(batching):
    assert batching(lambda items: items, size=8, delay=30).predict("a", 1, timeout=2) == 1


@pytest.mark.parametrize("answer", [[], [1, 2], "x", {"a": 1}, None])
def test_an_answer_of_the_wrong_length_is_an_error(batching, answer):
    with pytest.raises(InvalidModel, match="a list of the same length"):
        batching(lambda items: answer, size=1, delay=0).predict("a", 1)


def test_the_queue_is_bounded_and_a_timeout_leaves_it(batching):
    running, go_on, seen = threading.Event(), threading.Event(), []

    def model(items):
        running.set()
        go_on.wait(60)
        seen.extend(items)
        return items

    async def main():
        first = asyncio.create_task(predictor.apredict("a", "first"))
        await asyncio.to_thread(running.wait, 20)
        with pytest.raises(ModelNotReady):
            await predictor.apredict("a", "late", timeout=0.01)
        queued = [asyncio.create_task(predictor.apredict("a", i)) for i in range(MAX_QUEUED)]
        await asyncio.sleep(0)
        with pytest.raises(ModelNotReady, match="send fewer at once"):
            await predictor.apredict("a", "one too many")
        go_on.set()
        return await asyncio.gather(first, *queued)

    predictor = batching(model, size=64, delay=0)

    assert asyncio.run(main()) == seen == ["first", *range(MAX_QUEUED)]
    assert predictor.evict("a") == [1]

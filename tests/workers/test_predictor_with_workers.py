"""`Predictor(workers=N)`."""

import asyncio
import dataclasses
import os
import threading
import time

import numpy
import psutil
import pytest

from modelshelf import BadRequest, ModelShelfError, Predictor
from support import hostile
from support.helpers import until, write


@pytest.fixture
def local(serve, tmp_path):
    models = {"one/w": "1", "crash/w": "call segfault", "hang/w": "call spin"}
    return serve("--models", write(tmp_path / "models", models))


def test_it_has_no_workers_unless_it_is_asked(local, attach):
    assert attach(local, hostile.load).predict("one", [{}])[0]["pid"] == os.getpid()


def test_calls_are_answered_and_faults_contained(local, attach):
    predictor = attach(local, hostile.load, workers=2, call_timeout=1)

    with pytest.raises(ModelShelfError, match=r"'crash' version 1 crashed.*SIGSEGV"):
        predictor.predict("crash", [0])
    with pytest.raises(ModelShelfError, match=r"'hang' version 1 took over 1 s"):
        predictor.predict("hang", [0])

    assert predictor.predict("one", [1]) == [2]
    assert asyncio.run(predictor.apredict("one", [2])) == [3]
    with predictor.use("one") as model:
        assert model([3]) == [4]


def test_a_closure_is_a_loader_and_arrays_cross_unchanged(local, attach):
    factor = 3
    predictor = attach(local, lambda path: lambda array: array * factor, workers=1)
    array = numpy.arange(1 << 20, dtype="float32").reshape(-1, 4)

    answer = predictor.predict("one", array)

    assert (answer.dtype, answer.flags.writeable) == (array.dtype, True)
    numpy.testing.assert_array_equal(answer, array * 3)


def test_a_models_own_error_reaches_its_caller(local, attach):
    predictor = attach(local, lambda path: lambda input: {}[input], workers=1)

    with pytest.raises(KeyError, match="missing") as raised:
        predictor.predict("one", "missing")

    assert "'one' version 1, in a worker" in raised.value.__notes__[0]


def test_what_cannot_cross_is_refused_by_name(local, attach):
    lock = threading.Lock()
    with pytest.raises(BadRequest, match="must pickle"):
        attach(local, lambda path: lock, workers=1)
    predictor = attach(local, lambda path: lambda input: threading.Lock(), workers=1)

    with pytest.raises(BadRequest, match="one that pickles"):
        predictor.predict("one", lock)
    with pytest.raises(ModelShelfError, match="cannot leave its worker"):
        predictor.predict("one", 0)


def test_batches_are_made_in_the_worker(local, attach, background):
    def loader(path):
        return lambda items: [(item, len(items)) for item in items]

    predictor = attach(local, loader, workers=1, max_batch_size=4, max_batch_delay=20)

    calls = [background(predictor.predict, "one", number) for number in range(4)]

    assert [call.result(15) for call in calls] == [(number, 4) for number in range(4)]


def test_the_unloader_and_size_of_run_beside_the_model(local, attach, tmp_path):
    def unloader(model):
        (tmp_path / "unloaded").write_text(str(model([1])))

    predictor = attach(local, hostile.load, workers=1, unloader=unloader, size_of=lambda m: 7 << 20)
    predictor.predict("one", [0])
    until(lambda: [p["memory"]["used"] for p in local.client.stats()["predictors"]] == [7 << 20])

    predictor.evict("one")

    assert (tmp_path / "unloaded").read_text() == "[2]"


def test_closing_it_leaves_no_process_and_no_lease(local):
    with Predictor(sidecar=local.url, loader=hostile.load, workers=1) as predictor:
        worker = psutil.Process(predictor.predict("one", [{}])[0]["pid"])
        processes = worker, worker.parent()

    assert not any(process.is_running() for process in processes)
    assert local.ask("POST", "/v1/models/one/evict").status == 200


def test_a_forked_child_gets_workers_of_its_own(local, program):
    user = program()
    user.do(f"""
        from support import hostile
        predictor = Predictor(sidecar={local.url!r}, loader=hostile.load, workers=1)
        def worker(): return predictor.predict("one", [{{}}])[0]["pid"]
    """)

    before, child_had_another, after = user.do("""
        before = worker()
        if not (child := os.fork()):
            os._exit(0 if worker() != before else 1)
        answer = before, os.waitpid(child, 0)[1] == 0, worker()
    """)

    assert (child_had_another, after) == (True, before)


def test_an_idle_model_is_unloaded_without_workers_too(local, attach):
    unloaded = []
    predictor = attach(local, hostile.load, idle_timeout=0.2, unloader=unloaded.append)

    predictor.predict("one", [0])

    until(lambda: unloaded)


def test_the_wait_for_earlier_batches_is_not_part_of_a_calls_time(local, attach, background):
    def loader(path):
        return lambda items: time.sleep(0.2) or items

    predictor = attach(local, loader, workers=1, max_batch_size=2, call_timeout=1)

    calls = [background(predictor.predict, "one", number) for number in range(16)]

    assert [call.result() for call in calls] == list(range(16))


def test_an_error_that_cannot_cross_is_described(local, attach):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        why: str

    def model(input):
        raise Frozen(input)

    with pytest.raises(ModelShelfError, match=r"'one' version 1 failed with .*Frozen: cold"):
        attach(local, lambda path: model, workers=1).predict("one", "cold")


def test_what_a_model_prints_is_not_lost(local, program):
    user = program(env={"PYTHONUNBUFFERED": None})

    printed = user.do(f"""
        predictor = Predictor(sidecar={local.url!r}, loader=lambda path: print, workers=1)
        predictor.predict("one", 42)
    """)

    assert printed == 42


def test_a_scripts_own_class_is_an_input_and_an_output(local, program):
    same = program().do(f"""
        class Box:
            pass
        predictor = Predictor(sidecar={local.url!r}, loader=lambda path: lambda x: x, workers=1)
        answer = type(predictor.predict("one", Box())) is Box
    """)

    assert same

"""A model that crashes, hangs or eats memory fails only its own requests, and is named."""

import os
import re
import shutil
import signal

import numpy
import psutil
import pytest
from onnx import TensorProto, helper, save

from support.helpers import until
from support.hostile import CRASHES, HANGS, RAISES
from support.models import place

CODES = {"load": 422, "call": 500}
CAUSES = {"segfault": "SIGSEGV", "abort": "SIGABRT", "kill": "SIGKILL", "exit": "exit code 3"}
CAUSES |= {"quit": "exit code 0", "sys.exit": "SystemExit", "interrupt": "KeyboardInterrupt"}
CAUSES |= {"cancelled": "CancelledError"}


def is_at_rest(worker):
    try:
        return worker.cpu_percent(0.1) < 15
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("when", ["load", "call"])
def test_a_crash_fails_that_model_alone_and_names_it(shelf, calling, when):
    harms = [*CRASHES, *RAISES]
    served = shelf({"sound": "1", **{f"{harm}/7": f"{when} {harm}" for harm in harms}})

    with calling(served):
        replies = {harm: served.predict(harm, [0]) for harm in harms}

    for harm, reply in replies.items():
        assert reply.status == CODES[when]
        assert f"'{harm}' version 7" in reply.json["error"]
        assert CAUSES[harm] in reply.json["error"]
        until(lambda harm=harm: f"'{harm}' version 7" in served.log)
    until(lambda: "SIGSEGV" in served.status("segfault"))
    assert served.get("/v2/health/ready").status == 200


@pytest.mark.parametrize("when", ["load", "call"])
@pytest.mark.parametrize("harm", HANGS)
def test_a_timeout_stops_the_work(shelf, calling, when, harm):
    served = shelf({"sound": "1", "bad/7": f"{when} {harm}"}, f"--{when}-timeout", "1500ms")

    with calling(served):
        reply = served.predict("bad", [0])

    assert reply.status == CODES[when]
    assert "'bad' version 7" in reply.json["error"]
    assert f"--{when}-timeout" in reply.json["error"]
    until(lambda: f"{when}_timeout" in served.status("bad"))
    until(lambda: all(map(is_at_rest, served.workers)))


@pytest.mark.parametrize("when", ["load", "call"])
def test_a_model_that_eats_memory_is_stopped(shelf, calling, when):
    served = shelf({"sound": "1", "bad/7": f"{when} eat"}, "--memory-budget", "100MiB")

    with calling(served):
        reply = served.predict("bad", [0])

    assert reply.status in (500, 507)
    assert "'bad' version 7" in reply.json["error"]
    assert "took over 1" in reply.json["error"]


def test_a_culprit_backs_off_and_a_sound_version_takes_over(shelf):
    served = shelf({"m/1": "call segfault"})
    assert served.predict("m", [0]).status == 500

    refused = served.predict("m", [0])
    assert (refused.status, "SIGSEGV" in refused.json["error"]) == (503, True)
    assert served.log.count("ERROR") == 1

    served.publish("m/2", "2")
    until(lambda: served.predict("m", [0]).json == {"predictions": [2]})
    until(lambda: "SIGSEGV" not in re.sub("last request error.*", "", served.status("m")))


def test_a_model_that_one_input_crashes_serves_others_again(shelf):
    served = shelf({"m": "call segfault"})
    assert served.predict("m", [0]).status == 500

    until(lambda: served.predict("m", ["gently"]).json == {"predictions": ["gently"]})


def test_a_version_that_crashes_in_its_load_replaces_none(shelf, calling):
    served = shelf({"sound/1": "1"})

    with calling(served):
        served.publish("sound/2", "load segfault")
        until(lambda: "stays at the version that is loaded" in served.log)

    assert "cannot load 'sound' version 2: it crashed" in served.log


def test_a_neighbours_call_under_way_is_answered_after_a_crash(shelf, background):
    served = shelf({"slow": "1", "bad": "call segfault"})
    first = served.predict("slow", [{}]).json["predictions"][0]["pid"]
    slow = background(served.predict, "slow", [{"sleep": 1.5}])

    assert served.predict("bad", [0]).status == 500

    assert slow.result().json["predictions"][0]["pid"] != first
    assert "'slow' version 1 crashed" not in served.log


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_no_call_fails_when_a_worker_is_killed_or_stopped(shelf, calling, number):
    served = shelf({"sound": "1"})

    with calling(served):
        pid = served.predict("sound", [{}]).json["predictions"][0]["pid"]
        os.kill(pid, number)
        until(lambda: not psutil.pid_exists(pid))


def test_no_call_fails_when_the_process_that_forks_workers_is_killed(shelf, calling):
    served = shelf({"sound": "1"})

    with calling(served):
        [worker] = served.workers
        worker.parent().kill()
        until(lambda: served.predict("sound", [{}]).json["predictions"][0]["pid"] != worker.pid)


def test_a_hung_load_gives_way_to_the_next_version(shelf, background):
    served = shelf({"m/2": "load sleep"})
    waiting = background(served.predict, "m", [0])
    until(lambda: "loading" in served.status("m"))

    shutil.rmtree(served.folder / "m/2")
    served.publish("m/3", "3")

    assert waiting.result(30).json == {"predictions": [3]}


@pytest.mark.parametrize("harm", ["sleep", "spin"])
def test_hung_loads_hold_no_cold_model_back(shelf, background, harm):
    hung = {f"hung{n}": f"load {harm}" for n in range(5 if harm == "sleep" else 2)}
    served = shelf({"cold": "1", **hung})
    loads = [background(served.predict, name, [0]) for name in hung]
    until(lambda: all("loading" in served.status(name) for name in hung))

    assert background(served.predict, "cold", [0]).result(30).json == {"predictions": [1]}
    assert not any(load.done() for load in loads)


def test_hundreds_of_hung_calls_hold_no_warm_model_back(shelf):
    served = shelf({"warm": "1", **{f"hung{n}": "call sleep" for n in range(8)}})
    for n in range(8):
        assert served.predict(f"hung{n}", ["gently"]).status == 200
    hung = [
        served.send(f"/v1/models/hung{n % 8}:predict", b'{"instances": [0]}') for n in range(256)
    ]
    until(lambda: sum(worker.num_threads() for worker in served.workers) > 100)

    assert served.predict("warm", [0]).json == {"predictions": [1]}

    for link in hung:
        link.close()
    served.process.terminate()
    assert served.process.wait(30) == 0


def test_an_onnx_loop_without_end_is_stopped(gateway, tmp_path):
    def spec(name, kind=TensorProto.INT64):
        return helper.make_tensor_value_info(name, kind, [])

    steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Neg", ["x"], ["y"])]
    inputs = [spec("i"), spec("go", TensorProto.BOOL), spec("x")]
    body = helper.make_graph(steps, "body", inputs, [spec("on", TensorProto.BOOL), spec("y")])
    loop = helper.make_node("Loop", ["count", "", "count"], ["out"], body=body)
    graph = helper.make_graph([loop], "loop", [spec("count")], [spec("out")])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    save(model, place(tmp_path / "models/loop/model.onnx"))
    served = gateway("--models", tmp_path / "models", "--call-timeout", "1s")

    def count_to(number):
        return served.infer("loop", ("count", "INT64", [], [number]))

    assert "--call-timeout" in count_to(numpy.iinfo("int64").max).json["error"]
    assert until(lambda: count_to(3).json.get("outputs"))[0]["data"] == [-3]


def test_a_call_that_a_neighbour_slows_past_its_timeout_is_answered(shelf, background):
    served = shelf({"quick": "1", "hog": "2"}, "--call-timeout", "1s")
    assert served.predict("quick", [0]).status == served.predict("hog", [0]).status == 200
    hogs = [background(served.predict, "hog", [{"hog": 0.15}]) for _ in range(16)]

    assert served.predict("quick", [{"sleep": 0.001, "naps": 50}]).status == 200
    assert {hog.result().status for hog in hogs} == {200}


def test_a_model_whose_thread_crashes_between_calls_is_found(shelf):
    served = shelf({"sound": "1", "bad": "call later"})

    for sign in "between calls", "'bad' version 1 crashed":
        assert served.predict("sound", [0]).status == served.predict("bad", [0]).status == 200
        until(lambda sign=sign: sign in served.log)

    assert "'sound' version 1 crashed" not in served.log

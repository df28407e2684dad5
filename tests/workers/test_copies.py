"""How calls are spread over workers, and over the threads of one."""

import threading

from support.helpers import until


def facts(served, name, **orders):
    return served.predict(name, [orders]).json["predictions"][0]


def keep_busy(served, background, stop, callers=6):
    """Gives a list that gets each answer's version and worker, in the order of each caller."""
    answers = [[] for _ in range(callers)]

    def call(own):
        while not stop.is_set():
            found = facts(served, "hot", compute=0.005)
            own.append((int(found["model"]), found["pid"]))

    return answers, [background(call, own) for own in answers]


def test_a_hot_model_gets_copies_which_swap_together(shelf, background):
    served, stop = shelf({"hot/1": "1"}, workers=2), threading.Event()
    answers, calls = keep_busy(served, background, stop)

    def workers_of(version):
        return {pid for own in answers for number, pid in own if number == version}

    until(lambda: len(workers_of(1)) == 2)
    served.publish("hot/2", "2")
    until(lambda: len(workers_of(2)) == 2)
    stop.set()

    assert [call.result() for call in calls] == [None] * len(calls)
    for own in answers:
        versions = [number for number, _ in own]
        assert versions == sorted(versions)


def test_a_copy_counts_in_the_budget_and_gives_way_to_another_model(shelf, background):
    models = {"hot": "40 MiB", "other": "40 MiB"}
    served, stop = shelf(models, "--memory-budget", "100MiB", workers=2), threading.Event()
    _, calls = keep_busy(served, background, stop)

    until(
        lambda: (
            sum(p["memory"]["used"] for p in served.own_sidecar.stats()["predictors"]) > 75 << 20
        )
    )
    assert served.predict("other", [0]).json == {"predictions": [40]}
    stop.set()

    assert [call.result() for call in calls] == [None] * len(calls)


def test_calls_that_wait_run_side_by_side(shelf, background):
    served = shelf({"m": "1"})
    assert served.predict("m", [0]).status == 200

    for _ in range(20):
        background(facts, served, "m", sleep=60)

    until(lambda: served.workers[0].num_threads() > 20)


def test_a_call_that_computes_for_long_holds_no_neighbour_back(shelf, background):
    served = shelf({"long": "1", "quick": "2"})
    assert served.predict("long", [0]).status == served.predict("quick", [0]).status == 200
    long = background(facts, served, "long", compute=60)
    until(lambda: served.workers[0].cpu_times().user > 0.2)

    assert served.predict("quick", [0]).json == {"predictions": [2]}
    assert not long.done()


def test_calls_that_compute_and_then_wait_run_side_by_side_beside_a_busy_model(shelf, background):
    served = shelf({"m": "1", "busy": "2"})
    assert served.predict("m", [0]).status == served.predict("busy", [0]).status == 200
    background(facts, served, "busy", compute=60)

    for _ in range(12):
        background(facts, served, "m", compute=0.1, sleep=60)

    until(lambda: served.workers[0].num_threads() > 13)


def test_a_copy_that_cannot_be_made_leaves_the_model_serving(shelf, background):
    served, stop = shelf({"hot": "1"}, workers=2), threading.Event()
    first = facts(served, "hot")["pid"]
    served.publish("hot", "load interrupt")
    until(lambda: "stays at the version that is loaded" in served.log)

    answers, calls = keep_busy(served, background, stop)
    until(lambda: sum(map(len, answers)) > 250 or any(call.done() for call in calls))
    stop.set()

    assert [call.result() for call in calls] == [None] * len(calls)
    assert {answer for own in answers for answer in own} == {(1, first)}

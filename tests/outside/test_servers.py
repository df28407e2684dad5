"""One contract, over every model server."""

import threading

import pytest

from modelshelf import InvalidModel, ModelInUse, Predictor, ServerUnavailable
from support.helpers import MiB, content, fingerprint, until, write
from support.sidecar import OFTEN

pytestmark = [pytest.mark.outside, pytest.mark.timeout(400)]

KINDS = ["triton", "torchserve", "tf_serving"]


@pytest.fixture(params=[pytest.param(k, marks=pytest.mark.xdist_group(k)) for k in KINDS])
def server(request):
    return request.getfixturevalue(request.param)


def test_twenty_models_through_room_for_five(server, bucket, polling, drive, background):
    for number in range(20):
        bucket.put(server.model(f"m{number}", 1, number))
    predictor, done, most = drive(polling, server, max_models=5), threading.Event(), 0

    def call_all():
        return [server.ask(predictor, f"m{number}") for number in range(1, 20)]

    def call_one():
        answers = []
        while not done.wait(0.02):
            answers.append(server.ask(predictor, "m0"))
        return answers

    server.ask(predictor, "m0")
    steady, callers = background(call_one), [background(call_all) for _ in range(3)]
    until(lambda: "m5" in polling.cached(), seconds=120)
    bucket.put(server.model("m0", 2, 100))
    while not all(caller.done() for caller in callers):
        most = max(most, len(server.loaded()))
        done.wait(0.1)
    until(lambda: server.ask(predictor, "m0") == 100, seconds=60)
    done.wait(0.1)
    done.set()

    assert [caller.result() for caller in callers] == [list(range(1, 20))] * 3
    assert (answers := steady.result()) == sorted(answers)
    assert (set(answers), most) == ({0, 100}, 5)
    predictor.close()
    until(lambda: server.loaded() == [] and polling.client.stats()["leases"] == 0)


@pytest.mark.stops_the_server
def test_a_server_that_is_down_and_comes_back(server, bucket, sidecar, drive):
    for number, name in enumerate(("kept", "evicted", "new")):
        bucket.put(server.model(name, 1, number))
    predictor = drive(sidecar, server)
    predictor.load("kept")
    predictor.load("evicted")
    server.stop()
    try:
        for name in ("kept", "new"):
            with pytest.raises(
                ServerUnavailable, match=r"start it, or check the address|that it runs"
            ):
                server.ask(predictor, name)
        with pytest.raises(ModelInUse, match="a timed lease holds it"):  # Nobody has confirmed it.
            predictor.evict("evicted")
    finally:
        server.start()

    until(lambda: sidecar.client.stats()["leases"] == 1)
    assert [server.ask(predictor, name) for name in ("kept", "new")] == [0, 2]


@pytest.mark.stops_the_server
def test_a_load_that_fails_or_hangs_blocks_no_other(server, bucket, sidecar, drive, background):
    bucket.put(server.model("hung", 1, 0, start="time.sleep(600)") | server.model("good", 1, 1))
    bucket.put(
        server.model("broken", 1, 2) | server.model("broken", 2, 3, start="raise ValueError")
    )
    predictor = drive(sidecar, server, load_timeout=15)
    try:
        predictor.load("good")
        hanging = background(predictor.load, "hung")
        while sidecar.client.stats()["leases"] < 2:
            assert server.ask(predictor, "good") == 1

        assert {server.ask(predictor, "good") for _ in range(50)} == {1}
        assert predictor.evict("good") == [1]
        assert not hanging.done()
        with pytest.raises(InvalidModel, match=r"cannot load 'broken' version 2: .* says"):
            predictor.load("broken", 2)
        assert server.ask(predictor, "broken") == 2
        with pytest.raises(InvalidModel, match="has not loaded it within 15 s"):
            hanging.result()
    finally:
        predictor.close()
        server.stop()
        server.start()


def test_the_lease_outlasts_the_driver(server, bucket, sidecar, drive, program):
    bucket.put(server.model("m", 1, 7))
    driver = program()
    driver.do(f"""
        from modelshelf import servers
        runtime = servers.{type(server).__name__}({server.address!r}, **{server.options!r})
        predictor = Predictor(sidecar={sidecar.url!r}, runtime=runtime, trust_code=True)
        predictor.load("m")
    """)
    with pytest.raises(ModelInUse, match="one process drives a server"):
        drive(sidecar, server)
    driver.kill()
    sidecar.crash_and_restart()

    with pytest.raises(ModelInUse):
        sidecar.client.evict("m")
    predictor = drive(sidecar, server)
    until(lambda: not sidecar.client.stats()["leases"], seconds=60)
    assert (server.loaded(), sidecar.client.evict("m")) == ([], [1])
    assert server.ask(predictor, "m") == 7


def test_a_local_and_a_remote_model_on_a_disk_that_holds_one(
    server, bucket, serve, drive, tmp_path
):
    """What the servers' code writes into its folder reaches neither."""
    scribble = "for name in 'notes', 'new': open(f'{os.path.dirname(__file__)}/{name}', 'w')"
    for number, name in enumerate("ab"):
        files = {f"{name}/1/notes": b"n", f"{name}/1/weights": content(name, 2 * MiB)}
        bucket.put(server.model(name, 1, number, start=scribble) | files)
    local = write(tmp_path / "local", server.model("c", 1, 2, start=scribble) | {"c/1/notes": b"n"})
    sidecar = serve(
        "--models", bucket.uri, "--model", f"c={local}/c", "--disk-budget", "3MiB", *OFTEN
    )
    predictor, before = drive(sidecar, server), fingerprint(local)

    assert [server.ask(predictor, name) for name in "cabc"] == [2, 0, 1, 2]
    assert (sidecar.cached(), fingerprint(local)) == ({"b"}, before)
    assert (sidecar.path("b") / "notes").read_bytes() == b"n"
    assert {"new", "__pycache__"}.isdisjoint(file.name for file in sidecar.cache.rglob("*"))
    assert sidecar.client.stats()["bytes_fetched"] < 5 * MiB


def test_an_embedded_sidecar_will_do(server, bucket, tmp_path):
    bucket.put(server.model("m", 1, 7))
    options = {"runtime": server.runtime(), "trust_code": True, "cache_dir": tmp_path / "cache"}
    with Predictor(models=bucket.uri, **options) as predictor:
        assert server.ask(predictor, "m") == 7

    assert (server.loaded(), list((tmp_path / "cache/holds").iterdir())) == ([], [])

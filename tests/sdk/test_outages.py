"""Misses while the store is silent, and while the sidecar restarts or is frozen."""

import asyncio
import signal
import threading
from contextlib import contextmanager

import pytest

from modelshelf import AsyncClient, Client, ModelNotReady, ModelShelfError, SidecarUnavailable
from modelshelf._sidecar import calls
from modelshelf._sidecar.transport import AsyncTransport, Heartbeat, Transport
from support.helpers import until, write


@pytest.fixture
def local(serve, tmp_path):
    return serve("--models", write(tmp_path / "models", {"a/w": "a", "b/w": "b"}))


@pytest.fixture(params=["predict", "apredict", "client", "async client"])
def miss(request, timed):
    """Makes a function that asks a sidecar for a model, and gives the content of its file."""

    def connect(sidecar):
        predictor = timed(sidecar)

        async def async_load(name, timeout):
            return await AsyncClient(sidecar.url).load(name, timeout=timeout)

        def content(lease):
            return (lease.path / "w").read_bytes()

        return {
            "predict": lambda name, t: predictor.predict(name, None, timeout=t),
            "apredict": lambda name, t: asyncio.run(predictor.apredict(name, None, timeout=t)),
            "client": lambda name, t: content(Client(sidecar.url).load(name, timeout=t)),
            "async client": lambda name, t: content(asyncio.run(async_load(name, t))),
        }[request.param]

    return connect


@contextmanager
def frozen(sidecar):
    sidecar.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        sidecar.process.send_signal(signal.SIGCONT)


def test_a_model_on_disk_serves_however_many_misses_wait_for_the_store(
    sidecar, bucket, relay, timed
):
    bucket.put({"on-disk/1/w": "here", "on-disk/2/w": "there"})
    sidecar.path("on-disk", version=1)
    sidecar.path("on-disk")
    predictor, silence = timed(sidecar), relay.gate(lambda request: True)
    threads_before = {thread.ident for thread in threading.enumerate()}

    for i in range(500):
        with pytest.raises(ModelNotReady):
            predictor.load(f"cold{i}", timeout=0)

    assert predictor.predict("on-disk", None, timeout=10) == b"there"
    assert predictor.predict("on-disk", None, version=1, timeout=10) == b"here"
    new = [thread.name for thread in threading.enumerate() if thread.ident not in threads_before]
    assert sum(name.startswith("modelshelf") for name in new) <= 128
    stats, metrics = sidecar.client.stats(), sidecar.metrics()
    assert (stats["hits"], stats["misses"]) == (2, 2)
    assert not any(count for name, count in metrics.items() if "not_ready" in name)
    predictor.close()
    silence.open()


def test_misses_that_had_to_queue_are_each_fetched_and_counted_once(serve, tmp_path, timed):
    names = [f"m{i}" for i in range(150)]
    local = serve("--models", write(tmp_path / "models", {f"{n}/w": n for n in names}))
    predictor = timed(local)

    async def main():
        return await asyncio.gather(*(predictor.apredict(name, None) for name in names))

    assert asyncio.run(main()) == [name.encode() for name in names]
    assert (local.client.stats()["hits"], local.client.stats()["misses"]) == (0, 150)


def test_a_miss_with_a_timeout_waits_for_a_sidecar_to_come_back(local, miss, background):
    ask = miss(local)
    local.stop()
    patient = background(ask, "a", 20)

    for timeout in None, 0.2:
        with pytest.raises(SidecarUnavailable, match=str(local.port)):
            ask("a", timeout)
    assert not patient.done()

    local.start()
    assert patient.result() == b"a"


@pytest.mark.parametrize("end", ["restart", "crash_and_restart"])
def test_a_miss_with_a_timeout_outlasts_a_restart_during_its_request(
    sidecar, bucket, relay, miss, background, end
):
    bucket.put({"m/w": "w"})
    gate = relay.gate_reads("m/")
    patient = background(miss(sidecar), "m", 30)
    gate.wait()

    getattr(sidecar, end)()
    gate.open()

    assert patient.result() == b"w"


def test_a_frozen_sidecar_is_named_and_logged(local, timed, caplog):
    predictor = timed(local, heartbeat=(0.05, 0.3))
    predictor.load("a")

    with frozen(local):
        with pytest.raises(ModelShelfError, match=f"the sidecar at {local.url}"):
            predictor.load("b", timeout=0.01)
        with pytest.raises(SidecarUnavailable, match="whether its process is stopped"):
            predictor.load("b")
        with pytest.raises(SidecarUnavailable, match="whether its process is stopped"):
            predictor.load("b", timeout=0.8)
        assert predictor.predict("a", None) == b"a"

    assert f"the sidecar at {local.url} takes connections, but has answered" in caplog.text
    assert predictor.predict("b", None, timeout=20) == b"b"


@pytest.mark.parametrize("kind", [Transport, AsyncTransport])
def test_a_client_tells_a_frozen_sidecar_from_a_slow_fetch(
    sidecar, bucket, relay, background, kind
):
    def load(heartbeat):
        answer = kind(sidecar.url, None, heartbeat).run(calls.load("m", None, None))
        return asyncio.run(answer) if kind is AsyncTransport else answer

    bucket.put({"m/w": "w"})
    gate, beats = relay.gate_reads("m/"), []

    class Counted(Heartbeat):
        @property
        def interval(self):
            beats.append(None)
            return 0.01

    slow = background(load, Counted())
    gate.wait()
    until(lambda: len(beats) > 20)
    with frozen(sidecar), pytest.raises(SidecarUnavailable, match="has answered nothing"):
        load(Heartbeat(0.01, 0.2))
    gate.open()

    assert slow.result().version == 1

import asyncio
import inspect
import os
import subprocess
import sys

import psutil
import pytest

from modelshelf import (
    AsyncClient,
    BadRequest,
    Client,
    ModelInUse,
    ModelNotFound,
    ModelNotReady,
    ModelShelfError,
    SidecarUnavailable,
)
from modelshelf._sidecar import calls
from modelshelf._sidecar.transport import Transport
from support.helpers import free_port, read


class Blocking:
    """An AsyncClient behind Client's interface, so that one test serves both."""

    def __init__(self, runner, address):
        self._runner, self.client = runner, AsyncClient(address)

    def __getattr__(self, method):
        return lambda *a, **k: self._runner.run(self._call(method, *a, **k))

    async def _call(self, method, *arguments, **options):
        return await asyncio.create_task(getattr(self.client, method)(*arguments, **options))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    clients = []

    def make(address):
        clients.append(Client(address) if request.param == "sync" else Blocking(runner, address))
        return clients[-1]

    with asyncio.Runner() as runner:
        yield make
        for client in clients:
            client.close()


def test_every_call(connect, sidecar, bucket, relay):
    bucket.put({"m/1/w": "1", "m/2/w": "2", "slow/w": "w"})
    client = connect(sidecar.url)

    with client.load("m/") as lease:
        assert (lease.name, lease.version, lease.local, lease.hit) == ("m", 2, False, False)
        assert read(lease.path) == {"w": b"2"}
        with pytest.raises(ModelInUse):
            client.evict("m")
    assert client.load("m", version="v1").version == 1
    assert client.refresh("m") == {"changed": False, "version": 2, "revision": lease.revision}
    client.pin("m")
    assert [(model["name"], model["pinned"]) for model in client.models()] == [("m", True)]
    assert len(client.models(all=True)) == 2
    client.unpin("m")
    assert client.evict("m") == [1, 2]
    assert client.stats()["evictions"] == 2

    relay.gate_reads("slow/")
    with pytest.raises(ModelNotReady):
        client.load("slow", timeout=0.05)
    with pytest.raises(ModelNotFound):
        client.load("absent")
    for bad in ({"name": ".."}, {"name": None}, {"version": 1.5}, {"timeout": -1}):
        with pytest.raises(BadRequest):
            client.load(**{"name": "m"} | bad)

    sidecar.crash_and_restart()
    assert client.load("m").version == 2


def test_no_sidecar_and_the_wrong_server(connect, s3):
    with pytest.raises(SidecarUnavailable, match="modelshelf serve"):
        connect(f"127.0.0.1:{free_port()}").stats()
    with pytest.raises(SidecarUnavailable, match="not a modelshelf sidecar's"):
        connect(s3.url).stats()


def test_the_two_clients_have_the_same_methods():
    def methods(kind):
        public = {name: method for name, method in vars(kind).items() if not name.startswith("_")}
        return {name: inspect.signature(method).parameters for name, method in public.items()}

    assert methods(Client) == methods(AsyncClient)


def test_an_async_lease_ends_with_its_block_and_a_cancelled_load_takes_none(
    serve, bucket, relay, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    bucket.put({"m/w": "w"})
    sidecar = serve("--models", bucket.uri, "--listen", "unix:s")
    gate = relay.gate_reads("m/")

    async def main():
        async with AsyncClient(sidecar.url) as client:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.load("m"), 0.2)
            gate.open()
            async with client.load("m") as lease:
                assert read(lease.path) == {"w": b"w"}
                with pytest.raises(ModelInUse):
                    await client.evict("m")
            return await client.evict("m")

    assert asyncio.run(main()) == [1]


def test_an_async_client_serves_one_event_loop_after_another(sidecar):
    client = AsyncClient(sidecar.url)

    assert [asyncio.run(client.stats())["hits"] for _ in range(2)] == [0, 0]


def test_leases_on_one_snapshot_share_a_descriptor_and_the_last_ends_it(sidecar, bucket):
    bucket.put({"m/w": "w"})

    def descriptors():
        return sum(str(sidecar.cache) in file.path for file in psutil.Process().open_files())

    leases = [sidecar.client.load("m") for _ in range(20)]
    for lease in leases:
        assert descriptors() == 1
        lease.close()
        lease.close()
    assert descriptors() == 0


def test_a_snapshot_evicted_before_it_is_locked_is_asked_for_again(sidecar, bucket):
    bucket.put({"m/w": "w"})
    evictions = [[1], [1]]

    class EvictsAfterAnswering(Transport):
        def _send(self, request):
            response = super()._send(request)
            if evictions:
                assert sidecar.client.evict("m") == evictions.pop()
            return response

    with EvictsAfterAnswering(sidecar.url, None).run(calls.load("m", "latest", None)) as lease:
        assert read(lease.path) == {"w": b"w"}
    assert sidecar.client.stats()["fetches"] == 3


def test_a_cache_folder_that_the_caller_cannot_see_is_explained(sidecar, bucket):
    bucket.put({"m/w": "w"})
    os.unlink(sidecar.load("m").json["lock"])

    with pytest.raises(ModelShelfError, match="mount that volume at the same path"):
        sidecar.client.load("m")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("modelshelf", {"boto3", "botocore", "aiohttp", "torch", "transformers", "numpy"}),
        ("modelshelf_sidecar.app", {"botocore", "torch", "transformers", "numpy", "modelshelf"}),
    ],
)
def test_imports_are_light(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert unwanted.isdisjoint(imported)

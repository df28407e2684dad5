"""The chart's nginx in front of real gateways. With -s it prints the figures of docs/scaling.md."""

import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from urllib.parse import quote

import pytest

from support.dns import Dns
from support.gateway import LOADER
from support.helpers import KiB, until
from support.kubernetes import find, render
from support.pod import Pod
from support.sidecar import ask

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("images"), pytest.mark.timeout(900)]

NAMES = [f"team/m{number}" for number in range(90)]


class Fleet:
    """Each replica has room for a third of the models, and some to spare."""

    def __init__(self, start_gateway, bucket, image, folder):
        self._start, self._bucket, self._image, self._folder = start_gateway, bucket, image, folder
        self.dns, self.replicas = Dns(), []

    def join(self):
        number, flags = len(self.replicas), ("--name-depth", "2", "--refresh-interval", "0")
        flags += "--models", self._bucket.uri, "--disk-budget", "10MiB", *LOADER
        host = f"127.0.1.{number + 1}"
        flags += "--grpc-listen", f"{host}:8081"
        self.replicas.append(self._start(*flags, host=host, port=8080))
        name = f"shelf-{number}.shelf-replicas.default.svc.cluster.local"
        self.dns.addresses[name] = self.replicas[-1].host

    @contextmanager
    def proxy(self, without="", **fleet):
        fleet |= {"enabled": True, "maxReplicas": 4, "resolver": "127.0.0.1"}
        objects = render(models="s3://b", replicas=3, fleet=fleet, settings={"name_depth": 2})
        data = find(objects, "ConfigMap", "shelf-proxy")["data"]
        data["nginx.conf"] = data["nginx.conf"].replace(without, "")
        self.dns.told.clear()
        shutil.rmtree(self._folder, ignore_errors=True)
        with Pod(find(objects, "Deployment"), objects, {"nginx": self._image}, self._folder):
            until(lambda: self.dns.told >= self.dns.addresses.keys())
            until(lambda: ask(8000, "GET", "/v2").status == 200)
            yield

    def misses(self):
        return sum(replica.own_sidecar.stats()["misses"] for replica in self.replicas)


@pytest.fixture
def fleet(builder, inner_bucket, gateway, pytestconfig, tmp_path):
    inner_bucket.put({f"{name}/w": f"cache {name}".ljust(250 * KiB) for name in NAMES})
    image = builder.base.with_programs(Path(pytestconfig.option.nginx).parent.parent)
    fleet = Fleet(gateway, inner_bucket, image, tmp_path / "pod")
    for _ in range(3):
        fleet.join()
    yield fleet
    fleet.dns.stop()


def replica_of(name):
    reply = ask(8000, "POST", f"/v1/models/{name}:predict", {"instances": [0]})
    assert reply.status == 200, reply.json
    return reply.json["predictions"]


def test_hashing_misses_far_less_than_round_robin(fleet):
    requests = random.Random(1).choices(NAMES, [rank**-0.8 for rank in range(1, 91)], k=1000)

    def misses(**options):
        for replica in fleet.replicas:
            for name in replica.get("/v2/models").json["models"]:
                assert replica.post(f"/v2/repository/models/{name}/unload").status == 200
            list(map(replica.own_sidecar.evict, NAMES))
        before = fleet.misses()
        with fleet.proxy(**options):
            list(map(replica_of, requests))
        return fleet.misses() - before

    by_name, in_turn = misses(), misses(without="hash $model consistent;")

    print(f"FIGURE misses in {len(requests)} requests: {by_name} by name, {in_turn} in turn")
    assert len(set(requests)) <= by_name < in_turn / 3


def test_replicas_join_and_leave_with_no_failed_request(fleet, background):
    stop, answered = threading.Event(), Counter()

    def call(seed):
        choices = random.Random(seed)
        while not stop.is_set():
            answered[replica_of(choices.choice(NAMES))] += 1

    with fleet.proxy():
        before = {name: replica_of(name) for name in NAMES}
        for name in NAMES[:10]:  # whichever protocol and spelling
            assert (
                ask(8000, "POST", f"/predictions/{quote(name, '')}/1", "").json.decode()
                == before[name]
            )
            tensor = {"name": "x", "shape": [1], "datatype": "FP32", "data": [0]}
            reply = ask(8000, "POST", f"/v2/models/{name}/versions/1/infer", {"inputs": [tensor]})
            assert reply.json["outputs"][0]["data"] == [before[name]]

        fleet.join()
        newcomer = str(fleet.replicas[3].cache)
        until(lambda: newcomer in map(replica_of, NAMES))
        moved = [now for name in NAMES if (now := replica_of(name)) != before[name]]

        callers = [background(call, seed) for seed in range(8)]
        for leave in fleet.replicas[0].process.terminate, fleet.replicas[1].process.kill, stop.set:
            goal = answered.total() + 200
            until(lambda: answered.total() > goal or any(c.done() for c in callers))  # noqa: B023
            leave()
        assert [caller.result() for caller in callers] == [None] * 8

    print(f"FIGURE {len(moved)} of {len(NAMES)} moved; {answered.total()} requests as two left")
    assert set(moved) == {newcomer}
    assert len(NAMES) / 8 < len(moved) < len(NAMES) / 2.5


def replicas_over_grpc(name, metadata):
    from support.grpc_client import GrpcClient

    tensor = {"name": "x", "shape": [1], "datatype": "FP32", "data": [0]}
    with GrpcClient("127.0.0.1:8001") as client:
        return {
            client.infer(name, [tensor], metadata=metadata)["output-0"].item() for _ in range(20)
        }


def test_grpc_goes_by_the_name_in_its_metadata(fleet):
    # In a new process, since threads that grpcio has started here are outside this test's network.
    with fleet.proxy(), ProcessPoolExecutor(1, get_context("spawn")) as client:
        metadata = [[("mm-vmodel-id", name)] for name in NAMES[:20]]
        by_name = list(client.map(replicas_over_grpc, [""] * 20, metadata))
        assert ({len(each) for each in by_name}, len(set().union(*by_name))) == ({1}, 3)
        assert len(client.submit(replicas_over_grpc, NAMES[0], []).result()) > 1


def test_a_busy_model_spills_to_a_second_replica(fleet, inner_bucket, tmp_path, background):
    inner_bucket.put({"team/busy/w": "wait"})

    def call(number):
        (tmp_path / f"call{number}").mkdir()
        done = background(ask, 8000, "POST", "/predictions/team%2Fbusy", f"{tmp_path}/call{number}")
        until((tmp_path / f"call{number}/begun").exists)
        return done, sum("team/busy" in r.get("/v2/models").json["models"] for r in fleet.replicas)

    with fleet.proxy(spillAt=2):
        calls = list(map(call, range(7)))
        for folder in tmp_path.glob("call*"):
            (folder / "go").touch()

        assert [replicas for _, replicas in calls] == [1, 1, 2, 2, 3, 3, 3]
        assert [done.result().json for done, _ in calls] == [b"done"] * 7

"""The gateway with the real clients of Triton and KServe, and in front of a real Triton."""

import json
import subprocess
from pathlib import Path

import pytest

from support.gateway import LOADER
from support.helpers import until
from support.sidecar import OFTEN, environment

pytestmark = pytest.mark.outside

PROGRAMS = Path(__file__).parent / "programs"

KSERVE_CALLS = """
import asyncio, sys
from kserve import InferenceRESTClient, RESTConfig

async def main(url):
    for protocol in "v1", "v2":
        client = InferenceRESTClient(RESTConfig(protocol=protocol, retries=0))
        print(await client.is_server_live(url), await client.is_model_ready(url, "m1"))
    print(await client.is_server_ready(url))

asyncio.run(main(sys.argv[1]))
"""


def test_tritonclient(gateway, bucket, pytestconfig):
    bucket.put({"t/echo/w": "echo", "t/add/1/w": "1", "t/add/2/w": "2"})
    served = gateway("--models", bucket.uri, "--name-depth", "2", *LOADER)
    python = Path(pytestconfig.option.triton, "bin/python")

    command = [python, PROGRAMS / "triton_client.py", f"127.0.0.1:{served.port}"]
    said = subprocess.check_output(command, text=True)

    assert said.startswith("[404] ")
    assert "t/none" in said


def test_kserves_client_on_twenty_models_through_a_swap(gateway, bucket, pytestconfig):
    bucket.put({f"m{number}/1/w": f"{number:<1000000}" for number in range(20)})
    served = gateway("--models", bucket.uri, "--memory-budget", "8MB", *LOADER, *OFTEN)
    python = Path(pytestconfig.option.kserve, "bin/python")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    command, env = [python, PROGRAMS / "kserve_client.py"], environment({"PORT": served.port})
    with subprocess.Popen(command, env=env, **pipes) as client:
        until(lambda: served.own_sidecar.stats()["models"] == 20, seconds=60)
        bucket.put({"m0/2/w": "100"})
        until(lambda: served.predict("m0", [0]).json == {"predictions": [100]})
        answers = json.loads(client.communicate()[0])

    assert answers == {f"m{number}": [number] for number in range(20)} | {"m0": [0, 100]}
    assert len(served.get("/v1/models").json["models"]) <= 9
    command = [python, "-c", KSERVE_CALLS, f"http://127.0.0.1:{served.port}"]
    assert subprocess.check_output(command, text=True).split() == ["True"] * 5


@pytest.mark.parametrize("client", ["triton", "kserve"])
def test_their_grpc_clients(gateway, bucket, pytestconfig, client):
    bucket.put({"t/echo/w": "echo", "t/add/1/w": "1", "t/add/2/w": "2", "t/add/LABELS/old": "1"})
    flags = "--name-depth", "2", "--grpc-listen", "127.0.0.1:0"
    served = gateway("--models", bucket.uri, *flags, *LOADER)
    python = Path(getattr(pytestconfig.option, client), "bin/python")

    command = [python, PROGRAMS / f"{client}_grpc_client.py", served.grpc_address]
    said = subprocess.check_output(command, text=True)

    assert ("NOT_FOUND" in said, "t/none" in said) == (True, True)


def test_triton_behind_it(gateway, bucket, triton):
    bucket.put(triton.model("m", 1, 5))
    runtime = f"Triton={triton.address}, folder={triton.folder},max-models=2,call_timeout=1m"
    served = gateway("--models", bucket.uri, "--runtime", runtime)

    [output] = served.infer("m", ("x", "FP32", [2], [0, 1])).json["outputs"]
    wrong = served.predict("m", [[0]])
    served.process.terminate()

    assert (output["name"], output["data"]) == ("y", [5, 6])
    assert (wrong.status, "FP32 of the shape [-1]" in wrong.json["error"]) == (400, True)
    assert served.process.wait(60) == 0
    assert not triton.loaded()

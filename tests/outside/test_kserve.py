"""The repository for KServe's ModelServer, with the real server and client."""

import json
import subprocess
from pathlib import Path

import pytest

from support.helpers import accepts, free_port, until
from support.sidecar import environment

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.outside
def test_a_bucket_on_demand(bucket, polling, pytestconfig):
    bucket.put(
        {f"m{number}/1/w": str(number) for number in range(20)} | {"own/w": "own", "bad/w": "x"}
    )
    bucket.put({"fails/w": "fails"})
    port, python = free_port(), Path(pytestconfig.option.kserve, "bin/python")
    env = environment({"PORT": port, "MODELSHELF_SIDECAR": polling.url})
    env["PYTHONPATH"] = f"{ROOT}/sidecar:{ROOT}/predictor"

    def start(program, **pipes):
        return subprocess.Popen([python, PROGRAMS / program], env=env, **pipes)

    def ask(target, body=None, method="POST"):
        return polling.ask(method, target, body, {"Content-Type": "application/json"}, port)

    server = start("kserve_server.py", stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    try:
        until(lambda: accepts(port), seconds=60)
        with start("kserve_client.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
            until(lambda: len(polling.cached()) == 20, seconds=60)
            bucket.put({"m0/2/w": "100"})
            until(
                lambda: (
                    ask("/v1/models/m0:predict", {"instances": [0]}).json == {"predictions": [100]}
                )
            )
            answers = json.loads(client.communicate()[0])

        assert answers == {f"m{number}": [number] for number in range(20)} | {"m0": [0, 100]}
        assert len(ask("/v1/models", method="GET").json["models"]) == 5
        assert ask("/v1/models/own:predict", {"words": ["a", "b"]}).json == {"joined": "a b"}
        statuses = {
            name: ask(f"/v1/models/{name}:predict", {"inputs": [0]}).status
            for name in ("none", ".x", "bad")
        }
        assert statuses == {"none": 404, ".x": 404, "bad": 500}
        for wrong in ({}, {"instances": [[1], [1, 2]]}):
            assert ask("/v1/models/m1:predict", wrong).status == 400
        for shape, data in ([3], [1]), ([1], ["a"]):
            tensor = {"name": "x", "datatype": "FP32", "shape": shape, "data": data}
            assert ask("/v2/models/m1/infer", {"inputs": [tensor]}).status == 400
        assert ask("/v1/models/m1:predict", {"inputs": [0], "signature_name": "s"}).status == 200
        failed = ask("/v1/models/fails:predict", {"inputs": [0]})
        assert (failed.status, "/" in failed.json["error"]) == (500, False)
        assert [
            ask(f"/v2/repository/models/m3/{verb}").status for verb in ("load", "unload", "unload")
        ] == [200, 200, 404]
        server.terminate()
        server.wait(30)
        assert len(polling.cached()) == 23
    finally:
        server.kill()

"""Ray Serve's multiplexed replicas, on a real local Ray."""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest

from modelshelf import Client
from modelshelf_sidecar.contract.owner import read_owner
from support.sidecar import environment

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.outside
@pytest.mark.usefixtures("own_network")  # Ray listens on every address.
def test_replicas_share_one_cache_and_keep_their_models(inner_bucket, pytestconfig, tmp_path):
    inner_bucket.put({f"m{number}/1/w": str(number) for number in range(12)})
    env = {"PYTHONPATH": f"{ROOT}/sidecar:{ROOT}/predictor", "RAY_USAGE_STATS_ENABLED": 0}
    command = [
        Path(pytestconfig.option.ray, "bin/python"),
        PROGRAMS / "ray_app.py",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    with (
        tempfile.TemporaryDirectory() as scratch,  # short, as it has Ray's sockets
        subprocess.Popen(
            [*command, inner_bucket.uri, tmp_path, scratch], env=environment(env), **pipes
        ) as app,
    ):
        told = (json.loads(line[7:]) for line in app.stdout if line.startswith("ANSWER "))
        answers = next(told)
        sidecar = Client(read_owner(tmp_path)["address"])
        stats = sidecar.stats()
        inner_bucket.put({"m0/2/w": "new"})
        sidecar.refresh("m0")
        print(file=app.stdin, flush=True)
        assert next(told) == "new"
        app.communicate()

    for name, calls in answers.items():
        assert calls == [[name[1:], calls[0][1]]] * 5  # the right model, and always one replica
    assert (stats["fetches"], len(stats["predictors"])) == (12, 2)
    assert sum(predictor["models"] for predictor in stats["predictors"]) == 12
    assert app.returncode == 0

"""The rollback of docs/operations.md, on three pods' processes with a script for kubectl."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

from support.helpers import until, write
from support.sidecar import OFTEN, environment

PAGE = Path(__file__).parents[2] / "docs/operations.md"

# A pod's name is its sidecar's port.
KUBECTL = """#!/bin/sh
[ "$1" = get ] && exec printf 'pod/%s\\n' $PODS
export MODELSHELF_SIDECAR=127.0.0.1:${2#pod/}
shift 5
exec "$@"
"""


def test_a_rollback_reaches_every_pod_with_no_failed_request(
    serve, bucket, attach, background, tmp_path
):
    bucket.put({"sentiment/6/w": "good", "sentiment/7/w": "bad"})
    told = [serve("--models", bucket.uri, "--refresh-interval", "0") for _ in range(3)]
    missed = serve("--models", bucket.uri, *OFTEN)
    predictors, stop = [attach(pod) for pod in (*told, *told, missed)], threading.Event()
    assert {predictor.predict("sentiment", None) for predictor in predictors} == {b"bad"}
    missed.stop()

    def call(predictor):
        answers = [b"bad"]
        while not stop.wait(0.005):
            answers.append(predictor.predict("sentiment", None))
        return answers == sorted(answers)  # It never goes back.

    callers = [background(call, predictor) for predictor in predictors]
    [command] = re.findall(r"```sh\n(modelshelf rollback .*?)```", PAGE.read_text(), re.S)
    (write(tmp_path, {"kubectl": KUBECTL}) / "kubectl").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["PODS"] = " ".join(str(pod.port) for pod in told)

    command = command.replace("s3://bucket/models", bucket.uri)
    said = subprocess.check_output(command, shell=True, env=environment(env), text=True)

    assert said.count("sentiment is now at version 6") == 3
    assert {predictor.predict("sentiment", None) for predictor in predictors[:-1]} == {b"good"}
    missed.start()
    until(lambda: predictors[-1].predict("sentiment", None) == b"good")
    stop.set()
    assert all(caller.result() for caller in callers)

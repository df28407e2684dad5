"""The gateway beside Ray Serve's multiplexing and KServe's model server."""

import http.client
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from gateway_peers import ROOM
from harness import Results, alternate, requests_a_second
from support.gateway import Gateway
from support.helpers import free_port, until, write
from support.models import network, place
from support.network import own_network
from support.s3 import isolate_environment

HERE = Path(__file__).parent
MODELS, CALLERS, CALLS, ROUNDS = 200, 4, 1000, 5
BODY = json.dumps({"instances": [[0.5] * 4]})


def target(name):
    headers = {"Content-Type": "application/json", "serve_multiplexed_model_id": name}
    return f"/v1/models/{name}:predict", headers


def times_of(port, names):
    times = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        for name in names:
            (path, headers), began = target(name), time.perf_counter()
            link.request("POST", path, BODY.encode(), headers)
            if b"predictions" not in (answer := link.getresponse().read()):
                raise ConnectionError(answer)
            times.append(time.perf_counter() - began)
    return times


@contextmanager
def peer(name, models):
    def answers():
        with suppress(ConnectionError):
            return times_of(port, ["nothing"])

    python, port = os.environ[f"{name.upper()}_PYTHON"], free_port()
    command = [python, HERE / "gateway_peers.py", name, str(port), models]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(answers, seconds=120)
            yield port
        finally:
            process.terminate()


@contextmanager
def gateway(models, *flags):
    flags = "--models", models, *flags
    served = Gateway(flags, models.with_name("cache"), {"PYTHONPATH": HERE}).start()
    try:
        yield served
    finally:
        served.process.terminate()
        served.process.wait()


def rate(port):
    path, headers = target("nothing")
    return requests_a_second(f"http://127.0.0.1:{port}{path}", BODY, headers)


def latencies(port, names):
    with ThreadPoolExecutor(CALLERS) as threads:
        shares = threads.map(partial(times_of, port), [names[n::CALLERS] for n in range(CALLERS)])
    return statistics.quantiles([took for share in shares for took in share], n=100)


def measure(results, models, ray):
    with (
        gateway(models, "--loader", "gateway_peers:load") as ours,
        peer("kserve", models) as kserve,
    ):
        ports = {"ours": ours.port, "Ray Serve": ray, "KServe": kserve}
        rates = alternate({name: partial(rate, port) for name, port in ports.items()}, ROUNDS)
    for name, target_ratio in ("Ray Serve", 5), ("KServe", 1):
        beside = {name: rates[name]}
        results.compare("gateway, warm", rates["ours"], beside, "a second", at_least=target_ratio)

    weights = [1 / rank for rank in range(1, MODELS + 1)]
    names = random.Random(1).choices([f"m{n}" for n in range(MODELS)], weights, k=CALLS)
    budget = int((models / "m0/model.pt").stat().st_size * (ROOM + 0.9))
    with gateway(models, "--memory-budget", budget, "--trust-code") as ours:
        ports = {"ours": ours.port, "Ray Serve": ray}
        found = alternate({n: partial(latencies, p, names) for n, p in ports.items()}, ROUNDS)
        print(f"\nThe gateway holds {len(ours.get('/v2/models').json['models'])} models.")
    for what, index in ("median", 49), ("99th percentile", 98):
        times = {name: [cuts[index] for cuts in rounds] for name, rounds in found.items()}
        results.compare(f"{MODELS} torch models, {what}", times.pop("ours"), times, "ms", at_most=1)


if __name__ == "__main__":
    import torch

    isolate_environment()
    outcome = Results("gateway")
    with ExitStack() as stack:
        stack.enter_context(own_network())  # The peers listen on every address.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "models")
        write(folder, {"nothing/empty": ""})
        for number in range(MODELS):
            traced = torch.jit.trace(network(number, width=1024), torch.ones(1, 4))
            traced.save(place(folder / f"m{number}/model.pt"))
        measure(outcome, folder, stack.enter_context(peer("ray", folder)))
    outcome.exit()

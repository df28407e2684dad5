"""The gateway beside MLServer, on many small table models that are called with one row each."""

import json
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing import Manager, Pool
from pathlib import Path

import joblib
import numpy
import psutil
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gateway import gateway
from grpc_load import calls_a_second
from harness import RESULTS, Results, alternate, requests_a_second, spread
from support.grpc_client import request_for
from support.helpers import free_port, write
from support.mlserver import mlserver
from support.s3 import isolate_environment
from support.sidecar import ask

EACH, COLUMNS, ROUNDS = 150, 20, 5
KINDS = {
    "linear": lambda: make_pipeline(StandardScaler(), LogisticRegression()),
    "forest": lambda: RandomForestClassifier(50),
}
TARGETS = {"linear": 3, "forest": 2}
ROW = [0.5] * COLUMNS
REQUEST = {"inputs": [{"name": "x", "datatype": "FP64", "shape": [1, COLUMNS], "data": ROW}]}
HEADERS = {"Content-Type": "application/json"}


def train(folder):
    """Returns each model's own answer."""
    chance, answers = numpy.random.default_rng(1), {}
    for kind, make in KINDS.items():
        for name in (f"{kind}{number}" for number in range(EACH)):
            rows = chance.normal(size=(200, COLUMNS))
            model = make().fit(rows, (rows @ chance.normal(size=COLUMNS) > 0).astype(int))
            settings = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"}
            home = write(folder / name, {"model-settings.json": json.dumps(settings)})
            joblib.dump(model, home / "model.joblib")
            answers[name] = model.predict([ROW]).tolist()
    return answers


def rate(port, kind):
    paths = [f"/v2/models/{kind}{number}/infer" for number in range(EACH)]
    return requests_a_second(f"http://127.0.0.1:{port}", json.dumps(REQUEST), HEADERS, paths)


def _loop(models, kind, start):
    loaded = [joblib.load(models / f"{kind}{number}/model.joblib") for number in range(EACH)]
    row, calls = numpy.array([ROW]), 0
    start.wait()
    end = time.perf_counter() + 2
    while time.perf_counter() < end:
        loaded[calls % EACH].predict(row)
        calls += 1
    return calls / 2


def rate_without_a_server(models, kind, cores):
    """What the library alone manages, in a plain loop on every core."""
    with Manager() as manager, Pool(cores) as pool:
        return sum(pool.starmap(_loop, [(models, kind, manager.Barrier(cores))] * cores, 1))


def mebibytes(pid):
    """The proportional set size of a process with all that it has started."""
    family = [top := psutil.Process(pid), *top.children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family) / (1 << 20)


def measure(results, folder, stack):
    answers = train(models := folder / "models")
    ours = stack.enter_context(gateway(models, "--trust-code", "--grpc-listen", "127.0.0.1:0"))
    servers, cores = {"ours": (ours.port, ours.process)}, len(psutil.Process().cpu_affinity())
    grpc_ports = {"ours": int(ours.grpc_address.rpartition(":")[2])}
    for workers in 0, cores:
        grpc_ports[name := f"MLServer, {workers} workers"] = free_port()
        settings = {"debug": False, "grpc_port": grpc_ports[name]}
        started = mlserver(RESULTS.with_name("mlserver"), models, folder, workers, **settings)
        servers[name] = stack.enter_context(started)
    for port, _ in servers.values():
        for name, answer in answers.items():
            reply = ask(port, "POST", f"/v2/models/{name}/infer", REQUEST, HEADERS)
            assert reply.json["outputs"][0]["data"] == answer

    for kind, target in TARGETS.items():
        ways = {name: partial(rate, port, kind) for name, (port, _) in servers.items()}
        ways["alone"] = partial(rate_without_a_server, models, kind, cores)
        rates = alternate(ways, ROUNDS)
        alone = rates.pop("alone")
        results.compare(f"{kind} models", rates.pop("ours"), rates, "a second", at_least=target)
        print(f"  plain loops on all cores     {spread(alone, 'a second')}")
        messages = [request_for(f"{kind}{number}", REQUEST["inputs"]) for number in range(EACH)]
        ways = {name: partial(calls_a_second, port, messages) for name, port in grpc_ports.items()}
        rates = alternate(ways, ROUNDS)
        results.compare(
            f"{kind} models over gRPC", rates.pop("ours"), rates, "a second", at_least=2
        )
    memory = {name: [mebibytes(process.pid)] for name, (_, process) in servers.items()}
    del memory["MLServer, 0 workers"]
    results.compare("memory with those", memory.pop("ours"), memory, "MiB", at_most=0.75)


if __name__ == "__main__":
    isolate_environment()
    outcome = Results("tables")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        measure(outcome, Path(scratch), running)
    outcome.exit()

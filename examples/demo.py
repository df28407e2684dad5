"""Models of mixed kinds in a bucket, behind a gateway with room for some. See scripts/demo."""

import argparse
import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import joblib
import numpy
import torch
from sklearn.ensemble import RandomForestRegressor
from xgboost import XGBRegressor

import modelshelf

CUSTOMERS = """acme bolt coda dune echo fern gale hive iris jade kite lark
               mesa nova opal pine quay reef sage tide""".split()  # noqa: SIM905
FIRST_REQUESTS = "acme bolt acme coda dune echo bolt acme".split()  # noqa: SIM905
MODELS, DISK, MEMORY = "s3://demo/models", "30MiB", "24MiB"
BODY = json.dumps({"instances": [[1, 2, 3, 4]]})


def save_forest(folder, rows):
    forest = RandomForestRegressor(40).fit(rows, rows.sum(axis=1))
    joblib.dump(forest, folder / "model.joblib")


def save_booster(folder, rows):
    booster = XGBRegressor(n_estimators=200, n_jobs=1).fit(rows, rows.sum(axis=1))
    booster.save_model(folder / "model.ubj")


def save_network(folder, rows):
    layers = torch.nn.Linear(4, 512), torch.nn.Linear(512, 1024), torch.nn.Linear(1024, 1)
    with warnings.catch_warnings(action="ignore"):
        network = torch.jit.trace(torch.nn.Sequential(*layers), torch.tensor(rows).float())
        network.save(folder / "model.pt")


KINDS = {"scikit-learn": save_forest, "XGBoost": save_booster, "torch": save_network}


def kind_of(customer):
    return list(KINDS)[CUSTOMERS.index(customer) % len(KINDS)]


def publish(customer):
    with tempfile.TemporaryDirectory() as folder:
        KINDS[kind_of(customer)](Path(folder), numpy.random.uniform(0, 5, (600, 4)))
        modelshelf.publish(folder, f"{MODELS}/{customer}")


def predict(url, customer):
    target = f"{url}/v1/models/{customer}:predict"
    with urllib.request.urlopen(target, BODY.encode()) as answer:
        return numpy.ravel(json.load(answer)["predictions"])[0]


def show_first_requests(url):
    print(f"{'model':6} {'library':13} {'answer':>6} {'time':>9}")
    for customer in FIRST_REQUESTS:
        began = time.perf_counter()
        answer = predict(url, customer)
        took = (time.perf_counter() - began) * 1000
        print(f"{customer:6} {kind_of(customer):13} {answer:6.2f} {took:6.0f} ms")


def send_traffic(url, s3, seconds):
    """Some customers are far busier than others. One has a broken upload, and one a new version."""
    for key, content in ("2/model.ubj", b"half a file"), ("LATEST", b"2"):
        s3.put_object(Bucket="demo", Key=f"models/bolt/{key}", Body=content)
    publish("acme")
    weights = [rank**-1.8 for rank in range(1, len(CUSTOMERS) + 1)]
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        predict(url, random.choices(CUSTOMERS, weights)[0])
        time.sleep(0.02)


@contextmanager
def server(*arguments):
    """Runs a Python module, whose last argument gets a port added."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", *arguments[:-1], f"{arguments[-1]}{port}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, **quiet)
    try:
        while not listens(port):
            if process.poll() is not None:
                sys.exit(f"a server ended at once; to see why, run: {' '.join(command)}")
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def use_only(endpoint):
    """Keeps the demo away from the user's own account and settings."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "MODELSHELF_"))]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_CONFIG_FILE=os.devnull, no_proxy="127.0.0.1")
    os.environ.update(AWS_ACCESS_KEY_ID="demo", AWS_SECRET_ACCESS_KEY="demo")


def main(seconds):
    with server("moto.server", "-H", "127.0.0.1", "-p") as endpoint:
        use_only(endpoint)
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="demo")
        for customer in CUSTOMERS:
            publish(customer)
        print(f"{len(CUSTOMERS)} models of {', '.join(KINDS)} are in {MODELS}.")
        print(f"A gateway serves them, with budgets of {DISK} on disk and {MEMORY} in memory.\n")
        flags = (
            f"--models={MODELS}",
            f"--disk-budget={DISK}",
            f"--memory-budget={MEMORY}",
            "--refresh-interval=3s",
            "--trust-code",
        )
        with (
            tempfile.TemporaryDirectory() as cache,
            server(
                "modelshelf", "gateway", *flags, f"--cache-dir={cache}", "--listen=127.0.0.1:"
            ) as url,
        ):
            show_first_requests(url)
            until = "until Ctrl-C" if seconds == math.inf else f"for {seconds:g} s (see --seconds)"
            print(f"\nTry one yourself:\n  curl {url}/v1/models/gale:predict -d '{BODY}'")
            print(f"\nMore requests follow {until}. Watch them at {url}/ui", flush=True)
            send_traffic(url, s3, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds",
        type=float,
        default=math.inf if sys.stdout.isatty() else 30,
        help="how long the traffic lasts (default: until Ctrl-C, or 30 without a terminal)",
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main(parser.parse_args().seconds)

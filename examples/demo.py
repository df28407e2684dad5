"""Torch models in a bucket, served from room for some, with a live page. See scripts/demo."""

import argparse
import hashlib
import io
import math
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import boto3
import torch

from modelshelf import Predictor, runtimes

CUSTOMERS = """acme bolt coda dune echo fern gale hive iris jade kite lark
               mesa nova opal pine quay reef sage tide""".split()  # noqa: SIM905
FIRST_REQUESTS = "acme bolt acme coda dune echo bolt acme".split()  # noqa: SIM905
DISK, MEMORY = "84MiB", "20MiB"


def network(width):
    layers = torch.nn.Linear(16, width), torch.nn.Linear(width, 1024), torch.nn.Linear(1024, 1)
    return torch.nn.Sequential(*layers, torch.nn.Sigmoid())


def load(path):
    width = int((path / "width").read_text())
    return runtimes.load(path, module=lambda: network(width))


def upload(s3, customer, version, is_damaged=False):
    """Models have 3 to 7 MiB."""
    width = 256 * (3 + CUSTOMERS.index(customer) * 3 % 5)
    torch.save(network(width).state_dict(), weights := io.BytesIO())
    sums = f"{hashlib.sha256(weights.getvalue()).hexdigest()}  model.pt"
    content = weights.getvalue() + b"!" * is_damaged
    for name, body in ("SHA256SUMS", sums), ("width", str(width)), ("model.pt", content):
        s3.put_object(Bucket="demo", Key=f"models/{customer}/{version}/{name}", Body=body)


def show_first_requests(predictor):
    print(f"{'model':6} {'score':6} {'from':7} in memory")
    before = predictor.stats()
    for customer in FIRST_REQUESTS:
        score = predictor.predict(customer, [1.0] * 16).item()
        after = predictor.stats()
        tier = "bucket" if after["misses"] > before["misses"] else "disk"
        if after["predictor"]["hits"] > before["predictor"]["hits"]:
            tier = "memory"
        loaded = " ".join(sorted(model["name"] for model in after["loaded"]))
        print(f"{customer:6} {score:<6.3f} {tier:7} {loaded}")
        before = after


def send_traffic(predictor, s3, seconds):
    """Some customers are far busier than others. One has a broken upload, and one a new version."""
    upload(s3, "bolt", 2, is_damaged=True)
    upload(s3, "acme", 2)
    weights = [rank**-1.8 for rank in range(1, len(CUSTOMERS) + 1)]
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        predictor.predict(random.choices(CUSTOMERS, weights)[0], [1.0] * 16)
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
        torch.manual_seed(0)
        for customer in CUSTOMERS:
            upload(s3, customer, 1)
        print(f"{len(CUSTOMERS)} torch models are in s3://demo/models.")
        print(f"The budget is {DISK} on disk, and {MEMORY} in memory.\n")
        flags = "--models=s3://demo/models", f"--disk-budget={DISK}", "--refresh-interval=3s"
        with (
            tempfile.TemporaryDirectory() as cache,
            server(
                "modelshelf", "serve", *flags, f"--cache-dir={cache}", "--listen=127.0.0.1:"
            ) as url,
            Predictor(sidecar=url, memory_budget=MEMORY, loader=load) as predictor,
        ):
            show_first_requests(predictor)
            subprocess.run(
                [sys.executable, "-m", "modelshelf", "pin", "gale", "--sidecar", url], check=True
            )
            until = "until Ctrl-C" if seconds == math.inf else f"for {seconds:g} s (see --seconds)"
            print(f"\nMore requests follow {until}. Watch them at {url}/", flush=True)
            send_traffic(predictor, s3, seconds)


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

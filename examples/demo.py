"""Six torch models in a bucket, served from room for three. Run it with scripts/demo."""

import io
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import boto3
import torch

from modelshelf import Predictor, runtimes

CUSTOMERS = ["acme", "bolt", "coda", "dune", "echo", "fern"]
REQUESTS = "acme bolt acme coda acme dune bolt acme echo acme fern echo acme".split()  # noqa: SIM905
BUDGET = "14MiB"  # A model has 4 MiB.


def network():
    layers = torch.nn.Linear(16, 1024), torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1)
    return torch.nn.Sequential(*layers, torch.nn.Sigmoid())


def fill_bucket():
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="demo")
    for seed, customer in enumerate(CUSTOMERS):
        torch.manual_seed(seed)
        torch.save(network().state_dict(), weights := io.BytesIO())
        s3.put_object(Bucket="demo", Key=f"models/{customer}/1/model.pt", Body=weights.getvalue())


def show_traffic(predictor):
    print(f"{'model':6} {'score':6} {'cache':6} {'evicted':8} loaded")
    before = predictor.stats()
    for customer in REQUESTS:
        score = predictor.predict(customer, [1.0] * 16).item()
        after = predictor.stats()
        outcome = "miss" if after["misses"] > before["misses"] else "hit"
        evicted, loaded = " ".join(names(before) - names(after)), " ".join(sorted(names(after)))
        print(f"{customer:6} {score:<6.3f} {outcome:6} {evicted or '-':8} {loaded}")
        before = after
    hits = after["predictor"]["hits"]
    print(f"\n{hits} hits, {after['misses']} misses, {after['evictions']} evictions")
    print(f"{after['disk']['used'] / 2**20:.1f} MiB of disk used, of {BUDGET}")


def names(stats):
    return {model["name"] for model in stats["loaded"]}


@contextmanager
def s3_server():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not listens(port):
            if process.poll() is not None:
                sys.exit(f"the S3 server ended at once; to see why, run: {' '.join(command)}")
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


def main():
    with s3_server() as endpoint, tempfile.TemporaryDirectory() as cache:
        use_only(endpoint)
        fill_bucket()
        print(f"{len(CUSTOMERS)} torch models are in s3://demo/models; each budget is {BUDGET}.\n")
        with Predictor(
            models="s3://demo/models",
            cache_dir=cache,
            disk_budget=BUDGET,
            memory_budget=BUDGET,
            loader=lambda path: runtimes.load(path, module=network),
        ) as predictor:
            show_traffic(predictor)


if __name__ == "__main__":
    main()

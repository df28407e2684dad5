"""Six torch models in a bucket, served from a disk that holds three. Run it with scripts/demo."""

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

from modelshelf import Client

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


def predict(client, customer, features):
    # Inside the block the files cannot be evicted. After it, they may be.
    with client.load(customer) as lease:
        model = network()
        model.load_state_dict(torch.load(lease.path / "model.pt", weights_only=True))
        return model(features).item(), lease.hit


def show_traffic(client):
    print(f"{'model':6} {'score':6} {'cache':6} {'evicted':8} on disk")
    on_disk = set()
    for customer in REQUESTS:
        score, hit = predict(client, customer, torch.ones(16))
        before = on_disk
        on_disk = {model["name"] for model in client.models() if model["state"] == "cached"}
        evicted, held = " ".join(before - on_disk) or "-", " ".join(sorted(on_disk))
        print(f"{customer:6} {score:<6.3f} {'hit' if hit else 'miss':6} {evicted:8} {held}")
    stats = client.stats()
    print(f"\n{stats['hits']} hits, {stats['misses']} misses, {stats['evictions']} evictions")
    print(f"{stats['disk']['used'] / 2**20:.1f} MiB used of {BUDGET}")


@contextmanager
def server(module, *arguments):
    """Runs a Python module as a server on loopback. `{port}` in its arguments is filled in."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", module, *(a.replace("{port}", str(port)) for a in arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not listens(port):
            if process.poll() is not None:
                sys.exit(f"the server ended at once; to see why, run: {' '.join(command)}")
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
    with server("moto.server", "-H", "127.0.0.1", "-p", "{port}") as s3:
        use_only(s3)
        fill_bucket()
        print(f"{len(CUSTOMERS)} torch models are in s3://demo/models; the budget is {BUDGET}.\n")
        flags = "--models", "s3://demo/models", "--disk-budget", BUDGET, "--listen=127.0.0.1:{port}"
        with (
            tempfile.TemporaryDirectory() as cache,
            server("modelshelf", "serve", *flags, "--cache-dir", cache) as sidecar,
        ):
            show_traffic(Client(sidecar))


if __name__ == "__main__":
    main()

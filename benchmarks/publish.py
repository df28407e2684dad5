"""A publish beside boto3's own upload, and how soon a gateway with 1,000 cached answers with it."""

import itertools
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import boto3

import modelshelf
from cold_load import SHAPES, settle
from harness import Results, alternate, seconds, spread
from support.gateway import LOADER, Gateway
from support.helpers import content, until, write
from support.s3 import S3Server, isolate_environment
from support.sidecar import Sidecar

CACHED = 1000
INTERVAL = 5
ROUNDS = 7


def upload(results, server, scratch):
    files = {f"{n}.bin": content(n, size // 2) * 2 for n, size in enumerate(SHAPES["encoder"])}
    folder, bucket, turns = write(scratch / "encoder", files), server.bucket(), itertools.count()

    def ours():
        modelshelf.publish(folder, f"{bucket.uri}/encoder")

    def plain():
        client, prefix = boto3.client("s3"), f"plain/{next(turns)}"
        for file in folder.iterdir():
            client.upload_file(str(file), bucket.name, f"{prefix}/{file.name}")

    ways = {"ours": ours, "boto3": plain}
    timed = {name: lambda way=way: settle() or seconds(way) for name, way in ways.items()}
    times = alternate(timed, ROUNDS)
    results.compare("publishing 257 MiB in 5 files", times.pop("ours"), times, at_most=1)


def first_answers(results, server, scratch):
    bucket, names = server.bucket(), [f"m{number:04}" for number in range(CACHED)]

    def publish(name, word):
        folder = write(scratch / word / name, {"w": word, "config.txt": name})
        return modelshelf.publish(folder, f"{bucket.uri}/{name}")

    def answered_by(name):
        return int(gateway.predict(name, [0]).headers["Modelshelf-Version"])

    def versions_served():
        return {p["version"] for model in sidecar.client.models() for p in model["predictors"]}

    def wait_for_one(name):
        time.sleep(random.uniform(0, INTERVAL))  # A publish comes at any point of an interval.
        version = publish(name, "2")
        return seconds(lambda: until(lambda: answered_by(name) == version, seconds=120))

    with ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        bucket.put({f"{n}/{f}": "1" for n in names for f in ("1/w", "1/a", "1/b", "LATEST")})
        flags = "--models", bucket.uri, "--refresh-interval", INTERVAL
        stack.callback((sidecar := Sidecar(flags, scratch / "cache").start()).kill)
        flags = "--sidecar", sidecar.url, *LOADER
        stack.callback((gateway := Gateway(flags, scratch / "gateway").start()).kill)
        assert set(threads.map(answered_by, names)) == {1}
        sidecar.let_poll(2 * CACHED)

        waits = [wait_for_one(name) for name in names[100::100]]
        print(f"\nfrom a publish to its first answer, polling every {INTERVAL} s: {spread(waits)}")
        results.check("  the longest, in intervals", max(waits) / INTERVAL, at_most=2.5)

        bucket.put({f"{name}/{file}": "3" for file in ("3/w", "LATEST") for name in names})
        began = time.perf_counter()
        while versions_served() != {3}:
            time.sleep(1)
        print(f"new versions of all {CACHED:,} serve after {time.perf_counter() - began:.0f} s")


def main():
    isolate_environment()
    results = Results("publish")
    with tempfile.TemporaryDirectory() as scratch:
        server = S3Server(Path(scratch), os.environ["MINIO"]).start()
        os.environ["AWS_ENDPOINT_URL"] = server.url
        try:
            upload(results, server, Path(scratch))
            first_answers(results, server, Path(scratch))
        finally:
            server.stop()
    results.exit()


if __name__ == "__main__":
    main()

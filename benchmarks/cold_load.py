"""A cold load beside boto3 fetching file by file, and the sidecar's memory during a large one."""

import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
from boto3.s3.transfer import TransferConfig

from support.helpers import KiB, MiB
from support.s3 import S3Server, isolate_environment
from support.sidecar import Sidecar

MODELS = {
    "encoder": [256 * MiB, 700 * KiB, 230 * KiB, KiB, KiB],  # the sizes of its files
    "large": [2048 * MiB],
}
ROUNDS = 7
MAX_RATIO = 1.0
MAX_MEMORY = 150 * MiB


def upload(server, bucket, scratch):
    for name, sizes in MODELS.items():
        for index, size in enumerate(sizes):
            block = os.urandom(min(size, MiB))
            with open(scratch / "upload", "wb") as file:
                file.writelines(block for _ in range(size // len(block)))
            server.client.upload_file(scratch / "upload", bucket.name, f"models/{name}/1/{index}")
    (scratch / "upload").unlink()


def seconds(work):
    os.sync()  # so that neither side pays for the other's writes
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def time_boto3(server, bucket, scratch):
    into = Path(tempfile.mkdtemp(dir=scratch))
    config = TransferConfig(preferred_transfer_client="classic")

    def fetch():
        listing = server.client.list_objects_v2(Bucket=bucket.name, Prefix="models/encoder/")
        for key in (item["Key"] for item in listing["Contents"]):
            server.client.download_file(bucket.name, key, into / Path(key).name, Config=config)

    took = seconds(fetch)
    shutil.rmtree(into)
    return took


def time_modelshelf(sidecar):
    before = sidecar.client.stats()["bytes_fetched"]
    took = seconds(lambda: sidecar.client.load("encoder").close())
    assert sidecar.client.stats()["bytes_fetched"] - before == sum(MODELS["encoder"])
    sidecar.client.evict("encoder")
    return took


def peak_memory(sidecar):
    process, peak = psutil.Process(sidecar.process.pid), 0
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(sidecar.client.load, "large")
        while not loading.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    assert loading.result().bytes == sum(MODELS["large"])
    return peak


def spread(times):
    return f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


def main():
    isolate_environment()

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = S3Server(scratch / "s3", os.environ["MINIO"]).start()
        stack.callback(server.stop)
        upload(server, bucket := server.bucket(), scratch)
        flags = "--models", bucket.uri, "--disk-budget", "3GiB"
        sidecar = Sidecar(flags, scratch / "cache", {"AWS_ENDPOINT_URL": server.url}).start()
        stack.callback(sidecar.stop)

        rounds = [
            (time_modelshelf(sidecar), time_boto3(server, bucket, scratch)) for _ in range(ROUNDS)
        ]
        memory = peak_memory(sidecar)

    ours, theirs = zip(*rounds, strict=True)
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"cold load of 257 MiB, modelshelf     {spread(ours)}")
    print(f"the same files, boto3 file by file   {spread(theirs)}")
    print(f"ratio                                {ratio:.2f} (target: at most {MAX_RATIO})")
    print(f"peak memory while fetching 2 GiB     {memory / MiB:.0f} MiB (target: under 150)")
    return int(ratio > MAX_RATIO or memory >= MAX_MEMORY)


if __name__ == "__main__":
    sys.exit(main())

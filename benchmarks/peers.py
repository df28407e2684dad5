"""The other ways to fetch a model. It runs in an environment of its own, which has their packages.

For each line of `NAME PREFIX FOLDER` that it reads, it prints the seconds that the fetch took.
"""

import functools
import logging
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import botocore.session
import obstore
from boto3.s3.transfer import TransferConfig
from kserve_storage import Storage
from obstore.store import S3Store
from s3transfer import crt

BUCKET, ENDPOINT = sys.argv[1], os.environ["AWS_ENDPOINT_URL"]
CA_BUNDLE = os.environ.get("AWS_CA_BUNDLE")
client = boto3.client("s3")


def targets(prefix, folder):
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
    return {key: str(Path(folder, Path(key).name)) for key in pages.search("Contents[].Key")}


def with_boto3(prefix, folder):
    for key, path in targets(prefix, folder).items():
        client.download_file(
            BUCKET, key, path, Config=TransferConfig(preferred_transfer_client="classic")
        )


@functools.cache
def crt_parts():
    session = botocore.session.get_session()
    wrapper = crt.BotocoreCRTCredentialsWrapper(session.get_credentials())
    provider = wrapper.to_crt_credentials_provider()
    where = {"region_name": "us-east-1", "endpoint_url": ENDPOINT}
    tls = {"use_ssl": bool(CA_BUNDLE), "verify": CA_BUNDLE}
    return (
        crt.create_s3_crt_client("us-east-1", provider, target_throughput=3e9, **tls),
        crt.BotocoreCRTRequestSerializer(session, where),
    )


def with_crt(prefix, folder):
    with crt.CRTTransferManager(*crt_parts()) as transfers:  # Leaving it waits for them all.
        for key, path in targets(prefix, folder).items():
            transfers.download(BUCKET, key, path)


@functools.cache
def obstore_parts():
    trust = {"root_certificate": Path(CA_BUNDLE).read_bytes()} if CA_BUNDLE else {}
    store = S3Store(BUCKET, endpoint=ENDPOINT, client_options={"allow_http": True, **trust})
    return store, ThreadPoolExecutor(32), ThreadPoolExecutor(160)


def with_obstore(prefix, folder, step=8 << 20):
    """It has no downloader, so this reads 32 ranges or 160 small files at once, as ours does."""
    store, for_ranges, for_small_files = obstore_parts()

    def copy(key, start, end):
        data = obstore.get_range(store, key, start=start, end=end)
        descriptor = os.open(Path(folder, Path(key).name), os.O_WRONLY | os.O_CREAT)
        os.pwrite(descriptor, data, start)
        os.close(descriptor)

    copies = [
        (for_ranges if size > step else for_small_files).submit(
            copy, key, start, min(start + step, size)
        )
        for key, size in ((o["path"], o["size"]) for o in obstore.list(store, prefix).collect())
        for start in range(0, size, step)
    ]
    for one in copies:
        one.result()


def with_s5cmd(flags, prefix, folder):
    copy = ["cp", *flags.split(), f"s3://{BUCKET}/{prefix}*", f"{folder}/"]
    program = [os.environ["S5CMD"], "--endpoint-url", ENDPOINT]
    subprocess.run([*program, *copy], check=True, stdout=subprocess.DEVNULL)


WAYS = {
    "s5cmd": functools.partial(with_s5cmd, ""),
    "s5cmd-tuned": functools.partial(with_s5cmd, "--concurrency 32 --part-size 16"),
    "aws-crt": with_crt,
    "obstore": with_obstore,
    "kserve": lambda prefix, folder: Storage.download(f"s3://{BUCKET}/{prefix}", folder),
    "boto3": with_boto3,
}

logging.disable(logging.WARNING)
for line in sys.stdin:
    name, *arguments = line.strip().split(" ", 2)
    began = time.perf_counter()
    WAYS[name](*arguments)
    print(time.perf_counter() - began, flush=True)

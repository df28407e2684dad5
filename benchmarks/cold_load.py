"""A miss, from the request to the leased path, beside the other ways to fetch a model."""

import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil
import trustme

from far_store import BUCKET, far_store, under_tls
from harness import Results, alternate, seconds, spread
from support.helpers import KiB, MiB, content, until
from support.s3 import S3Server, isolate_environment
from support.sidecar import Sidecar, environment

SHAPES = {  # the sizes of each model's files
    "encoder": [256 * MiB, 700 * KiB, 230 * KiB, KiB, KiB],
    "large": [1024 * MiB],
    "tenant": [2 * MiB, 20 * KiB, KiB],
    "many": [64 * KiB] * 300,
    "encoder-x10": [2560 * MiB, 700 * KiB, 230 * KiB, KiB, KiB],
    "many-x10": [64 * KiB] * 3000,
}
KEYS = {f"{s}/1/{n}.bin": size for s, sizes in SHAPES.items() for n, size in enumerate(sizes)}
RACES = {  # with their targets under TLS
    "encoder": ("257 MiB in 5 files", 0.7),
    "large": ("1 GiB in 1 file", 0.8),
    "tenant": ("2 MiB in 3 files", 1.0),
    "many": ("300 files of 64 KiB", 1.0),
}
PEERS = ["s5cmd", "s5cmd-tuned", "aws-crt", "obstore", "kserve", "boto3"]
ROUNDS = 5
IDLE_SECONDS = 21  # By then the sidecar has closed its connections, as S3 would have.


@contextmanager
def serving(bucket, scratch, env):
    flags = "--models", f"s3://{bucket}", "--disk-budget", "4GiB"
    sidecar = Sidecar(flags, Path(tempfile.mkdtemp(dir=scratch), "cache"), env).start()
    try:
        yield sidecar
    finally:
        sidecar.stop()
        shutil.rmtree(sidecar.cache)


@contextmanager
def peers(bucket, scratch, env):
    command = [os.environ["PEERS_PYTHON"], Path(__file__).with_name("peers.py"), bucket]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def fetch(name, prefix, shape, then=None):
        """The seconds that it took, with those of `then(folder)`."""
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            settle()
            print(name, f"{prefix}{shape}/1/", folder, file=process.stdin, flush=True)
            took = float(process.stdout.readline())
            if then:
                return took + seconds(lambda: then(Path(folder)))
            assert sum(file.stat().st_size for file in Path(folder).iterdir()) == sum(SHAPES[shape])
        return took

    with subprocess.Popen(command, env=environment(env), **pipes) as process:
        yield fetch


def settle():
    """So that nobody pays for the writes, checks and deletions of the one before."""
    os.sync()
    time.sleep(0.1)


def miss(sidecar, shape, settled=True):
    before = sidecar.client.stats()["bytes_fetched"]
    if settled:
        settle()
    took = seconds(lambda: sidecar.client.load(shape).close())
    assert sidecar.client.stats()["bytes_fetched"] - before >= sum(SHAPES[shape])
    sidecar.client.evict(shape)
    return took


def miss_beside_a_large_fetch(sidecar):
    settle()
    with ThreadPoolExecutor(1) as thread:
        large = thread.submit(sidecar.path, "large")
        until(lambda: any(f["fetched"] > 32 * MiB for f in sidecar.status("large")["fetches"]))
        took = miss(sidecar, "tenant", settled=False)
        assert not large.done()
    sidecar.client.evict("large")
    return took


def processes(sidecar):
    """The sidecar, and then its helpers."""
    return [own := psutil.Process(sidecar.process.pid), *own.children()]


def peak_memory(sidecar):
    """Pages that the processes share count once for each."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes(sidecar))
    return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024


def processor_time(sidecar):
    """For a GiB. Only the sidecar's own user time can need its GIL, so that sets the ceiling."""

    def used():
        own, *helpers = (process.cpu_times() for process in processes(sidecar))
        return own.user, own.system, sum(helper.user + helper.system for helper in helpers)

    rounds = []
    for _ in range(ROUNDS):
        settle()
        before = used()
        sidecar.client.load("large").close()
        rounds.append([after - earlier for after, earlier in zip(used(), before, strict=True)])
        sidecar.client.evict("large")
    print("\nprocessor time for a GiB")
    parts = "the sidecar's interpreter", "the kernel, for the sidecar", "the helpers"
    for part, figures in zip(parts, zip(*rounds, strict=True), strict=True):
        print(f"  {part:28} {spread(figures)}")


def miss_after_a_pause(sidecar, shape):
    time.sleep(IDLE_SECONDS)
    return miss(sidecar, shape)


def race(results, sidecar, fetch, shape, condition, target):
    ways = {name: partial(fetch, name, "", shape) for name in PEERS}
    # They take ten to fifty times as long as the others over many files.
    slow = {name: ways.pop(name) for name in ("kserve", "boto3") if shape == "many"}
    times = alternate({"ours": partial(miss, sidecar, shape), **ways}, ROUNDS)
    times |= {name: [way()] for name, way in slow.items()}
    results.compare(
        f"cold load, {RACES[shape][0]}, {condition}", times.pop("ours"), times, at_most=target
    )


def plain_from_afar(results, scratch):
    with ExitStack() as stack:
        env = {"AWS_ENDPOINT_URL": stack.enter_context(far_store(KEYS))}
        sidecar = stack.enter_context(serving(BUCKET, scratch, env))
        fetch = stack.enter_context(peers(BUCKET, scratch, env))
        for shape in "encoder", "large":
            race(results, sidecar, fetch, shape, "plain HTTP", 0.7)

        # Not under TLS, where a large fetch keeps nginx so busy that it makes any client wait.
        ways = {"ours": partial(miss_beside_a_large_fetch, sidecar)}
        times = alternate(ways | {"the miss alone": partial(miss, sidecar, "tenant")}, ROUNDS)
        results.compare("2 MiB miss during a 1 GiB fetch", times.pop("ours"), times, at_most=2)


def under_tls_from_afar(results, scratch):
    with ExitStack() as stack:
        env = stack.enter_context(under_tls(stack.enter_context(far_store(KEYS))))
        sidecar = stack.enter_context(serving(BUCKET, scratch, env))
        fetch = stack.enter_context(peers(BUCKET, scratch, env))
        for shape, (_, target) in RACES.items():
            race(results, sidecar, fetch, shape, "TLS", target)
        processor_time(sidecar)

        print("\nwith new connections for the files")
        for shape in "encoder", "tenant", "many":
            figures = [miss_after_a_pause(sidecar, shape) for _ in range(3)]
            print(f"  {RACES[shape][0]:28} {spread(figures)}")

        print()
        for shape in ("encoder", "many"):
            ways = {name: partial(miss, sidecar, name) for name in (shape, f"{shape}-x10")}
            usual, tenfold = map(min, alternate(ways, 3).values())
            results.check(
                f"ten times {RACES[shape][0]}, times as long", tenfold / usual, at_most=11
            )
        results.check("peak memory with the helpers, MiB", peak_memory(sidecar), at_most=250)


@contextmanager
def minio_under_tls(scratch):
    """Gives a bucket that has the model `large`, and the variables that lead to it."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    (certs := scratch / "s3" / "certs").mkdir(parents=True)
    certificate.cert_chain_pems[0].write_to_path(certs / "public.crt")
    certificate.private_key_pem.write_to_path(certs / "private.key")
    authority.cert_pem.write_to_path(bundle := str(scratch / "ca.pem"))
    with ExitStack() as stack:
        server = S3Server(scratch / "s3", os.environ["MINIO"], bundle).start()
        stack.callback(server.stop)
        bucket, block = server.bucket(), os.urandom(MiB)
        with open(scratch / "upload", "wb") as file:
            file.writelines(block for _ in range(1024))
        server.client.upload_file(scratch / "upload", bucket.name, "models/large/1/0.bin")
        (scratch / "upload").unlink()
        yield bucket, {"AWS_ENDPOINT_URL": server.url, "AWS_CA_BUNDLE": bundle}


def from_minio(results, scratch):
    with ExitStack() as stack:
        bucket, env = stack.enter_context(minio_under_tls(scratch))
        sidecar = stack.enter_context(serving(f"{bucket.name}/models", scratch, env))
        fetch = stack.enter_context(peers(bucket.name, scratch, env))

        ways = {"ours": partial(miss, sidecar, "large")}
        times = alternate(ways | {"s5cmd": partial(fetch, "s5cmd", "models/", "large")}, ROUNDS)
        results.compare(
            "cold load, 1 GiB from a near MinIO, TLS", times.pop("ours"), times, at_most=1.1
        )

        files, fetched = {str(n): content(n, MiB) for n in range(100)}, []
        for version in (1, 2):
            bucket.put({f"tuned/{version}/{name}": data for name, data in files.items()})
            before = sidecar.client.stats()["bytes_fetched"]
            sidecar.client.refresh("tuned")
            fetched.append([(sidecar.client.stats()["bytes_fetched"] - before) / MiB])
            files["0"] = content("changed", MiB)
        what = "new version, 1 of 100 MiB changed"
        results.compare(what, fetched[1], {"its cold load": fetched[0]}, "MiB", at_most=0.01)


@contextmanager
def one_round(scratch, _):
    """For against.py."""

    def measure(code):
        with serving(BUCKET, scratch, code.env | {"AWS_ENDPOINT_URL": store}) as sidecar:
            for shape in "encoder", "many":  # These open its connections and start its threads.
                miss(sidecar, shape)
            figures = {(what, "s"): miss(sidecar, shape) for shape, (what, _) in RACES.items()}
            figures["3,000 files of 64 KiB", "s"] = miss(sidecar, "many-x10")
            figures["2 MiB during a 1 GiB fetch", "s"] = miss_beside_a_large_fetch(sidecar)
            figures["the sidecar's peak memory", "MiB"] = peak_memory(sidecar)
        with serving(f"{bucket.name}/models", scratch, code.env | tls) as sidecar:
            sidecar.client.models(all=True)  # This makes its client.
            return figures | {("1 GiB from MinIO under TLS", "s"): miss(sidecar, "large")}

    with far_store(KEYS) as store, minio_under_tls(scratch) as (bucket, tls):
        yield measure


if __name__ == "__main__":
    isolate_environment()
    os.environ["AWS_DEFAULT_REGION"] = "us-east-1"
    outcome = Results("cold_load")
    with tempfile.TemporaryDirectory() as temporary:
        under_tls_from_afar(outcome, Path(temporary))
        plain_from_afar(outcome, Path(temporary))
        from_minio(outcome, Path(temporary))
    outcome.exit()

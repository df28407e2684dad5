"""What every call pays: a hit in memory, a hit on disk, and importing the SDK."""

import subprocess
import sys
import tempfile
import threading
import timeit
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import cachetools

from far_store import BUCKET, far_store
from harness import Results, alternate, requests_a_second
from modelshelf import Predictor
from support.helpers import accepts, free_port, until
from support.s3 import isolate_environment
from support.sidecar import Sidecar, environment

ROUNDS = 7
CALLS = 200_000
EMPTY_SERVER = """
import sys
from aiohttp import web

async def empty(request):
    return web.Response()

app = web.Application()
app.router.add_post("/v1/models/{name}/load", empty)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, print=None)
"""
TIME_HITS = f"""
import sys, timeit
from modelshelf import Predictor

with Predictor(sidecar=sys.argv[1], loader=lambda path: lambda input: input) as predictor:
    names = dict(f=predictor.predict)
    print(min(timeit.repeat('f("m", None)', globals=names, number={CALLS}, repeat=5)) / {CALLS})
"""
IMPORT = "from modelshelf import Predictor"


def hit_rate(port):
    return requests_a_second(f"http://127.0.0.1:{port}/v1/models/m/load", "{}")


def import_seconds(statement, env):
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment(env)))


def in_memory(results, sidecar):
    @cachetools.cached(cachetools.LRUCache(100), lock=threading.Lock())
    def cached(name, input):
        return input

    with Predictor(sidecar=sidecar.url, loader=lambda path: lambda input: input) as predictor:

        def per_call(function):
            return timeit.timeit('f("m", None)', globals={"f": function}, number=CALLS) / CALLS

        ways = {"ours": predictor.predict, "cachetools.cached": cached}
        times = alternate({name: partial(per_call, way) for name, way in ways.items()}, ROUNDS)
    results.compare("predict on a loaded model", times.pop("ours"), times, "µs", at_most=4)


def on_disk(results, sidecar):
    with subprocess.Popen([sys.executable, "-c", EMPTY_SERVER, str(port := free_port())]) as empty:
        try:
            until(lambda: accepts(port))
            ways = {
                "ours": partial(hit_rate, sidecar.port),
                "empty aiohttp handler": partial(hit_rate, port),
            }
            rates = alternate(ways, ROUNDS)
        finally:
            empty.kill()
    results.compare("disk hits over HTTP", rates.pop("ours"), rates, "a second", at_least=0.6)


def importing(results, scratch):
    # Both from compiled files, as after an install.
    env = {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPYCACHEPREFIX": scratch / "pyc"}
    took = partial(import_seconds, env=env)
    ways = {"ours": IMPORT, "import boto3": "import boto3"}
    times = alternate({name: partial(took, way) for name, way in ways.items()}, 3 * ROUNDS)
    results.compare("importing Predictor", times.pop("ours"), times, "ms", at_most=0.5)


@contextmanager
def one_round(scratch, _):
    """For against.py."""

    def measure(code):
        cache = Path(tempfile.mkdtemp(dir=scratch), "cache")
        env = code.env | {"AWS_ENDPOINT_URL": store}
        sidecar = Sidecar(["--models", f"s3://{BUCKET}"], cache, env).start()
        try:
            command = [sys.executable, "-c", TIME_HITS, sidecar.url]
            per_call = float(subprocess.check_output(command, env=environment(code.env)))
            return {
                ("predict on a loaded model", "µs"): per_call,
                ("disk hits over HTTP", "a second"): hit_rate(sidecar.port),
                ("importing Predictor", "ms"): min(import_seconds(IMPORT, env) for _ in range(5)),
            }
        finally:
            sidecar.stop()

    with far_store({"m/1/w": 1000}) as store:
        yield measure


if __name__ == "__main__":
    isolate_environment()
    outcome = Results("hits")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = {"AWS_ENDPOINT_URL": stack.enter_context(far_store({"m/1/w": 1000}))}
        served = Sidecar(["--models", f"s3://{BUCKET}"], folder / "cache", store).start()
        stack.callback(served.stop)
        in_memory(outcome, served)
        on_disk(outcome, served)
        importing(outcome, folder)
    outcome.exit()

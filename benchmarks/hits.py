"""What every call pays: a hit in memory, a hit on disk, and importing the SDK."""

import subprocess
import sys
import tempfile
import threading
import timeit
from contextlib import ExitStack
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
    def rate(port):
        return requests_a_second(f"http://127.0.0.1:{port}/v1/models/m/load", "{}")

    with subprocess.Popen([sys.executable, "-c", EMPTY_SERVER, str(port := free_port())]) as empty:
        try:
            until(lambda: accepts(port))
            ways = {
                "ours": partial(rate, sidecar.port),
                "empty aiohttp handler": partial(rate, port),
            }
            rates = alternate(ways, ROUNDS)
        finally:
            empty.kill()
    results.compare("disk hits over HTTP", rates.pop("ours"), rates, "a second", at_least=0.6)


def importing(results, scratch):
    # Both from compiled files, as after an install.
    env = environment({"PYTHONDONTWRITEBYTECODE": None, "PYTHONPYCACHEPREFIX": scratch / "pyc"})

    def took(statement):
        code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code], env=env))

    ways = {"ours": "from modelshelf import Predictor", "import boto3": "import boto3"}
    times = alternate({name: partial(took, way) for name, way in ways.items()}, 3 * ROUNDS)
    results.compare("importing Predictor", times.pop("ours"), times, "ms", at_most=0.5)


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

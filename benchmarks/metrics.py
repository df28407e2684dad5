"""What counting costs: the gateway as it is, beside itself with no counting."""

import json
import signal
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness import Results, alternate, requests_a_second, seconds, spread
from support.gateway import LOADER, Gateway
from support.helpers import write
from support.quick import after
from support.s3 import isolate_environment

NAMES, ROUNDS = [f"m{number}" for number in range(150)], 100
# One gateway does both, since two alike differ by more than counting costs.
SWITCH = """
import signal
from modelshelf.gateway._observer import Observer
for number, count in (signal.SIGUSR1, Observer.count), (signal.SIGUSR2, lambda *_: None):
    signal.signal(number, lambda *_, count=count: setattr(Observer, "count", count))
"""


def rate(gateway, switch):
    gateway.process.send_signal(switch)
    gateway.get("/ping")
    paths = [f"/v1/models/{name}:predict" for name in NAMES]
    return requests_a_second(
        f"http://127.0.0.1:{gateway.port}", json.dumps({"instances": [1]}), paths=paths, seconds=1
    )


def measure(results, folder, stack):
    flags = "--models", write(folder / "models", {f"{n}/w": "echo" for n in NAMES}), *LOADER
    gateway = Gateway(flags, folder / "cache", wrapper=after(SWITCH)).start()
    stack.callback(gateway.kill)
    switches = {"ours": signal.SIGUSR1, "no counting": signal.SIGUSR2}
    rates = alternate({way: partial(rate, gateway, s) for way, s in switches.items()}, ROUNDS)
    scrapes = [seconds(partial(gateway.get, "/metrics")) for _ in range(9)]
    print(f"a scrape with {len(NAMES)} models: {spread(scrapes, 'ms')}")
    results.compare("requests with metrics", rates.pop("ours"), rates, "a second", at_least=0.95)


if __name__ == "__main__":
    isolate_environment()
    outcome = Results("metrics")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        measure(outcome, Path(scratch), running)
    outcome.exit()

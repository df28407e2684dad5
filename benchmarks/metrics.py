"""What counting costs: the gateway as it is and scraped, beside itself with no counting."""

import json
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness import Results, alternate, requests_a_second
from support.gateway import LOADER, Gateway
from support.helpers import write
from support.quick import after
from support.s3 import isolate_environment

NAMES, ROUNDS, SCRAPE_SECONDS = [f"m{number}" for number in range(150)], 15, 15
NO_COUNTING = """
from modelshelf.gateway._observer import Observer
Observer.count = lambda *_: None
"""


def rate(gateway):
    paths = [f"/v1/models/{name}:predict" for name in NAMES]
    return requests_a_second(
        f"http://127.0.0.1:{gateway.port}", json.dumps({"instances": [1]}), paths=paths
    )


def measure(results, folder, stack):
    flags = "--models", write(folder / "models", {f"{n}/w": "echo" for n in NAMES}), *LOADER
    counting = Gateway(flags, folder / "counting", wrapper=after()).start()
    stack.callback(counting.kill)
    plain = Gateway(flags, folder / "plain", wrapper=after(NO_COUNTING)).start()
    stack.callback(plain.kill)
    stack.callback((stop := threading.Event()).set)

    def scrape():
        while not stop.wait(SCRAPE_SECONDS):
            counting.get("/metrics")

    threading.Thread(target=scrape).start()
    rates = alternate(
        {"ours": partial(rate, counting), "no counting": partial(rate, plain)}, ROUNDS
    )
    results.compare("requests with metrics", rates.pop("ours"), rates, "a second", at_least=0.95)


if __name__ == "__main__":
    isolate_environment()
    outcome = Results("metrics")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        measure(outcome, Path(scratch), running)
    outcome.exit()

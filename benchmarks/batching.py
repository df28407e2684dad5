"""Calls a second with batching and without, for 32 callers of small torch networks."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy
import torch

from harness import spread
from modelshelf import Predictor, runtimes
from support.models import place

CALLERS = 32
CALLS_EACH = 200
ROUNDS = 5
NETWORKS = [(256, 5), (1024, 2)]  # the width and number of hidden layers
MIN_RATIO = 3


def calls_a_second(predictor):
    def call(row):
        for _ in range(CALLS_EACH):
            predictor.predict("m", row)

    rows = numpy.random.default_rng(0).normal(size=(CALLERS, 4)).astype(numpy.float32)
    began = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(call, rows))
    return CALLERS * CALLS_EACH / (time.perf_counter() - began)


def perceptron(width, layers):
    hidden = (
        part for _ in range(layers - 1) for part in (torch.nn.Linear(width, width), torch.nn.ReLU())
    )
    return torch.nn.Sequential(
        torch.nn.Linear(4, width), torch.nn.ReLU(), *hidden, torch.nn.Linear(width, 2)
    )


def measure(network):
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(network().state_dict(), place(Path(scratch, "models/m.pt")))
        make = partial(
            Predictor,
            models=Path(scratch, "models"),
            cache_dir=Path(scratch, "cache"),
            loader=partial(runtimes.load, module=network),
            preload=["m"],
        )
        with make() as alone, make(max_batch_size=CALLERS) as batched:
            return [(calls_a_second(alone), calls_a_second(batched)) for _ in range(ROUNDS)]


def main():
    met = True
    for width, layers in NETWORKS:
        alone, batched = zip(*measure(partial(perceptron, width, layers)), strict=True)
        ratio = statistics.median(batched) / statistics.median(alone)
        print(
            f"{layers} layers of {width}: {spread(alone, 'a second')} alone, "
            f"{spread(batched, 'a second')} batched; "
            f"ratio {ratio:.1f} (target: at least {MIN_RATIO})",
            flush=True,
        )
        met &= ratio >= MIN_RATIO
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())

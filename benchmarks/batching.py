"""Calls a second with batching and without, for 32 callers of a small torch network."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy
import torch

from modelshelf import Predictor, runtimes
from support.models import network, place

CALLERS = 32
CALLS_EACH = 200
ROUNDS = 5
WIDTH = 1024  # 4 million weights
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


def main():
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(network(width=WIDTH).state_dict(), place(Path(scratch, "models/m.pt")))
        make = partial(
            Predictor,
            models=Path(scratch, "models"),
            cache_dir=Path(scratch, "cache"),
            loader=partial(runtimes.load, module=partial(network, width=WIDTH)),
            preload=["m"],
        )
        with make() as alone, make(max_batch_size=CALLERS) as batched:
            rounds = [(calls_a_second(alone), calls_a_second(batched)) for _ in range(ROUNDS)]

    without, with_ = zip(*rounds, strict=True)
    ratio = statistics.median(with_) / statistics.median(without)
    for label, rates in ("without batching", without), ("with batching", with_):
        middle = statistics.median(rates)
        print(f"{label:17} {middle:,.0f} calls a second ({min(rates):,.0f} to {max(rates):,.0f})")
    print(f"ratio             {ratio:.1f} (target: at least {MIN_RATIO})")
    return int(ratio < MIN_RATIO)


if __name__ == "__main__":
    raise SystemExit(main())

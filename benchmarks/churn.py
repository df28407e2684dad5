"""Resident memory, descriptors and threads over 2,000 loads and evictions of real models."""

import multiprocessing
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy
import psutil

from modelshelf import Predictor, runtimes
from support.helpers import MiB
from support.models import network, place, save_exported, save_onnx

LOADS = 2000
CALLERS = 4
BUDGET = 256 * MiB
MAX_RATIO = 1.1
WIDTHS = [1024, 1448, 1774, 2048] * 15  # 60 models of 4 to 16 MiB, and 600 MiB in all


def save(kind, folder, width):
    """Returns an input for the model."""
    if kind == "onnx":
        save_onnx(folder / "model.onnx", numpy.random.default_rng().normal(size=(width, width)))
        return numpy.ones((1, width), numpy.float32)
    if kind == "torch.export":
        save_exported(network(width=width), folder / "model.pt2")
    else:
        import torch

        torch.save(network(width=width).state_dict(), place(folder / "model.pt"))
    return numpy.ones((1, 4), numpy.float32)


def save_all(kind, models):
    inputs = {f"{index}-{width}": width for index, width in enumerate(WIDTHS)}
    return {name: save(kind, models / name, width) for name, width in inputs.items()}


def load_weights(path):
    return runtimes.load(path, partial(network, width=int(path.name.partition("-")[2])))


def churn(kind, scratch, inputs):
    process, names = psutil.Process(), list(inputs)
    make = partial(
        Predictor,
        models=scratch / "models",
        cache_dir=scratch / "cache",
        loader=load_weights if kind == "torch weights" else None,
        memory_budget=BUDGET,
        trust_code=True,
    )
    with make() as first:  # The libraries' own memory: imported, and used once.
        first.predict(names[0], inputs[names[0]])
    own = peak = process.memory_info().rss
    counts, done = [], threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)

    def call(index):
        name = names[index % len(names)]  # In turn, so that each call is a miss.
        predictor.predict(name, inputs[name])
        if index % 10 == 0:
            counts.append((process.num_fds(), process.num_threads()))

    with make() as predictor, ThreadPoolExecutor(CALLERS) as callers:
        threading.Thread(target=watch, daemon=True).start()
        list(callers.map(call, range(LOADS)))
        done.set()
        assert predictor.stats()["predictor"]["misses"] == LOADS
    tenth = len(counts) // 10
    early, late = (numpy.max(part, axis=0) for part in (counts[tenth : 2 * tenth], counts[-tenth:]))
    return (peak - own) / BUDGET, early, late


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main():
    met = True
    for kind in "torch weights", "torch.export", "onnx":
        with tempfile.TemporaryDirectory() as scratch:
            inputs = in_new_process(save_all, kind, Path(scratch, "models"))
            ratio, early, late = in_new_process(churn, kind, Path(scratch), inputs)
        print(
            f"{kind:14} peak {ratio:.2f} of the budget (target: at most {MAX_RATIO}); "
            f"descriptors {early[0]} then {late[0]}; threads {early[1]} then {late[1]}",
            flush=True,
        )
        met &= ratio <= MAX_RATIO and all(late <= early + CALLERS)
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())

"""A predictor under load, as a process: caller.py SIDECAR LOG SEED.

It logs each model's answer when that changes, and all that must not happen as `violation`.
"""

import hashlib
import itertools
import logging
import random
import sys
import threading
import time
import traceback
from contextlib import ExitStack

from guarantees.chaos.publisher import BUSY, SIZES
from modelshelf import ModelShelfError, Predictor
from support.helpers import KiB, content

address, log_path, seed = sys.argv[1:]
log = open(log_path, "ab", buffering=0)  # noqa: SIM115 (It is open until the kill.)
last_answers, calls = {}, itertools.count(1)


def note(kind, text):
    log.write(f"{kind} {seed} {text!s:.2000}".replace("\n", "|").encode() + b"\n")


def load(path):
    try:
        first, _, payload = (path / "w").read_bytes().partition(b"\n")
        label, digest = first.decode().split()
        assert hashlib.sha256(payload).hexdigest() == digest
        assert (path / "base").read_bytes() == content("base", 100 * KiB)
        assert "plain" in label or (path / "tag").read_text() == label
    except Exception:
        note("violation", f"{path} is not whole: {traceback.format_exc()}")
        raise
    if label.endswith("unloadable"):
        raise ValueError("these weights do not load")

    def model(_):
        with open(path / "w", "rb") as file:  # as a model with mapped weights would
            return file.readline().split()[0].decode()

    return model


def call(name):
    answer = predictor.infer(name, None, timeout=2)
    if not answer.output.startswith(f"{name}:{answer.version}:"):
        note("violation", f"{name} version {answer.version} answered {answer.output}")
    if last_answers.get(name) != answer.output:
        last_answers[name] = answer.output
        note("answer", answer.output)
    if next(calls) % 100 == 0:
        note("calls", 100)


def keep_busy(name):
    held = None
    while True:
        try:
            with ExitStack() as using:
                using.enter_context(predictor.use(name, timeout=2))
                held, earlier = using.pop_all(), held
            if earlier:
                earlier.close()
            call(name)
        except ModelShelfError as error:
            note("violation" if held else "refused", f"{error.code} {error}")
            time.sleep(0.1)
        time.sleep(0.01)


def wander(chance):
    while True:
        try:
            call(chance.choice(sorted(SIZES.keys() - BUSY)))
        except ModelShelfError as error:  # A model that is not loaded may be out of reach.
            note("violation" if error.code == "internal" else "refused", f"{error.code} {error}")
        time.sleep(0.05)


logging.disable(logging.WARNING)
threading.excepthook = lambda e: note("violation", traceback.format_exception(e.exc_value))
predictor = Predictor(sidecar=address, loader=load, memory_budget="64MiB")
for busy in BUSY:
    threading.Thread(target=keep_busy, args=(busy,)).start()
threading.Thread(target=wander, args=(random.Random(seed),)).start()

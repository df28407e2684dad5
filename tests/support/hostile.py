"""For --loader: models that do harm. A model's file says when and how, such as `call segfault`.

A file with a number is a sound model, which adds that. `10 MiB` makes one that holds that much.
"""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

LOADER = "--loader", "support.hostile:load"

_kept = []


def _raise(error):
    raise error


def _eat():
    eaten = []
    while len(eaten) < 256:  # It stops at 4 GiB, for the machine's sake.
        eaten.append(b"x" * (16 << 20))
        time.sleep(0.005)


CRASHES = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit": lambda: os._exit(3),
    "quit": lambda: os._exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}
RAISES = {
    "sys.exit": sys.exit,
    "interrupt": lambda: _raise(KeyboardInterrupt),
    "cancelled": lambda: _raise(asyncio.CancelledError),
}
HANGS = {
    "sleep": lambda: time.sleep(3600),
    "loop": lambda: any(False for _ in iter(int, 1)),
    "spin": lambda: sum(range(1 << 62)),  # in C, with the GIL
}
HARMS = CRASHES | RAISES | HANGS | {"eat": _eat, "leak": lambda: _kept.append(b"x" * (8 << 20))}
HARMS["later"] = lambda: threading.Timer(0.2, os.abort).start()


def load(path):
    first, _, rest = (path / "w").read_text().partition(" ")
    if first == "load":
        HARMS[rest]()
    weights = b"x" * (int(first) << 20) if rest == "MiB" else b""

    def predict(instances):
        if first == "call" and instances != ["gently"]:
            HARMS[rest]()
        if isinstance(instances[0], dict):
            return [_obey(**instances[0]) | {"model": first, "weights": len(weights)}]
        return [number + int(first) for number in instances] if first.isdecimal() else instances

    return predict


def _obey(sleep=0, naps=1, compute=0, hog=0, keep=0, start=None, variable=""):
    end = time.thread_time() + compute
    while time.thread_time() < end:
        pass
    ctypes.PyDLL(None).usleep(int(hog * 1e6))  # with the GIL
    _kept.append(b"x" * (keep << 20))
    for _ in range(naps):
        time.sleep(sleep)
    child = start and subprocess.Popen(start).pid
    return {"pid": os.getpid(), "child": child, "variable": os.environ.get(variable)}

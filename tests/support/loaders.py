"""For --loader: what a model does is the word or the number in its file."""

import os
import sys
import time
import warnings
from pathlib import Path

import numpy


def load(path):
    word = (path / "w").read_text().split()[0]
    if word.isdecimal():
        return lambda numbers: numpy.asarray(numbers) + int(word)
    if word == "noisy":
        os.write(1, b"from native code \xff\n")
        print("10%\r100%", file=sys.stderr)
        warnings.warn("it is\nold", stacklevel=1)
        return lambda input: print({"input": input}) or input
    if word == "wait-for-each":
        return lambda folders: list(map(_wait, folders))
    models = {"echo": lambda input: input, "cache": _cache, "fail": lambda _: 1 / 0}
    return (models | {"wait": _wait, "exit": sys.exit, "slip": lambda _: [][1], "shout": _shout})[
        word
    ]


def _cache(_):
    """It tells one gateway from another."""
    return os.environ["MODELSHELF_CACHE_DIR"]


def _shout(words):
    return numpy.array([word.upper().encode() for word in words])


def _wait(folder):
    """Says that it has begun, and goes on when the folder has a file `go`."""
    Path(folder, "begun").touch()
    while not Path(folder, "go").exists():
        time.sleep(0.05)
    return "done"

"""A program that reads the interface of whichever modelshelf it imports, and prints it as JSON.

`inside.py python URL` gives the names, signatures, commands and variables, with the help of a
sidecar that has a model `m`. `inside.py routes` gives the gateway's table of routes.
"""

import argparse
import dataclasses
import gc
import importlib
import inspect
import json
import os
import pkgutil
import re
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import modelshelf
import modelshelf_sidecar
from modelshelf.cli import main
from modelshelf_sidecar.contract import errors

# The adapters import these, which do not fit in one environment.
FRAMEWORKS = (
    *("kserve", "kserve.model", "kserve.utils", "kserve.utils.numpy_codec", "kserve.utils.utils"),
    *("ray", "grpc", "tensorflow", "tensorflow_serving", "tensorflow_serving.apis"),
)
PROTOCOLS = "__call__", "__enter__", "__exit__", "__aenter__", "__aexit__"
VARIABLE = re.compile(r"\"((?:MODELSHELF|AWS|AZURE|GOOGLE|HF|STORAGE|REQUESTS|CURL|XDG)_\w+)\"")

offers, demands = set(), set()


class Anything(type):
    """A class that has every attribute. It stands for a framework and for all that is in it."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {})


def modules(package):
    return [m.name for m in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]


def public_modules(name):
    """Imports no private package, since those may import an ML library."""
    yield importlib.import_module(name)
    for found in pkgutil.iter_modules(getattr(sys.modules[name], "__path__", ())):
        if not found.name.startswith("_"):
            yield from public_modules(f"{name}.{found.name}")


def read_modules():
    sys.modules.update({name: Anything(name, (), {"__spec__": None}) for name in FRAMEWORKS})
    for module in public_modules("modelshelf"):
        path = module.__name__
        for name in getattr(module, "__all__", ()):
            offers.add(f"{path}.{name}")
            if inspect.isclass(value := getattr(module, name)):
                read_class(f"{path}.{name}", value)
            elif callable(value):
                read_signature(f"{path}.{name}", value)
    # Some errors have no public name, and still reach a user's pickles.
    for name, value in vars(errors).items():
        if inspect.isclass(value) and issubclass(value, Exception):
            read_class(f"errors.{name}", value)


def read_class(name, kind):
    offers.add(name)
    if issubclass(kind, Exception) or dataclasses.is_dataclass(kind):
        offers.add(f"{name} is pickled as {kind.__module__}.{kind.__qualname__}")
    if issubclass(kind, Exception):
        offers.update(f"{name} is a {base.__name__}" for base in kind.__mro__)
        offers.add(f"{name} has the code {kind.code}")
        return
    if kind is not modelshelf.Lease:  # Only a client makes one.
        read_signature(name, kind)
    for member, value in inspect.getmembers(kind):
        if not member.startswith("_") or member in PROTOCOLS:
            offers.add(f"{name}.{member}")
            if inspect.isroutine(value) and member not in PROTOCOLS:
                read_signature(f"{name}.{member}", value)


def read_signature(name, function):
    offers.add(f"{name} is {'async' if inspect.iscoroutinefunction(function) else 'not async'}")
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            offers.add(f"{name} takes {p.kind.description} arguments")
            continue
        if p.kind != p.KEYWORD_ONLY:
            offers.add(f"{name} takes {p.name} in place {place}")
        if p.kind != p.POSITIONAL_ONLY:
            offers.add(f"{name} takes {p.name}=")
        if p.default is p.empty:
            demands.add((name, p.name))
        else:
            offers.add(f"{name} has the default {p.name}={p.default!r}")


def read_objects(url):
    """What is set only when an object is made."""
    with modelshelf.Client(url).load("m") as lease:
        shown = (name for name in dir(lease) if not name.startswith("_"))
        offers.update(f"a lease has {n}: {type(getattr(lease, n)).__name__}" for n in shown)
    with modelshelf.Predictor(sidecar=url, loader=str) as predictor:
        predictor.load("m")
        stats = predictor.stats()
    for name, part in {
        "": stats,
        "predictor": stats["predictor"],
        "loaded": stats["loaded"][0],
    }.items():
        offers.update(f"a predictor's stats have {name}.{key}" for key in part)


def read_commands():
    def read_and_stop(parser):
        read_parser("modelshelf", parser)
        sys.exit()

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", read_and_stop),
        suppress(SystemExit),
    ):
        main()


def read_parser(command, parser):
    offers.add(command)
    for place, action in enumerate(a for a in parser._actions if not a.option_strings):
        offers.add(f"{command} takes an argument in place {place}")
        if action.required:
            demands.add((command, f"an argument in place {place}"))
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                read_parser(f"{command} {name}", inner)
    for action in parser._actions:
        for flag in action.option_strings:
            offers.add(f"{command} {flag}{'' if action.nargs == 0 else ' VALUE'}")
            if action.default not in (None, argparse.SUPPRESS):
                offers.add(f"{command} {flag} has the default {action.default}")
            if isinstance(action, argparse._AppendAction):
                offers.add(f"{command} {flag} can be repeated")
            if action.required:
                demands.add((command, flag))


def read_variables():
    """Those that the code spells out, and those whose names a command builds."""
    for package in modelshelf, modelshelf_sidecar:
        for file in Path(package.__path__[0]).rglob("*.py"):
            offers.update(f"the variable {name}" for name in VARIABLE.findall(file.read_text()))

    class Watched(dict):
        def get(self, name, default=None):
            if name.startswith("MODELSHELF_"):
                offers.add(f"{sys.argv[1]} reads {name}")
            return super().get(name, default)

    for command in "serve", "gateway":  # Each reads its settings, and then misses a source.
        sys.argv[1:] = [command]
        with mock.patch.object(os, "environ", Watched(os.environ)), suppress(SystemExit):
            main()


def gateway_routes():
    """The methods and the pattern of each. They are found by their class, wherever that lies."""
    for path in modules(importlib.import_module("modelshelf.gateway")):
        importlib.import_module(path)
    routes = [found for found in gc.get_objects() if type(found).__name__ == "Route"]
    return [(route.methods, route.path.pattern) for route in routes if hasattr(route, "methods")]


if __name__ == "__main__":
    if sys.argv[1] == "routes":
        print(json.dumps(gateway_routes()))
    else:
        read_objects(sys.argv[2])
        read_commands()
        read_variables()
        read_modules()
        print(json.dumps({"offers": sorted(offers), "demands": sorted(demands)}))

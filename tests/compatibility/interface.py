"""A release's public interface as plain sentences, read from its code while that runs."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.gateway import LOADER, Gateway
from support.helpers import write
from support.sidecar import Sidecar, ask, environment

_PROSE = "description", "summary", "title"
_TENSOR = {"name": "input", "datatype": "INT64", "shape": [1], "data": [1]}
_BODIES = {"/infer": {"inputs": [_TENSOR]}, "predict": {"instances": [1]}}


@dataclass
class Interface:
    """A later release may offer more. It may not demand more for what was offered before."""

    offers: set = field(default_factory=set)
    demands: set = field(default_factory=set)  # pairs of an offer and what its user must give

    def broken_by(self, later):
        gone = [f"gone: {offer}" for offer in self.offers - later.offers]
        new = later.demands - self.demands
        return sorted(gone + [f"{of} now needs {what}" for of, what in new if of in self.offers])


def read_interface(code, folder, gateway_requests):
    models = write(folder / "models", {"m/1/w": "echo"})
    with ExitStack() as stack:
        sidecar = Sidecar(["--models", models], folder / "cache", code.env).start()
        stack.callback(sidecar.kill)
        gateway = Gateway(["--sidecar", sidecar.url, *LOADER], folder / "gateway", code.env).start()
        stack.callback(gateway.kill)

        said = _inside(code, "python", sidecar.url)
        found = Interface(set(said["offers"]), set(map(tuple, said["demands"])))
        _read_openapi(found, sidecar)
        found.offers.update(_metrics(sidecar), _gateway_answers(gateway, gateway_requests))
        return found


def gateway_requests(code):
    """Every method and spelling of every route in that code, for version 1 of a model `m`."""
    requests = {
        (method, path)
        for methods, pattern in _inside(code, "routes")
        for method, path in product(methods, _spellings(pattern))
        if path.startswith("/")
    }
    assert requests, "the gateway's routes were not found: teach inside.py where they are now"
    return sorted(requests)


def _inside(code, *arguments):
    command = [sys.executable, "-P", Path(__file__).with_name("inside.py"), *arguments]
    done = subprocess.run(command, env=environment(code.env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _spellings(pattern):
    """Takes the pattern's choices apart one by one, the innermost first."""
    pattern = re.sub(r"\(\?P<name>.*?\)", "m", pattern)
    pattern = re.sub(r"\(\?P<version>.*?\)", "1", pattern)
    if found := re.search(r"\[(\w+)\]", pattern):
        choices = list(found[1])
    elif found := re.search(r"\(\?:([^()]*)\)(\??)", pattern):
        choices = found[1].split("|") + [""] * len(found[2])
    elif found := re.search(r"/\?", pattern):
        choices = ["/", ""]
    else:
        return [pattern]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [path for choice in choices for path in _spellings(before + choice + after)]


def _gateway_answers(gateway, requests):
    for method, path in requests:
        gateway.post("/v2/repository/models/m/load")  # An earlier request may have unloaded it.
        body = next((body for word, body in _BODIES.items() if word in path), {})
        reply = ask(gateway.port, method, path, body if method in ("POST", "PUT") else None, {})
        yield f"the gateway answers {method} {path} with {reply.status}"
        for keys, _ in _leaves(reply.json):
            yield f"the gateway answers {method} {path} with the field {'.'.join(keys)}"


def _read_openapi(found, sidecar):
    spec = sidecar.ask("GET", "/openapi.json").json
    schemas, sent = spec["components"]["schemas"], set()
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            found.offers.add(route := f"{method.upper()} {path}")
            for parameter in operation.pop("parameters", []):
                found.offers.update(_sentences(f"{route} takes {parameter['name']}", parameter))
                if parameter.get("required"):
                    found.demands.add((route, parameter["name"]))
            if operation.get("requestBody", {}).get("required"):
                found.demands.add((route, "a body"))
            found.offers.update(_sentences(route, operation))
            sent |= _schemas_in(operation.get("requestBody"), schemas)
    for name, schema in schemas.items():
        found.offers.update([f"the schema {name}", *_sentences(f"the schema {name}", schema)])
        if name in sent:
            found.demands.update((f"the schema {name}", key) for key in schema.get("required", []))


def _schemas_in(part, schemas):
    names = {value.rpartition("/")[2] for keys, value in _leaves(part) if keys[-1:] == ("$ref",)}
    return names.union(*(_schemas_in(schemas[name], schemas) for name in names))


def _sentences(subject, part):
    leaves = ((keys, value) for keys, value in _leaves(part) if keys[-1] not in _PROSE)
    return [f"{subject}: {'.'.join(keys)} = {value}" for keys, value in leaves]


def _leaves(part, keys=()):
    """Each plain value in some JSON, with the keys that lead to it. A list's order is let be."""
    if isinstance(part, dict):
        return [leaf for key, value in part.items() for leaf in _leaves(value, (*keys, key))]
    if isinstance(part, list):
        return [leaf for value in part for leaf in _leaves(value, keys)]
    return [(keys, part)]


def _metrics(sidecar):
    for family in text_string_to_metric_families(sidecar.ask("GET", "/metrics").json.decode()):
        for name, labels, *_ in family.samples:
            # A new label splits a series, which breaks the queries that join on it.
            yield f"the {family.type} {name} has the labels {sorted(labels)}"
            for label in labels.keys() - {"version"}:
                yield f"the {family.type} {name} has {label}={labels[label]}"

"""What --runtime names."""

import inspect
from typing import Any

from modelshelf_sidecar.contract.durations import parse_duration
from modelshelf_sidecar.contract.errors import BadRequest

from .. import servers
from ..runtimes._by_name import imported
from ..runtimes._interface import Runtime

_SERVERS = {
    "triton": "Triton",
    "tensorflow-serving": "TensorFlowServing",
    "torchserve": "TorchServe",
    "torchserve-handlers": "TorchServeHandlers",
}


def runtime_from(text: str) -> Runtime:
    """`triton=localhost:8000,folder=served`, or MODULE:NAME of a runtime or a function for one."""
    first, *rest = [part.strip() for part in text.split(",") if part.strip()] or [""]
    kind, _, address = first.partition("=")
    if (kind := kind.strip().lower().replace("_", "-")) in _SERVERS:
        return _server(kind, [f"address={address}"] * bool(address) + rest)
    if ":" not in first or address:
        raise BadRequest(
            f"--runtime takes one of {', '.join(_SERVERS)}, such as "
            "triton=localhost:8000,folder=served; or MODULE:NAME"
        )
    found = imported(first, "--runtime")
    if callable(found) and _needs_arguments(found):
        raise BadRequest(f"--runtime: {first} takes arguments; a function of a path is a --loader")
    made: Runtime = found() if callable(found) else found
    return made


def _needs_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False


def _server(kind: str, pairs: list[str]) -> Runtime:
    make = getattr(servers, _SERVERS[kind])
    signature, arguments = inspect.signature(make), dict(map(_argument, pairs))
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes = ", ".join(f"{key}=" for key in signature.parameters)
        raise BadRequest(f"--runtime {kind}: {error}; it takes {takes}") from None
    made: Runtime = make(**arguments)
    return made


def _argument(pair: str) -> tuple[str, object]:
    key, _, value = (part.strip() for part in pair.partition("="))
    if (key := key.lower().replace("-", "_")).endswith("_timeout"):
        return key, parse_duration(value)
    return key, int(value) if key == "max_models" and value.isdecimal() else value

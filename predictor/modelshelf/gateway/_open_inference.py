"""The Open Inference Protocol over REST, with Triton's extensions for binary and the repository."""

import asyncio
import math
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest, ModelNotReady

from .._protocols import tensors as protocol
from .._protocols.payloads import named_arrays, texts_if_possible
from ..runtimes._base import Spec
from ._inference import holding
from ._routes import MODEL, Call, json_response, parse_json, route

T = TypeVar("T")

MAX_TEXTS = 1 << 20  # in one tensor

_BY_POSITION = re.compile(r".*__(\d{1,4})")  # as Triton names TorchScript's inputs


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Request(msgspec.Struct):
    inputs: list[protocol.Tensor]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


class _Index(msgspec.Struct):
    ready: bool = False


class _Load(msgspec.Struct):
    parameters: dict[str, Any] | None = None


async def infer(call: Call) -> web.Response:
    head, binary = protocol.split(call.body, call.headers)
    request = _parsed(head, _Request)
    asked = {output.name: output.parameters or {} for output in request.outputs or ()}
    if any(parameters.get("classification") for parameters in asked.values()):
        raise BadRequest("the parameter classification is not served: ask for the scores")
    _check_sizes(request.inputs)
    arrays = protocol.decode(request.inputs, binary)
    async with holding(call) as held:
        output = await held.run(_input(arrays, held.inputs))
    names = list(held.outputs or asked)
    arrays = _chosen(named_arrays(output, names[0] if len(names) == 1 else None), asked)
    usual = (request.parameters or {}).get("binary_data_output")
    in_binary = [name for name in arrays if asked.get(name, {}).get("binary_data", usual)]
    message = {"model_name": call.name, "model_version": str(held.version), "id": request.id or ""}
    body, headers = protocol.encode(message, "outputs", arrays, in_binary)
    return web.Response(body=body, headers=headers)


async def server_metadata(call: Call) -> web.Response:
    extensions = ["binary_tensor_data", "model_repository"]
    return json_response({"name": "modelshelf", "version": _VERSION, "extensions": extensions})


async def live(call: Call) -> web.Response:
    return json_response({"live": True})


async def ready(call: Call) -> web.Response:
    if not call.gateway.is_ready:
        raise ModelNotReady("the gateway is preloading or stopping: ask again")
    return json_response({"ready": True})


async def model_metadata(call: Call) -> web.Response:
    """Only a loaded model can tell of its tensors."""
    async with holding(call) as held:
        versions = await call.gateway.repository.versions(call.name)
    tensors = {"inputs": _described(held.inputs), "outputs": _described(held.outputs)}
    about = {"name": call.name, "versions": list(map(str, versions)), "platform": "modelshelf"}
    return json_response(about | tensors)


async def model_ready(call: Call) -> web.Response:
    await call.gateway.repository.versions(call.name, call.version)
    return json_response({"name": call.name, "ready": True})


async def list_loaded(call: Call) -> web.Response:
    return json_response({"models": list(call.gateway.repository.loaded())})


async def index(call: Call) -> web.Response:
    repository = call.gateway.repository
    names = [] if _parsed(call.body or b"{}", _Index).ready else await repository.names()
    loaded = repository.loaded()
    entries = [{"name": name} for name in names if name not in loaded]
    entries += (
        {"name": name, "version": str(number), "state": "READY"}
        for name in loaded
        for number in loaded[name]
    )
    return json_response(sorted(entries, key=lambda entry: entry["name"]))


async def load(call: Call) -> web.Response:
    if _parsed(call.body or b"{}", _Load).parameters:
        raise BadRequest("a model's config and files come from its source: upload them there")
    await call.gateway.repository.load(call.name)
    return json_response({"name": call.name, "load": True})


async def unload(call: Call) -> web.Response:
    await asyncio.to_thread(call.gateway.repository.unload, call.name)
    return json_response({"name": call.name, "unload": True})


_VERSION = version("modelshelf")
ROUTES = [
    route("POST", f"/v2/models/{MODEL}/infer", infer),
    route("GET HEAD", "/v2/health/live", live, is_probe=True),
    route("GET HEAD", "/v2/health/ready", ready, is_probe=True),
    route("GET", "/v2", server_metadata),
    route("GET", "/v[12]/models", list_loaded),
    route("GET", f"/v2/models/{MODEL}/ready", model_ready),
    route("GET", f"/v2/models/{MODEL}", model_metadata),
    route("POST", "/v2/repository/index", index),
    route("POST", "/v2/repository/models/(?P<name>.+)/load", load),
    route("POST", "/v2/repository/models/(?P<name>.+)/unload", unload),
]


def _parsed(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.convert(parse_json(body), kind)
    except msgspec.ValidationError as error:
        raise BadRequest(f"the request is not of the Open Inference Protocol: {error}") from None


def _check_sizes(tensors: list[protocol.Tensor]) -> None:
    """Texts become lists, and a few bytes can describe vast empty ones."""
    for tensor in tensors:
        is_costly = tensor.datatype == "BYTES" or 0 in tensor.shape
        if is_costly and math.prod(filter(None, tensor.shape)) > MAX_TEXTS:
            raise BadRequest(f"the shape {tensor.shape} is over {MAX_TEXTS:,} items: send fewer")


def _input(arrays: dict[str, Any], named: Mapping[str, Spec]) -> Any:
    if not arrays:
        raise BadRequest("the request has no inputs: give at least one tensor")
    given = {name: texts_if_possible(a) if a.dtype.kind == "O" else a for name, a in arrays.items()}
    if len(given) == 1 and len(named) <= 1:
        return next(iter(given.values()))
    positions = {int(found[1]): name for name in given if (found := _BY_POSITION.fullmatch(name))}
    if len(positions) == len(given) and given.keys().isdisjoint(named):
        return tuple(given[positions[position]] for position in sorted(positions))
    return given


def _chosen(arrays: dict[str, Any], asked: Mapping[str, object]) -> dict[str, Any]:
    if unknown := [name for name in asked if name not in arrays]:
        raise BadRequest(f"the model has no output {unknown[0]!r:.80}: it gives {list(arrays)}")
    return {name: arrays[name] for name in asked or arrays}


def _described(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "datatype": protocol.DATATYPES.get(spec.dtype, "BYTES"),
            "shape": (-1,) if spec.shape is None else spec.shape,
        }
        for name, spec in specs.items()
    ]

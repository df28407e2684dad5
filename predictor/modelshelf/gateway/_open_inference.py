"""The Open Inference Protocol over REST, with Triton's extensions for binary and the repository."""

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
from ._inference import hold, run
from ._routes import MODEL, GatewayRequest, Route, json_response, parse_json

T = TypeVar("T")

MAX_TEXTS = 1 << 20  # in one tensor

_BY_POSITION = re.compile(r".*__(\d{1,4})")  # as Triton names TorchScript's inputs


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _InferenceRequest(msgspec.Struct):
    inputs: list[protocol.Tensor]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


class _Index(msgspec.Struct):
    ready: bool = False


class _Load(msgspec.Struct):
    parameters: dict[str, Any] | None = None


async def infer(request: GatewayRequest) -> web.Response:
    head, binary = protocol.split(request.body, request.headers)
    inference = _parsed(head, _InferenceRequest)
    asked = {output.name: output.parameters or {} for output in inference.outputs or ()}
    if any(parameters.get("classification") for parameters in asked.values()):
        raise BadRequest("the parameter classification is not served: ask for the scores")
    _check_sizes(inference.inputs)
    arrays = protocol.decode(inference.inputs, binary)
    async with hold(request) as model:
        output = await run(model, _input(arrays, model.description.inputs))
    names = list(model.description.outputs or asked)
    arrays = _chosen(named_arrays(output, names[0] if len(names) == 1 else None), asked)
    usual = (inference.parameters or {}).get("binary_data_output")
    in_binary = [name for name in arrays if asked.get(name, {}).get("binary_data", usual)]
    served = str(model.description.version)
    message = {"model_name": request.name, "model_version": served, "id": inference.id or ""}
    body, headers = protocol.encode(message, "outputs", arrays, in_binary)
    return web.Response(body=body, headers=headers)


async def server_metadata(request: GatewayRequest) -> web.Response:
    extensions = ["binary_tensor_data", "model_repository"]
    return json_response({"name": "modelshelf", "version": _VERSION, "extensions": extensions})


async def live(request: GatewayRequest) -> web.Response:
    return json_response({"live": True})


async def ready(request: GatewayRequest) -> web.Response:
    if not request.gateway.is_ready:
        raise ModelNotReady("the gateway is preloading or stopping: ask again")
    return json_response({"ready": True})


async def model_metadata(request: GatewayRequest) -> web.Response:
    """Only a loaded model can tell of its tensors."""
    async with hold(request) as model:
        versions = await request.gateway.models.versions(request.name)
    inputs, outputs = model.description.inputs, model.description.outputs
    tensors = {"inputs": _described(inputs), "outputs": _described(outputs)}
    about = {"name": request.name, "versions": list(map(str, versions)), "platform": "modelshelf"}
    return json_response(about | tensors)


async def model_ready(request: GatewayRequest) -> web.Response:
    if not request.gateway.models.is_loaded(request.name, request.version):
        await request.gateway.models.versions(request.name, request.version)
    return json_response({"name": request.name, "ready": True})


async def list_loaded(request: GatewayRequest) -> web.Response:
    return json_response({"models": list(request.gateway.models.loaded())})


async def index(request: GatewayRequest) -> web.Response:
    models = request.gateway.models
    names = [] if _parsed(request.body or b"{}", _Index).ready else await models.names()
    loaded = models.loaded()
    entries = [{"name": name} for name in names if name not in loaded]
    entries += (
        {"name": name, "version": str(number), "state": "READY"}
        for name in loaded
        for number in loaded[name]
    )
    return json_response(sorted(entries, key=lambda entry: entry["name"]))


async def load(request: GatewayRequest) -> web.Response:
    if _parsed(request.body or b"{}", _Load).parameters:
        raise BadRequest("a model's config and files come from its source: upload them there")
    await request.gateway.models.load(request.name)
    return json_response({"name": request.name, "load": True})


async def unload(request: GatewayRequest) -> web.Response:
    await request.gateway.models.unload_async(request.name)
    return json_response({"name": request.name, "unload": True})


_VERSION = version("modelshelf")
ROUTES = [
    Route("POST", f"/v2/models/{MODEL}/infer", infer),
    Route("GET HEAD", "/v2/health/live", live, is_open=True),
    Route("GET HEAD", "/v2/health/ready", ready, is_open=True),
    Route("GET", "/v2", server_metadata),
    Route("GET", "/v[12]/models", list_loaded),
    Route("GET", f"/v2/models/{MODEL}/ready", model_ready),
    Route("GET", f"/v2/models/{MODEL}", model_metadata),
    Route("POST", "/v2/repository/index", index),
    Route("POST", "/v2/repository/models/(?P<name>.+)/load", load),
    Route("POST", "/v2/repository/models/(?P<name>.+)/unload", unload),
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

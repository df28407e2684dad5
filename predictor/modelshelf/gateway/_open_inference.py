"""The Open Inference Protocol over REST, with Triton's extensions for binary and the repository."""

import math
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, TypeVar

import msgspec

from modelshelf_sidecar.contract.errors import BadRequest, ModelNotReady

from .._inference import answer_in_tensors
from .._models.host import ModelHost
from .._models.jobs import LocalModel
from .._protocols import tensors as protocol
from .._protocols.bodies import parse_json
from .._protocols.payloads import NamedTensors
from .._protocols.signature import Spec
from ._routes import MODEL, Answer, GatewayRequest, Route, json_answer

T = TypeVar("T")

MAX_TEXTS = 1 << 20  # in one tensor
MAX_OPTIONS_BYTES = 1 << 20
NO_UPLOADS = "a model's config and files come from its source: upload them there"
SERVER = {
    "name": "modelshelf",
    "version": version("modelshelf"),
    "extensions": ["binary_tensor_data", "model_repository"],
}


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


async def infer(request: GatewayRequest) -> Answer:
    return await request.run(_infer, request.headers.get(protocol.JSON_LENGTH))


def _infer(model: LocalModel, sent: bytes, json_length: str | None) -> Answer:
    head, binary = protocol.split(sent, json_length)
    arrays = outputs_for(model, inference := as_request(parse_json(head)), binary)
    asked = {output.name: output.parameters or {} for output in inference.outputs or ()}
    usual = (inference.parameters or {}).get("binary_data_output")
    in_binary = [name for name in arrays if asked.get(name, {}).get("binary_data", usual)]
    served = str(model.description.version)
    message = {"model_name": model.name, "model_version": served, "id": inference.id or ""}
    body, headers = protocol.encode(message, "outputs", arrays, in_binary)
    return Answer(body, headers, request_id=inference.id)


def as_request(parsed: object) -> _InferenceRequest:
    return _converted(parsed, _InferenceRequest)


def outputs_for(
    model: LocalModel, inference: _InferenceRequest, binary: memoryview
) -> dict[str, Any]:
    """Runs the model on a parsed request, for REST and for gRPC."""
    asked = {output.name: output.parameters or {} for output in inference.outputs or ()}
    if any(parameters.get("classification") for parameters in asked.values()):
        raise BadRequest("the parameter classification is not served: ask for the scores")
    _check_sizes(inference.inputs)
    parameters = inference.parameters or {}
    tensors = NamedTensors(
        protocol.decode(inference.inputs, binary),
        {t.name: t.parameters.content_type for t in inference.inputs if t.parameters},
        are_columns=parameters.get("content_type") == "pd",
    )
    return answer_in_tensors(model, tensors, parameters, list(asked))


async def server_metadata(request: GatewayRequest) -> Answer:
    return json_answer(SERVER)


async def live(request: GatewayRequest) -> Answer:
    request.gateway.check_alive()
    return json_answer({"live": True})


async def ready(request: GatewayRequest) -> Answer:
    if why := request.gateway.why_not_ready:
        raise ModelNotReady(f"{why}: ask again")
    return json_answer({"ready": True})


async def model_metadata(request: GatewayRequest) -> Answer:
    return json_answer(await about_model(request))


async def about_model(request: GatewayRequest) -> dict[str, Any]:
    """Only a loaded model can tell of its tensors."""
    async with request.hold() as model:
        versions = await request.gateway.models.versions(request.name)
    signature = model.description.signature
    tensors = {"inputs": _described(signature.inputs), "outputs": _described(signature.offered)}
    about = {"name": request.name, "versions": list(map(str, versions)), "platform": "modelshelf"}
    return about | tensors


async def model_ready(request: GatewayRequest) -> Answer:
    if not request.gateway.models.is_loaded(request.name, request.version):
        await request.versions()
    return json_answer({"name": request.name, "ready": True})


async def list_loaded(request: GatewayRequest) -> Answer:
    return json_answer({"models": list(request.gateway.models.loaded())})


async def index(request: GatewayRequest) -> Answer:
    return json_answer(await index_of(request.gateway.models, _options(request, _Index).ready))


async def index_of(models: ModelHost, only_loaded: bool) -> list[dict[str, str]]:
    names = [] if only_loaded else await models.names()
    loaded = models.loaded()
    entries = [{"name": name} for name in names if name not in loaded]
    entries += (
        {"name": name, "version": str(number), "state": "READY"}
        for name in loaded
        for number in loaded[name]
    )
    return sorted(entries, key=lambda entry: entry["name"])


async def load(request: GatewayRequest) -> Answer:
    if _options(request, _Load).parameters:
        raise BadRequest(NO_UPLOADS)
    await request.gateway.models.load(request.name)
    return json_answer({"name": request.name, "load": True})


async def unload(request: GatewayRequest) -> Answer:
    await request.gateway.models.unload_async(request.name)
    return json_answer({"name": request.name, "unload": True})


ROUTES = [
    Route("POST", f"/v2/models/{MODEL}/infer", infer, is_prediction=True),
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


def _converted(parsed: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(parsed, kind)
    except msgspec.ValidationError as error:
        raise BadRequest(f"the request is not of the Open Inference Protocol: {error}") from None


def _options(request: GatewayRequest, kind: type[T]) -> T:
    """They are parsed on the event loop, so they must be small."""
    if len(request.body) > MAX_OPTIONS_BYTES:
        raise BadRequest(f"this route takes at most {MAX_OPTIONS_BYTES >> 20} MiB, and no files")
    return _converted(parse_json(request.body or b"{}"), kind)


def _check_sizes(tensors: list[protocol.Tensor]) -> None:
    """Texts become Python lists, and a shape like [1000000000, 0] would make a vast one."""
    for tensor in tensors:
        is_costly = tensor.datatype == "BYTES" or 0 in tensor.shape
        if is_costly and math.prod(filter(None, tensor.shape)) > MAX_TEXTS:
            raise BadRequest(f"the shape {tensor.shape} is over {MAX_TEXTS:,} items: send fewer")


def _described(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "datatype": protocol.DATATYPES.get(spec.dtype, "BYTES"),
            "shape": (-1,) if spec.shape is None else spec.shape,
        }
        for name, spec in specs.items()
    ]

"""The service's calls. Each does what its REST route does, and takes and gives bytes."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import BadRequest, ModelNotFound
from modelshelf_sidecar.contract.names import parse_name, parse_version

from .. import _open_inference as rest
from .._routes import GatewayRequest
from . import messages
from .infer import infer

# ModelMesh's clients name the model there. With -bin, the name need not be ASCII.
_NAME_KEYS = [f"mm-{kind}-id{end}" for kind in ("vmodel", "model") for end in ("", "-bin")]


class Call(NamedTuple):
    handler: Callable[[GatewayRequest], Awaitable[bytes]]
    is_open: bool = False  # It needs no token, and answers under any load.


def name_the_model(request: GatewayRequest) -> Any:
    """Only the message's head is parsed here, and that is returned."""
    head = messages.parsed("Model", request.body)
    name = next(filter(None, map(request.headers.get, _NAME_KEYS)), head.name)
    if not name:
        raise BadRequest("no model is named: give its name, or the metadata mm-vmodel-id")
    request.name, request.version = parse_name(name), parse_version(head.version or None)
    return head


async def model_infer(request: GatewayRequest) -> bytes:
    return (await request.run(infer)).body


async def server_live(request: GatewayRequest) -> bytes:
    return messages.packed("Flag", value=not request.gateway.models.outage())


async def server_ready(request: GatewayRequest) -> bytes:
    return messages.packed("Flag", value=not request.gateway.why_not_ready)


async def server_metadata(request: GatewayRequest) -> bytes:
    return messages.packed("ServerMetadata", **rest.SERVER)


async def model_ready(request: GatewayRequest) -> bytes:
    name_the_model(request)
    try:
        await rest.model_ready(request)
    except ModelNotFound:
        return messages.packed("Flag", value=False)
    return messages.packed("Flag", value=True)


async def model_metadata(request: GatewayRequest) -> bytes:
    name_the_model(request)
    return messages.packed("ModelMetadata", **await rest.about_model(request))


async def repository_index(request: GatewayRequest) -> bytes:
    only_loaded = messages.parsed("IndexRequest", request.body).ready
    return messages.packed("Index", models=await rest.index_of(request.gateway.models, only_loaded))


async def repository_load(request: GatewayRequest) -> bytes:
    if _name_in_repository_call(request).parameters:
        raise BadRequest(rest.NO_UPLOADS)
    await request.gateway.models.load(request.name)
    return messages.packed("LoadResponse", name=request.name, done=True)


async def repository_unload(request: GatewayRequest) -> bytes:
    _name_in_repository_call(request)
    await request.gateway.models.unload_async(request.name)
    return messages.packed("LoadResponse", name=request.name, done=True)


def _name_in_repository_call(request: GatewayRequest) -> Any:
    sent = messages.parsed("LoadRequest", request.body)
    request.name = parse_name(sent.second or sent.first)
    return sent


_REPOSITORY = {
    "RepositoryIndex": Call(repository_index),
    "RepositoryModelLoad": Call(repository_load),
    "RepositoryModelUnload": Call(repository_unload),
}
_SERVICES = {
    "inference.GRPCInferenceService": {
        "ModelInfer": Call(model_infer),
        "ServerLive": Call(server_live, is_open=True),
        "ServerReady": Call(server_ready, is_open=True),
        "ServerMetadata": Call(server_metadata),
        "ModelReady": Call(model_ready),
        "ModelMetadata": Call(model_metadata),
        **_REPOSITORY,
    },
    "inference.model_repository.ModelRepositoryService": _REPOSITORY,  # MLServer's older clients
}
CALLS = {f"/{s}/{name}": call for s, calls in _SERVICES.items() for name, call in calls.items()}

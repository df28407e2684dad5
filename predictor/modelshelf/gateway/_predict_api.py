"""`POST /v1/models/NAME:predict`, as TensorFlow Serving and KServe have it."""

import base64
from typing import Any

from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest

from .._protocols.payloads import are_rows, as_rows, columns, plain
from ._inference import hold, run, run_on_each
from ._routes import MODEL, GatewayRequest, Route, json_response, parse_json

_ANSWERS = {"instances": "predictions", "inputs": "outputs"}


async def predict(request: GatewayRequest) -> web.Response:
    body = parse_json(request.body, object_hook=_bytes_from_base64)
    if not isinstance(body, dict) or len(keys := _ANSWERS.keys() & body.keys()) != 1:
        raise BadRequest('send JSON with either "instances", a list of examples, or "inputs"')
    if body.get("signature_name") not in (None, "", "serving_default"):
        raise BadRequest("a model is served with one signature: leave signature_name out")
    input = body[key := keys.pop()]
    if key == "instances" and not isinstance(input, list):
        raise BadRequest('"instances" must be a list, with an entry for each example')
    async with hold(request) as model:
        by_rows = key == "instances" and model.description.takes_tensors
        takes_columns = by_rows and model.description.kind != "table" and are_rows(input)
        call = run_on_each if key == "instances" else run
        output = await call(model, columns(input) if takes_columns else input)
    if isinstance(output := plain(output), dict) and by_rows and _are_columns(output, input):
        output = as_rows(output)
    return json_response({_ANSWERS[key]: output})


async def status(request: GatewayRequest) -> web.Response:
    """It has the fields of both servers. A version is available if a request could load it."""
    versions = await request.gateway.models.versions(request.name, request.version)
    states = [
        {
            "version": str(n),
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
        for n in reversed(versions)
        if request.version in (None, n)
    ]
    return json_response({"name": request.name, "ready": True, "model_version_status": states})


async def alive(request: GatewayRequest) -> web.Response:
    return json_response({"status": "alive"})


ROUTES = [
    Route("POST", f"/v1/models/{MODEL}(?::|%3[Aa])predict", predict),
    Route("GET", f"/v1/models/{MODEL}", status),
    Route("GET HEAD", "", alive, is_open=True),
]


def _bytes_from_base64(entry: dict[str, Any]) -> Any:
    if len(entry) == 1 and isinstance(text := entry.get("b64"), str):
        return base64.b64decode(text)
    return entry


def _are_columns(output: dict[str, Any], rows: list[Any]) -> bool:
    return all(isinstance(column, list) and len(column) == len(rows) for column in output.values())

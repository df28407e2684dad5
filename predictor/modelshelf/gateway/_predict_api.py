"""`POST /v1/models/NAME:predict`, as TensorFlow Serving and KServe have it."""

from aiohttp import web

from .._inference import answer_in_json
from .._protocols.bodies import PREDICT_KEYS, parse_body, request_in
from ._routes import MODEL, GatewayRequest, Route, json_response


async def predict(request: GatewayRequest) -> web.Response:
    asked = request_in(body := parse_body(request.body), PREDICT_KEYS)
    async with request.hold() as model:
        output = await answer_in_json(model, asked)
    return json_response({"predictions" if "instances" in body else "outputs": output})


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

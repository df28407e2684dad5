"""`POST /v1/models/NAME:predict`, as TensorFlow Serving and KServe have it."""

from .._inference import answer_in_json
from .._models.jobs import LocalModel
from .._protocols.bodies import PREDICT_KEYS, parse_body, request_in
from ._routes import MODEL, Answer, GatewayRequest, Route, json_answer


async def predict(request: GatewayRequest) -> Answer:
    return await request.run(_predict)


def _predict(model: LocalModel, sent: bytes) -> Answer:
    output = answer_in_json(model, request_in(body := parse_body(sent), PREDICT_KEYS))
    return json_answer({"predictions" if "instances" in body else "outputs": output})


async def status(request: GatewayRequest) -> Answer:
    """It has the fields of both servers. A version is available if a request could load it."""
    versions = await request.versions()
    states = [
        {
            "version": str(n),
            "state": "AVAILABLE",
            "status": {"error_code": "OK", "error_message": ""},
        }
        for n in reversed(versions)
    ]
    return json_answer({"name": request.name, "ready": True, "model_version_status": states})


async def alive(request: GatewayRequest) -> Answer:
    request.gateway.check_alive()
    return json_answer({"status": "alive"})


ROUTES = [
    Route("POST", f"/v1/models/{MODEL}(?::|%3[Aa])predict", predict, is_prediction=True),
    Route("GET", f"/v1/models/{MODEL}", status),
    Route("GET HEAD", "", alive, is_open=True),
]

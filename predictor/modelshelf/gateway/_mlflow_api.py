"""`POST /invocations/NAME`, with the bodies of MLflow's scoring server."""

from aiohttp import web

from modelshelf_sidecar.contract.errors import BadRequest

from .._inference import answer_in_json
from .._protocols.bodies import MLFLOW_KEYS, parse_body, request_in, table_in_csv
from .._protocols.payloads import Request
from ._routes import MODEL, GatewayRequest, Route, json_response


async def invoke(request: GatewayRequest) -> web.Response:
    kind = request.headers.get("Content-Type", "").lower()
    if "parquet" in kind:
        raise BadRequest("Parquet is not served: send JSON, or CSV as text/csv")
    if "csv" in kind:
        asked = Request(table_in_csv(request.body))
    else:
        asked = request_in(parse_body(request.body), MLFLOW_KEYS)
    async with request.hold() as model:
        return json_response({"predictions": await answer_in_json(model, asked)})


ROUTES = [Route("POST", f"/invocations/{MODEL}", invoke)]

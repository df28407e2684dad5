"""`POST /invocations/NAME`, with the bodies of MLflow's scoring server."""

from modelshelf_sidecar.contract.errors import BadRequest

from .._inference import answer_in_json
from .._models.jobs import LocalModel
from .._protocols.bodies import MLFLOW_KEYS, parse_body, request_in, table_in_csv
from .._protocols.payloads import Request
from ._routes import MODEL, Answer, GatewayRequest, Route, json_answer


async def invoke(request: GatewayRequest) -> Answer:
    kind = request.headers.get("Content-Type", "").lower()
    if "parquet" in kind:
        raise BadRequest("Parquet is not served: send JSON, or CSV as text/csv")
    return await request.run(_invoke, "csv" in kind)


def _invoke(model: LocalModel, body: bytes, is_csv: bool) -> Answer:
    asked = Request(table_in_csv(body)) if is_csv else request_in(parse_body(body), MLFLOW_KEYS)
    return json_answer({"predictions": answer_in_json(model, asked)})


ROUTES = [Route("POST", f"/invocations/{MODEL}", invoke, is_prediction=True)]

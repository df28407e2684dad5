"""The sidecar's routes that add and remove a model, for a gateway whose sidecar is its own."""

import msgspec

from modelshelf_sidecar.contract.errors import BadRequest

from ._routes import Answer, GatewayRequest, Route, json_answer

_MAX_BODY_BYTES = 64 << 10


class _Source(msgspec.Struct, forbid_unknown_fields=True):
    uri: str


async def add(request: GatewayRequest) -> Answer:
    try:
        source = msgspec.json.decode(
            request.body[:_MAX_BODY_BYTES].decode("utf-8-sig"), type=_Source
        )
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        raise BadRequest('the body must be like {"uri": "s3://bucket/models/churn"}') from None
    return json_answer(await request.gateway.models.add(request.name, source.uri))


async def remove(request: GatewayRequest) -> Answer:
    return json_answer(await request.gateway.models.remove(request.name))


ROUTES = [
    Route("PUT", "/v1/models/(?P<name>.+)/source", add),
    Route("DELETE", "/v1/models/(?P<name>.+)/source", remove),
]

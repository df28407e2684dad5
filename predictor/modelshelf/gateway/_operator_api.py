"""`/metrics` and the live page."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.shared import page

from ._routes import Answer, GatewayRequest, Route

_EXPOSITION = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_SIDECAR_SECONDS = 5


async def metrics(own_text: Callable[[], bytes], request: GatewayRequest) -> Answer:
    """It adds the metrics of the gateway's own sidecar, whose socket no scraper can reach."""
    models = request.gateway.models
    text = await models.in_thread(own_text)
    if request.gateway.has_own_sidecar:
        with suppress(ModelShelfError):
            theirs = await models.get_from_sidecar("/metrics", _SIDECAR_SECONDS)
            lines = theirs.body.splitlines(keepends=True) if theirs.status == 200 else []
            text += b"".join(line for line in lines if b"modelshelf_" in line[:20])
    return Answer(text, _EXPOSITION)


async def show_page(request: GatewayRequest) -> Answer:
    return Answer(page.HTML, {"Content-Type": "text/html; charset=utf-8", **page.HEADERS})


async def page_data(request: GatewayRequest) -> Answer:
    target = f"/v1/overview?{request.query}"
    answer = await request.gateway.models.get_from_sidecar(target, _SIDECAR_SECONDS)
    return Answer(answer.body, {"Content-Type": "application/json"}, answer.status)


def routes(own_metrics: Callable[[], bytes]) -> list[Route]:
    return [
        Route("GET HEAD", "/metrics", partial(metrics, own_metrics), is_logged=False),
        Route("GET HEAD", "/ui", show_page, is_open=True),
        Route("GET", "(?:/ui)?/v1/overview", page_data, is_logged=False),
    ]

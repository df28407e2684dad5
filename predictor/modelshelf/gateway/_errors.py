"""Turns an error into an answer for the caller, and a line for the operator."""

import logging

from aiohttp import web

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.shared.http_server.router import ErrorAnswer, answer_for
from modelshelf_sidecar.shared.text import one_line

from .._protocols.messages import MAX_MESSAGE, for_callers, model_failure, with_flags
from ._routes import json_response

log = logging.getLogger("modelshelf")


def error_response(request: web.BaseRequest, name: str, error: BaseException) -> web.Response:
    answer = answer_for(error)
    if answer is None:  # The model raised it, and its author needs the place.
        log.exception("failed on %s %r", request.method, request.path)
        answer = ErrorAnswer(500, ModelShelfError.code, model_failure(error), {})
    elif isinstance(error, ModelShelfError):
        message = for_callers(error, name)
        # Anyone can ask for any number of unknown names, and the sidecar logs those within limits.
        if answer.status == 500 or (message != answer.message and answer.status > 404):
            log.warning("%d for %r: %s", answer.status, name, with_flags(one_line(answer.message)))
        answer = answer._replace(message=message)
    message = with_flags(answer.message)[:MAX_MESSAGE]
    body: dict[str, object] = {"error": message}
    if (path := request.rel_url.raw_path).startswith("/predictions/"):  # as TorchServe has it
        body = {"code": answer.status, "type": type(error).__name__, "message": message}
    elif path.startswith("/invocations"):  # as MLflow has it
        body |= {"error_code": answer.code.upper(), "message": message}
    response = json_response(body, answer.status)
    response.headers.update(answer.headers)
    return response

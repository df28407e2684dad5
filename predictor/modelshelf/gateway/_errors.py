"""Turns an error into an answer for the caller, and a line for the operator."""

import logging

from aiohttp import web

from modelshelf_sidecar.contract.errors import ModelShelfError
from modelshelf_sidecar.shared.http_server.router import ErrorAnswer, answer_for
from modelshelf_sidecar.shared.text import one_line

from .._models.jobs import ModelFailed
from .._protocols.messages import MAX_MESSAGE, for_callers, with_flags, without_places
from ._routes import Answer, json_answer

log = logging.getLogger("modelshelf")


def explained(error: Exception, name: str, what: str) -> ErrorAnswer:
    """`what` is the request, for the log."""
    answer = answer_for(error)
    if answer is None:
        log.exception("failed on %s", one_line(what))
        message = without_places(f"the gateway failed with {type(error).__name__}: {error}")
        answer = ErrorAnswer(500, ModelShelfError.code, message, {})
    elif isinstance(error, ModelShelfError):
        message = for_callers(error, name)
        # Anyone can ask for any number of unknown names, and the sidecar logs those within limits.
        is_notable = answer.status == 500 or (message != answer.message and answer.status > 404)
        if is_notable and not isinstance(error, ModelFailed):
            log.warning("%d for %r: %s", answer.status, name, with_flags(one_line(answer.message)))
        answer = answer._replace(message=message)
    return answer._replace(message=with_flags(answer.message)[:MAX_MESSAGE])


def error_answer(request: web.BaseRequest, name: str, error: Exception) -> Answer:
    answer = explained(error, name, f"{request.method} {request.path}")
    message = answer.message
    body: dict[str, object] = {"error": message}
    if (path := request.rel_url.raw_path).startswith("/predictions/"):  # as TorchServe has it
        kind = error.kind if isinstance(error, ModelFailed) else type(error).__name__
        body = {"code": answer.status, "type": kind, "message": message}
    elif path.startswith("/invocations"):  # as MLflow has it
        body |= {"error_code": answer.code.upper(), "message": message}
    plain = json_answer(body, answer.status)
    return plain._replace(headers={**plain.headers, **answer.headers})

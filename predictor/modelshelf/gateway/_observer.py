"""Notes each request when it ends: in the metrics, the model's status and the access log."""

import logging
import re
import secrets
import time

from modelshelf_sidecar.contract.errors import (
    CacheFull,
    InvalidModel,
    ModelNotReady,
    ModelShelfError,
    ModelTooLarge,
)

from .._models.host import ModelHost
from ._metrics import UNKNOWN, Metrics
from ._routes import GatewayRequest

log = logging.getLogger("modelshelf")

HUNG_UP = 499  # as nginx has it

_USABLE_ID = re.compile(r"[ -~]{1,200}")
_ONLY_OF_MODELS_THAT_EXIST = InvalidModel, ModelTooLarge, CacheFull


class Observer:
    def __init__(self, models: ModelHost, has_access_log: bool) -> None:
        self.metrics = Metrics(models)
        self._traffic, self._has_access_log = models.traffic, has_access_log

    def id_for(self, given: str | None) -> str | None:
        """The caller's request id, if it fits in a header. Else a new one, if there is a log."""
        if given and _USABLE_ID.fullmatch(given):
            return given
        return secrets.token_hex(8) if self._has_access_log else None

    def count(self, request: GatewayRequest, status: int, error: Exception | None) -> None:
        """Counts a prediction. Only a real model gets its own series, so typos add none."""
        name, seconds, metrics = request.name, time.monotonic() - request.began, self.metrics
        is_known = (
            request.served_by is not None
            or name in self._traffic
            or isinstance(error, _ONLY_OF_MODELS_THAT_EXIST)
        )
        metrics.count_request(name if is_known else UNKNOWN, status, seconds)
        if request.queue_seconds is not None:
            metrics.queue_seconds.observe(request.queue_seconds)
            for size in request.batch_sizes:
                metrics.batch_sizes.observe(size)
        if status < 400:
            if is_known:
                self._traffic.count_answer(name, None if request.had_to_load else seconds)
            return
        metrics.waits_timed_out += (
            isinstance(error, ModelNotReady) and seconds >= request.gateway.timeouts.model
        )
        if is_known:
            self._traffic.count_error(name, status, _described(error, status))

    def log(self, request: GatewayRequest, what: str, status: int, request_id: str | None) -> None:
        if not self._has_access_log:
            return
        seconds, version = time.monotonic() - request.began, request.served_by
        facts = {
            "event": "request",
            "model": request.name or None,
            "version": version,
            "code": status,
            "seconds": round(seconds, 6),
            "loaded": request.had_to_load,
            "request_id": request_id,
        }
        log.info(
            "%.300s %d in %.1f ms model=%r version=%s loaded=%s request_id=%r",
            *(what, status, seconds * 1000, request.name, "-" if version is None else version),
            *("yes" if request.had_to_load else "no", request_id),
            extra={"facts": facts},
        )


def _described(error: Exception | None, status: int) -> str:
    if error is None:
        return "the caller hung up" if status == HUNG_UP else "its handler gave that status"
    return str(error) if isinstance(error, ModelShelfError) else getattr(error, "text", repr(error))

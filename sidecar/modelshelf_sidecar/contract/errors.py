"""The errors, the same classes on both sides of the wire."""

from typing import ClassVar


class ModelShelfError(Exception):
    """The base of every error that modelshelf raises. The message says what to do."""

    code: ClassVar[str] = "internal"
    _status: ClassVar[int] = 500


class BadRequest(ModelShelfError):
    """A name, version, address or setting is not valid."""

    code, _status = "bad_request", 400


class Forbidden(ModelShelfError):
    """The sidecar refuses this caller."""

    code, _status = "forbidden", 403


class Unauthorized(Forbidden):
    code, _status = "unauthorized", 401


class ModelNotFound(ModelShelfError):
    """The source has no such model or version."""

    code, _status = "not_found", 404


class ModelInUse(ModelShelfError):
    """A lease or a pin holds the model."""

    code, _status = "in_use", 409


class InvalidModel(ModelShelfError):
    """The model's files cannot be served as they are."""

    code, _status = "invalid_model", 422


class ChecksumMismatch(InvalidModel):
    """A file differs from its checksum."""

    code = "checksum_mismatch"


class UpstreamError(ModelShelfError):
    """The source is unreachable, or denies access."""

    code, _status = "upstream_unavailable", 502


class UpstreamDenied(UpstreamError):
    code = "upstream_denied"


class CacheFull(ModelShelfError):
    """The model would fit, but what fills the cache is in use. Worth a retry."""

    code, _status = "cache_full", 503


class ModelNotReady(ModelShelfError):
    """The timeout passed first. The work goes on, so a retry picks it up."""

    code, _status = "not_ready", 503


class ModelTooLarge(ModelShelfError):
    """The model can never fit in the budget."""

    code, _status = "too_large", 507


class SidecarUnavailable(ModelShelfError):
    """The sidecar gave no answer."""

    code, _status = "sidecar_unavailable", 503


class ServerUnavailable(ModelShelfError):
    """A model server gave no answer, or is not set up to take models."""

    code, _status = "server_unavailable", 503


_BY_CODE = {
    kind.code: kind
    for kind in tuple(globals().values())
    if isinstance(kind, type) and issubclass(kind, ModelShelfError)
}


def error_for(code: str, message: str) -> ModelShelfError:
    return _BY_CODE.get(code, ModelShelfError)(message)


def status_of(error: ModelShelfError | type[ModelShelfError]) -> int:
    return error._status

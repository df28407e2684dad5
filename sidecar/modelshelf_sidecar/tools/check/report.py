"""What `modelshelf check --json` prints."""

from typing import Literal, TypedDict

from ...contract.errors import ModelShelfError


class Finding(TypedDict):
    model: str | None
    code: str | None  # that of the error it leads to; None for a warning
    message: str


class VersionFound(TypedDict):
    version: int
    format: str | None
    bytes: int | None  # None if the server does not say
    files: int


class ModelFound(TypedDict):
    name: str
    latest: int | None
    versions: list[VersionFound]


class Report(TypedDict):
    address: str
    read_as: str | None
    endpoint: str | None
    identity: str | None
    proxy: str | None
    holds: Literal["a repository", "one model"] | None
    models: list[ModelFound]
    unexamined: int  # models past the limit
    findings: list[Finding]


def finding(what: ModelShelfError | str, model: str | None = None) -> Finding:
    """An error keeps its code, and a plain text becomes a warning."""
    return {
        "model": model,
        "code": None if isinstance(what, str) else what.code,
        "message": str(what),
    }

"""What the registry says of its models, and where a version's files lie."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from msgspec import Struct

from ...contract.errors import InvalidModel
from ..http.faults import Gone
from .server import Server

_PAGE = 1000
_MAX_INDIRECTIONS = 5


class Alias(Struct, frozen=True):
    alias: str
    version: int


class ModelVersion(Struct, frozen=True):
    version: int
    name: str = ""
    creation_timestamp: int = 0
    current_stage: str = "None"
    status: str = "READY"


class RegisteredModel(Struct, frozen=True):
    """Moving an alias leaves the timestamp as it was. Adding or deleting a version changes it."""

    name: str
    creation_timestamp: int = 0
    last_updated_timestamp: int = 0
    aliases: tuple[Alias, ...] = ()
    latest_versions: tuple[ModelVersion, ...] = ()  # one for each stage


class _Models(Struct):
    registered_models: list[RegisteredModel] = []
    next_page_token: str = ""


class _OneModel(Struct):
    registered_model: RegisteredModel


class _Versions(Struct):
    model_versions: list[ModelVersion] = []
    next_page_token: str = ""


class _Place(Struct):
    artifact_uri: str


class _Info(Struct):
    info: _Place


class _Run(Struct):
    run: _Info


class _LoggedModel(Struct):
    model: _Info


def all_models(registry: Server) -> Iterator[RegisteredModel]:
    """A page's token is an offset, so a model can be skipped while others come or go."""
    route, more = "mlflow/registered-models/search", dict[str, str]()
    while True:
        page = registry.ask(route, _Models, max_results=_PAGE, **more)
        yield from page.registered_models
        if not page.next_page_token:
            return
        more = {"page_token": page.next_page_token}


def model_named(registry: Server, name: str) -> RegisteredModel | None:
    try:
        return registry.ask("mlflow/registered-models/get", _OneModel, name=name).registered_model
    except Gone:
        return None


def ready_versions(registry: Server, name: str) -> Iterator[ModelVersion]:
    # A filter has no way to escape a quote, so any character may stand in its place.
    pattern = re.sub(r"""['"\\`]""", "_", name)
    query = {"filter": f"name {'=' if pattern == name else 'LIKE'} '{pattern}'"}
    while True:
        page = registry.ask("mlflow/model-versions/search", _Versions, max_results=_PAGE, **query)
        yield from (v for v in page.model_versions if v.name == name and v.status == "READY")
        if not page.next_page_token:
            return
        query["page_token"] = page.next_page_token


def artifact_uri(registry: Server, tracking: Server, name: str, version: int | str) -> str:
    """A version may stand for a run's files, a logged model's, or another version's."""
    uri = f"models:/{name}/{version}"
    for _ in range(_MAX_INDIRECTIONS):
        scheme, _, rest = uri.partition(":")
        first, _, below = rest.strip("/").partition("/")
        if scheme == "runs":
            place = tracking.ask("mlflow/runs/get", _Run, run_id=first).run.info
            uri = f"{place.artifact_uri.rstrip('/')}/{below}"
        elif scheme != "models":
            return uri
        elif below:
            route = "mlflow/model-versions/get-download-uri"
            uri = registry.ask(route, _Place, name=first, version=below).artifact_uri
        else:
            route = f"mlflow/logged-models/{quote(first, safe='')}"
            uri = tracking.ask(route, _LoggedModel).model.info.artifact_uri
    raise InvalidModel(f"version {version} of {name!r} leads in a circle: register it anew")

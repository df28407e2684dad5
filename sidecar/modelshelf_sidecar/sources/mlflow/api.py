"""What the registry says of its models, and where a version's files lie."""

import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

from msgspec import Struct, field

from ...contract.errors import InvalidModel
from ..http.faults import Gone
from .server import Invalid, Server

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


class _Output(Struct):
    model_id: str


class _Outputs(Struct):
    model_outputs: list[_Output] = []


class _Run(Struct):
    info: _Place
    outputs: _Outputs = field(default_factory=_Outputs)


class _OneRun(Struct):
    run: _Run


class _LoggedInfo(_Place):
    name: str = ""
    creation_timestamp_ms: int = 0


class _Logged(Struct):
    info: _LoggedInfo


class _OneLogged(Struct):
    model: _Logged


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
    except (Gone, Invalid):  # It refuses a name that no model can have, such as one with a colon.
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


def artifact_uris(registry: Server, tracking: Server, name: str, version: int) -> Iterator[str]:
    """Where a version's files may be, the likeliest first. Each may take more requests.

    A version may stand for a run's files, a logged model's, or another version's.
    """
    uri = f"models:/{name}/{version}"
    for _ in range(_MAX_INDIRECTIONS):
        scheme, _, rest = uri.partition(":")
        first, _, below = rest.strip("/").partition("/")
        if scheme == "runs":
            yield from _in_run(tracking, first, below)
            return
        if scheme != "models":
            yield uri
            return
        if below:
            route = "mlflow/model-versions/get-download-uri"
            uri = registry.ask(route, _Place, name=first, version=below).artifact_uri
        else:
            uri = _logged_model(tracking, first).artifact_uri
    raise InvalidModel(f"version {version} of {name!r} leads in a circle: register it anew")


def _in_run(tracking: Server, run_id: str, path: str) -> Iterator[str]:
    """MLflow 3 keeps a logged model apart from its run, and still answers to the run's address."""
    run = tracking.ask("mlflow/runs/get", _OneRun, run_id=run_id).run
    name, _, below = path.partition("/")
    logged = []
    for output in run.outputs.model_outputs:
        with suppress(Gone):
            logged.append(_logged_model(tracking, output.model_id))
    if named := [model for model in logged if model.name == name]:
        yield _joined(max(named, key=lambda model: model.creation_timestamp_ms).artifact_uri, below)
    yield _joined(run.info.artifact_uri, path)  # Last, since it may hold only notes on that model.


def _logged_model(tracking: Server, model_id: str) -> _LoggedInfo:
    return tracking.ask(f"mlflow/logged-models/{quote(model_id, safe='')}", _OneLogged).model.info


def _joined(uri: str, path: str) -> str:
    return f"{uri.rstrip('/')}/{path}"

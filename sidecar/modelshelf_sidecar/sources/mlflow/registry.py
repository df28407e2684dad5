"""A registry's models with their versions and files, and what of that need not be asked again."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from ...contract.errors import InvalidModel
from ...contract.locations import Location
from ...shared.bounded import BoundedDict
from ..base import MAX_FILES, File, Source
from ..http.faults import Gone
from ..retry import Retries
from . import api
from .api import ModelVersion, RegisteredModel
from .artifacts import Artifacts, open_artifacts
from .server import registry_server, tracking_server

_REMEMBERED_MODELS = 50_000
_REMEMBERED_VERSIONS = 20  # of each model


class Contents(NamedTuple):
    artifacts: Artifacts
    files: list[File]


class _Known(NamedTuple):
    model: RegisteredModel
    versions: dict[int, ModelVersion]
    contents: BoundedDict[tuple[int, int], Contents]  # by a version's number and time of birth


class Registry:
    """MLflow never changes a registered version's files, so they are listed once."""

    def __init__(self, retries: Retries, open_source: Callable[[Location], Source]) -> None:
        self.server, self._tracking = registry_server(retries), tracking_server(retries)
        self._open_source = open_source
        self._known: BoundedDict[str, _Known] = BoundedDict(_REMEMBERED_MODELS)

    def versions(self, model: RegisteredModel) -> dict[int, ModelVersion]:
        return self._known_of(model).versions

    def contents(self, name: str, number: int) -> Contents | None:
        """None if there is no such version."""
        if (known := self._known.get(name)) is None:
            if (model := api.model_named(self.server, name)) is None:
                return None
            known = self._known_of(model)
        if (version := known.versions.get(number)) is None:
            return None
        if (contents := known.contents.get(key := (number, version.creation_timestamp))) is None:
            contents = self._list(name, version)
            known.contents[key] = contents
        return contents

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    def _known_of(self, model: RegisteredModel) -> _Known:
        if (known := self._known.get(model.name)) is None or known.model != model:
            versions = {v.version: v for v in api.ready_versions(self.server, model.name)}
            contents = known.contents if known else BoundedDict(_REMEMBERED_VERSIONS)
            known = self._known[model.name] = _Known(model, versions, contents)
        return known

    def _list(self, name: str, version: ModelVersion) -> Contents:
        """Files that are missing are a flaw of a version that is there, and so no deletion."""
        what = f"version {version.version} of {name!r} in MLflow"
        born, tried = version.creation_timestamp, []
        try:
            for uri in api.artifact_uris(self.server, self._tracking, name, version.version):
                artifacts = open_artifacts(uri, born, self._tracking, self._open_source)
                if files := list(islice(artifacts.walk(), MAX_FILES + 1)):
                    return Contents(artifacts, files)
                tried.append(uri.partition("?")[0])
        except Gone:
            raise InvalidModel(
                f"{what} is of a run or model that is gone: register another"
            ) from None
        except InvalidModel as cause:
            raise InvalidModel(f"{what} cannot be fetched: {cause}") from None
        raise InvalidModel(
            f"{what} has no files at {' or '.join(tried)}: check that they are there, and "
            "that this machine reaches that bucket or folder"
        )

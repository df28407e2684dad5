"""A registry, seen as a repository of folders.

A registered model has a folder for each version, a file in LABELS for each alias and stage, and a
LATEST that holds the version that its address follows.
"""

from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field, replace

import msgspec

from ...contract.errors import InvalidModel
from ...contract.locations import RegistryLocation
from ...contract.markers import LABELS, LATEST, NO_VERSION
from ..base import Changed, Checksum, Facts, File, Folder, RemoteSource
from ..http import client
from ..http.faults import changed
from ..retry import Retries
from . import api
from .api import RegisteredModel
from .artifacts import Artifacts
from .registry import Registry

_NO_STAGE = "None"


@dataclass(frozen=True)
class RegistrySource(RemoteSource):
    takes_uploads = False

    registry: Registry
    follows: str  # as in RegistryLocation
    path: str  # empty, a model's name, or that and a path in the model
    # What the registry last said of the model, so that all of one listing agrees.
    _seen: list[RegisteredModel] = field(default_factory=list, compare=False)
    _is_swept: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        name, inside = self._parts
        return f"models:/{self.path}" if inside else str(RegistryLocation(name, self.follows))

    @property
    def key(self) -> str:
        workspace, follows = self.registry.server.workspace, self.follows.replace("/", ":")
        return f"models:{self.host}#{workspace}{follows}/{self.path}".removesuffix("/")

    @property
    def host(self) -> str:
        return self.registry.server.url

    @property
    def retries(self) -> Retries:
        return self.registry.server.retries

    @property
    def latest_is(self) -> str:
        word, is_alias = self.follows[1:], self.follows.startswith("@")
        kind = "the alias" if is_alias else "the number" if word.isdecimal() else "the stage"
        return f"{kind} {word}"

    @property
    def keeps_history(self) -> bool:
        return self.follows == "/latest"

    @property
    def if_missing(self) -> str:
        return f"check the name, and that it is registered with a version at {self.host}"

    def child(self, path: str) -> "RegistrySource":
        if not self.path:
            return RegistrySource(self.registry, self.follows, path)
        return replace(self, path=f"{self.path}/{path}")

    def parent(self) -> "RegistrySource":
        return RegistrySource(self.registry, self.follows, self.path.rpartition("/")[0])

    def entries(self, prefix: str = "") -> Iterator[File | Folder]:
        name, inside = self._parts
        if not name:  # A prefix is for a model in one file, of which a registry has none.
            models = () if prefix else api.all_models(self.registry.server)
            return (Folder(model.name) for model in models)
        if inside:
            tops = {f.path.partition("/")[0]: f for f in self.walk()}
            return (file if file.path == top else Folder(top) for top, file in tops.items())
        if not self._is_swept:
            self._seen[:] = filter(None, [api.model_named(self.registry.server, name)])
        if not self._seen or not (versions := self.registry.versions(self._seen[0])):
            return iter(())
        latest = _followed(self.follows, self._seen[0], versions)
        folders = map(Folder, [LABELS, *map(str, versions)])
        return iter([_text_file(LATEST, NO_VERSION if latest is None else latest), *folders])

    def walk(self) -> Iterator[File]:
        name, inside = self._parts
        top, _, below = inside.partition("/")
        if top == LABELS:
            yield from (_text_file(label, version) for label, version in self._labels().items())
        elif top.isdecimal() and (contents := self.registry.contents(name, int(top))):
            start = below and f"{below}/"
            own = (file for file in contents.files if file.path.startswith(start))
            yield from (file._replace(path=file.path.removeprefix(start)) for file in own)

    def overview(self) -> Iterator[File]:
        for model in api.all_models(self.registry.server):
            yield File(f"{model.name}/{LATEST}", 0, msgspec.json.encode(model).decode())

    def as_swept(self, files: list[File]) -> "RegistrySource":
        model = msgspec.json.decode(files[0].tag, type=RegisteredModel)
        return replace(self, _seen=[model], _is_swept=True)

    def as_file(self) -> File | None:
        return None

    def read(self, file: File, start: int, end: int) -> Generator[memoryview, None, None]:
        if file.path.partition("/")[0] in (LATEST, LABELS):
            yield memoryview(file.tag.encode()[start:end])
            return
        try:
            artifacts, inside = self._artifacts_of(file)
            yield from artifacts.read(inside, start, end)
        except Changed:
            self.registry.forget(self._parts[0])
            raise

    def content_key(self, file: File) -> str:
        return file.tag.partition(" ")[0]

    def checksum(self, file: File) -> Checksum | None:
        if " " not in file.tag:  # It came through the proxy, which tells none.
            return None
        artifacts, inside = self._artifacts_of(file)
        return artifacts.checksum(inside)

    def assume_changed(self) -> None:
        self.registry.forget(self._parts[0])

    def facts(self) -> Facts:
        name = self._parts[0]
        kind = f"the model {name!r} in an MLflow registry" if name else "an MLflow registry"
        return Facts(kind, self.host, self.registry.server.identity, client.proxy_for(self.host))

    @property
    def _parts(self) -> tuple[str, str]:
        name, _, inside = self.path.partition("/")
        return name, inside

    def _labels(self) -> dict[str, int]:
        """An alias beats a stage of its name, and one in lower case beats other spellings."""
        labels: dict[str, int] = {}
        for model in self._seen:
            staged = (v for v in model.latest_versions if v.current_stage != _NO_STAGE)
            labels |= {v.current_stage.lower(): v.version for v in staged}
            aliases = sorted(model.aliases, key=lambda alias: alias.alias)
            labels |= {alias.alias.lower(): alias.version for alias in aliases}
        return labels

    def _artifacts_of(self, file: File) -> tuple[Artifacts, File]:
        version, _, path = file.path.partition("/")
        try:
            contents = self.registry.contents(self._parts[0], int(version))
        except InvalidModel:
            contents = None
        if contents is None:
            raise changed(self.child(file.path))
        return contents.artifacts, file._replace(path=path)


def _followed(follows: str, model: RegisteredModel, versions: Collection[int]) -> int | None:
    word = follows[1:]
    if follows.startswith("@"):  # Its exact spelling wins.
        aliases = sorted(model.aliases, key=lambda alias: alias.alias != word)
        return next((a.version for a in aliases if a.alias.lower() == word.lower()), None)
    if word.isdecimal():
        return int(word) if int(word) in versions else None
    staged = (v.version for v in model.latest_versions if v.current_stage.lower() == word)
    return max(versions) if word == "latest" else next(staged, None)


def _text_file(path: str, content: object) -> File:
    return File(path, len(str(content)), str(content))

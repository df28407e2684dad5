"""From a name to a revision, by asking the source. Nothing is listed before it is asked for."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from . import formats
from .contract.errors import BadRequest, InvalidModel, ModelNotFound
from .contract.recent import Recent
from .layout import Layout
from .repository import RootMissing, find_at, find_in_repository, list_names
from .revision import Revision
from .sources.base import Changed, RemoteSource, Source
from .sources.local import LocalSource, reading
from .sources.retry import retrying

T = TypeVar("T")

_MAX_REJECTED = 10_000
# A flaw that is in this many versions in a row is in all of them, and each costs a download.
_MAX_FETCHED_IN_VAIN = 3
_SETTINGS_FILES = {"latest", "config.pbtxt"}


@dataclass(frozen=True)
class Resolution:
    revision: Revision
    versions: list[int]
    passed_over: InvalidModel | None  # why a higher version is not the latest


class Catalog:
    def __init__(
        self,
        repository: Source | None,
        named: Mapping[str, Source],
        name_depth: int = 1,
        ready_file: str | None = None,
    ) -> None:
        self.named = named
        self._repository, self._depth, self._ready_file = repository, name_depth, ready_file
        self._rejected: Recent[str, str] = Recent(_MAX_REJECTED)  # by snapshot id; threads read it
        # For each host, so that a stalled one holds up no other's models.
        self._threads: defaultdict[str, Executor] = defaultdict(lambda: ThreadPoolExecutor(32))

    def source_of(self, name: str) -> Source | None:
        """Where the name leads, as far as that is known without asking."""
        if name in self.named:
            return self.named[name]
        if self._repository and name.count("/") + 1 == self._depth:
            return self._repository.child(name)
        return None

    def leads_to(self, name: str, key: str) -> bool:
        """Whether the name can stand for the source with this key, under today's settings."""
        if (source := self.source_of(name)) is None:
            return False
        by_stem = name not in self.named and formats.model_stem(key) == source.key
        return by_stem or key == source.key

    async def resolve(self, name: str, version: int | None) -> Resolution:
        source = self.source_of(name)
        if source is None:
            raise self._unknown(name)

        def look() -> Resolution:
            return self._choose(self._find(name, source), version)

        # A release may well overwrite LATEST between our listing and our read of it.
        return await self._ask(source, lambda: retrying(look, after=Changed))

    async def exists_locally(self, path: str) -> bool:
        return await self._ask(LocalSource(Path(path)), lambda: os.path.exists(path))

    def reject(self, revision: Revision, error: InvalidModel) -> None:
        """Notes a flaw that showed only in the files. A mended upload is another revision."""
        self._rejected[revision.snapshot_id] = str(error)

    async def names(self) -> tuple[set[str], str | None]:
        """All that may be models, and a notice if the repository looks like none."""
        if (repository := self._repository) is None:
            return set(self.named), None
        try:
            names, notice = await self._ask(repository, lambda: list_names(repository, self._depth))
        except RootMissing as error:
            if not self.named:
                raise
            names, notice = set(), str(error)
        return names | set(self.named), notice

    async def _ask(self, source: Source, question: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads[source.host], question
        )

    def _unknown(self, name: str) -> ModelNotFound | BadRequest:
        if self._repository is None:
            known = ", ".join(islice(self.named, 10))
            return ModelNotFound(f"there is no model {name!r}: the names include {known}")
        return BadRequest(
            f"{name!r} spans {name.count('/') + 1} folder(s), and names here span {self._depth}: "
            "give a version apart from the name, or start the sidecar with another --name-depth"
        )

    def _find(self, name: str, source: Source) -> Layout:
        if self._repository and name not in self.named:
            return find_in_repository(self._repository, name)
        return find_at(source)

    def _choose(self, layout: Layout, version: int | None) -> Resolution:
        flaw: InvalidModel | None = None
        rejected = 0
        for revision in layout.candidates(version):
            _check_servable(revision)
            try:
                self._check_complete(revision)
            except InvalidModel as error:
                flaw = flaw or error
                rejected += revision.snapshot_id in self._rejected
                if rejected == _MAX_FETCHED_IN_VAIN:
                    break
            else:
                return Resolution(revision, layout.versions, flaw)
        raise flaw or ModelNotFound(f"the version folders of {layout.source} are empty: fill one")

    def _check_complete(self, revision: Revision) -> None:
        if rejected := self._rejected.get(revision.snapshot_id):
            raise InvalidModel(rejected)
        missing = formats.missing_file(revision.own_paths)
        if self._ready_file and not revision.is_one_file:
            missing = missing if self._ready_file in revision.own_paths else self._ready_file
        if missing:
            raise revision.incomplete(f"{missing!r} is missing")
        if isinstance(revision.root, LocalSource):  # A remote one is checked once it is here.
            with reading(revision.root.path):
                revision.check_contents(revision.root.path)
            _ = revision.local_path  # Worked out here, and not on the event loop.


def _check_servable(revision: Revision) -> None:
    """Flaws that no further upload mends, so no lower version is served in their place."""
    if isinstance(revision.source, RemoteSource):
        revision.check_paths()
    if revision.is_one_file and not revision.size:
        raise InvalidModel(f"{revision} is an empty file: upload the model, or check the address")
    if not revision.entry and {path.lower() for path in revision.paths} <= _SETTINGS_FILES:
        raise InvalidModel(f"{revision} has settings for its versions, but no version: upload one")
    if revision.format == "archive":
        raise InvalidModel(
            f"{revision} is an archive, and modelshelf does not unpack those: "
            "store the unpacked files instead"
        )

"""From a name to a revision, by asking the source. Nothing is listed before it is asked for."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from .. import formats
from ..base.tasks import Threads
from ..contract.errors import BadRequest, InvalidModel, ModelNotFound, ModelShelfError
from ..shared.backoff import Failure
from ..shared.bounded import BoundedDict
from ..sources.base import Changed, RootMissing, Source
from ..sources.local import LocalSource
from ..sources.retry import retrying
from .choice import admitted, check_complete, check_servable
from .names import find_at, find_in_repository, list_names
from .revision import Revision
from .selection import Selection
from .versions import Layout

T = TypeVar("T")

_MAX_REJECTED = 10_000
# The flaw may have come about on the way here, but each try costs a download.
_RETRY_GROWTH, _LONGEST_REJECTION = 5, 24 * 3600
# A flaw that is in this many versions in a row is in all of them, and each costs a download.
_MAX_FETCHED_IN_VAIN = 3
_ALL_FILES = Selection()


@dataclass(frozen=True)
class Resolution:
    revision: Revision
    versions: list[int]
    held_below: int | None  # the highest version, if LATEST names a lower one
    passed_over: ModelShelfError | None  # why a higher version is not the latest


@dataclass(frozen=True)
class Refusal:
    error: ModelShelfError
    local_path: str | None = None  # where the flawed files are, if they are local


Outcome = Resolution | Refusal


class Catalog:
    def __init__(
        self,
        repository: Source | None,
        named: Mapping[str, Source],
        name_depth: int = 1,
        ready_file: str | None = None,
        selections: Mapping[str, Selection] | None = None,
    ) -> None:
        self.named, self._selections = named, selections or {}
        self._host = repository.host if repository else ""
        self._repository, self._depth, self._ready_file = repository, name_depth, ready_file
        # By name, and then by the revision's digest.
        self._rejected: BoundedDict[str, dict[str, Failure]] = BoundedDict(_MAX_REJECTED)
        # For each host, so that a stalled one holds up no other's models.
        self._threads: defaultdict[str, Threads] = defaultdict(lambda: Threads(32, "list"))

    def source_of(self, name: str) -> Source | None:
        """Where the name leads, as far as that is known without asking."""
        if name in self.named:
            return self.named[name]
        if self._repository and name.count("/") + 1 == self._depth:
            return self._repository.child(name)
        return None

    def key_of(self, name: str) -> str | None:
        source = self.source_of(name)
        return self._selection(name).key(source.key) if source else None

    def host_of(self, name: str) -> str:
        return self.named[name].host if name in self.named else self._host

    def leads_to(self, name: str, key: str) -> bool:
        """Whether the name can stand for the source with this key, under today's settings."""
        if (own := self.key_of(name)) is None:
            return False
        return key == own or (name not in self.named and formats.model_stem(key) == own)

    async def resolve(
        self, name: str, version: int | None, cached: int | None = None, since: float | None = None
    ) -> Resolution:
        outcome = (await self.survey(name, [version], cached, since))[version]
        if isinstance(outcome, Resolution):
            return outcome
        raise outcome.error

    async def survey(
        self,
        name: str,
        versions: Iterable[int | None],
        cached: int | None = None,
        since: float | None = None,
    ) -> dict[int | None, Outcome]:
        """What the source has for each version, from one listing. An outage is raised.

        A flawed upload over the `cached` latest does not make a lower version the latest.
        Rejections count if they were in force at `since`, so that a search ends.
        """
        if (source := self.source_of(name)) is None:
            raise self._unknown(name)
        versions, since = list(versions), since or time.monotonic()
        rejected = {k: f for k, f in self._rejected.get(name, {}).items() if f.until > since}

        def look() -> dict[int | None, Outcome]:
            layout = _outcome(lambda: self._find(name, source))
            if not isinstance(layout, Layout):
                return dict.fromkeys(versions, layout)
            choose = partial(self._choose, layout, self._selection(name), rejected, cached)
            return {version: _outcome(partial(choose, version)) for version in versions}

        # A release may well overwrite LATEST between our listing and our read of it.
        return await self._ask(source, lambda: retrying(look, after=Changed))

    async def exists_locally(self, path: str) -> bool:
        return await self._ask(LocalSource(Path(path)), lambda: os.path.exists(path))

    def reject(self, name: str, revision: Revision, error: InvalidModel) -> None:
        """Notes a flaw that showed only in the files. A mended upload is another revision."""
        known = self._rejected.setdefault(name, BoundedDict(_MAX_REJECTED))
        earlier = known.get(revision.digest)
        if not (earlier and earlier.is_fresh):  # Else it is another caller of the same fetch.
            known[revision.digest] = Failure.of(error, earlier, _RETRY_GROWTH, _LONGEST_REJECTION)

    def rejection(self, name: str, revision: Revision) -> ModelShelfError | None:
        """Also one that has run out, until the revision has passed."""
        failure = self._rejected.get(name, {}).get(revision.digest)
        return failure.error() if failure else None

    def forgive(self, name: str, revision: Revision | None = None) -> None:
        if revision:
            self._rejected.get(name, {}).pop(revision.digest, None)
        else:
            self._rejected.pop(name, None)

    async def names(self) -> tuple[list[str], str | None]:
        """All that may be models, sorted, and a notice if the repository looks like none."""
        if (repository := self._repository) is None:
            return sorted(self.named), None
        try:
            names, notice = await self._ask(repository, lambda: list_names(repository, self._depth))
        except RootMissing as error:
            if not self.named:
                raise
            names, notice = [], str(error)
        # Both are in order already, or nearly, which keeps this short for the event loop.
        return list(dict.fromkeys(sorted([*names, *self.named]))), notice

    async def _ask(self, source: Source, question: Callable[[], T]) -> T:
        return await self._threads[source.host].run(question)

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

    def _choose(
        self,
        layout: Layout,
        selection: Selection,
        rejected: Mapping[str, Failure],
        cached: int | None,
        version: int | None,
    ) -> Outcome:
        flaws: list[Refusal] = []
        in_vain = 0
        for listed in layout.candidates(version):
            revision = _outcome(partial(admitted, listed, selection, self._ready_file))
            if isinstance(revision, Refusal):
                flaws.append(_flawed(listed, revision.error))
                continue
            check_servable(revision)
            failure = rejected.get(revision.digest)
            flaw = (
                Refusal(failure.error()) if failure else _outcome(partial(check_complete, revision))
            )
            if not flaw:
                held_below = layout.held_below if version is None else None
                passed_over = flaws[0].error if flaws else None
                return Resolution(revision, layout.versions, held_below, passed_over)
            flaws.append(_flawed(revision, flaw.error))
            in_vain += failure is not None
            if in_vain == _MAX_FETCHED_IN_VAIN or revision.version == cached:
                break
        empty = ModelNotFound(f"the version folders of {layout.source} are empty: fill one")
        return flaws[0] if flaws else Refusal(empty)

    def _selection(self, name: str) -> Selection:
        return self._selections.get(name, _ALL_FILES)


def _outcome(question: Callable[[], T]) -> T | Refusal:
    """An answer, or what the source's contents have against one."""
    try:
        return question()
    except RootMissing:
        raise
    except (ModelNotFound, InvalidModel) as error:
        return Refusal(error)


def _flawed(revision: Revision, error: ModelShelfError) -> Refusal:
    return Refusal(error, revision.local_path if revision.is_in_place else None)

"""From a name to a revision, by asking the source. Nothing is listed before it is asked for."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import TypeVar

from .. import formats
from ..base import threads
from ..contract.errors import BadRequest, InvalidModel, ModelNotFound, ModelShelfError
from ..contract.names import Version
from ..sources.base import Changed, RootMissing, Source
from ..store.volume import explained
from .choice import check_complete, check_servable, with_wanted_files
from .lookup import Lookup, Outcome, Refusal
from .names import find_at, find_in_repository, find_in_sweep, list_names, names_in_folder
from .revision import Revision
from .selection import Selection
from .sweep import Swept, sweep
from .versions import Layout

T = TypeVar("T")

# Gives a revision's flaw, if an earlier fetch has shown one that no listing can.
KnownFlaw = Callable[[Revision], ModelShelfError | None]

# A flaw that is in this many versions in a row is in all of them, and each costs a download.
_MAX_FETCHED_IN_VAIN = 3
_ALL_FILES = Selection()


class Catalog:
    def __init__(
        self,
        repository: Source | None,
        named: Mapping[str, Source],
        name_depth: int = 1,
        ready_file: str | None = None,
        selections: Mapping[str, Selection] | None = None,
    ) -> None:
        self.named, self._selections = dict(named), selections or {}
        self._host = repository.host if repository else ""
        self.repository, self._depth, self._ready_file = repository, name_depth, ready_file

    def set_source(self, name: str, source: Source | None) -> None:
        """With None, the name is looked for in the repository again."""
        if source:
            self.named[name] = source
        else:
            del self.named[name]

    def source_of(self, name: str) -> Source | None:
        """Where the name leads, as far as that is known without asking."""
        if name in self.named:
            return self.named[name]
        if self.repository and name.count("/") + 1 == self._depth:
            return self.repository.child(name)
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

    async def look_up(
        self,
        name: str,
        versions: Iterable[Version],
        known_flaw: KnownFlaw = lambda _: None,
        cached_latest: int | None = None,
        swept: Swept | None = None,
    ) -> Lookup:
        """What the source has for each version, by one listing or sweep. An outage is raised.

        A flawed upload over `cached_latest` does not make a lower version the latest.
        """
        if (source := self.source_of(name)) is None:
            raise self._unknown(name)
        versions, unused = list(versions), iter([swept])  # A second try needs a new listing.

        def look() -> Lookup:
            layout = _or_refusal(lambda: self._find(name, source, next(unused, None)))
            if isinstance(layout, Refusal):
                return Lookup(dict.fromkeys(versions, layout))
            tried = {v: self._try(name, layout, v, known_flaw, cached_latest) for v in versions}
            outcomes = {version: _verdict(candidates) for version, candidates in tried.items()}
            if not isinstance(outcomes.get(None), Revision):
                return Lookup(outcomes, layout.versions, layout.labels)
            passed_over = best.error if isinstance(best := tried[None][0], Refusal) else None
            return Lookup(outcomes, layout.versions, layout.labels, layout.held, passed_over)

        # A release may well overwrite LATEST between our listing and our read of it.
        return await _ask(source, lambda: source.retries.run(look, after=Changed))

    async def served_before(self, name: str, version: int) -> list[int]:
        if (source := self.source_of(name)) is None:
            raise self._unknown(name)
        return await _ask(source, lambda: self._find(name, source, None).served_before(version))

    async def names(self) -> tuple[list[str], str | None]:
        """All that may be models, sorted, and a notice if the repository looks like none."""
        if (repository := self.repository) is None:
            return sorted(self.named), None
        try:
            names, notice = await _ask(repository, lambda: list_names(repository, self._depth))
        except RootMissing as error:
            if not self.named:
                raise
            names, notice = [], str(error)
        # Both are in order already, or nearly, which keeps this short for the event loop.
        return list(dict.fromkeys(sorted([*names, *self.named]))), notice

    async def sweep(self, names: Collection[str], most_requests: int) -> dict[str, Swept] | None:
        assert self.repository
        listing = partial(sweep, self.repository, self._depth, names, most_requests)
        return await _ask(self.repository, listing)

    def is_in_repository(self, name: str) -> bool:
        """Whether that is where the name would be looked for."""
        return name not in self.named and self.source_of(name) is not None

    async def names_in(self, folder: str, limit: int) -> frozenset[str] | None:
        """What a name's next part can be, in that folder of the repository. None past the limit."""
        assert self.repository
        return await _ask(self.repository, partial(names_in_folder, self.repository, folder, limit))

    def _unknown(self, name: str) -> ModelNotFound | BadRequest:
        if self.repository is None:
            known = ", ".join(islice(self.named, 10))
            remedy = f"the names include {known}" if known else "add it with `modelshelf add`"
            return ModelNotFound(f"there is no model {name!r}: {remedy}")
        return BadRequest(
            f"{name!r} spans {name.count('/') + 1} folder(s), and names here span {self._depth}: "
            "give a version apart from the name, or start the sidecar with another --name-depth"
        )

    def _find(self, name: str, source: Source, swept: Swept | None) -> Layout:
        if self.repository and name not in self.named:
            layout = find_in_sweep(self.repository, name, swept.files) if swept else None
            return layout or find_in_repository(self.repository, name)
        return find_at(source)

    def _try(
        self,
        name: str,
        layout: Layout,
        version: Version,
        known_flaw: KnownFlaw,
        cached_latest: int | None,
    ) -> list[Outcome]:
        """The candidates for a version, the best first, up to the first that can serve."""
        flaws: list[Outcome] = []
        in_vain = 0
        try:
            for listed in layout.candidates(version):
                revision = _or_refusal(
                    partial(with_wanted_files, listed, self._selection(name), self._ready_file)
                )
                if isinstance(revision, Refusal):
                    flaws.append(_flawed(listed, revision.error))
                    continue
                check_servable(revision)
                if flaw := known_flaw(revision):
                    flaws.append(_flawed(revision, flaw))
                    in_vain += 1
                elif incomplete := _or_refusal(partial(check_complete, revision)):
                    flaws.append(_flawed(revision, incomplete.error))
                else:
                    return [*flaws, revision]
                if in_vain == _MAX_FETCHED_IN_VAIN or revision.version == cached_latest:
                    break
        except RootMissing:
            raise
        except (ModelNotFound, InvalidModel) as error:  # No lower version may serve in its place.
            return [Refusal(error)]
        empty = ModelNotFound(f"the version folders of {layout.source} are empty: fill one")
        return flaws or [Refusal(empty)]

    def _selection(self, name: str) -> Selection:
        return self._selections.get(name, _ALL_FILES)


async def _ask(source: Source, question: Callable[[], T]) -> T:
    try:
        return await threads.for_listing(source.host).run(question)
    except UnicodeEncodeError as error:
        raise explained(error) from None


def _verdict(candidates: list[Outcome]) -> Outcome:
    """The one that can serve or, if there is none, the flaw of the best."""
    return candidates[-1] if isinstance(candidates[-1], Revision) else candidates[0]


def _or_refusal(question: Callable[[], T]) -> T | Refusal:
    """An answer, or what the source's contents have against one."""
    try:
        return question()
    except RootMissing:
        raise
    except (ModelNotFound, InvalidModel) as error:
        return Refusal(error)


def _flawed(revision: Revision, error: ModelShelfError) -> Refusal:
    return Refusal(error, revision.local_path if revision.is_in_place else None)

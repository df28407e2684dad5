"""Asks a model's source what it has, and records how that went."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from ..base import logs
from ..catalog.catalog import Catalog
from ..catalog.lookup import Lookup
from ..catalog.revision import Revision
from ..catalog.sweep import Swept
from ..contract.errors import (
    BadRequest,
    InvalidModel,
    ModelNotFound,
    ModelShelfError,
    UpstreamError,
)
from ..contract.names import Version
from ..shared.bounded import BoundedDict
from ..sources.base import RootMissing
from .model_state import ModelState
from .model_table import ModelTable
from .not_found import NotFound
from .predictors.registry import Predictors
from .timing import Timing


class Lookups:
    def __init__(
        self, catalog: Catalog, table: ModelTable, predictors: Predictors, timing: Timing
    ) -> None:
        self._catalog, self._table, self._predictors = catalog, table, predictors
        self._clock = timing.clock
        # Why a configured address holds nothing: by the model's name, or "" for the repository.
        self.missing_roots: BoundedDict[str, str] = BoundedDict(100)
        self._were_added: BoundedDict[str, None] = BoundedDict(10_000)
        self._not_found = NotFound(catalog, timing.not_found_seconds, timing.clock)

    async def look_up(
        self,
        state: ModelState,
        versions: Iterable[Version],
        flawed: Mapping[int, InvalidModel] = {},
        grace: float = 0,
        swept: Swept | None = None,
    ) -> Lookup:
        """It passes over the `flawed` versions, and the flawed revisions that are backing off.

        A revision counts as backing off for `grace` seconds after its pause.
        """
        flaws, latest = state.flaws(self._clock() - grace), state.serving(None)

        def known_flaw(revision: Revision) -> ModelShelfError | None:
            return flawed.get(revision.version) or flaws.get(revision.digest)

        cached_latest = latest.version if latest and latest.folder else None
        with self._missing_root_is_an_outage(state.name):
            return await self._catalog.look_up(
                state.name, versions, known_flaw, cached_latest, swept
            )

    async def look_up_requested(
        self, state: ModelState, version: Version, flawed: Mapping[int, InvalidModel] = {}
    ) -> Lookup:
        """For a name and version that a caller has given, and that may well not exist."""
        look_up = partial(self.look_up, state, [version], flawed)
        with self._removal_is_no_outage(state.name), self._missing_root_is_an_outage(state.name):
            return await self._not_found.unless_ruled_out(state, version, look_up)

    async def preview(self, name: str) -> Lookup:
        """What a load of the latest would find."""
        with self._table.using(name) as state:
            return await self.look_up_requested(state, None)

    def raise_if_just_refused(self, name: str, version: Version) -> None:
        with self._removal_is_no_outage(name), self._missing_root_is_an_outage(name):
            self._not_found.raise_if_recent(name, version)

    def start_afresh(self, state: ModelState) -> None:
        """For a refresh: nothing that earlier lookups have found is to count."""
        state.failures.clear_all()
        state.changes = {}
        if source := self._catalog.source_of(state.name):
            source.assume_changed()

    def forget(self, state: ModelState) -> None:
        """For a name that is being added or removed."""
        self.start_afresh(state)
        self.missing_roots.pop(state.name, None)
        self._were_added[state.name] = None
        self._not_found.clear_all(state.name)

    def record_answer(
        self, state: ModelState, lookup: Lookup, error: ModelShelfError | None
    ) -> None:
        self._table.record_check(state, lookup, error)
        self.missing_roots.pop(self._root_of(state.name), None)
        if state.name not in self._catalog.named:  # The repository has it.
            self._were_added.pop(state.name, None)
        self._not_found.clear(state.name, [*lookup.versions, *lookup.labels])

    def record_failure(
        self, state: ModelState, version: Version, lookup: Lookup | None, error: ModelShelfError
    ) -> None:
        name = state.name
        if isinstance(error, ModelNotFound | BadRequest):
            is_news = self._not_found.record(name, version, error)
            is_gone = state.cached and (not lookup.versions if lookup else version is None)
            if not is_gone:  # It is the caller's mistake, and so no error of any model's.
                if is_news:
                    logs.event("failure", name, f"cannot serve {name!r}: {error}", code=error.code)
                return
        self._table.record_check(state, lookup, error)

    async def stop(self) -> None:
        await self._not_found.stop()

    def _root_of(self, name: str) -> str:
        return name if name in self._catalog.named else ""

    @contextmanager
    def _removal_is_no_outage(self, name: str) -> Iterator[None]:
        """Only "not found" makes a predictor let go of a model that has been removed."""
        try:
            yield
        except (UpstreamError, BadRequest):
            is_removed = name in self._were_added and name not in self._catalog.named
            if is_removed and self._predictors.have_loaded(name):
                raise ModelNotFound(f"{name!r} has been removed: add it again") from None
            raise

    @contextmanager
    def _missing_root_is_an_outage(self, name: str) -> Iterator[None]:
        """On "not found" a predictor unloads the model, which a missing root must not cause."""
        try:
            yield
        except RootMissing as error:
            self.missing_roots[self._root_of(name)] = str(error)
            if self._table.serving(name, None) or self._predictors.have_loaded(name):
                raise UpstreamError(f"{error}. What is loaded or cached goes on serving") from None
            raise

"""Keeps requests for names and versions that the source lacks from costing much.

Each is looked up at the source, and its answer then stands for a few seconds. When many different
ones come at once, that is a flood: they are then answered from one shared listing.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..base.logs import log
from ..base.tasks import SingleFlight
from ..base.threads import LISTINGS_AT_ONCE
from ..catalog.catalog import Catalog
from ..catalog.lookup import Lookup, Refusal
from ..contract.errors import BadRequest, ModelNotFound, ModelShelfError, UpstreamError
from ..contract.names import Version
from ..shared.backoff import Backoff, Clock, Failures
from ..shared.bounded import BoundedDict
from ..sources.base import RootMissing
from .model_state import ModelState

FLOOD_COUNT, FLOOD_SECONDS = 50, 10  # So many refusals within that time are a flood.
MAX_LISTED = 20_000  # A folder with more entries takes too long to list for this.

_TOO_LARGE_SECONDS = 600  # before such a folder is listed again
_REMEMBERED = 10_000


class _Folder(NamedTuple):
    """A listing of one folder of the repository."""

    until: float
    names: frozenset[str] | None = None  # None if it cannot be listed, and so rules nothing out
    missing_root: str | None = None  # the message, if the whole repository is not there


class NotFound:
    def __init__(self, catalog: Catalog, seconds: float, clock: Clock) -> None:
        self._catalog, self._seconds, self._clock = catalog, seconds, clock
        self._refusals: Failures[tuple[str, Version]] = Failures(_REMEMBERED, clock)
        self._refused_at: deque[float] = deque(maxlen=FLOOD_COUNT)
        self._turns = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(LISTINGS_AT_ONCE)
        )
        self._folders: BoundedDict[str, _Folder] = BoundedDict(1000)
        self._listings: SingleFlight[str, _Folder] = SingleFlight("a listing of the repository")
        # Until when a model's versions and labels are taken to be these.
        self._versions: BoundedDict[str, tuple[float, Lookup]] = BoundedDict(1000)

    def raise_if_recent(self, name: str, version: Version) -> None:
        self._refusals.raise_if_backing_off((name, version))

    async def unless_ruled_out(
        self, state: ModelState, version: Version, look_up: Callable[[], Awaitable[Lookup]]
    ) -> Lookup:
        """Runs the lookup unless, during a flood, a recent listing lacks the name or version."""
        if state.knows_of(version):
            return await look_up()
        # The turns keep a burst from queueing for the source before it is seen to be a flood.
        async with self._turns[self._catalog.host_of(state.name)]:
            try:
                if not (self._is_flooded and (lookup := await self._rule_out(state, version))):
                    lookup = await look_up()
                    listed = Lookup({}, lookup.versions, lookup.labels)
                    self._versions[state.name] = self._clock() + self._seconds, listed
            except (ModelNotFound, BadRequest):
                self._count_refusal()
                raise
        if isinstance(outcome := lookup.outcomes[version], Refusal) and outcome.is_deletion:
            self._count_refusal()
        return lookup

    def record(self, name: str, version: Version, error: ModelShelfError) -> bool:
        """Returns whether it is worth a line in the log."""
        earlier = self._refusals.last((name, version))
        self._refusals.record((name, version), error, Backoff(self._seconds, growth=1))
        return not (self._is_flooded or (earlier and earlier.message == str(error)))

    def clear(self, name: str, versions: Iterable[Version]) -> None:
        """The source has the model, with these versions and labels."""
        self._versions.pop(name, None)
        for version in (None, *versions):
            self._refusals.clear((name, version))

    def clear_all(self, name: str) -> None:
        self.clear(name, [version for (each, version), _ in self._refusals.items() if each == name])

    async def stop(self) -> None:
        await self._listings.cancel()

    @property
    def _is_flooded(self) -> bool:
        times = self._refused_at
        return len(times) == FLOOD_COUNT and self._clock() - times[0] < FLOOD_SECONDS

    def _count_refusal(self) -> None:
        was_flooded = self._is_flooded
        self._refused_at.append(self._clock())
        if self._is_flooded and not was_flooded:
            log.warning(
                "%d requests within %d s were for models or versions that are not there: "
                "the log leaves such requests out until they slow down",
                FLOOD_COUNT,
                FLOOD_SECONDS,
            )

    async def _rule_out(self, state: ModelState, version: Version) -> Lookup | None:
        name, (until, listed) = state.name, self._versions.get(state.name, (0, Lookup({})))
        known = [*listed.labels, *listed.versions]
        if known and version not in (None, *known) and self._clock() < until:
            choices = ", ".join(map(str, known[-10:]))
            message = f"{name!r} has no version {version!r}: choose one of {choices}"
            return replace(listed, outcomes={version: Refusal(ModelNotFound(message))})
        if not state.cached and self._catalog.is_in_repository(name) and await self._lacks(name):
            message = f"{name!r} is not among the models: `modelshelf ls --all` lists them"
            return Lookup({version: Refusal(ModelNotFound(message))})
        return None

    async def _lacks(self, name: str) -> bool:
        parts = name.split("/")
        for depth, part in enumerate(parts):
            path = "/".join(parts[:depth])
            if not (folder := self._folders.get(path)) or folder.until <= self._clock():
                folder = await self._listings.join(path, partial(self._list, path))
            if folder.missing_root:
                raise RootMissing(folder.missing_root)
            if folder.names is not None and part not in folder.names:
                return True
        return False

    async def _list(self, path: str) -> _Folder:
        began, names, missing_root, seconds = self._clock(), None, None, self._seconds
        try:
            if (names := await self._catalog.names_in(path, MAX_LISTED)) is None:
                seconds = _TOO_LARGE_SECONDS
        except RootMissing as error:
            missing_root = str(error)
        except UpstreamError:  # Each name's own lookup will say so, if it fails too.
            pass
        now = self._clock()
        # A slow listing stands for longer, so that listing takes a fifth of the time at most.
        until = now + max(seconds, 4 * (now - began))
        folder = self._folders[path] = _Folder(until, names, missing_root)
        return folder

"""The models that are added at run time, under the prefixes that the operator allows."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..base import threads
from ..base.logs import caused_by, log
from ..cache.notes import NoteFiles, Registration
from ..catalog.catalog import Catalog
from ..contract.allowed import Prefix, check_allowed
from ..contract.errors import BadRequest, ModelInUse, ModelShelfError
from ..contract.locations import LocalLocation, Location, check_apart, parse_location, with_secrets
from ..sources import open_source
from ..sources.base import Source
from .model_table import ModelTable
from .models import Models

MAX_ADDED = 100_000


class Allowance(NamedTuple):
    prefixes: tuple[Prefix, ...] = ()
    open_source: Callable[[Location], Source] = open_source


class AddedModels:
    def __init__(
        self,
        allowance: Allowance,
        catalog: Catalog,
        table: ModelTable,
        models: Models,
        files: NoteFiles[Registration],
        cache_dir: Path,
    ) -> None:
        self._allowance, self._catalog = allowance, catalog
        self._table, self._models = table, models
        self._files, self._cache_dir = files, cache_dir
        self._configured = frozenset(catalog.named)
        self._added: dict[str, Registration] = {}  # also those that today's settings leave out
        self._changing = asyncio.Lock()

    def recover(self) -> None:
        for added in sorted(self._files.recover(), key=lambda added: added.number):
            if replaced := self._added.get(added.name):
                self._files.delete(replaced)
            self._added[added.name] = added
        for name, added in self._added.items():
            try:
                self._check_is_free(name)
                self._catalog.set_source(name, self._open(parse_location(added.uri)))
            except ModelShelfError as error:
                log.warning("the added model %r is left out: %s", name, error)

    def write_again(self) -> None:
        self._files.write_again(self._added.values())

    async def add(self, name: str, uri: str) -> bool:
        """False if the name has that address already."""
        location = parse_location(uri, base=Path("/"))
        source = await threads.for_listing("").run(self._open, location)
        if isinstance(location, LocalLocation) and not uri.strip().lower().startswith(
            ("/", "file:")
        ):
            raise BadRequest(f"{uri!r:.200} is a relative path: give all of it")
        self._check_is_free(name)
        async with self._changing:
            old = self._added.get(name)
            if old and old.uri == with_secrets(location) and name in self._catalog.named:
                return False
            if not old and len(self._added) >= MAX_ADDED:
                raise BadRequest(f"{MAX_ADDED:,} models have been added, the limit: remove some")
            new = Registration(name, with_secrets(location), old.number + 1 if old else 0)
            await self._files.save(new)
            self._added[name] = new
            self._set_source(name, source)
            if old:
                self._files.delete(old)
        log.info("added %r, at %s", name, location)
        return True

    async def remove(self, name: str) -> bool:
        """False if no such model was added."""
        async with self._changing:
            if (old := self._added.pop(name, None)) is None:
                self._check_is_free(name)
                return False
            self._files.delete(old)
            if name in self._catalog.named and name not in self._configured:
                self._set_source(name, None)
            await self._files.flush()
        log.info("removed %r", name)
        return True

    def _open(self, location: Location) -> Source:
        check_allowed(location, self._allowance.prefixes)
        check_apart(self._cache_dir, [location])
        return self._allowance.open_source(location)

    def _check_is_free(self, name: str) -> None:
        if name in self._configured:
            raise ModelInUse(f"the sidecar's settings name {name!r}: change it there")

    def _set_source(self, name: str, source: Source | None) -> None:
        """Points the name at the source. If only a signature is new, what is cached serves on."""
        with caused_by("a change of its source"), self._table.using(name) as state:
            if source and source.key == self._catalog.key_of(name):
                self._catalog.set_source(name, source)
                return
            self._models.let_go(state)
            self._catalog.set_source(name, source)

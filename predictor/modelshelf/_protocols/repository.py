"""A predictor as the model repository that inference protocols speak of."""

import asyncio

from modelshelf_sidecar.contract.errors import ModelNotFound, SidecarUnavailable

from .._sidecar import calls
from ..predictor import Predictor


class Repository:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def loaded(self) -> dict[str, list[int]]:
        """The versions in memory, by name."""
        versions: dict[str, set[int]] = {}
        for (name, _), resident in self._predictor._memory.serving():
            versions.setdefault(name, set()).add(resident.lease.version)
        return {name: sorted(versions[name]) for name in sorted(versions)}

    async def names(self) -> list[str]:
        call = calls.models(everything=True, brief=True)
        return [m["name"] for m in await asyncio.to_thread(self._predictor._transport.run, call)]

    async def versions(self, name: str, wanted: int | None = None) -> list[int]:
        """Those that could be asked for. It raises unless `wanted` is one, and loads nothing."""
        here = self.loaded().get(name, [])
        try:
            known = await self._known(name, at_source=False)
            if wanted not in (None, *here, *known):
                known = await self._known(name, at_source=True)
        except SidecarUnavailable:
            if not here or wanted not in (None, *here):
                raise
            return here
        if wanted not in (None, *here, *known):
            raise ModelNotFound(f"{name!r} has no version {wanted}: ask for one of {known[-10:]}")
        return sorted({*here, *known})

    async def load(self, name: str) -> None:
        """A model that is loaded already is refreshed."""
        predictor = self._predictor
        await asyncio.to_thread(
            predictor.refresh if name in self.loaded() else predictor.load, name
        )

    def unload(self, name: str) -> None:
        """From memory alone."""
        self._predictor._memory.evict(name, "all")

    async def _known(self, name: str, at_source: bool) -> list[int]:
        call = calls.model(name, at_source)
        status = await asyncio.to_thread(self._predictor._transport.run, call)
        return status["versions"]

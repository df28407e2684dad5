"""Reads snapshots off the request's path, once when they are new and again on `verify`.

One that is damaged is withdrawn, so the next load fetches what it lacks.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

from ...base import logs
from ...base.events import Event, Events
from ...base.logs import log
from ...base.tasks import Flights, Threads, Unwanted, for_each
from ...cache.index import Inventory, Model
from ...cache.ledger import Ledger
from ...catalog.catalog import Catalog, Refusal, Resolution
from ...contract.errors import ChecksumMismatch, InvalidModel, ModelNotFound, UpstreamError
from ...contract.wire import Damage, Verified
from ...sources.base import RemoteSource
from ...sources.local import reading
from ...store.digests import write_digests
from ...store.folder import CacheFolder
from ...store.record import Record
from ...store.snapshot import Snapshot
from ..blobs import Blobs
from .before_serving import Gate
from .files import Findings, Flaw, Inspector

_RETRY_SECONDS = 30
_VERIFIED_AT_ONCE = 4


class Audit:
    def __init__(
        self,
        folder: CacheFolder,
        catalog: Catalog,
        inventory: Inventory,
        ledger: Ledger,
        blobs: Blobs,
        events: Events,
    ) -> None:
        self._folder, self._catalog, self._inventory = folder, catalog, inventory
        self._ledger, self._blobs, self._events = ledger, blobs, events
        self._inspector = Inspector(folder.blobs)
        self.gate = Gate(folder.blobs, self._inspector)
        self.pending: set[Snapshot] = set()
        self._queue: deque[Snapshot] = deque()
        self._working: Flights[None, None] = Flights()
        self._threads = Threads(1 + _VERIFIED_AT_ONCE, "audit")
        self._verifying = asyncio.Lock()
        self._untold: defaultdict[Model, list[Damage]] = defaultdict(list)

    def add(self, snapshot: Snapshot) -> None:
        self.pending.add(snapshot)
        self._queue.append(snapshot)
        self._working.start(None, self._work_off)

    def doubt(self, blobs: Collection[str]) -> None:
        for snapshot in self._sharers(blobs):
            self.add(snapshot)

    async def verify(self, models: list[Model]) -> Verified:
        """Also lists, once, what was found in the background and has not been healed."""
        inspector = Inspector(self._folder.blobs)  # A new one, which takes no file on trust.
        found: list[Findings] = []

        async def verify_one(snapshot: Snapshot) -> None:
            if snapshot.folder:
                found.append(await self._inspect(snapshot, inspector))
            else:
                found.append(await self._inspect_in_place(snapshot))

        async with self._verifying:
            for model in self._untold.keys() & models:
                self._untold[model] = [e for e in self._untold[model] if e in model.damage]
            snapshots = [s for model in models for s in model.snapshots if not s.damaged]
            await for_each(snapshots, verify_one, _VERIFIED_AT_ONCE)
        return {
            "snapshots": len(snapshots),
            "files": sum(findings.files for findings in found),
            "unchecked": sum(findings.out_of_reach for findings in found),
            "damaged": [entry for model in models for entry in self._untold.pop(model, ())],
        }

    async def stop(self) -> None:
        await self._working.cancel()

    async def _work_off(self) -> None:
        while self._queue:
            snapshot = self._queue.popleft()
            if (await self._inspect(snapshot, self._inspector)).out_of_reach:
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.add, snapshot)
            else:
                self.pending.discard(snapshot)

    async def _inspect(self, snapshot: Snapshot, inspector: Inspector) -> Findings:
        assert snapshot.folder
        if not self._inventory.is_sound(snapshot):
            return Findings([])
        inspect = partial(inspector.inspect, snapshot.folder, self._root)
        findings = Findings([])
        with suppress(Unwanted):  # It holds nothing, so that it delays no eviction.
            findings = await self._threads.run(inspect, partial(self._inventory.is_sound, snapshot))
        if not self._inventory.is_sound(snapshot):
            return Findings([], findings.files)
        if findings.flaws:
            self._condemn(snapshot, findings.flaws)
        elif findings.new_digests:
            try:
                write_digests(snapshot.folder, findings.new_digests)
            except OSError as error:
                log.warning("cannot keep the digests in %s: %s", snapshot.folder, error)
        return findings

    async def _inspect_in_place(self, snapshot: Snapshot) -> Findings:
        """A local model is its user's to change, so only its own checksums count against it."""
        if not snapshot.claims or not (name := self._name(snapshot)):
            return Findings([])
        with suppress(ModelNotFound, UpstreamError):
            outcome = (await self._catalog.survey(name, [snapshot.version]))[snapshot.version]
            if isinstance(outcome, Refusal) and outcome.local_path == snapshot.path:
                self._condemn(snapshot, [Flaw(None, str(outcome.error))])
                return Findings([])
            if isinstance(outcome, Resolution) and outcome.revision.local_path == snapshot.path:
                try:
                    with reading(root := outcome.revision.local_root):
                        claims = await self.gate.check_declared(outcome.revision, root.joinpath)
                        return Findings([], len(claims), out_of_reach=not claims)
                except InvalidModel as error:
                    self._condemn(snapshot, [Flaw(None, str(error))])
                    return Findings([], len(snapshot.claims))
        return Findings([], out_of_reach=True)

    def _condemn(self, snapshot: Snapshot, flaws: list[Flaw]) -> None:
        self._withdraw(snapshot, flaws)
        shared = {flaw.blob: flaw for flaw in flaws if flaw.blob}
        for blob in shared:
            self._blobs.spoil(blob)
        for other in self._sharers(shared):
            has = self._ledger.costs_of(other.id)
            self._withdraw(other, [flaw for blob, flaw in shared.items() if blob in has])
        self._events.publish(Event("report", {}))  # Predictors learn of it from the answer.

    def _withdraw(self, snapshot: Snapshot, flaws: list[Flaw]) -> None:
        if not self._inventory.is_sound(snapshot):
            return
        name, version = self._inventory.name_of(snapshot), snapshot.version
        damage: list[Damage] = [
            {"name": name, "version": version, "file": flaw.path, "message": str(flaw)}
            for flaw in flaws
        ]
        told = f"withdrew {name!r} version {version}: {flaws[0]}"
        logs.note("failure", name, told, version=version, code=ChecksumMismatch.code)
        self._untold[self._inventory.by_source[snapshot.source]] += damage
        self._inventory.condemn(snapshot, damage)

    def _sharers(self, blobs: Collection[str]) -> Iterator[Snapshot]:
        owners = self._ledger.owners_of(set(blobs)) if blobs else []
        return filter(None, map(self._inventory.snapshots.get, owners))

    def _name(self, snapshot: Snapshot) -> str | None:
        return min(self._inventory.by_source[snapshot.source].names, default=None)

    def _root(self, record: Record) -> RemoteSource | None:
        """What the record's paths are relative to, if they are at today's source."""
        source = self._catalog.source_of(record.name)
        leads_there = self._catalog.leads_to(record.name, record.source)
        if record.unpacked or not leads_there or not isinstance(source, RemoteSource):
            return None
        return source.parent() if record.is_one_file else source

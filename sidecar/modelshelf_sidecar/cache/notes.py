"""The small files that let pins and added models outlast a restart."""

import os
from collections.abc import Iterable
from typing import ClassVar, Generic, TypeVar

import msgspec

from ..base import threads
from ..contract.digest import digest
from ..store.disk_cost import ENTRY
from ..store.folder import sync
from .disk_cache import DiskCache
from .ledger import Costs
from .reservation import Reservation


class Note(msgspec.Struct, frozen=True):
    kind: ClassVar[str]
    mode: ClassVar[int] = 0o644

    name: str

    @property
    def file_name(self) -> str:
        return f"{self.kind}.{digest(self.name)}"


class Pin(Note, frozen=True):
    kind = "pin"

    source: str  # where the name led, since only a listing can tell that `m` stands for `m.onnx`


class Registration(Note, frozen=True):
    kind, mode = "source", 0o600  # Its address may hold a signature.

    uri: str
    number: int  # Each new address has a higher one and a new file, so a crash loses neither.

    @property
    def file_name(self) -> str:
        return f"{self.kind}.{digest(self.name, self.number)}"


N = TypeVar("N", bound=Note)


class NoteFiles(Generic[N]):
    def __init__(self, cache: DiskCache, kind: type[N]) -> None:
        self._cache, self._folder, self._kind = cache, cache.folder.holds, kind

    def recover(self) -> list[N]:
        notes = []
        for file in self._cache.folder.names_in(self._folder):
            if not file.startswith(f"{self._kind.kind}."):
                continue
            try:
                note = msgspec.json.decode((self._folder / file).read_bytes(), type=self._kind)
            except msgspec.DecodeError:  # A crash cut it short, before its caller had an answer.
                (self._folder / file).unlink()
            else:
                notes.append(note)
                self._cache.count_existing(file, self._costs(note))
        return notes

    async def save(self, note: N) -> None:
        space = Reservation(f"a {note.kind}", note.file_name, self._costs(note))
        async with self._cache.reserve(space):
            await threads.CACHE_FOLDER.run(self._write, note)

    def delete(self, note: N) -> None:
        (self._folder / note.file_name).unlink(missing_ok=True)
        self._cache.release(note.file_name)

    async def flush(self) -> None:
        await threads.CACHE_FOLDER.run(sync, self._folder)

    def write_again(self, notes: Iterable[N]) -> None:
        """After someone has deleted the cache folder."""
        for note in notes:
            if not (self._folder / note.file_name).exists():
                self._write(note)

    def _costs(self, note: N) -> Costs:
        return {note.file_name: self._cache.disk_costs.file(len(msgspec.json.encode(note))) + ENTRY}

    def _write(self, note: N) -> None:
        path = self._folder / note.file_name
        with open(path, "wb", opener=lambda at, flags: os.open(at, flags, note.mode)) as file:
            file.write(msgspec.json.encode(note))
        sync(path)
        sync(path.parent)

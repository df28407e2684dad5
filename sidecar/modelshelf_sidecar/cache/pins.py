"""The files that let pins outlast a restart. Which names are pinned is in each model's record."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from ..base import threads
from ..contract.digest import digest
from ..store.disk_cost import ENTRY
from ..store.folder import sync
from .disk_cache import DiskCache
from .ledger import Costs
from .reservation import Reservation


class Pin(NamedTuple):
    name: str
    source: str  # where the name led, since only a listing can tell that `m` stands for `m.onnx`

    @property
    def file_name(self) -> str:
        return f"pin.{digest(self.name)}"

    def encode(self) -> bytes:
        return msgspec.json.encode(self._asdict())


class PinFiles:
    def __init__(self, cache: DiskCache) -> None:
        self._cache, self._folder = cache, cache.folder.holds

    def recover(self) -> list[Pin]:
        pins = []
        for file in self._cache.folder.names_in(self._folder):
            if not file.startswith("pin."):
                continue
            try:
                saved = msgspec.json.decode((self._folder / file).read_bytes())
                pins.append(pin := Pin(saved["name"], saved["source"]))
            except msgspec.DecodeError:  # A crash cut it short, before its caller had an answer.
                (self._folder / file).unlink()
            else:
                self._cache.count_existing(file, self._costs(pin))
        return pins

    async def save(self, pin: Pin) -> None:
        async with self._cache.reserve(Reservation("a pin", pin.file_name, self._costs(pin))):
            await threads.CACHE_FOLDER.run(self._write, pin)

    def delete(self, pin: Pin) -> None:
        (self._folder / pin.file_name).unlink(missing_ok=True)
        self._cache.release(pin.file_name)

    async def flush(self) -> None:
        await threads.CACHE_FOLDER.run(sync, self._folder)

    def write_again(self, pins: Iterable[Pin]) -> None:
        """After someone has deleted the cache folder."""
        for pin in pins:
            if not (self._folder / pin.file_name).exists():
                self._write(pin)

    def _costs(self, pin: Pin) -> Costs:
        return {pin.file_name: self._cache.disk_costs.file(len(pin.encode())) + ENTRY}

    def _write(self, pin: Pin) -> None:
        path = self._folder / pin.file_name
        path.write_bytes(pin.encode())
        sync(path)
        sync(path.parent)

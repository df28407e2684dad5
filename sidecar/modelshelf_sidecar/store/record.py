"""What a snapshot says about itself, so that every index can be rebuilt from the folder."""

import sys
from functools import cache
from pathlib import Path

import msgspec
import psutil

from .digests import BYTES_A_FILE
from .disk_cost import ENTRY, DiskCosts
from .snapshot import Snapshot

RECORD = "record.json"
FETCHING = "fetching.json"  # the record of a large fetch, while that runs
FILES = "files"


class StoredFile(msgspec.Struct, array_like=True, frozen=True):
    path: str
    size: int
    tag: str  # as its source listed it
    blob: str | None  # None for an empty file, which is not worth sharing


class Passed(msgspec.Struct, array_like=True, frozen=True):
    against: str
    algorithm: str
    path: str


class Unpacked(msgspec.Struct, frozen=True):
    archive: str
    checks: list[Passed]  # those made before it was unpacked
    empty_folders: list[str]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str  # the name under which it was first asked for
    source: str
    version: int
    revision: str
    entry: str
    format: str | None
    boot: str  # the boot of the machine in which it was written
    files: list[StoredFile]
    # Whether its costs allow for a file of digests. Some releases wrote none.
    has_digests: bool = False
    unpacked: Unpacked | None = None

    @property
    def empty_folders(self) -> list[str]:
        return self.unpacked.empty_folders if self.unpacked else []

    @property
    def is_one_file(self) -> bool:
        return self.entry == self.files[0].path

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def costs(self, snapshot_id: str, disk: DiskCosts, own_bytes: int = 0) -> dict[str, int]:
        """The bytes for each blob, and for the rest under its own id.

        `own_bytes` is the length of this record on disk, if that is known.
        """
        costs = {file.blob: disk.file(file.size) + ENTRY for file in self.files if file.blob}
        paths = [*(file.path for file in self.files), *(f"{f}/." for f in self.empty_folders)]
        costs[snapshot_id] = (
            disk.folders(f"{FILES}/{path}" for path in paths)
            + disk.file(own_bytes or len(self.encode()))
            + disk.file(BYTES_A_FILE * len(self.files) * self.has_digests)
            + ENTRY
        )
        return costs

    def snapshot(self, folder: Path) -> Snapshot:
        return Snapshot(
            id=folder.name,
            source=self.source,
            version=self.version,
            revision=self.revision,
            size=sum(file.size for file in self.files),
            format=self.format,
            path=f"{folder}/{FILES}/{self.entry}".removesuffix("/"),
            folder=folder,
        )


decode_record = msgspec.json.Decoder(Record).decode


def read_record(folder: Path) -> Record:
    return decode_record((folder / RECORD).read_bytes())


@cache
def this_boot() -> str:
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return str(psutil.boot_time())

"""What the archive of a revision holds, as a revision of its own. All of this blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from ...catalog.choice import nothing_chosen
from ...catalog.revision import Revision
from ...contract.digest import digest
from ...contract.errors import InvalidModel, ModelTooLarge
from ...sources.base import Changed, File
from ...store.blobs import Blobs
from ...store.record import Passed, Record, StoredFile, Unpacked
from .plan import Member, plan
from .reader import entries

_MOST_WITH_PATTERNS = 100  # An archive that patterns pick from may hold so many times the budget.


class ArchiveContents:
    """It reads the archive twice, so that no model is evicted for one that is then refused."""

    def __init__(self, packed: Revision, archive: Path, snapshot_id: str, budget: int) -> None:
        assert packed.archive
        self._packed, self._archive, self._snapshot_id = packed, archive, snapshot_id
        self._what, inside = str(packed.root.child(packed.archive)), packed.inside
        with self._explained(), open(archive, "rb") as file:
            most = budget * (_MOST_WITH_PATTERNS if packed.selection else 1)
            planned = plan(entries(file), most, self._is_wanted)
        if not planned.files:
            raise nothing_chosen(self._what, min(planned.left_out))
        self._members = {inside + path: member for path, member in planned.files.items()}
        self._empty_folders = [inside + folder for folder in planned.empty_folders]
        self.revision = self._contents({inside + path for path in planned.left_out})
        self.revision.check_paths(self._empty_folders)
        self.revision.check_names()

    def record(self, listed: Record, checks: list[Passed]) -> Record:
        """`listed` is that of the packed revision."""
        kept = self.revision.paths - self._members.keys()
        members = (
            StoredFile(path, member.size, "", self._key(member) if member.size else None)
            for path, member in self._members.items()
        )
        return msgspec.structs.replace(
            listed,
            entry=self.revision.entry,
            format=self.revision.format,
            files=[*(file for file in listed.files if file.path in kept), *members],
            unpacked=Unpacked(str(self._packed.archive), checks, self._empty_folders),
        )

    def write(self, blobs: Blobs) -> None:
        """The caller has reserved their space."""
        wanted = {member.place: member for member in self._members.values() if member.size}
        with self._explained(), open(self._archive, "rb") as file:
            for place, entry in enumerate(entries(file)):
                if member := wanted.pop(place, None):
                    self._write(blobs, member, entry.pieces())
        if wanted:
            raise Changed(f"{self._what} keeps changing: wait until it is written")

    def _write(self, blobs: Blobs, member: Member, pieces: Iterator[bytes]) -> None:
        with blobs.writer(self._key(member), member.size) as writer:
            at = 0
            for piece in pieces:
                if at + len(piece) <= member.size:
                    writer.write(piece, at)
                at += len(piece)
            if at != member.size:
                raise InvalidModel("an entry has another size than its header says")
            writer.finish(member.is_program)

    def _key(self, member: Member) -> str:
        return digest(self._snapshot_id, member.place)

    def _is_wanted(self, path: str) -> bool:
        packed, selection = self._packed, self._packed.selection
        own_name = str(packed.archive).removeprefix(packed.inside)
        return (
            selection.includes(own_name) or selection.includes(path)
        ) and not selection.excludes(path)

    def _contents(self, left_out: set[str]) -> Revision:
        packed, replaced = self._packed, {self._packed.archive, *self._members}
        members = (File(path, member.size, "") for path, member in self._members.items())
        return replace(
            packed,
            root=packed.source,
            entry=packed.inside.removesuffix("/"),
            files=(*(file for file in packed.files if file.path not in replaced), *members),
            left_out=packed.left_out | left_out | {str(packed.archive)},
            archive=None,
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InvalidModel as cause:
            raise InvalidModel(
                f"cannot unpack {self._what}, as {cause}: pack the model's folder again, "
                "with `tar -czhf model.tar.gz -C FOLDER .`"
            ) from None
        except ModelTooLarge as cause:
            raise ModelTooLarge(f"cannot unpack {self._what}, as {cause}") from None

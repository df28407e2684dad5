"""Turns a revision with an archive into the revision of what that holds. It blocks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from . import formats
from .archives.plan import Member, plan
from .archives.reader import entries
from .blobs import Blobs
from .choice import nothing_chosen
from .contract.digest import digest
from .contract.errors import InvalidModel, ModelTooLarge
from .revision import Revision
from .sources.base import Changed, File
from .store import partial as blob
from .store.record import StoredFile


class Unpacking:
    """It reads the archive twice, so that no model is evicted for one that is then refused."""

    def __init__(self, packed: Revision, archive: Path, snapshot_id: str, budget: int) -> None:
        assert packed.archive
        self._archive, self._snapshot_id = archive, snapshot_id
        self._what = str(packed.root.child(packed.archive))
        with self._explained(), open(archive, "rb") as file:
            planned = plan(entries(file), budget)
        inside = packed.inside
        self._members = {inside + path: member for path, member in planned.files.items()}
        self.empty_folders = [inside + folder for folder in planned.empty_folders]
        self.revision = self._sifted(packed, self._contents(packed))
        self.revision.check_paths(self.empty_folders)
        if missing := formats.missing_file(self.revision.own_paths):
            raise self.revision.incomplete(f"{missing!r} is missing")

    def stored_files(self) -> list[StoredFile]:
        return [
            StoredFile(path, member.size, "", self._key(member) if member.size else None)
            for path, member in self._members.items()
        ]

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
        descriptor, at = blob.create(blobs.path(key := self._key(member)), member.size), 0
        try:
            for piece in pieces:
                if at + len(piece) <= member.size:
                    blob.write(descriptor, piece, at)
                at += len(piece)
            if at != member.size:
                raise InvalidModel("an entry has another size than its header says")
            blobs.note_whole(key, blob.seal(descriptor, member.is_program))
        finally:
            os.close(descriptor)

    def _key(self, member: Member) -> str:
        return digest(self._snapshot_id, member.place)

    def _contents(self, packed: Revision) -> Revision:
        others = (
            f for f in packed.files if f.path != packed.archive and f.path not in self._members
        )
        members = (File(path, member.size, "") for path, member in self._members.items())
        return replace(
            packed,
            root=packed.source,
            entry=packed.inside.removesuffix("/"),
            files=(*others, *members),
            left_out=packed.left_out | {str(packed.archive)},
            archive=None,
        )

    def _sifted(self, packed: Revision, whole: Revision) -> Revision:
        selection, inside = packed.selection, packed.inside
        takes_all = selection.includes(str(packed.archive).removeprefix(inside))

        def stays(path: str) -> bool:
            own = path.removeprefix(inside)
            return (takes_all or selection.includes(own)) and not selection.excludes(own)

        dropped = {path for path in self._members if not stays(path)}
        self._members = {path: m for path, m in self._members.items() if path not in dropped}
        self.empty_folders = list(filter(stays, self.empty_folders))
        if not self._members:
            raise nothing_chosen(whole)
        files = tuple(file for file in whole.files if file.path not in dropped)
        return replace(whole, files=files, left_out=whole.left_out | dropped)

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

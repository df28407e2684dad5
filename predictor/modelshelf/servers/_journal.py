"""A driver's folder: each registration's files, and a note of the leases that it holds.

The note is written first and deleted last, so a driver that follows a crash knows what is ours.
"""

import fcntl
import json
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

from modelshelf_sidecar.contract.errors import BadRequest, ModelInUse

_LOCK = ".modelshelf.lock"
_NOTE = ".modelshelf.{}.json"  # Files, since a server would take a folder for a model.


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o644)
            self.close = weakref.finalize(self, os.close, descriptor)
            # Unlike flock, this lock is not inherited, so a forked child keeps no successor out.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise taken(folder) from None
        except OSError as error:
            raise BadRequest(
                f"cannot use {folder} for the server's models: {error.strerror}; "
                "give a folder that this process may write and the server may read"
            ) from None

    def names(self) -> list[str]:
        start, end = _NOTE.split("{}")
        notes = self.folder.glob(_NOTE.format("*"))
        return [note.name.removeprefix(start).removesuffix(end) for note in notes]

    def note(self, name: str, leases: list[str]) -> None:
        (draft := self.folder / f"{_NOTE.format(name)}.new").write_text(json.dumps(leases))
        draft.rename(self.folder / _NOTE.format(name))

    def leases(self, name: str) -> list[str]:
        with suppress(OSError, ValueError):
            return list(json.loads((self.folder / _NOTE.format(name)).read_text()))
        return []

    def delete_files(self, name: str) -> None:
        # What a server under another user wrote there may not be ours to delete.
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def forget(self, name: str) -> None:
        (self.folder / _NOTE.format(name)).unlink(missing_ok=True)


def taken(folder: Path) -> ModelInUse:
    return ModelInUse(
        f"another predictor drives the server from {folder}: one process drives a server, "
        "so close that one, or give each its own server and folder"
    )

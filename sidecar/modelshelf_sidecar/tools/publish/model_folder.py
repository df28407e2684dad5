"""A model's folder as one look found it. Each write is on the condition that this still holds."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

from ...catalog.choice import check_complete, check_servable, with_wanted_files
from ...catalog.listing import list_folder
from ...catalog.selection import Selection
from ...catalog.versions import Layout, read_history
from ...contract.errors import InvalidModel, ModelInUse, ModelShelfError
from ...contract.markers import HISTORY, LATEST, NO_VERSION
from ...contract.names import version_number
from ...sources.base import Changed, File
from .stores.base import Store

T = TypeVar("T")

MAX_HISTORY = 100

_CONTEST_SECONDS = 120
_LONGEST_PAUSE = 0.5


class ModelFolder:
    def __init__(self, store: Store) -> None:
        self.store, self.source = store, store.source
        # Before LATEST, so that a write of the history fails if LATEST has moved on in between.
        # It is listed, since a HEAD of a missing key needs wider rights on S3.
        folder, _, name = HISTORY.partition("/")
        listed = (e for e in self.source.child(folder).entries(name) if isinstance(e, File))
        try:
            self._history_file = next((file for file in listed if file.path == name), None)
        except ModelShelfError as error:  # The user's address is the model's.
            raise type(error)(str(error).replace(f"/{HISTORY}", "")) from None
        self.listing = list_folder(self.source)
        self.layout = Layout(self.source, self.source, self.listing)

    @cached_property
    def latest(self) -> int | None:
        """What LATEST says, even if that is not there, or else the highest complete version."""
        if file := self.layout.latest_file:
            return version_number(self.layout.word_in(file))
        return next(filter(self.can_serve, reversed(self.layout.numbers_taken)), None)

    @cached_property
    def stored_history(self) -> list[int] | None:
        return read_history(self.source, self._history_file) if self._history_file else None

    def labelled(self) -> list[int]:
        """What the labels say, even where that is not there."""
        files = filter(None, map(self.layout.label_file, self.layout.labels))
        return [version_number(self.layout.word_in(file)) or 0 for file in files]

    def check_can_serve(self, version: int) -> None:
        listed = next(self.layout.candidates(version))
        check_servable(revision := with_wanted_files(listed, Selection(), self.store.ready_file))
        check_complete(revision)

    def can_serve(self, version: int) -> bool:
        with suppress(InvalidModel):
            if self.layout.has(version):
                self.check_can_serve(version)
                return True
        return False

    def write(self, path: str, content: bytes, expected: File | None) -> None:
        if not self.store.write_if(path, content, expected):
            raise Changed(f"{self.source.child(path)} has changed")

    def write_latest(self, version: int | None) -> None:
        file = self.layout.latest_file
        self.write(file.path if file else LATEST, line(version), file)

    def write_history(self, versions: list[int]) -> None:
        if (versions := versions[-MAX_HISTORY:]) != self.stored_history:
            self.write(HISTORY, b"".join(map(line, versions)), self._history_file)


def line(version: int | None) -> bytes:
    return f"{NO_VERSION if version is None else version}\n".encode()


def change(
    store: Store, attempt: Callable[[ModelFolder], T], first: ModelFolder | None = None
) -> T:
    """Runs the attempt on a new look at the folder, for as long as others get in its way."""
    deadline, pause = time.monotonic() + _CONTEST_SECONDS, 0.01
    while time.monotonic() < deadline:
        with suppress(Changed):
            return attempt(first or ModelFolder(store))
        first = None
        time.sleep(random.uniform(0, pause := min(pause * 2, _LONGEST_PAUSE)))
    raise ModelInUse(
        f"others have kept changing {store.source} for {_CONTEST_SECONDS} s: try again"
    )


def hold_latest(folder: ModelFolder) -> ModelFolder:
    """Sees that LATEST names what serves now, so that no new version serves by being the highest.

    It also finds out whether the store keeps to conditions. Returns a current look.
    """
    if is_new := (file := folder.layout.latest_file) is None:
        folder.write_latest(folder.latest)
    content = folder.source.read_start(file, file.size) if file else line(folder.latest)
    folder.store.check_conditions(file.path if file else LATEST, content, is_ours=is_new)
    return ModelFolder(folder.store) if is_new else folder

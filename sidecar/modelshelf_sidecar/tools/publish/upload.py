"""The files on this machine that are to be a version: their checks, their upload, their sums."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from ...catalog.revision import Revision
from ...catalog.selection import Selection
from ...catalog.versions import Layout
from ...checksums import declared, sha256sums
from ...checksums.hashing import SHA256, digests, pieces_of
from ...contract.errors import BadRequest, InvalidModel, error_for
from ...contract.markers import SUMS
from ...sources.local import LocalSource, reading
from ..check.model import Examiner, Vet
from .stores.base import Store

Progress = Callable[[int, int], None]  # of the bytes that have been sent, and of all
Sums = dict[str, Future[str]]

_FILES_AT_ONCE = 16
_HASHES_AT_ONCE = 4


class _Stopped(Exception):
    """Another file has failed, or the user has interrupted."""


class Upload:
    def __init__(self, path: Path) -> None:
        self.path, self._layout = path, _layout_of(path)
        self._revision: Revision = next(self._layout.candidates(1))
        inside = self._revision.inside
        largest_first = sorted(self._revision.files, key=lambda file: -file.size)
        self.files = {file.path.removeprefix(inside): file for file in largest_first}
        self.files.pop(SUMS, None)  # Once it has passed, ours takes its place.
        self.bytes = sum(file.size for file in self.files.values())
        self._sent, self._counting, self._is_stopped = 0, threading.Lock(), False

    def check(self, vet: Vet) -> list[str]:
        """Raises what `modelshelf check` calls a problem, and returns its warnings."""
        revision = self._revision
        for name in self.files:
            if not sha256sums.can_list(name):
                raise InvalidModel(f"no list of checksums can hold the name {name!a}: rename it")
        revision.check_paths()
        _, findings = Examiner(None, Selection(), 1, vet).examine(self.path.name, self._layout)
        for found in findings:
            if found["code"]:
                cause = found["message"].removeprefix("version 1 ").removeprefix("will not load: ")
                raise error_for(found["code"], f"{self.path} is not published: {cause}")
        with reading(root := revision.local_root):
            contents = declared.Contents(revision.paths, revision.entry, root.joinpath)
            for claim in declared.claims(contents):
                declared.check(claim, contents)
        return [found["message"] for found in findings]

    @contextmanager
    def hashing(self) -> Iterator[Sums]:
        """In the background, from the start of the block."""
        with ThreadPoolExecutor(_HASHES_AT_ONCE) as threads:
            try:
                yield {name: threads.submit(self._sha256, name) for name in self.files}
            finally:
                self._is_stopped = True
                threads.shutdown(wait=False, cancel_futures=True)

    def run(self, store: Store, folder: str, sums: Sums, on_progress: Progress) -> bytes:
        """Returns the list of checksums."""

        def count(size: int) -> None:
            if self._is_stopped:
                raise _Stopped
            with self._counting:
                self._sent += size
                on_progress(min(self._sent, self.bytes), self.bytes)

        def send(name: str) -> None:
            with reading(file := self._revision.local_root / self.files[name].path):
                file.open("rb").close()  # If this fails, the store is not to blame.
            store.upload(f"{folder}/{name}", file, count)

        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            try:
                for done in as_completed([threads.submit(send, name) for name in self.files]):
                    done.result()
                return sha256sums.as_text(
                    {name: sums[name].result() for name in sorted(sums)}
                ).encode()
            finally:
                self._is_stopped = True
                threads.shutdown(wait=False, cancel_futures=True)
                self._check_unchanged()

    def _sha256(self, name: str) -> str:
        pieces = pieces_of(self._revision.local_root / self.files[name].path)
        with reading(self.path):
            return digests(takewhile(lambda _: not self._is_stopped, pieces), [SHA256])[0]
        return ""  # It is gone, as `_check_unchanged` will say.

    def _check_unchanged(self) -> None:
        for file in self.files.values():
            now = self._revision.root.child(file.path).as_file()
            if not now or (now.size, now.tag) != (file.size, file.tag):
                raise InvalidModel(
                    f"{self._revision.root.child(file.path)} changed during the upload, so "
                    "nothing was published: wait until it is written, and publish again"
                ) from None


def _layout_of(path: Path) -> Layout:
    source = LocalSource(path)
    if file := source.as_file():
        return Layout.of_file(source.parent(), file)
    if not (layout := Layout.of_folder(source)):
        raise BadRequest(f"there is no file at {path}: give a model's folder, or its one file")
    if layout.has_version_folders:
        raise BadRequest(
            f"{path} has version folders, such as {layout.numbers_taken[-1]}: "
            "give the folder of the one to publish"
        )
    return layout

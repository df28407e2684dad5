"""One version of a model, exactly as its source listed it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .. import formats
from ..contract.digest import digest
from ..contract.errors import InvalidModel
from ..sources.base import File, Source
from ..sources.local import LocalSource
from ..store.snapshot import Snapshot
from .selection import Selection

MAX_PART_BYTES = 255
MAX_PATH_BYTES = 1024


@dataclass(frozen=True)
class Revision:
    source: Source
    version: int
    root: Source  # what `files` are relative to: the source, or its parent if it is one file
    entry: str  # what callers are given: the version's folder, the one file, or "" for all
    files: tuple[File, ...]
    left_out: frozenset[str] = frozenset()  # files and folders in `root` that are no part of this
    selection: Selection = Selection()  # noqa: RUF009
    archive: str | None = None  # the file to unpack

    def __str__(self) -> str:
        return str(self.root.child(self.entry) if self.entry else self.root)

    @cached_property
    def digest(self) -> str:
        return digest(self.entry, sorted(file[:3] for file in self.files))

    @cached_property
    def own_digest(self) -> str:
        """Without the files beside the version's folder."""
        own = (file[:3] for file in self.files if file.path.startswith(self.entry))
        return digest(self.entry, sorted(own))

    @cached_property
    def key(self) -> str:
        """Equal for the revisions of one model."""
        return self.selection.key(self.source.key)

    @cached_property
    def snapshot_id(self) -> str:
        return digest(self.key, self.digest)

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def paths(self) -> frozenset[str]:
        return frozenset(file.path for file in self.files)

    @cached_property
    def own_paths(self) -> frozenset[str]:
        """As seen from inside the version's folder, so without the files beside it."""
        if not (inside := self.inside):
            return self.paths
        return frozenset(p.removeprefix(inside) for p in self.paths if p.startswith(inside))

    @cached_property
    def format(self) -> str | None:
        return "archive" if self.archive else formats.detect(self.own_paths)

    @property
    def inside(self) -> str:
        """What the paths in the version's folder start with."""
        return f"{self.entry}/" if self.entry and not self.is_one_file else ""

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.root, LocalSource)

    @property
    def is_in_place(self) -> bool:
        return not (self.is_remote or self.archive)

    @property
    def local_root(self) -> Path:
        assert isinstance(self.root, LocalSource)
        return self.root.path

    @cached_property
    def local_path(self) -> str:
        """What callers are given for a local model. Its first use reads links, so it may block."""
        if self.is_one_file:  # Its own name stays, even on a link: the suffix tells its format.
            return os.path.join(os.path.realpath(self.local_root), self.entry)
        return os.path.realpath(self.local_root / self.entry)

    @property
    def is_one_file(self) -> bool:
        return self.root is not self.source

    def is_in(self, snapshot: Snapshot) -> bool:
        same = snapshot.revision == self.digest and snapshot.source == self.key
        # A swapped link can lead to the same files in another folder.
        return same and (snapshot.folder is not None or snapshot.path == self.local_path)

    def incomplete(self, cause: object) -> InvalidModel:
        return InvalidModel(f"{self} is not complete: {cause}; finish the upload, or repeat it")

    def check_names(self) -> None:
        if not (missing := formats.missing_file(self.own_paths)):
            return
        if self.inside + missing in self.left_out:
            raise InvalidModel(
                f"{self} needs {missing!r}: have `include` and `exclude` leave it in"
            )
        raise self.incomplete(f"{missing!r} is missing")

    def check_contents(self, folder: Path) -> None:
        """Reads the headers of the files, which lie in `folder`."""
        try:
            formats.check_contents(
                folder if self.is_one_file else folder / self.entry, self.own_paths
            )
        except InvalidModel as cause:
            raise self.incomplete(cause) from None

    def check_paths(self, empty_folders: Iterable[str] = ()) -> None:
        """Refuses keys that no folder can hold, above all those that would lead out of it."""
        for path in (*self.paths, *empty_folders):
            parts = path.encode().split(b"/")
            if {b"", b".", b".."}.intersection(parts) or "\0" in path:
                cause = "has an empty, '.' or '..' part"
            elif max(map(len, parts)) > MAX_PART_BYTES or len(path.encode()) > MAX_PATH_BYTES:
                cause = f"is over {MAX_PATH_BYTES} bytes long, or {MAX_PART_BYTES} in one part"
            elif any(path[: slash.start()] in self.paths for slash in re.finditer("/", path)):
                cause = "lies below a key that is a file"
            else:
                continue
            raise InvalidModel(
                f"the key {path!r:.200} in {self.root} {cause}, "
                "so it cannot be a file in the cache: rename or delete it"
            )

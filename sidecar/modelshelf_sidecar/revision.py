"""One version of a model, exactly as its source listed it."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import formats
from .contract.digest import digest
from .contract.errors import InvalidModel
from .snapshot import Snapshot
from .sources.base import File, Source
from .sources.local import LocalSource

MAX_PART_BYTES = 255
MAX_PATH_BYTES = 1024


@dataclass(frozen=True)
class Revision:
    source: Source
    version: int
    root: Source  # what `files` are relative to: the source, or its parent if it is one file
    entry: str  # what callers are given: the version's folder, the one file, or "" for all
    files: tuple[File, ...]
    left_out: frozenset[str] = frozenset()  # what lies directly in `root`, and is no part of this

    def __str__(self) -> str:
        return str(self.root.child(self.entry) if self.entry else self.root)

    @cached_property
    def digest(self) -> str:
        return digest(self.entry, sorted(self.files))

    @cached_property
    def own_digest(self) -> str:
        """Without the files beside the version's folder."""
        return digest(self.entry, sorted(f for f in self.files if f.path.startswith(self.entry)))

    @cached_property
    def snapshot_id(self) -> str:
        return digest(self.source.key, self.digest)

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @cached_property
    def paths(self) -> frozenset[str]:
        return frozenset(file.path for file in self.files)

    @cached_property
    def own_paths(self) -> frozenset[str]:
        """As seen from inside the version's folder, so without the files beside it."""
        if not self.entry or self.is_one_file:
            return self.paths
        inside = f"{self.entry}/"
        return frozenset(p.removeprefix(inside) for p in self.paths if p.startswith(inside))

    @cached_property
    def format(self) -> str | None:
        return formats.detect(self.own_paths)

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
        same = snapshot.revision == self.digest and snapshot.source == self.source.key
        # A swapped link can lead to the same files in another folder.
        return same and (snapshot.folder is not None or snapshot.path == self.local_path)

    def incomplete(self, cause: object) -> InvalidModel:
        return InvalidModel(f"{self} is not complete: {cause}; finish the upload, or repeat it")

    def check_contents(self, folder: Path) -> None:
        """Reads the headers of the files, which lie in `folder`."""
        try:
            formats.check_contents(
                folder if self.is_one_file else folder / self.entry, self.own_paths
            )
        except InvalidModel as cause:
            raise self.incomplete(cause) from None

    def check_paths(self) -> None:
        """Refuses keys that no folder can hold, above all those that would lead out of it."""
        for path in self.paths:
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

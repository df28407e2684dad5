"""One version's files, wherever they lie: on this machine, or still at their source."""

import json
import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..contract.errors import InvalidModel

MAX_SETTINGS_BYTES = 16 << 20

_MAX_DEPTH = 6


@dataclass(frozen=True)
class ModelFiles:
    paths: frozenset[str]
    read_start: Callable[[str, int], bytes]  # from a path and a length
    beside: "ModelFiles | None" = None  # the files beside the versions

    @classmethod
    def at(cls, path: Path, beside: Path | None = None, depth: int = _MAX_DEPTH) -> "ModelFiles":
        folder = path if path.is_dir() else path.parent

        def read_start(name: str, length: int) -> bytes:
            with open(folder / name, "rb") as file:
                return file.read(length)

        paths = _walk(path, depth) if path.is_dir() else [path.name]
        return cls(frozenset(paths), read_start, cls.at(beside, depth=0) if beside else None)

    @property
    def top(self) -> list[str]:
        return sorted(path for path in self.paths if "/" not in path and path[0] != ".")

    def has_folder(self, folder: str) -> bool:
        return any(path.startswith(f"{folder}/") for path in self.paths)

    def inside(self, folder: str) -> "ModelFiles":
        if not folder:
            return self
        prefix = f"{folder}/"
        paths = frozenset(p.removeprefix(prefix) for p in self.paths if p.startswith(prefix))
        return ModelFiles(paths, lambda path, length: self.read_start(prefix + path, length))

    def nearest(self, name: str) -> "ModelFiles | None":
        """The version's own files if they have that one, or else those beside them."""
        return next((f for f in (self, self.beside) if f and name in f.paths), None)

    def find(self, path: object, named_in: str) -> str:
        """A file or folder that a settings file names. It can lead nowhere but into the model."""
        tidy = posixpath.normpath(str(path).strip().replace("\\", "/"))
        if tidy == "." or tidy in self.paths or self.has_folder(tidy):
            return "" if tidy == "." else tidy
        raise InvalidModel(
            f"its {named_in} names {path!r:.200}, which is not among its files "
            f"({', '.join(self.top[:8])}): upload that, or correct the name"
        )

    def read(self, path: str) -> bytes:
        if len(content := self.read_start(path, MAX_SETTINGS_BYTES + 1)) > MAX_SETTINGS_BYTES:
            raise InvalidModel(f"its {path} is over {MAX_SETTINGS_BYTES >> 20} MiB, the limit")
        return content

    def json(self, path: str) -> Any:
        try:
            return json.loads(self.read(path))
        except (ValueError, RecursionError) as error:
            raise InvalidModel(f"its {path} is not valid JSON ({error}): mend it") from None


def _walk(folder: Path, depth: int) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():
                yield entry.name
            elif depth and entry.is_dir() and entry.name[0] != "." and os.access(entry, os.R_OK):
                yield from (f"{entry.name}/{path}" for path in _walk(Path(entry), depth - 1))

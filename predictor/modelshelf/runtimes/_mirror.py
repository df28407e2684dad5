"""A model's files in a folder that its code may write to, without changing the cache."""

import os
import shutil
from pathlib import Path

from modelshelf_sidecar import formats

_SMALL_BYTES = 1 << 20
_MAX_COPIED_BYTES = 64 << 20


class Mirror:
    """Weights and large files are linked. The others are copied, since root ignores their mode."""

    def __init__(self, copy_all: bool = False) -> None:
        self._copy_all, self._left = copy_all, _MAX_COPIED_BYTES

    def add(self, source: Path, target: Path, above: frozenset[Path] = frozenset()) -> None:
        if source.is_dir() and (real := source.resolve()) not in above:
            target.mkdir(parents=True, exist_ok=True)
            for name in set(os.listdir(source)) - {"__pycache__", ".git"}:
                self.add(source / name, target / name, above | {real})
        elif source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            status = source.stat()
            is_large = status.st_size > min(_SMALL_BYTES, self._left)
            if not self._copy_all and (is_large or formats.model_stem(source.name)):
                target.symlink_to(source)
            else:
                shutil.copyfile(source, target)
                target.chmod(0o755 if status.st_mode & 0o111 else 0o644)
                self._left -= status.st_size

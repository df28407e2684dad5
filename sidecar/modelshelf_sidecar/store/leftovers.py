"""Deleting from the cache folder, where someone may have put a file that we may not delete."""

import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..contract.digest import ID_LENGTH
from .disk_cost import ENTRY
from .folder import CacheFolder


class Leftover(NamedTuple):
    """What could not be deleted. It still takes its bytes of the budget."""

    path: Path
    bytes: int


def discard(cache: CacheFolder, paths: Iterable[Path]) -> list[Leftover]:
    """Deletes all that it can. The rest gets a new name in staging, to free the name it had."""
    leftovers = []
    for path in paths:
        if not delete(path):
            with suppress(OSError):  # An immutable file cannot even be renamed.
                path = path.rename(cache.staging / secrets.token_hex(ID_LENGTH // 2))
            leftovers.append(Leftover(path, _allocated(path) + ENTRY))
    return leftovers


def delete(path: Path) -> bool:
    """Whether it is gone."""
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError:  # It is a folder, or we may not delete it.
        shutil.rmtree(path, ignore_errors=True)
        return not os.path.lexists(path)
    return True


def _allocated(path: Path) -> int:
    walk = os.walk(path)
    below = (f"{parent}/{name}" for parent, folders, files in walk for name in folders + files)
    total = 0
    for entry in (str(path), *below):
        with suppress(OSError):
            total += os.lstat(entry).st_blocks * 512
    return total

"""The note by which the sidecar that owns a cache folder tells other processes about itself."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import platformdirs

from .errors import BadRequest

OWNER_FILE = "owner.json"
SOCKET_FILE = "sidecar.sock"
STARTED = "started"  # what an embedded sidecar prints for the process that starts it


class Owner(TypedDict):
    pid: int
    address: str
    budget: int
    # An embedded sidecar's sources, as a digest. None when `modelshelf serve` started it.
    embedded: str | None


def read_owner(cache_dir: Path) -> Owner | None:
    """The last owner's note. That it is still alive shows only by connecting."""
    try:
        owner: Owner = json.loads((cache_dir / OWNER_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return owner if isinstance(owner, dict) and owner.keys() >= Owner.__required_keys__ else None


def lacks_flock(cache_dir: Path, sign: str | None) -> BadRequest:
    return BadRequest(
        f"flock does not work on the volume of {cache_dir} ({sign}), and without it a model in use "
        "could be evicted: choose a cache folder on a local disk"
    )


def default_cache_dir(name: str) -> Path:
    return platformdirs.user_cache_path("modelshelf") / name


def unlink_if_same(path: Path, made: os.stat_result) -> None:
    """If the folder was deleted meanwhile, the name may now be another sidecar's."""
    with suppress(FileNotFoundError):
        now = path.stat()
        if os.path.samestat(now, made) and now.st_mtime_ns == made.st_mtime_ns:
            path.unlink()

"""A snapshot's life on disk: staged, published, flushed and retired."""

import fcntl
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

import msgspec

from .folder import CacheFolder, make_folder, sync
from .record import FETCHING, FILES, RECORD, Record, read_record

LOCK = "lock"  # Holders flock it, and its modification time is the snapshot's last use.


class Mark(StrEnum):
    """Empty files in a snapshot's folder. They take no block, so they need no reservation."""

    FLUSHED = "flushed"  # it is safe from a power cut
    CURRENT = "current"  # it answers for its version
    LATEST = "latest"  # it answers for "latest"
    DAMAGED = "damaged"  # it is kept only for those that hold it


LABEL_MARK = "label."  # With a label after it, it is one more mark: it answers for that label.


def move_mark(mark: str, old: Path | None, new: Path | None) -> None:
    """From one snapshot to another in one step, so that a crash leaves just one with it."""
    with suppress(FileNotFoundError):  # A folder that someone has deleted needs no mark.
        if old and new and (old / mark).exists():
            os.rename(old / mark, new / mark)
        elif new:
            (new / mark).touch(0o444)
        elif old:
            os.unlink(old / mark)


def publish(
    cache: CacheFolder, snapshot_id: str, record: Record, check: Callable[[Path], None]
) -> Path:
    """Links whole blobs into a staged folder, lets `check` see its files, and renames it."""
    staged, published = cache.staging / snapshot_id, cache.snapshots / snapshot_id
    (staged / FETCHING).unlink(missing_ok=True)
    for folder in {*record.empty_folders, *(f.path.rpartition("/")[0] for f in record.files)}:
        make_folder(staged / FILES / folder)
    for file in record.files:
        target = f"{staged}/{FILES}/{file.path}"
        if file.blob:
            os.link(f"{cache.blobs}/{file.blob}", target)
        else:
            Path(target).touch(0o444, exist_ok=False)
    check(staged / FILES)
    (staged / LOCK).touch(0o444)
    (staged / RECORD).write_bytes(record.encode())
    (staged / RECORD).chmod(0o444)
    os.rename(staged, published)
    return published


def lacks_files(folder: Path, paths: Iterable[str] | None) -> bool:
    """None stands for all that its record names."""
    try:
        paths = [file.path for file in read_record(folder).files] if paths is None else paths
    except (OSError, msgspec.DecodeError):
        return True
    needed = (LOCK, *(f"{FILES}/{path}" for path in paths))
    return not all(os.path.exists(f"{folder}/{path}") for path in needed)


def flush(folder: Path) -> None:
    for parent, _, names in os.walk(folder, topdown=False):
        for name in names:
            with suppress(FileNotFoundError):  # a mark that has moved on
                sync(Path(parent, name))
        sync(Path(parent))
    sync(folder.parent)


def stamp(used_ns: Mapping[Path, int]) -> None:
    for folder, moment in used_ns.items():
        with suppress(OSError):  # It may be gone by now, and the order is only a hint.
            os.utime(folder / LOCK, ns=(moment, moment))


def is_locked(folder: Path) -> bool:
    with _try_lock(folder) as is_ours:
        return not is_ours


def retire(cache: CacheFolder, folder: Path) -> bool:
    """Moves it to staging, unless a process holds it. A holder that comes late finds it gone."""
    with _try_lock(folder) as is_ours, suppress(FileNotFoundError):
        if is_ours:
            os.rename(folder, cache.staging / folder.name)
    return is_ours


@contextmanager
def _try_lock(folder: Path) -> Iterator[bool]:
    try:
        descriptor = os.open(folder / LOCK, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        yield True
        return
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)

"""A blob while it is written. A large one notes its progress past its own end, to resume from.

The notes are not flushed, so they hold only within one boot of the machine.
"""

import os
import stat
import struct
import sys
from pathlib import Path

RESUMABLE_BYTES = 16 << 20  # From here on, the blocks counted for a file have room for the notes.

_NOTE = struct.Struct("<QQ")  # from where, and up to where, one range is written
_PROGRAM_STARTS = (b"#!", b"\x7fELF")


def create(path: Path, size: int) -> None:
    path.unlink(missing_ok=True)  # What an earlier try left, and its threads may still have open.
    with open(path, "xb", buffering=0) as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)


def write(descriptor: int, piece: bytes, at: int) -> None:
    written = 0
    while written < len(piece):
        written += os.pwrite(descriptor, piece[written:], at + written)


def note_progress(descriptor: int, size: int, index: int, start: int, reached: int) -> None:
    if size >= RESUMABLE_BYTES:
        write(descriptor, _NOTE.pack(start, reached), _notes_start(size) + index * _NOTE.size)


def progress(path: Path, size: int) -> dict[int, int]:
    """How far each range has come, by its start."""
    with open(path, "rb") as file:
        file.seek(_notes_start(size))
        notes = file.read()
    whole = notes[: len(notes) - len(notes) % _NOTE.size]
    return {start: reached for start, reached in _NOTE.iter_unpack(whole) if reached}


def finish(descriptor: int, size: int) -> None:
    if size >= RESUMABLE_BYTES:
        os.ftruncate(descriptor, size)
    # A bucket keeps no mode, so a program is known by its first bytes.
    is_program = os.pread(descriptor, 4, 0).startswith(_PROGRAM_STARTS)
    os.fchmod(descriptor, 0o555 if is_program else 0o444)


def is_finished(status: os.stat_result, size: int) -> bool:
    return status.st_size == size and not status.st_mode & stat.S_IWUSR


def _notes_start(size: int) -> int:
    """Aligned, so that no note lies across two pages, where a kill could tear it."""
    return size + -size % _NOTE.size

"""A blob while it is written. A large one notes its progress past its own end, to resume from.

The notes are not flushed, so they hold only within one boot of the machine.
"""

import os
import stat
import struct
import sys

RESUMABLE_BYTES = 16 << 20  # From here on, the blocks counted for a file have room for the notes.

_SMALL_BYTES = 1 << 20  # Up to here, setting the blocks aside costs more than it saves.
_NEW = os.O_RDWR | os.O_CREAT | os.O_EXCL
_NOTE = struct.Struct("<QQ")  # from where, and up to where, one range is written
_PROGRAM_STARTS = (b"#!", b"\x7fELF")


def create(path: str, size: int) -> int:
    """Returns a descriptor to write it with."""
    try:
        descriptor = os.open(path, _NEW, 0o644)
    except FileExistsError:  # An earlier try left it, and its threads may still have it open.
        os.unlink(path)
        descriptor = os.open(path, _NEW, 0o644)
    try:
        if size > _SMALL_BYTES and sys.platform == "linux":
            os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def write(descriptor: int, piece: bytes | memoryview, at: int) -> None:
    written = 0
    while written < len(piece):
        written += os.pwrite(descriptor, piece[written:], at + written)


def note_progress(descriptor: int, size: int, index: int, start: int, reached: int) -> None:
    if size >= RESUMABLE_BYTES:
        write(descriptor, _NOTE.pack(start, reached), _notes_start(size) + index * _NOTE.size)


def progress(path: str, size: int) -> dict[int, int]:
    """How far each range has come, by its start."""
    with open(path, "rb") as file:
        file.seek(_notes_start(size))
        notes = file.read()
    whole = notes[: len(notes) - len(notes) % _NOTE.size]
    return {start: reached for start, reached in _NOTE.iter_unpack(whole) if reached}


def finish(descriptor: int, size: int, first_bytes: bytes = b"") -> int:
    if size >= RESUMABLE_BYTES:
        os.ftruncate(descriptor, size)
    # A bucket keeps no mode, so a program is known by its first bytes.
    is_program = (first_bytes or os.pread(descriptor, 4, 0)).startswith(_PROGRAM_STARTS)
    return seal(descriptor, is_program)


def seal(descriptor: int, is_program: bool) -> int:
    """Returns its modification time, by its volume's own clock."""
    os.fchmod(descriptor, 0o555 if is_program else 0o444)
    return os.fstat(descriptor).st_mtime_ns


def is_finished(status: os.stat_result, size: int) -> bool:
    return status.st_size == size and not status.st_mode & stat.S_IWUSR


def _notes_start(size: int) -> int:
    """Aligned, so that no note lies across two pages, where a kill could tear it."""
    return size + -size % _NOTE.size

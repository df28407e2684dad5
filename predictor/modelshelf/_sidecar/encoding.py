"""Paths in a process whose locale allows only ASCII in file names."""

import os
import sys

from modelshelf_sidecar.contract.errors import BadRequest

LOCALE_REMEDY = (
    "this process's locale allows only ASCII in file names: "
    "start it with LC_ALL=C.UTF-8 or PYTHONUTF8=1"
)


def is_ascii_locale() -> bool:
    return sys.getfilesystemencoding() == "ascii"


def local_spelling(path: str) -> str:
    """A path from the sidecar, in the form in which this process can open it."""
    return os.fsdecode(path.encode("utf-8", "surrogateescape")) if is_ascii_locale() else path


def check_encodable(*paths: object) -> None:
    """Refuses a caller's path that this process could not open. Other values pass."""
    for path in paths:
        if is_ascii_locale() and isinstance(path, str | os.PathLike):
            try:
                os.fsencode(path)
            except UnicodeEncodeError:
                raise BadRequest(f"cannot use {os.fspath(path)!a}: {LOCALE_REMEDY}") from None

"""What a revision's own SHA256SUMS and config.pbtxt say of its files, and whether that holds."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from ..contract.errors import ChecksumMismatch, InvalidModel
from ..contract.names import version_number
from . import pbtxt, sha256sums
from .hashing import MD5, SHA256, Method, digests, pieces_of

MAX_BYTES = 32 << 20

_SUMS = re.compile(r"sha256sums?(\.txt)?", re.IGNORECASE)
_CONFIG = "config.pbtxt"
_TOOL_FILES = re.compile(r"(^|/)(\.|__pycache__/)")  # Uploads often leave these out.


class Claim(NamedTuple):
    """Both paths are relative to the model's folder."""

    path: str
    method: Method
    digest: str
    origin: str


class Contents(NamedTuple):
    """A revision's files, wherever they lie."""

    paths: Collection[str]
    entry: str
    locate: Callable[[str], Path]
    left_out: Collection[str] = ()  # what the model's folder has besides


def is_list_of_sums(name: str) -> bool:
    return bool(_SUMS.fullmatch(name))


def origins(paths: Collection[str], entry: str) -> list[str]:
    """The files that may declare checksums."""
    return sorted(
        path
        for path in paths
        for folder, _, name in [path.rpartition("/")]
        if folder in ("", entry) and (name == _CONFIG or is_list_of_sums(name))
    )


def claims(contents: Contents) -> list[Claim]:
    """The checksums of this revision's files. Raises if a file that they list is missing."""
    found = _all_claims(contents)
    for claim in found:
        if claim.path not in contents.paths and not _is_elsewhere(claim.path, contents):
            raise ChecksumMismatch(
                f"{claim.origin!r} has a checksum for {claim.path!r:.200}, which is missing: "
                "finish the upload, or give its path from the folder that holds the checksums"
            )
    return [claim for claim in found if claim.path in contents.paths]


def claims_at_hand(contents: Contents) -> list[Claim]:
    """The checksums of just the files that are here, as in a snapshot or beside an archive."""
    with suppress(InvalidModel):
        return [claim for claim in _all_claims(contents) if claim.path in contents.paths]
    return []


def check(claim: Claim, contents: Contents) -> None:
    [actual] = digests(pieces_of(contents.locate(claim.path)), [claim.method])
    if actual != claim.digest:
        raise ChecksumMismatch(
            f"{claim.path!r} has the {claim.method.algorithm.upper()} {actual}, and "
            f"{claim.origin!r} says {claim.digest}: upload the right file, or mend the checksum"
        )


def _all_claims(contents: Contents) -> list[Claim]:
    found = (c for at in origins(contents.paths, contents.entry) for c in _claims_in(at, contents))
    # `sha256sum *` also lists the list itself, and any draft or signature of it.
    return [c for c in dict.fromkeys(found) if not f"{c.path}.".startswith(f"{c.origin}.")]


def _claims_in(origin: str, contents: Contents) -> Iterator[Claim]:
    folder, name = posixpath.split(origin)
    parse, method = (pbtxt.parse, MD5) if name == _CONFIG else (sha256sums.parse, SHA256)
    try:
        entries = list(parse(_text(contents.locate(origin))))
    except InvalidModel as error:
        raise InvalidModel(f"cannot read the checksums in {origin!r}, as {error}") from None
    version = version_number(contents.entry)
    composed = {normalize("NFC", path): path for path in contents.paths if not path.isascii()}

    def place(path: str) -> str:
        """The path as the listing spells it: `v1` may be `001` there, and macOS splits accents."""
        top, slash, rest = posixpath.normpath(posixpath.join(folder, path)).partition("/")
        if slash and version is not None and version_number(top) == version:
            top = contents.entry
        return composed.get(normalize("NFC", whole := top + slash + rest), whole)

    paths = [p if place(p) in contents.paths else p.replace("\\", "/") for p, _ in entries]
    start = _where_written_from(paths, place, contents, beside=version is not None and not folder)
    for path, (_, digest) in zip(paths, entries, strict=True):
        yield Claim(place(path[start:]), method, digest, origin)


def _where_written_from(
    paths: list[str], place: Callable[[str], str], contents: Contents, beside: bool
) -> int:
    """`sha256sum out/*` starts every path with a folder that was not uploaded. Gives its length."""
    common = posixpath.commonprefix(paths)[:1024]
    starts = [0, *(slash.end() for slash in re.finditer("/", common))]
    # Beside the versions, `2/notes` is another version's file, even if there is a `notes` too.
    within = f"{contents.entry}/" if beside else ""
    for start in starts:
        placed = [place(path[start:]) for path in paths]
        if any(path in contents.paths and path.startswith(within) for path in placed):
            return start
    for start in reversed(starts) if beside else ():
        if any(_in_version(path[start:]) for path in paths):
            return start
    return next((s for s in starts if any(place(p[s:]) in contents.paths for p in paths)), 0)


def _in_version(path: str) -> bool:
    top, slash, _ = path.partition("/")
    return bool(slash) and version_number(top) is not None


def _is_elsewhere(path: str, contents: Contents) -> bool:
    if (top := path.partition("/")[0]) == "..":
        return False
    other_version = _in_version(path) and contents.entry not in ("", top)
    left_out = top in contents.left_out or path in contents.left_out
    return bool(other_version or left_out or _TOOL_FILES.search(path))


def _text(path: Path) -> str:
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InvalidModel(f"it is over {MAX_BYTES >> 20} MiB: check that it is the right file")
    if b"\0" in content:
        raise InvalidModel("it has NUL bytes, so is not UTF-8 text in lines: save it as that")
    return content.decode("utf-8-sig", "replace")

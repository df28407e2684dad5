"""SHA256SUMS. It is read as sha256sum, shasum, openssl and people write it."""

import re
from collections.abc import Mapping

from ..contract.errors import InvalidModel

_HEX = r"(?P<hex>[0-9a-f]{64})"
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"(sha256:)?{_HEX}[ \t]+\*?(?P<path>.+)",
        rf"sha2?-?256 ?\((?P<path>.+)\) ?= ?{_HEX}",  # with --tag, and from openssl
    )
]
_ESCAPES = {"\\\\": "\\", "\\n": "\n", "\\r": "\r"}
_ARMOUR = re.compile(r"-----BEGIN PGP SIGNED MESSAGE-----|Hash: [\w, -]+")


def parse(text: str) -> list[tuple[str, str]]:
    """Each path, and its digest."""
    entries, in_signature = [], False
    for number, spaced in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = spaced.strip()
        if line in ("-----BEGIN PGP SIGNATURE-----", "-----END PGP SIGNATURE-----"):
            in_signature = "BEGIN" in line
        elif line and not (in_signature or line.startswith("#") or _ARMOUR.fullmatch(line)):
            entries.append(_entry(line, number))
    if not entries:
        raise InvalidModel("it has none: write it again with sha256sum, or delete it")
    return entries


def as_text(digests: Mapping[str, str]) -> str:
    return "".join(f"{digest}  {path}\n" for path, digest in digests.items())


def can_list(path: str) -> bool:
    """Whether it reads back from `as_text` as it was."""
    is_text = not re.search(r"[\r\n\ud800-\udfff]", path)
    return is_text and path == path.strip() and not path.startswith("*")


def _entry(line: str, number: int) -> tuple[str, str]:
    for form in _FORMS:
        if found := form.fullmatch(line.removeprefix("\\")):
            path = found["path"]
            if line.startswith("\\"):  # how sha256sum marks a name that it has escaped
                path = re.sub(r"\\[\\nr]", lambda escape: _ESCAPES[escape[0]], path)
            return path, found["hex"].lower()
    raise InvalidModel(
        f"line {number} is not 64 hexadecimal digits and then a file's name, but {line!r:.100}: "
        "write it as sha256sum does"
    )

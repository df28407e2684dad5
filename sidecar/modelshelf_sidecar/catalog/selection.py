"""The `include` and `exclude` patterns of one model."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..contract.digest import digest
from ..contract.errors import BadRequest

MAX_PATTERNS = 1000


@dataclass(frozen=True)
class Selection:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude)

    def key(self, source_key: str) -> str:
        """The model's key. The same source with other patterns is another model."""
        return f"{source_key}#{digest(self.include, self.exclude)}" if self else source_key

    def includes(self, path: str) -> bool:
        return not self.include or _matches(path, self.include)

    def excludes(self, path: str) -> bool:
        return _matches(path, self.exclude)

    def unmatched(self, paths: Collection[str]) -> list[str]:
        patterns = *self.include, *self.exclude
        return [p for p in patterns if not any(_matches(path, (p,)) for path in paths)]


def parse_selection(include: Iterable[str], exclude: Iterable[str]) -> Selection:
    return Selection(_patterns(include), _patterns(exclude))


def _patterns(patterns: Iterable[str]) -> tuple[str, ...]:
    plain = (p.strip().replace("\\", "/").removeprefix("./").strip("/") for p in patterns)
    if len(found := sorted(set(filter(None, plain)))) > MAX_PATTERNS:
        raise BadRequest(f"there are over {MAX_PATTERNS:,} patterns: use * in some")
    for pattern in found:
        if pattern.startswith("!"):
            raise BadRequest(f"{pattern!r:.80} starts with !: put it under the other key instead")
        if re.search(r"[,{\n]|\s\*", pattern):
            raise BadRequest(
                f"{pattern!r:.80} looks like several patterns: "
                'write a list, such as ["*.json", "*.onnx"]'
            )
    return tuple(found)


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    """As on the Hub, * crosses slashes. A folder's name stands for all in it."""
    return any(
        fnmatchcase(path, form)
        for pattern in patterns
        for start in {pattern, pattern.removeprefix("**/")}
        for form in (start, f"{start}/*")
    )

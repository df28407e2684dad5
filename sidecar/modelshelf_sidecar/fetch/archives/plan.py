"""What an archive unpacks to, worked out from its headers before a byte is written. It blocks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ...base.threads import raise_if_cancelled
from ...contract.errors import InvalidModel, ModelTooLarge
from ...contract.sizes import format_size
from ...sources.base import MAX_FILES
from .reader import Entry, Kind

_MAX_LINKS_IN_A_ROW = 40
_MAX_NAME_LENGTH = 4096
_ABSOLUTE = re.compile(r"/|[a-zA-Z]:[/\\]")
_FROM_MACOS = re.compile(r"(^|/)(__MACOSX(/|$)|\.DS_Store$|\._[^/]*$)")
_PART_OF_A_FORMAT = {"MAR-INF"}


class Member(NamedTuple):
    place: int  # among the archive's entries
    size: int
    is_program: bool


class Plan(NamedTuple):
    """It has no links: a link's path is another path of the member that it led to."""

    files: dict[str, Member]
    empty_folders: list[str]
    left_out: list[str]


def plan(entries: Iterable[Entry], most_bytes: int, is_wanted: Callable[[str], bool]) -> Plan:
    tree, total = _Tree(), 0
    for place, entry in enumerate(entries):
        raise_if_cancelled()
        if place >= 2 * MAX_FILES:  # Folders are entries too.
            raise _too_many()
        if (total := total + max(entry.size, 0)) > most_bytes:
            raise ModelTooLarge(
                f"it unpacks to over {format_size(most_bytes)}: raise --disk-budget"
            )
        tree.add(place, entry)
    planned = Plan({}, [], [])
    for count, (path, member) in enumerate(tree.walk(is_wanted)):
        if count == MAX_FILES:
            raise _too_many()
        if not is_wanted(path):
            planned.left_out.append(path)
        elif member:
            planned.files[path] = member
        else:
            planned.empty_folders.append(path)
    if not planned.files and not planned.left_out:
        raise InvalidModel("it holds no file")
    return planned


class _Tree:
    def __init__(self) -> None:
        self._files: dict[str, Member] = {}
        self._links: dict[str, str] = {}
        self._children: defaultdict[str, set[str]] = defaultdict(set)  # of each folder

    def add(self, place: int, entry: Entry) -> None:
        """As in tar, a later entry replaces an earlier one of the same name."""
        if _FROM_MACOS.search(path := _inside(entry.name)) or not path:
            return
        member = Member(place, entry.size, entry.is_program)
        if entry.kind is Kind.SPECIAL or entry.size < 0:
            raise InvalidModel(
                f"its entry {path!r:.200} is a device or a pipe, or comes from tar's -g or -V"
            )
        if entry.kind is Kind.HARDLINK:
            if (earlier := self._files.get(_inside(entry.target))) is None:
                raise _dangling(path, entry.target)
            member = earlier
        self._files.pop(path, None)
        self._links.pop(path, None)
        if entry.kind is Kind.FOLDER:
            self._children.setdefault(path, set())
        elif entry.kind is Kind.SYMLINK:
            self._links[path] = entry.target[:_MAX_NAME_LENGTH]
        else:
            self._files[path] = member
        while path:
            path, _, name = path.rpartition("/")
            if name in self._children[path]:
                break
            self._children[path].add(name)
        if len(self._children) > MAX_FILES:
            raise _too_many()

    def walk(self, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Member | None]]:
        """Each path below the top folder. None marks an empty folder, or an unwanted bad link."""
        if both := self._children.keys() & {*self._files, *self._links}:
            raise InvalidModel(f"it has entries below {min(both)!r:.200}, which is no folder")
        pending: list[tuple[str, str, frozenset[str]]] = [
            ("", self._wrapper(), frozenset({""} if self._wrapper() else ()))
        ]
        while pending:
            raise_if_cancelled()
            shown, real, above = pending.pop()
            if real in self._files:
                yield shown, self._files[real]
            elif real in above or len(shown) > _MAX_NAME_LENGTH:
                raise InvalidModel(f"its link {shown!r:.200} leads to a folder that holds it")
            elif shown and not self._children[real]:
                yield shown, None
            else:
                above |= {real}
                for name in sorted(self._children[real], reverse=True):
                    path = _joined(shown, name)
                    try:
                        pending.append((path, self._followed(real, name), above))
                    except InvalidModel:
                        if is_wanted(path):
                            raise
                        yield path, None

    def _wrapper(self) -> str:
        """The one folder that holds everything else, or "" if there is none."""
        top = self._children[""] - _PART_OF_A_FORMAT
        return min(top) if len(self._children[""]) == 1 and top & self._children.keys() else ""

    def _followed(self, at: str, name: str) -> str:
        """Part by part as the kernel would, since `..` after a link starts where that led."""
        link, parts, followed = _joined(at, name), [name], 0
        while parts:
            if (part := parts.pop()) == "..":
                if not at:
                    raise _leaves(link, self._links[link])
                at = at.rpartition("/")[0]
            elif (target := self._links.get(step := _joined(at, part))) is not None:
                if _ABSOLUTE.match(target):
                    raise _leaves(step, target)
                if (followed := followed + 1) > _MAX_LINKS_IN_A_ROW:
                    raise _dangling(step, target)
                parts += (part for part in reversed(target.split("/")) if part not in ("", "."))
            elif step in self._files or step in self._children:
                at = step
            else:
                raise _dangling(link, self._links[link])
        return at


def _inside(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if _ABSOLUTE.match(name) or ".." in parts:
        raise InvalidModel(f"its entry {name!r:.200} leads out of the model's folder")
    if len(name) > _MAX_NAME_LENGTH:
        raise InvalidModel(f"its entry {name!r:.200} has too long a name")
    return "/".join(parts)


def _joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _leaves(link: str, target: str) -> InvalidModel:
    return InvalidModel(
        f"its link {link!r:.200} leads out of the model's folder, to {target!r:.200}"
    )


def _dangling(link: str, target: str) -> InvalidModel:
    return InvalidModel(f"its link {link!r:.200} leads to {target!r:.200}, which it does not hold")


def _too_many() -> InvalidModel:
    return InvalidModel(f"it has over {MAX_FILES:,} files, the most that a model may have")

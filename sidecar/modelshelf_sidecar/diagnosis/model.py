"""One model's versions and flaws, from its listing and its smallest files. It blocks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from .. import formats
from ..checksums.declared import is_list_of_sums
from ..choice import admitted, check_complete, check_servable
from ..contract.errors import InvalidModel, ModelNotFound, ModelShelfError
from ..contract.names import version_number
from ..layout import Layout, is_dotted
from ..revision import Revision
from ..selection import Selection
from ..sources.retry import start_of
from .report import Finding, ModelFound, VersionFound, finding

MAX_VERSIONS = 20  # the highest, and the one that LATEST names

_POINTER_BYTES = range(120, 200)
_WEIGHTS = re.compile(r".*(\.bin|\.pb|\.data-\d+-of-\d+)")
_ONLY_FOR_PEOPLE = re.compile(r"\..*|(readme|licen[cs]e|notice|changelog)\b.*|.*\.md", re.I)


@dataclass(frozen=True)
class Examiner:
    ready_file: str | None
    selection: Selection
    name_depth: int

    def examine(self, name: str, layout: Layout) -> tuple[ModelFound, list[Finding]]:
        found: list[ModelShelfError | str] = []
        try:
            named = layout.named_latest
            wanted = layout.versions if named is None else [named]
        except InvalidModel as error:
            found, wanted = [error], []
        versions: list[VersionFound] = []
        sound: dict[int, Revision] = {}
        for number in sorted({*layout.versions[-MAX_VERSIONS:], *wanted[-1:]}):
            try:
                revision = admitted(
                    next(layout.candidates(number)), self.selection, self.ready_file
                )
                versions.append(_described(revision))
                _check(revision)
                sound[number] = revision
            except ModelNotFound:  # an empty folder
                pass
            except InvalidModel as error:
                found.append(error)
        latest = max(sound.keys() & wanted, default=None)
        if latest is not None:
            found += self._doubts(layout, sound[latest])
        model: ModelFound = {"name": name, "latest": latest, "versions": versions}
        return model, [finding(what, name) for what in found]

    def _doubts(self, layout: Layout, latest: Revision) -> Iterator[ModelShelfError | str]:
        if not latest.is_one_file:  # The right to list often comes without the right to read.
            smallest = min((f for f in latest.files if f.size), key=lambda f: f.size, default=None)
            try:
                if smallest:
                    start_of(latest.root, smallest, 1)
            except ModelShelfError as error:
                yield error
        if inner := _models_inside(latest):
            yield InvalidModel(
                f"the address is one level too high, as {latest.source} holds models, such as "
                f"{inner!r}: give --models {latest.source}, or --name-depth {self.name_depth + 1} "
                "to name them with that folder in front"
            )
        beside = (path for path in sorted(latest.paths) if not path.startswith(latest.inside))
        shared = [p for p in beside if not (_ONLY_FOR_PEOPLE.fullmatch(p) or is_list_of_sums(p))]
        if shared:
            yield (
                f"all versions share {_some(shared)}, which a rollback would not restore: "
                "move what changes with the weights into each version's folder"
            )
        if dotted := list(filter(is_dotted, layout.beside_versions if latest.inside else ())):
            yield (
                f"folders like {min(dotted)!r} are not versions, and are never served: "
                "name them with a whole number (7, 007, v7) or a date (2025-06-01)"
            )
        if layout.held_below:
            yield f"LATEST holds it below version {layout.held_below}: delete that file to move on"


def _described(revision: Revision) -> VersionFound:
    return {
        "version": revision.version,
        "format": revision.format,
        "bytes": revision.size if all(file.is_sized for file in revision.files) else None,
        "files": len(revision.files),
    }


def _check(revision: Revision) -> None:
    check_servable(revision)
    check_complete(revision)
    own = {
        file.path.removeprefix(revision.inside): file
        for file in revision.files
        if file.path.startswith(revision.inside)
    }
    try:
        for path, file in own.items():
            if file.size in _POINTER_BYTES and (
                formats.model_stem(path) or _WEIGHTS.fullmatch(path)
            ):
                formats.check_not_pointer(path, start_of(revision.root, file, file.size))
        if not revision.is_in_place and (indexes := formats.indexes(own)):
            with TemporaryDirectory() as folder:
                for path in indexes:
                    Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                    content = start_of(revision.root, own[path], formats.MAX_HEADER_BYTES + 1)
                    Path(folder, path).write_bytes(content)
                formats.check_contents(Path(folder), own, only=indexes)
    except InvalidModel as cause:
        raise revision.incomplete(cause) from None


def _models_inside(revision: Revision) -> str | None:
    """A subfolder that has versions or weights, where the folder itself has no weights."""
    if revision.format or "model_index.json" in revision.paths or not revision.source.has_versions:
        return None
    if revision.inside:  # What looks like a version may be a model that is named by number.
        has_versions = all(
            version_number(p.partition("/")[0]) is not None and "/" in p for p in revision.own_paths
        )
        return revision.entry if has_versions else None
    below: defaultdict[str, list[str]] = defaultdict(list)
    for path in sorted(revision.paths):
        folder, slash, rest = path.partition("/")
        if slash:
            below[folder].append(rest)
    for folder, paths in below.items():
        inner = {path.partition("/")[0] for path in paths if "/" in path}
        if formats.detect(paths) or any(version_number(name) is not None for name in inner):
            return folder
    return None


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3:,} more" * (len(names) > 3)
    return ", ".join(map(repr, islice(names, 3))) + more

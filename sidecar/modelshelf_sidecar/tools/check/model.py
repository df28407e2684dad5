"""One model's versions and flaws, from its listing and its smallest files. It blocks."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path
from tempfile import TemporaryDirectory

from ... import formats
from ...catalog.choice import check_complete, check_servable, with_wanted_files
from ...catalog.revision import Revision
from ...catalog.selection import Selection
from ...catalog.versions import Layout, is_dotted
from ...checksums.declared import is_list_of_sums
from ...contract.errors import InvalidModel, ModelNotFound, ModelShelfError
from ...contract.names import version_number
from ...model_settings.files import ModelFiles
from ...shared.text import first_few
from ...sources.base import File, Source
from .report import Finding, ModelFound, VersionFound, finding

# Gives a version's format, and what keeps it from loading: an error, or a text for what the
# operator has to set up.
Vet = Callable[[ModelFiles], tuple[str | None, ModelShelfError | str | None]]

MAX_VERSIONS = 20  # the highest, and the one that LATEST names

_POINTER_BYTES = range(120, 200)
_WEIGHTS = re.compile(r".*(\.bin|\.pb|\.data-\d+-of-\d+)")
_PACKED = re.compile(r".*\.(tar(\.\w+)?|tgz|zip|mar|7z|rar)", re.I)
is_only_for_people = re.compile(
    r"\..*|(readme|licen[cs]e|notice|changelog)\b.*|.*\.md", re.I
).fullmatch


@dataclass(frozen=True)
class Examiner:
    ready_file: str | None
    selection: Selection
    name_depth: int
    vet: Vet

    def examine(self, name: str, layout: Layout) -> tuple[ModelFound, list[Finding]]:
        found: list[ModelShelfError | str] = []
        try:
            named = layout.named_latest
            wanted = layout.versions if named is None else [named]
        except InvalidModel as error:
            found, wanted = [error], []
        except ModelNotFound as error:  # None has been promoted, which may well be meant.
            found, wanted = [str(error)], []
        found += _flaws_of_markers(layout)
        versions: list[VersionFound] = []
        sound: dict[int, Revision] = {}
        verdicts: dict[int, ModelShelfError | str | None] = {}
        for number in sorted({*layout.versions[-MAX_VERSIONS:], *wanted[-1:]}):
            try:
                listed = next(layout.candidates(number))
                revision = with_wanted_files(listed, self.selection, self.ready_file)
                versions.append(_described(revision))
                _check(revision)
                sound[number] = revision
                found += (pointers := list(_pointers(revision)))
                if not (pointers or revision.archive):
                    verdicts[number] = self._as_loaded(revision, versions[-1])
            except ModelNotFound:  # an empty folder
                pass
            except InvalidModel as error:
                found.append(error)
        latest = max(sound.keys() & wanted, default=None)
        if latest is not None:
            doubts = list(self._doubts(layout, sound[latest]))
            verdict = verdicts.get(latest)
            is_explained = any(isinstance(doubt, ModelShelfError) for doubt in doubts)
            found += [*doubts, verdict] if verdict and not is_explained else doubts
            if not sound[latest].archive:
                all_files = next(layout.candidates(latest))
                beside = (p for p in all_files.paths if "/" not in p)
                for pattern in self.selection.unmatched([*all_files.own_paths, *beside]):
                    found.append(f"{pattern!r} matches no path from inside the version's folder")
        model: ModelFound = {"name": name, "latest": latest, "versions": versions}
        # LATEST and each label that name a flawed version all run into that flaw.
        return model, [finding(what, name) for what in {str(w): w for w in found}.values()]

    def _as_loaded(
        self, revision: Revision, described: VersionFound
    ) -> ModelShelfError | str | None:
        """What a load would say. It also corrects the format, which so far went by names alone."""
        try:
            format, verdict = self.vet(_model_files(revision))
        except ModelShelfError as error:  # of reading the files
            return error
        described["format"] = format or described["format"]
        if isinstance(verdict, ModelShelfError):
            return type(verdict)(f"version {revision.version} will not load: {verdict}")
        return verdict and f"a load would say: {verdict}"

    def _doubts(self, layout: Layout, latest: Revision) -> Iterator[ModelShelfError | str]:
        if not latest.is_one_file:  # The right to list often comes without the right to read.
            smallest = min((f for f in latest.files if f.size), key=lambda f: f.size, default=None)
            try:
                if smallest:
                    latest.root.read_start(smallest, 1)
            except ModelShelfError as error:
                yield error
        yield from _misplaced(latest, self.name_depth)
        beside = (path for path in sorted(latest.paths) if not path.startswith(latest.inside))
        shared = [p for p in beside if not (is_only_for_people(p) or is_list_of_sums(p))]
        shared = list(filterfalse(formats.is_settings_file, shared))  # It is meant to be shared.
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
        if held := layout.held:
            yield f"{held.by} holds it below version {held.below}: promote that one to move on"


def _flaws_of_markers(layout: Layout) -> Iterator[InvalidModel | str]:
    for label in layout.labels[:MAX_VERSIONS]:
        try:
            layout.candidates(label)
        except InvalidModel as error:
            yield error
    if unfinished := sorted({*layout.numbers_taken} - {*layout.versions}):
        yield (
            f"a publisher has not finished the version {_some(list(map(str, unfinished)))}, "
            "which is never served: if none is at work, delete that folder"
        )


def _described(revision: Revision) -> VersionFound:
    return {
        "version": revision.version,
        "format": revision.format,
        "bytes": revision.size if all(file.is_sized for file in revision.files) else None,
        "files": len(revision.files),
    }


def _own_files(revision: Revision) -> dict[str, File]:
    inside = revision.inside
    return {f.path.removeprefix(inside): f for f in revision.files if f.path.startswith(inside)}


def files_among(root: Source, files: dict[str, File], beside: ModelFiles | None) -> ModelFiles:
    return ModelFiles(
        frozenset(files), lambda path, size: root.read_start(files[path], size), beside
    )


def _model_files(revision: Revision) -> ModelFiles:
    among = partial(files_among, revision.root)
    shared = {file.path: file for file in revision.files if "/" not in file.path}
    return among(_own_files(revision), among(shared, None) if revision.inside else None)


def _check(revision: Revision) -> None:
    """Those of the sidecar's checks that need no download of the weights."""
    check_servable(revision)
    check_complete(revision)
    if revision.is_in_place:
        return
    own = _own_files(revision)
    pointers = [p for p in own if p.endswith(".safetensors") and _is_pointer(revision, own[p])]
    with TemporaryDirectory() as folder:
        for path in (small := pointers + formats.indexes(own)):
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            content = revision.root.read_start(own[path], formats.MAX_HEADER_BYTES + 1)
            Path(folder, path).write_bytes(content)
        try:
            formats.check_contents(Path(folder), own, only=small)
        except InvalidModel as cause:
            raise revision.incomplete(cause) from None


def _pointers(revision: Revision) -> Iterator[InvalidModel]:
    """Git LFS pointers. The sidecar serves such a model, as other files may be its weights."""
    for path, file in _own_files(revision).items():
        if _is_weights(path) and not path.endswith(".safetensors") and _is_pointer(revision, file):
            yield revision.incomplete(formats.pointer(path))


def _is_pointer(revision: Revision, file: File) -> bool:
    return file.size in _POINTER_BYTES and formats.is_pointer(revision.root.read_start(file, 64))


def _misplaced(revision: Revision, name_depth: int) -> Iterator[InvalidModel | str]:
    """Weights or whole models that lie where nothing looks for them."""
    paths = [p for p in sorted(revision.own_paths) if not is_only_for_people(p)]
    own, source = [path for path in paths if "/" not in path], revision.source
    too_high = (
        f"the address is one level too high: give --models {source}, or --name-depth "
        f"{name_depth + 1} to name its models with that folder in front"
    )
    if revision.archive or revision.is_one_file or "model_index.json" in own:
        return
    stems = set(map(formats.model_stem, own))
    if not revision.inside and source.has_versions and len(stems) > 1 and None not in stems:
        yield f"it is several model files, such as {own[0]!r}. If each is a model, {too_high}"
    elif revision.format:
        return
    elif packed := next(filter(_PACKED.fullmatch, own), None):
        yield f"{packed!r} stays packed: store it alone, as a .tar, .tar.gz, .tgz, .zip or .mar"
    elif not own and (inner := next((p for p in paths if _is_in_version(p, revision)), None)):
        yield InvalidModel(f"it holds models with versions, as in {inner!r}, so {too_high}")
    elif not own and (inner := next(filter(_is_weights, paths), None)):
        remedy = "move them up" if revision.inside else f"if that is a model of its own, {too_high}"
        yield f"only a loader= finds weights in a subfolder, such as {inner!r}: {remedy}"


def _is_in_version(path: str, revision: Revision) -> bool:
    """What looks like a version may be a model that is named by number."""
    folders = path.split("/")[0 if revision.inside else 1 : -1]
    return any(version_number(folder) is not None for folder in folders[:2])


def _is_weights(path: str) -> bool:
    return bool(formats.model_stem(path) or _WEIGHTS.fullmatch(path))


def _some(names: list[str]) -> str:
    return first_few(list(map(repr, names)))

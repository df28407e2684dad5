"""Finds the models at a source, and says why when there are none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from .. import formats
from ..contract.errors import InvalidModel, ModelNotFound, UpstreamDenied
from ..contract.locations import how_to_name
from ..contract.names import is_name, version_number
from ..sources.base import MAX_FILES, File, Folder, RootMissing, Source
from .listing import WholeListing
from .versions import Layout

_NOT_MODELS = {"lost+found", "__pycache__", "__MACOSX"}
_FOLDER_FORMATS = {"transformers", "savedmodel"}
_SAMPLE = 1000


def find_at(source: Source) -> Layout:
    if layout := _folder_or_file(source):
        return layout
    raise RootMissing(f"there is no model at {source}: {source.if_missing}")


def find_in_repository(repository: Source, name: str) -> Layout:
    if _NOT_MODELS.isdisjoint(name.split("/")):
        source, last = repository.child(name), name.rpartition("/")[2]
        look = _folder_or_file if formats.model_stem(last) else Layout.of_folder
        above = source.parent()
        if layout := look(source) or _file_by_stem(above, last, above.entries(f"{last}.")):
            return layout
    advice = _notice(repository, _sample(repository)) or "`modelshelf ls --all` lists them"
    raise ModelNotFound(f"{name!r} is not among the models in {repository}: {advice}")


def find_in_sweep(repository: Source, name: str, files: list[File]) -> Layout | None:
    """What `find_in_repository` would, from a sweep's files. None leaves it to that."""
    source, last = repository.child(name), name.rpartition("/")[2]
    if not source.lists_flat:
        return Layout.of_folder(source.as_swept(files))
    inside = [f._replace(path=f.path.partition("/")[2]) for f in files if "/" in f.path]
    if (listing := WholeListing(inside)).has_content(""):
        return Layout(source, source, listing) if len(inside) <= MAX_FILES else None
    beside = [file for file in files if "/" not in file.path]
    if formats.model_stem(last) and (named := [file for file in beside if file.path == last]):
        return Layout.of_file(source.parent(), named[0])
    return _file_by_stem(source.parent(), last, beside)


def list_names(repository: Source, depth: int) -> tuple[list[str], str | None]:
    """What may be models, empty folders among them, and a notice if it looks like one model."""
    sample = _sample(repository)
    names = [] if is_a_model(sample) else list(_names(repository, depth))
    return names, _notice(repository, sample)


def names_in_folder(repository: Source, folder: str, limit: int) -> frozenset[str] | None:
    """Its entries, and its models' files without their suffix. None if there are too many."""
    place = repository.child(folder) if folder else repository
    entries = [entry.path for entry in islice(place.entries(), limit + 1)]
    if not entries and not folder:
        raise _no_models(repository)
    stems = filter(None, map(formats.model_stem, entries))
    return frozenset([*entries, *stems]) if len(entries) <= limit else None


def _folder_or_file(source: Source) -> Layout | None:
    try:
        folder = Layout.of_folder(source)
    except UpstreamDenied:
        with suppress(UpstreamDenied):  # The right to read one file often comes without listing.
            if file := source.as_file():
                return Layout.of_file(source.parent(), file)
        raise
    return folder or _file(source)


def _file(source: Source) -> Layout | None:
    try:
        file = source.as_file()
    except UpstreamDenied:
        # A denial does not say whether the key is there, and an absence would evict its model.
        if not source.has_versions or _may_be_a_file(source):
            raise
        return None
    return Layout.of_file(source.parent(), file) if file else None


def _may_be_a_file(source: Source) -> bool:
    name = source.key.rpartition("/")[2]
    try:
        return any(isinstance(e, File) and e.path == name for e in source.parent().entries(name))
    except UpstreamDenied:  # Rights on the prefix `m/` need not cover the key `m`.
        return formats.model_stem(name) is not None


def _file_by_stem(folder: Source, stem: str, entries: Iterable[File | Folder]) -> Layout | None:
    files = [
        entry
        for entry in entries
        if isinstance(entry, File) and formats.model_stem(entry.path) == stem
    ]
    meant = formats.first_claims([file.path for file in files])
    if len(files := [file for file in files if file.path in meant]) > 1:
        raise InvalidModel(
            f"{stem!r} could be {' or '.join(repr(file.path) for file in files)} in {folder}: "
            "give the name with its suffix"
        )
    return Layout.of_file(folder, files[0]) if files else None


def _names(folder: Source, depth: int) -> Iterator[str]:
    files, folders = split(list(folder.entries()))
    if depth > 1:
        for name in folders:
            yield from (f"{name}/{rest}" for rest in _names(folder.child(name), depth - 1))
        return
    by_stem = defaultdict(list)
    for file in filter(formats.model_stem, files):
        by_stem[str(formats.model_stem(file))].append(file)
    yield from folders
    taken = set(folders)
    for stem, alike in by_stem.items():
        meant = [] if stem in taken else formats.first_claims(alike)
        yield from (stem if meant == [file] else file for file in alike)


def split(entries: list[File | Folder]) -> tuple[list[str], list[str]]:
    """The names of the files and of the folders, without the hidden ones."""
    shown = [entry for entry in entries if is_name(entry.path) and entry.path not in _NOT_MODELS]
    return (
        [entry.path for entry in shown if isinstance(entry, File)],
        [entry.path for entry in shown if isinstance(entry, Folder)],
    )


def _sample(repository: Source) -> list[File | Folder]:
    if sample := list(islice(repository.entries(), _SAMPLE)):
        return sample
    raise _no_models(repository)


def _no_models(repository: Source) -> RootMissing:
    advice = _how_to_name(repository) if _file(repository) else repository.if_missing
    return RootMissing(f"{repository} is no folder, or an empty one, so it has no models: {advice}")


def is_a_model(sample: list[File | Folder]) -> bool:
    files, _ = split(sample)
    return "config.pbtxt" in files or formats.detect(files) in _FOLDER_FORMATS


def _notice(repository: Source, sample: list[File | Folder]) -> str | None:
    files, folders = split(sample)
    # These only lead to a notice, since a team may well name its models by number.
    if folders:
        suspect = all(version_number(folder) is not None for folder in folders)
    else:
        suspect = bool(files) and set(map(formats.model_stem, files)) <= {None, "model"}
    return _how_to_name(repository) if suspect or is_a_model(sample) else None


def _how_to_name(source: Source) -> str:
    return (
        f"{source} looks like one model, not a repository of models. If so, {how_to_name(source)}"
    )

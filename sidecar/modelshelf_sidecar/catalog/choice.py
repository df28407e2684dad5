"""What a listing says of one version: which files are the model, and whether it can serve."""

from dataclasses import replace
from itertools import filterfalse, islice

from .. import formats
from ..checksums.declared import is_list_of_sums
from ..contract.errors import InvalidModel
from ..contract.markers import LABELS
from ..sources.local import reading
from .revision import Revision
from .selection import Selection

_CONFIG_BYTES = 1 << 20
_SETTINGS_FILES = {"latest", "config.pbtxt", "modelshelf.yaml", "modelshelf.yml"}


def with_wanted_files(revision: Revision, selection: Selection, ready_file: str | None) -> Revision:
    """Applies `include` and `exclude`. For a lone archive they apply later, to what it holds."""
    source = revision.source
    is_uploaded_in_steps = source.has_versions and source.takes_uploads and not revision.is_one_file
    if ready_file and is_uploaded_in_steps and ready_file not in revision.own_paths:
        raise revision.incomplete(f"{ready_file!r} is missing")

    def is_about_the_others(path: str) -> bool:
        return path == ready_file or is_list_of_sums(path) or formats.is_settings_file(path)

    def is_aside(path: str) -> bool:
        return is_about_the_others(path) or path.startswith(".")

    def lone_archive(revision: Revision) -> str | None:
        main = list(islice(filterfalse(is_aside, revision.own_paths), 2))
        return revision.inside + main[0] if formats.detect(main) == "archive" else None

    if selection:
        revision = replace(revision, selection=selection)
    if not lone_archive(revision) and (selection or not revision.source.has_versions):
        own = sorted(filterfalse(selection.excludes, revision.own_paths))
        wanted = [path for path in own if selection.includes(path) or is_about_the_others(path)]
        try:
            wanted = wanted if selection.include else revision.source.usual_choice(wanted)
        except InvalidModel as cause:
            raise InvalidModel(f"{revision} {cause}") from None
        if selection and all(map(is_about_the_others, wanted)):
            raise nothing_chosen(revision, min(revision.own_paths))
        revision = _keeping(revision, set(wanted))
    elif selection:
        revision = _keeping(revision, revision.own_paths)
    return replace(revision, archive=archive) if (archive := lone_archive(revision)) else revision


def check_servable(revision: Revision) -> None:
    """Flaws that no further upload mends, so no lower version is served in their place."""
    if not revision.is_in_place:
        revision.check_paths()
    if revision.is_one_file and revision.files[0].is_empty:
        raise InvalidModel(f"{revision} is an empty file: upload the model, or check the address")
    if not revision.entry and all(map(is_about_versions, revision.paths)):
        # A Triton ensemble has empty version folders, which a bucket cannot hold.
        configs = (revision.root.read_start(file, _CONFIG_BYTES) for file in revision.files)
        if not any(b"ensemble_scheduling" in config for config in configs):
            raise InvalidModel(
                f"{revision} has settings for its versions, but no version: upload one"
            )


def is_about_versions(path: str) -> bool:
    """Whether a file of a model's folder is one that makes sense only beside versions."""
    return path.lower() in _SETTINGS_FILES or path.startswith(f"{LABELS}/")


def check_complete(revision: Revision) -> None:
    revision.check_names()
    if revision.is_in_place:  # Any other is checked once it is in the cache.
        with reading(revision.local_root):
            revision.check_contents(revision.local_root)
        _ = revision.local_path  # Worked out here, and not on the event loop.


def nothing_chosen(what: object, example: str) -> InvalidModel:
    return InvalidModel(
        f"`include` and `exclude` leave no file of {what}, which has "
        f"{example!r:.100} for one: give paths from inside the version's folder"
    )


def _keeping(revision: Revision, own: set[str] | frozenset[str]) -> Revision:
    """The files beside the versions stay, unless they are excluded."""

    def stays(path: str) -> bool:
        if path.startswith(revision.inside):
            return path.removeprefix(revision.inside) in own
        return not revision.selection.excludes(path)

    files = tuple(file for file in revision.files if stays(file.path))
    dropped = revision.paths.difference(file.path for file in files)
    return replace(revision, files=files, left_out=revision.left_out | dropped)

"""Refuses an address where a new version's folder would break a model, or is surely a slip."""

import re
from contextlib import suppress
from pathlib import Path

from ... import formats
from ...catalog.choice import is_about_versions
from ...catalog.names import find_in_repository
from ...contract.errors import BadRequest, ModelNotFound, UpstreamDenied
from ...contract.markers import LATEST
from ...contract.names import version_number
from ...sources.base import File, Folder, Source
from ...sources.local import LocalSource
from ..check.model import is_only_for_people
from ..check.place import is_one_model, last_part
from .model_folder import ModelFolder


def check_takes_versions(folder: ModelFolder, published: Path) -> None:
    source, listing = folder.source, folder.listing
    if isinstance(source, LocalSource) and source.path.resolve().is_relative_to(
        published.resolve()
    ):
        raise BadRequest(
            f"{source} lies in {published}, which is to be published: choose another place"
        )
    if folder.layout.has_version_folders:
        if not (folder.layout.latest_file or is_one_model(source)):
            raise BadRequest(
                f"{source} looks like a repository: add the model's name to the address. "
                f"If it is one model, first write its version into a file {LATEST} there"
            )
        return
    others = [file.path for file in listing.files if not is_about_versions(file.path)]
    others += (name for name in listing.folders if not is_about_versions(f"{name}/"))
    if other := next((name for name in others if not is_only_for_people(name)), None):
        raise BadRequest(
            f"{source} has {other!r}, and no version folders. If it is a repository, add the "
            f"model's name to the address. If it is a model, first move its files into {source}/1"
        )
    if source.parent().key != source.key:
        with suppress(UpstreamDenied, ModelNotFound):  # The rights may cover only the model.
            _check_new_model(source)


def _check_new_model(source: Source) -> None:
    name, above = last_part(source), source.parent()
    if version_number(name) is not None and _has_versions(above):
        raise BadRequest(f"{source} would be a version's folder: give the model's, {above}")
    without_label = above.child(re.split("[:@]", name)[0] or name)
    for model in above, above.parent(), without_label:
        if model.key != source.key and _has_latest(model):
            raise BadRequest(f"{source} would be a part of the model {model}: give that address")
    if formats.model_stem(name) or find_in_repository(above, name).is_one_file:
        raise BadRequest(
            f"{name!r} in {above} is the name of a model in one file: "
            "choose a name without a suffix, and move any such file into its folder 1"
        )


def _has_versions(source: Source) -> bool:
    """A team may name its models by number, and then those have version folders in turn."""
    return is_one_model(source) and any(isinstance(entry, Folder) for entry in source.entries())


def _has_latest(source: Source) -> bool:
    with suppress(UpstreamDenied):
        return any(isinstance(e, File) and e.path == LATEST for e in source.entries(LATEST))
    return False

"""Adds one version to a model. `publish` shows the steps, and it may be killed after any."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ... import formats
from ...catalog.choice import is_about_versions
from ...catalog.names import find_in_repository
from ...contract.errors import (
    BadRequest,
    ModelInUse,
    ModelNotFound,
    ModelShelfError,
    UpstreamDenied,
    UpstreamError,
)
from ...contract.markers import SUMS, UNFINISHED
from ...contract.names import version_number
from ...contract.wire import Published
from ...model_settings.files import ModelFiles
from ...sources.base import Folder, Source
from ...sources.local import LocalSource
from ..check.model import Vet, files_among, is_only_for_people
from ..check.place import is_one_model, last_part
from .labels import make_latest
from .model_folder import ModelFolder, change, hold_latest
from .stores.base import Store
from .upload import Progress, Upload

_MAX_RIVALS = 1000


def publish(
    path: Path,
    store: Store,
    promote: bool,
    vet: Vet,
    on_warning: Callable[[str], None],
    on_progress: Progress,
) -> Published:
    upload, folder = Upload(path), ModelFolder(store)
    # 1. Check both ends, before anything is written.
    _check_takes_versions(folder, path)
    beside = files_among(store.source, {file.path: file for file in folder.listing.files}, None)

    def vet_as_there(files: ModelFiles) -> tuple[str | None, ModelShelfError | str | None]:
        format, verdict = vet(replace(files, beside=beside))
        # What a load needs set up is a matter of the machines that serve, and not of this one.
        return format, None if isinstance(verdict, str) else verdict

    for warning in upload.check(vet_as_there):
        on_warning(warning)
    with upload.hashing() as hashes:
        # 2. Take a number, by making its list of checksums in a form that keeps it from serving.
        version = change(store, lambda now: _take_number(hold_latest(now)), folder)
        # 3. Upload the files.
        sums = upload.run(store, str(version), hashes, on_progress)
    # 4. Write the real list. From this one write on, the version serves whoever asks for it.
    _finish(store, version, upload, sums)
    # 5. Make it the latest.
    is_latest = promote and _promote(store, version)
    return {
        "version": version,
        "promoted": is_latest,
        "files": len(upload.files),
        "bytes": upload.bytes,
    }


def _take_number(folder: ModelFolder) -> int:
    """Above all that were ever named, so that no number comes to mean other files."""
    known = [*folder.layout.numbers_taken, *(folder.stored_history or ()), folder.latest or 0]
    for version in range(first := max(known) + 1, first + _MAX_RIVALS):
        if folder.store.write_if(f"{version}/{SUMS}", UNFINISHED, None):
            return version
    raise ModelInUse(f"{_MAX_RIVALS:,} others are publishing to {folder.source}: try again later")


def _finish(store: Store, version: int, upload: Upload, sums: bytes) -> None:
    place = store.source.child(str(version))
    there = {file.path: file for file in place.walk()}
    sizes = {name: file.size for name, file in upload.files.items()} | {SUMS: len(UNFINISHED)}
    if {name: file.size for name, file in there.items()} == sizes:
        if store.write_if(f"{version}/{SUMS}", sums, there[SUMS]):
            return
        now = place.child(SUMS).as_file()
        if now and place.read_start(now, len(sums) + 1) == sums:  # An earlier try got through.
            return
    raise UpstreamError(
        f"someone else changed {place} during the upload, so nothing was published: publish again"
    )


def _promote(store: Store, version: int) -> bool:
    """False if a publisher that began later has been quicker, since its version is newer."""

    def attempt(folder: ModelFolder) -> bool:
        if is_newest := (folder.latest or 0) <= version:
            make_latest(folder, version)
        return is_newest

    try:
        return change(store, attempt)
    except ModelShelfError as error:
        raise type(error)(f"version {version} is published, but not promoted: {error}") from None


def _check_takes_versions(folder: ModelFolder, path: Path) -> None:
    """Refuses an address where a version's folder would break a model that serves."""
    source = folder.source
    if isinstance(source, LocalSource) and source.path.resolve().is_relative_to(path.resolve()):
        raise BadRequest(f"{source} lies in {path}, which is to be published: choose another place")
    if folder.layout.has_version_folders:
        return
    listing = folder.listing
    others = [file.path for file in listing.files if not is_about_versions(file.path)]
    others += (name for name in listing.folders if not is_about_versions(f"{name}/"))
    if other := next((name for name in others if not is_only_for_people(name)), None):
        raise BadRequest(
            f"{source} has {other!r}, and no version folders. If it is a repository, add the "
            f"model's name to the address. If it is a model, first move its files into {source}/1"
        )
    if (above := source.parent()).key == source.key:
        return
    with suppress(UpstreamDenied, ModelNotFound):  # The right to publish may cover only the model.
        if version_number(name := last_part(source)) is not None and _is_versioned(above):
            raise BadRequest(f"{source} would be a version's folder: give the model's, {above}")
        if formats.model_stem(name) or find_in_repository(above, name).is_one_file:
            raise BadRequest(
                f"{name!r} in {above} is the name of a model in one file: "
                "choose a name without a suffix, and move any such file into its folder 1"
            )


def _is_versioned(source: Source) -> bool:
    """A team may name its models by number, and then those have version folders in turn."""
    return is_one_model(source) and any(isinstance(entry, Folder) for entry in source.entries())

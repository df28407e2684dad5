"""Adds one version to a model. `publish` shows the steps, and it may be killed after any."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...contract.errors import (
    ModelInUse,
    ModelShelfError,
    UpstreamError,
)
from ...contract.markers import SUMS, UNFINISHED
from ...contract.wire import Published
from ...model_settings.files import ModelFiles
from ..check.model import Vet, files_among
from .address import check_takes_versions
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
    check_takes_versions(folder, path)
    beside = files_among(store.source, {file.path: file for file in folder.listing.files}, None)

    def vet_as_there(files: ModelFiles) -> tuple[str | None, ModelShelfError | str | None]:
        format, verdict = vet(replace(files, beside=beside))
        # What a load needs set up is a matter of the machines that serve, and not of this one.
        return format, None if isinstance(verdict, str) else verdict

    for warning in upload.check(vet_as_there):
        on_warning(warning)
    if not (promote or folder.layout.latest_file or folder.latest is None):
        on_warning(f"LATEST now names version {folder.latest}, the highest that looks complete")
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
    """Above all that anything names, so that no label comes to mean other files."""
    named = *(folder.stored_history or ()), *folder.labelled(), folder.latest or 0
    known = [*folder.layout.numbers_taken, *named]
    for version in range(first := max(known) + 1, first + _MAX_RIVALS):
        if folder.store.write_if(f"{version}/{SUMS}", UNFINISHED, None):
            return version
    raise ModelInUse(f"{_MAX_RIVALS:,} others are publishing to {folder.source}: try again later")


def _finish(store: Store, version: int, upload: Upload, sums: bytes) -> None:
    place = store.source.child(str(version))
    sizes = {name: file.size for name, file in upload.files.items()} | {SUMS: len(UNFINISHED)}
    if store.ready_file and store.ready_file not in sizes:
        store.write_if(f"{version}/{store.ready_file}", b"", None)
        sizes[store.ready_file] = 0
    there = {file.path: file for file in place.walk()}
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

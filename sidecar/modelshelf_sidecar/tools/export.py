"""A plain copy of one model, by way of a cache that lasts only as long as that takes."""

import asyncio
import filecmp
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from ..catalog.catalog import Catalog
from ..catalog.selection import Selection
from ..contract.digest import ID_LENGTH
from ..contract.errors import BadRequest, ModelInUse, ModelShelfError
from ..contract.locations import Location, check_apart
from ..contract.names import version_number
from ..contract.sizes import parse_size
from ..contract.wire import Exported
from ..service.shelf import Shelf
from ..service.timing import Timing
from ..service.updates.poller import Polling
from ..sources import open_source
from ..store.folder import CacheFolder
from ..store.leftovers import delete
from ..store.record import FILES, read_record

# Inside the destination, so that files get there by a rename. A pull that is cut resumes from it.
_SCRATCH = ".modelshelf-pull"
_PROGRESS_SECONDS = 0.1


async def export(
    location: Location,
    destination: Path,
    ready_file: str | None,
    selection: Selection,
    on_progress: Callable[[int, int], None],
) -> Exported:
    """The latest version, laid out as at the source."""
    try:
        check_apart(destination, [location])
    except BadRequest:
        raise BadRequest(f"{destination} and {location} overlap: choose another folder") from None
    name = str(location).partition("?")[0].rpartition("/")[2]
    catalog = Catalog(None, {name: open_source(location)}, 1, ready_file, {name: selection})
    folder = _scratch(destination)
    # The files leave this cache at once, so they cannot be verified in the background.
    shelf = Shelf(folder, catalog, Polling(0, 1), Timing(), always_verify_first=True)
    try:
        await shelf.start(parse_size("100%"))
        fetch = asyncio.create_task(shelf.models.resolve(name, None))
        while not (await asyncio.wait([fetch], timeout=_PROGRESS_SECONDS))[0]:
            for progress in state.fetches if (state := shelf.table.get(name)) else ():
                on_progress(progress.fetched, progress.revision.size)
        snapshot = fetch.result()
        if snapshot.folder:
            root, record = snapshot.folder / FILES, read_record(snapshot.folder)
            entry = record.entry
            paths = [*(file.path for file in record.files), *record.empty_folders]
        else:
            revision = (await catalog.look_up(name, [snapshot.version])).revision(snapshot.version)
            root, entry, paths = revision.local_root, revision.entry, sorted(revision.paths)
        await shelf.stop()
        _check_is_highest(entry, snapshot.version, destination)
        await asyncio.to_thread(_deliver, root, paths, destination, folder, bool(snapshot.folder))
    except ModelShelfError:
        await shelf.stop()
        delete(folder.root)
        raise
    delete(folder.root)
    path = str(folder.root.parent / entry)
    return {
        "version": snapshot.version,
        "revision": snapshot.revision,
        "path": path,
        "bytes": snapshot.size,
    }


def _scratch(destination: Path) -> CacheFolder:
    try:
        destination.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadRequest(
            f"cannot make {destination}: {error.strerror}; choose another folder"
        ) from None
    if (destination / _SCRATCH).is_symlink():
        raise BadRequest(f"{destination / _SCRATCH} is a link, and the name is needed: remove it")
    try:
        (folder := CacheFolder(destination / _SCRATCH)).claim()
    except ModelInUse:
        raise ModelInUse(
            f"another pull is writing to {destination}: wait until it is done"
        ) from None
    return folder


def _check_is_highest(entry: str, version: int, destination: Path) -> None:
    """A server takes the highest version there, which would undo a rollback."""
    for other in destination.iterdir() if version_number(entry) is not None else ():
        if (version_number(other.name) or 0) > version and other.is_dir():
            raise BadRequest(
                f"{other} is a higher version than {version}, and a server would take that one: "
                "move it away, or choose an empty folder"
            )


def _deliver(root: Path, paths: list[str], to: Path, scratch: CacheFolder, is_ours: bool) -> None:
    """Each file appears whole, and none that is there is replaced."""
    moved: set[int] = set()
    try:
        for path in list(_lacking(root, paths, to)):
            source, target = root / path, to / path
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                target.mkdir(exist_ok=True)
                continue
            status, staged = source.stat(), scratch.staging / ("0" * ID_LENGTH)
            if is_ours and status.st_ino not in moved:  # Equal files share one in the cache.
                moved.add(status.st_ino)
                os.link(source, staged)
            else:
                shutil.copyfile(source, staged)
            staged.chmod(0o755 if status.st_mode & 0o111 else 0o644)
            staged.rename(target)
    except OSError as error:
        raise ModelShelfError(
            f"cannot copy {error.filename or root} to {to}: {error.strerror}; "
            "check both, and the free space"
        ) from None


def _lacking(root: Path, paths: list[str], to: Path) -> Iterator[str]:
    for path in paths:
        source, target = root / path, to / path
        if not os.path.lexists(target):
            yield path
        elif not _is_same(source, target):
            raise BadRequest(
                f"{target} exists, and differs from the model's: "
                "move it away, or choose an empty folder"
            )


def _is_same(source: Path, target: Path) -> bool:
    if source.is_dir():
        return target.is_dir()
    return target.is_file() and filecmp.cmp(source, target, shallow=False)

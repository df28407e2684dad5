"""Taking a cache folder as our own, and only if all that it holds is ours."""

import fcntl
import json
import os
import re
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from ..contract.digest import ID_LENGTH
from ..contract.errors import BadRequest, ModelInUse, ModelShelfError
from ..contract.owner import OWNER_FILE, SOCKET_FILE, Owner, lacks_flock, read_owner
from .volume import VOLUME_FULL, check_volume

FORMAT = 1
FORMAT_FILE = "modelshelf.json"

_ID = f"[0-9a-f]{{{ID_LENGTH}}}"
is_id = re.compile(_ID).fullmatch
_OUR_NAMES = {
    "blobs": re.compile(_ID),
    "snapshots": re.compile(_ID),
    "staging": re.compile(_ID),
    "holds": re.compile(rf"(pin|source)\.{_ID}|lease\.[0-9a-f]+\.{_ID}\.\d+"),
}
_IGNORED = {"lost+found", ".DS_Store"}


class FolderTaken(ModelShelfError):
    pass


class CacheFolder:
    def __init__(self, path: Path) -> None:
        self.root = Path(os.path.realpath(path))
        self.blobs = self.root / "blobs"
        self.snapshots = self.root / "snapshots"
        self.staging = self.root / "staging"
        self.holds = self.root / "holds"
        self._ownership: int | None = None
        self._owner: Owner | None = None
        self._owner_file: int | None = None
        self._is_announced = True
        self.losses = 0  # how often it has been restored

    def claim(self, again: bool = False) -> None:
        try:
            make_folder(self.root)
            self._refuse_foreign_files(again)
            self._ownership = os.open(self.root / FORMAT_FILE, os.O_RDWR | os.O_CREAT, 0o644)
            self._lock(self._ownership)
            self._check_format(self._ownership)
            self._owner_file = os.open(self.root / OWNER_FILE, os.O_WRONLY | os.O_CREAT, 0o644)
            self._write_owner(None)  # in case the last owner crashed
            self._make_subfolders()
            check_volume(self.root / FORMAT_FILE, self.staging / ("0" * ID_LENGTH))
        except BaseException as error:
            self._unlock()
            if not isinstance(error, OSError):
                raise
            remedy = "choose a folder that this user may write"
            raise BadRequest(
                f"cannot use {self.root} as the cache folder: {error.strerror}; "
                f"{'free some space there' if error.errno in VOLUME_FULL else remedy}"
            ) from None

    def announce(self, owner: Owner) -> None:
        """Tells other processes who owns the folder. On a full volume, `restore` tries again."""
        self._owner = owner
        self._is_announced = self._write_owner(owner)

    def release(self) -> None:
        with suppress(OSError):
            self._write_owner(None)
        self._unlock()

    def is_whole(self) -> bool:
        return self._is_ours() and all(os.path.isdir(f"{self.root}/{name}") for name in _OUR_NAMES)

    def restore(self) -> None:
        """Makes the folder anew if someone has deleted it, or parts of it."""
        if self.is_whole():
            if self._owner and not self._is_announced:
                self.announce(self._owner)
            return
        if not self._is_ours():
            if (self.root / FORMAT_FILE).exists():  # What it has put there is on no ledger of ours.
                raise FolderTaken(
                    f"the cache folder {self.root} was deleted, and another sidecar has taken it: "
                    "this one stops, so give it a folder of its own"
                )
            self._unlock()
            try:
                self.claim(again=True)
            except ModelShelfError as error:
                raise ModelShelfError(f"the cache folder was deleted, and now {error}") from None
            if self._owner:
                self.announce(self._owner)
        self._make_subfolders()
        self.losses += 1

    def names_in(self, folder: Path) -> list[str]:
        return list(filter(_OUR_NAMES[folder.name].fullmatch, os.listdir(folder)))

    def _write_owner(self, owner: Owner | None) -> bool:
        """Writes in place, so that the file keeps its block for a start on a full volume."""
        if (descriptor := self._owner_file) is None:
            return False
        text = json.dumps(owner or {}).encode()
        try:
            os.pwrite(descriptor, text.ljust(os.fstat(descriptor).st_size), 0)
        except OSError as error:
            if error.errno not in VOLUME_FULL:
                raise
            return False
        return True

    def _is_ours(self) -> bool:
        with suppress(OSError):
            return self._ownership is not None and os.path.samestat(
                os.fstat(self._ownership), os.stat(self.root / FORMAT_FILE)
            )
        return False

    def _make_subfolders(self) -> None:
        for name in _OUR_NAMES:
            make_folder(self.root / name)

    def _refuse_foreign_files(self, was_ours: bool) -> None:
        present = set(os.listdir(self.root)) - _IGNORED
        foreign = present
        # Without our mark nothing is ours, whatever its name: the Hub's cache has `blobs` too.
        if FORMAT_FILE in present or was_ours:
            foreign = present - {FORMAT_FILE, OWNER_FILE, SOCKET_FILE, *_OUR_NAMES}
            for folder in present & _OUR_NAMES.keys():
                others = filterfalse(_OUR_NAMES[folder].fullmatch, os.listdir(self.root / folder))
                foreign |= {f"{folder}/{name}" for name in others if name not in _IGNORED}
        if FORMAT_FILE in present:
            self._read_format()  # A later format has other names, and deserves its own message.
        if foreign:
            raise BadRequest(
                f"the cache folder {self.root} holds files that modelshelf did not make, such as "
                f"{min(foreign)!r}: choose an empty folder, or move them out"
            )

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            owner = read_owner(self.root)
            who = f" (process {owner['pid']}, at {owner['address']})" if owner else ""
            raise ModelInUse(
                f"another sidecar{who} owns the cache folder {self.root}: "
                "use that sidecar, stop it, or choose another folder"
            ) from None
        except OSError as error:
            raise lacks_flock(self.root, error.strerror) from None

    def _check_format(self, descriptor: int) -> None:
        if not self._read_format():
            os.write(descriptor, json.dumps({"format": FORMAT}).encode())
            os.fsync(descriptor)
            sync(self.root)

    def _read_format(self) -> bool:
        """False while the mark is still empty."""
        if not (content := (self.root / FORMAT_FILE).read_bytes()):
            return False
        try:
            found = json.loads(content)["format"]
        except (ValueError, LookupError, TypeError):
            found = "unknown"
        if found != FORMAT:
            raise BadRequest(
                f"{self.root / FORMAT_FILE} gives the format {found!r:.40}, and this release reads "
                f"format {FORMAT}: upgrade modelshelf, or choose an empty cache folder"
            )
        return True

    def _unlock(self) -> None:
        for descriptor in (self._owner_file, self._ownership):
            if descriptor is not None:
                os.close(descriptor)
        self._owner_file = self._ownership = None


def make_folder(path: Path) -> None:
    path.mkdir(0o755, parents=True, exist_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""A sidecar that predictors start themselves, and share through their cache folder.

Each of them holds a shared flock on the folder. The sidecar waits for the exclusive one, and stops
when it gets it.
"""

import fcntl
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from modelshelf_sidecar.contract.digest import digest
from modelshelf_sidecar.contract.errors import (
    BadRequest,
    ModelInUse,
    ModelShelfError,
    SidecarUnavailable,
    error_for,
)
from modelshelf_sidecar.contract.locations import LocalLocation, check_apart, parse_path
from modelshelf_sidecar.contract.owner import (
    SOCKET_FILE,
    STARTED,
    Owner,
    default_cache_dir,
    lacks_flock,
    read_owner,
)
from modelshelf_sidecar.contract.sizes import Size, format_size

from .calls import Request, Response
from .encoding import check_encodable, is_ascii_locale
from .sources import Sources
from .transport import Transport

Address = str | os.PathLike[str]

_START_SECONDS = 120
_STOP_SECONDS = 10
_MAX_SOCKET_PATH = 100  # Linux allows 107 bytes, and macOS 103.


class EmbeddedTransport(Transport):
    """Reaches the folder's sidecar, and starts it whenever it is not there."""

    def __init__(self, sources: Sources, cache_dir: Address | None, budget: Size | None) -> None:
        self._flags, self._identity, locations = sources
        self._budget = budget
        named = cache_dir or os.environ.get("MODELSHELF_CACHE_DIR", "").strip()
        check_encodable(named, *(at.path for at in locations if isinstance(at, LocalLocation)))
        folder = parse_path(named) if named else default_cache_dir(f"embedded-{self._identity}")
        check_apart(folder, locations)
        self._folder = Path(os.path.realpath(folder))
        super().__init__(f"unix:{_socket_path(self._folder)}", token="")
        self._flags |= {
            "cache_dir": str(self._folder),
            "disk_budget": None if budget is None else str(budget),
            "listen": str(self.address),
            "embedded": self._identity,
        }
        self._environ = dict(os.environ)  # A restart must lead to the same sources.
        self._membership = _join(self._folder)
        self._leave = weakref.finalize(self, os.close, self._membership)
        try:
            self._ensure_running()
        except BaseException:
            self._leave()
            raise

    def passive(self) -> Transport:
        return Transport(str(self.address), token="")

    def revive(self) -> None:
        if self._leave.alive:
            self._ensure_running()

    def close(self) -> None:
        """As the last user, waits for the sidecar to go: the folder is then free for any use."""
        if not self._leave.alive:
            return
        self._leave()
        deadline = time.monotonic() + _STOP_SECONDS
        while time.monotonic() < deadline and _is_winding_down(self._folder, self._is_listening()):
            time.sleep(0.01)

    def _send(self, request: Request) -> Response:
        for _ in range(2):
            try:
                return super()._send(request)
            except SidecarUnavailable:
                if self._is_frozen or not self._leave.alive:
                    raise
                self._ensure_running()
        return super()._send(request)

    def _ensure_running(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            if not self._is_listening():
                self._rejoin()
                self._start()
            elif owner := read_owner(self._folder):
                self._check_agrees(owner)
                # If this process restarts the sidecar later, it must get the same budget.
                self._flags["disk_budget"] = self._flags["disk_budget"] or str(owner["budget"])
                return
            time.sleep(0.01)
        raise SidecarUnavailable(
            f"the sidecar in {self._folder} did not start within {_START_SECONDS} s: "
            "run `modelshelf serve` on that folder to see why"
        )

    def _rejoin(self) -> None:
        """If the folder was deleted and made anew, our lock is on the old one, so take another."""
        descriptor = _join(self._folder)
        if self._leave.alive:
            os.dup2(descriptor, self._membership, inheritable=False)
        os.close(descriptor)

    def _is_listening(self) -> bool:
        try:
            self.connect().close()
        except PermissionError:
            raise BadRequest(
                f"the sidecar in {self._folder} is another user's: choose another cache_dir, "
                "or share one that `modelshelf serve` runs"
            ) from None
        except OSError:
            return False
        return True

    def _start(self) -> None:
        """Several may try at once. The folder's lock lets one win, and the others join it."""
        # -P keeps the current folder off the path, where the user may have a yaml.py of their own.
        flags = ["-P", "-X", "utf8"] if is_ascii_locale() else ["-P"]
        sidecar = subprocess.Popen(
            [sys.executable, *flags, "-m", "modelshelf_sidecar"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if "log_format" in self._flags else subprocess.STDOUT,
            env=self._environ,
            start_new_session=True,  # Other programs may share it, so our Ctrl-C must not reach it.
            text=True,
        )
        assert sidecar.stdin
        assert sidecar.stdout
        threading.Thread(target=sidecar.wait, daemon=True).start()  # so that it leaves no zombie
        with suppress(BrokenPipeError), sidecar.stdin:
            json.dump(self._flags, sidecar.stdin)
        with sidecar.stdout:
            last_line = sidecar.stdout.read().strip().rpartition("\n")[2]
        if last_line == STARTED:
            return
        error = _reported(last_line)
        if not isinstance(error, ModelInUse):
            raise error
        if (owner := read_owner(self._folder)) and owner["embedded"] is None:
            raise BadRequest(
                f"`modelshelf serve` owns the cache folder {self._folder}: "
                f"use it with Predictor(sidecar={owner['address']!r}), or choose another cache_dir"
            )

    def _check_agrees(self, owner: Owner) -> None:
        if owner["embedded"] != self._identity:
            raise BadRequest(
                f"the sidecar in {self._folder} serves other sources: give the same models and "
                "endpoints as the predictors that use it, or choose another cache_dir"
            )
        volume = shutil.disk_usage(self._folder).total
        if self._budget and self._budget.bytes_of(volume) != owner["budget"]:
            raise BadRequest(
                f"the sidecar in {self._folder} has a disk budget of {format_size(owner['budget'])}"
                f" ({owner['budget']} bytes): give that or none, or choose another cache_dir"
            )


def _socket_path(folder: Path) -> Path:
    if len(os.fsencode(folder / SOCKET_FILE)) <= _MAX_SOCKET_PATH:
        return folder / SOCKET_FILE
    # Not $TMPDIR, which can be long itself, and differ between the processes that must meet here.
    private = Path(f"/tmp/modelshelf-{os.getuid()}")
    with suppress(OSError):
        private.mkdir(0o700, exist_ok=True)
        status = private.lstat()
        if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
            return private / f"{digest(str(folder))}.sock"
    raise BadRequest(
        f"{folder} is too long a path to hold a socket, and {private} is not this user's alone: "
        "choose a shorter cache_dir"
    )


def _join(folder: Path) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise BadRequest(
            f"cannot use {folder} as the cache folder: {error.strerror}; choose another cache_dir"
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)  # Waits while an earlier sidecar winds down.
    except OSError as error:
        os.close(descriptor)
        raise lacks_flock(folder, error.strerror) from None
    return descriptor


def _is_winding_down(folder: Path, listening: bool) -> bool:
    if _can_lock(folder, fcntl.LOCK_EX):
        return listening  # It has no users, and has yet to notice.
    return not _can_lock(folder, fcntl.LOCK_SH)


def _can_lock(folder: Path, kind: int) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError:
        return True
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True


def _reported(line: str) -> ModelShelfError:
    try:
        return error_for(**json.loads(line))
    except (ValueError, TypeError):
        return SidecarUnavailable(
            f"the sidecar failed to start ({line or 'it was killed'}): "
            f"check that {sys.executable} has modelshelf installed"
        )

"""What all model servers share: names, folders, leases, restarts and unconfirmed unloads.

An adapter only lays a model out, registers it, calls it and unregisters it.
"""

import logging
import os
import re
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from modelshelf_sidecar.contract.digest import digest
from modelshelf_sidecar.contract.errors import (
    BadRequest,
    InvalidModel,
    ModelNotFound,
    ModelShelfError,
    ServerUnavailable,
)
from modelshelf_sidecar.contract.locations import parse_path
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._sidecar import calls
from .._sidecar.encoding import check_encodable
from .._sidecar.lease import Lease, cache_folder_of
from .._sidecar.lease_tree import LeaseTree
from .._sidecar.transport import Transport
from .._threads.deadline import parse_timeout
from .._threads.locks import PerKey
from ..runtimes._interface import Runtime, StepFailed
from ..runtimes._options import Options
from ._journal import Journal, taken

log = logging.getLogger("modelshelf")

T = TypeVar("T")

UNLOAD_SECONDS = 30.0

# A lease is short until the journal has it, since a crash in between would leave it behind.
_FIRST_LEASE_SECONDS = 600
_LEASE_SECONDS = 366 * 24 * 3600
_RETRY_SECONDS = 1.0
_LONGEST_PAUSE = 0.1

# By process id. The journal's file lock keeps out other processes, but not this one.
_claimed_folders: set[tuple[int, Path]] = set()


class NotLoaded(Exception):
    """The server does not have a model that it had, so it has restarted."""


@dataclass(eq=False)
class Registration:
    name: str
    folder: Path
    lease: Lease
    steps: list["Registration"]
    users: int = 1
    restores: int = 0  # how often it was registered again after the server had lost it
    model: Any = None


class ModelServer(Runtime):
    _is_remote = True

    def __init__(
        self,
        what: str,
        folder: str | os.PathLike[str],
        max_models: int | None,
        load_timeout: float,
        call_timeout: float,
    ) -> None:
        super().__init__()
        if max_models is not None and (type(max_models) is not int or max_models < 1):
            raise BadRequest(f"max_models={max_models!r:.40} must be a whole number, at least 1")
        check_encodable(folder)
        self._what, self._folder, self._max_models = what, parse_path(folder), max_models
        self._load_timeout = parse_timeout(load_timeout)
        self._call_timeout = parse_timeout(call_timeout)
        self._lock = threading.Lock()
        self._change = threading.Condition(self._lock)
        self._live_models = 0  # those that are loading or loaded
        self._retrying = 0  # unloads that are being tried again
        self._name_locks: PerKey[str, threading.Lock] = PerKey(lambda _: threading.Lock())
        self._registered: dict[str, Registration] = {}
        self._unconfirmed: set[str] = set()
        self._is_open = False

    @abstractmethod
    def _lay_out(self, registration: Registration) -> None:
        """Fills its folder."""

    @abstractmethod
    def _register(self, registration: Registration) -> Any:
        """Returns the model once the server has it loaded, which it may have already."""

    @abstractmethod
    def _unregister(self, name: str) -> None:
        """Returns only once the server has let go of it, or has never had it."""

    def _name_for(self, files: LeaseTree) -> str:
        readable = re.sub(r"[^A-Za-z0-9_-]", "_", files.name).lstrip("_-")[:80] or "model"
        return f"{readable}-v{files.version}-{digest(files.copy_id)[:10]}"

    def _open(self, transport: Transport, options: Options) -> None:
        self._claim = os.getpid(), self._folder.resolve()
        if self._is_open or self._claim in _claimed_folders:
            raise taken(self._folder)
        if cache := cache_folder_of(self._folder):
            raise BadRequest(
                f"{self._folder} is in the cache folder {cache}: choose one outside it"
            )
        self._transport, self._journal, self._is_open = transport, Journal(self._folder), True
        _claimed_folders.add(self._claim)
        self._release_folder = weakref.finalize(self, _claimed_folders.discard, self._claim)
        for name in self._journal.names():
            self._retry_later(name)

    def _load(self, files: LeaseTree, own: ModelSettings) -> Any:
        if self._claim[0] != os.getpid():
            raise BadRequest(
                f"one process drives {self._what}, and this is a fork of it: "
                "make the predictor after the fork, in one process"
            )
        self._count(models=1)
        try:
            if not self._is_open:
                raise BadRequest("this predictor is closed: make a new one")
            model = self._acquire(files).model
        except BaseException:
            self._count(models=-1)
            raise
        try:
            model._configure(own)
        except InvalidModel:
            self._unload(model)
            raise
        return model

    def _unload(self, model: Any) -> None:
        if self._claim[0] == os.getpid():
            with self._lock:
                [registration] = (r for r in self._registered.values() if r.model is model)
            try:
                self._release(registration)
            finally:
                self._count(models=-1)

    def _close(self) -> None:
        """What the server has not confirmed stays leased, for the next driver to take up."""
        with self._change:
            self._is_open = False
            self._change.wait_for(lambda: not self._retrying, UNLOAD_SECONDS)
            self._release_folder_if_idle()

    def _release_folder_if_idle(self) -> None:
        """Any sooner, and a late unload could remove a model of the folder's next driver.

        The caller holds the lock.
        """
        if not (self._is_open or self._live_models or self._retrying):
            self._journal.close()
            self._release_folder()

    def _count(self, models: int = 0, retrying: int = 0) -> None:
        with self._change:
            self._live_models += models
            self._retrying += retrying
            self._release_folder_if_idle()
            self._change.notify_all()

    def _call(self, registration: Registration, call: Callable[[], T]) -> T:
        restores = registration.restores
        try:
            return call()
        except NotLoaded:
            self._restore(registration, restores)
        try:
            return call()
        except NotLoaded:
            raise ServerUnavailable(
                f"{self._what} keeps dropping {registration.lease.name!r}: "
                "see its log, and that nothing else loads and unloads its models"
            ) from None

    def _wait(self, is_done: Callable[[], object], seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, _LONGEST_PAUSE / 16
        while not is_done():
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        return True

    def _no_answer(self, cause: object) -> ServerUnavailable:
        return ServerUnavailable(
            f"no answer from {self._what} ({cause}): start it, or check the address"
        )

    def _too_slow(self) -> ServerUnavailable:
        return ServerUnavailable(
            f"{self._what} has not answered within {self._call_timeout:g} s: "
            "see its log, or raise call_timeout"
        )

    def _hung(self) -> InvalidModel:
        return InvalidModel(
            f"{self._what} has not loaded it within {self._load_timeout:g} s: "
            "see the server's log, or raise load_timeout"
        )

    def _acquire(self, files: LeaseTree) -> Registration:
        with self._name_locks[name := self._name_for(files)]:
            if registration := self._registered.get(name):  # An ensemble has it as a step, say.
                registration.users += 1
                return registration
            if name in self._unconfirmed:
                self._remove(name)
            registration = Registration(name, self._folder / name, files.second_lease(), [])
            try:
                self._set_up(registration, files)
            except BaseException:
                registration.lease.close()
                self._retry_later(name)  # Not now: the server may be stuck on this very model.
                for step in registration.steps:
                    self._release(step)
                raise
            with self._lock:
                self._registered[name] = registration
            return registration

    def _set_up(self, registration: Registration, files: LeaseTree) -> None:
        for _, step in files.steps:
            try:
                registration.steps.append(self._acquire(step))
            except InvalidModel as error:
                raise StepFailed.of(step, error) from None
        # A flock ends with this process, and the server may go on reading after that.
        if lock_file := files.lease._lock_file:
            lease_id = self._ask_sidecar(calls.hold(lock_file, _FIRST_LEASE_SECONDS))["id"]
            self._timed_leases.add(lease_id)
            self._journal.note(registration.name, [lease_id])
            self._ask_sidecar(calls.renew(lease_id, _LEASE_SECONDS))
        else:
            self._journal.note(registration.name, [])
        self._lay_out(registration)
        registration.model = self._register(registration)

    def _ask_sidecar(self, call: calls.Call[T]) -> T:
        try:
            return self._transport.run(call)
        except ModelShelfError as error:  # Any other error would count against the model.
            raise ServerUnavailable(f"cannot lease the model for {self._what}: {error}") from None

    def _release(self, registration: Registration) -> None:
        with self._name_locks[name := registration.name]:
            registration.users -= 1
            if registration.users:
                return
            with self._lock:
                del self._registered[name]
            try:
                self._remove(name)
            except ModelShelfError as error:
                log.warning(
                    "%r stays leased until it is unloaded: %s", registration.lease.name, error
                )
                self._retry_later(name)
            registration.lease.close()
            registration.model = None
        for step in registration.steps:
            self._release(step)

    def _restore(self, registration: Registration, restores: int) -> None:
        for step in registration.steps:
            self._restore(step, step.restores)
        with self._name_locks[registration.name]:
            if registration.restores == restores:  # Else another caller has done it.
                self._register(registration)
                registration.restores += 1

    def _remove(self, name: str) -> None:
        """The caller holds the name's lock."""
        self._unregister(name)
        self._journal.delete_files(name)
        for lease_id in self._journal.leases(name):
            with suppress(ModelNotFound):
                self._transport.run(calls.release(lease_id))
            self._timed_leases.discard(lease_id)
        self._journal.forget(name)
        self._unconfirmed.discard(name)

    def _retry_later(self, name: str) -> None:
        self._timed_leases.difference_update(self._journal.leases(name))
        self._unconfirmed.add(name)
        threading.Thread(
            target=self._retry, args=(name,), name="modelshelf-unload", daemon=True
        ).start()

    def _retry(self, name: str) -> None:
        """Each name has a thread of its own, so that an unload that hangs delays no other."""
        while name in self._unconfirmed:
            with self._name_locks[name]:
                self._count(retrying=1)
                try:
                    if self._is_open and name in self._unconfirmed:
                        self._remove(name)
                    return
                except (ModelShelfError, OSError) as error:
                    log.debug("%s has yet to unload %s: %s", self._what, name, error)
                except Exception:
                    log.exception("unloading %s failed, and is tried again", name)
                finally:
                    self._count(retrying=-1)
            time.sleep(_RETRY_SECONDS)

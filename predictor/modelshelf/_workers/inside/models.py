"""The models that one worker has."""

import hashlib
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel, ModelShelfError

from ..._models.batching import Batcher
from ..._models.calling import jobs_at_once
from ..._models.config import Config
from ..._models.jobs import Job, LocalModel
from ..._models.loaded import LoadedModel, explained
from ..._models.meter import meter_for
from ..._sidecar.lease import Lease
from ..._sidecar.lease_tree import LeaseTree
from ...runtimes._base import RuntimeModel
from .. import libraries
from ..activity import Activity
from ..payloads import FilesChanged, Load, Opened, Ready, unpack
from .leaks import Leaks

_UNRETURNED_BYTES = 16 << 20  # Garbage is collected once this much has not come back.


class Models:
    """Each is known by the number of its copy."""

    def __init__(self, activity: Activity) -> None:
        self._activity, self._host_memory = activity, meter_for("cpu")
        self._loaded: dict[int, LoadedModel] = {}
        self._loading: dict[int, threading.Event] = {}
        self._batcher, self.leaks = Batcher(), Leaks(self._host_memory)
        self._told: set[str] = set(libraries.imported())
        self._modules_seen = len(sys.modules)

    def set_up(self, packed: bytes | bytearray) -> Ready:
        try:
            self._config: Config = unpack(packed)
        except ModelShelfError:
            raise
        except Exception as error:
            raise BadRequest(
                f"a worker cannot import loader= and the other functions that it was given "
                f"({type(error).__name__}: {error}): install what they need in its environment"
            ) from None
        self._config.runtime._use(self._config.options)
        self._meter = meter_for(self._config.options.device)
        self.leaks = Leaks(self._meter)
        self._activity.add_to_baseline(self._host_memory.private_bytes())
        return Ready(self._meter.capacity(), self._new_modules())

    def expect(self, copy: int) -> None:
        """Notes a load before its thread starts, so that an adapter can wait for its base's."""
        self._loading[copy] = threading.Event()

    def load(self, copy: int, load: Load) -> Opened:
        try:
            if base_is_there := self._loading.get(load.base or 0):
                base_is_there.wait()
            return self._load(copy, load)
        finally:
            self._loading.pop(copy).set()

    def _open(self, files: LeaseTree, load: Load) -> RuntimeModel:
        runtime = self._config.runtime
        if load.base is None:
            return runtime._load(files, load.settings)
        if (base := self._loaded.get(load.base)) is None:
            raise InvalidModel("its base has failed to load again: see that model's status")
        return runtime._load_on(base.runner, files, load.settings)

    def _load(self, copy: int, load: Load) -> Opened:
        files, config = LeaseTree(Lease(load.files, None), []), self._config
        if load.stamp and load.stamp != _stamp(files.lease):
            raise FilesChanged(f"the files of {files} have changed since it was loaded")
        with self.leaks.paused(), self._meter.loading(files.bytes) as growth:
            with explained(files):
                runner = self._open(files, load)
            loaded = LoadedModel.of(runner, files, config.batching)
            del runner  # An error's traceback would keep it alive.
            flaw = loaded.flaw_shown_by_example()
        if self._meter is self._host_memory:
            self._activity.add_to_baseline(max(growth.with_imports, 0))
        loaded.growth, loaded.size = growth.bytes, max(growth.bytes, files.bytes)
        self._loaded[copy] = loaded
        try:
            if flaw:
                raise flaw
            size = loaded.size_by(config.size_of) if config.size_of else None
        except ModelShelfError:
            self.unload(copy)
            raise
        calls = loaded.description.signature, jobs_at_once(loaded), self.batches(copy)
        stamp = load.stamp or _stamp(files.lease)
        return Opened(*calls, growth, size, stamp, self._new_modules())

    def run(self, copy: int, job: Job, arguments: tuple[Any, ...]) -> Any:
        return job(LocalModel(self._loaded[copy], self._batcher), *arguments)

    def unload(self, copy: int) -> None:
        loaded = self._loaded.pop(copy)
        self.leaks.forget(copy)
        unloading = self._meter.unloading(loaded.size, loaded.growth, _UNRETURNED_BYTES)
        with self.leaks.paused(), unloading:
            loaded.unload(self._config.unloaders)

    def batches(self, copy: int) -> bool:
        return bool(self._loaded[copy].description.batching)

    def name_of(self, copy: int) -> str:
        return str(loaded.files) if (loaded := self._loaded.get(copy)) else "a model"

    def _new_modules(self) -> list[str]:
        if len(sys.modules) == self._modules_seen:
            return []
        self._modules_seen = len(sys.modules)
        new = [name for name in libraries.imported() if name not in self._told]
        self._told.update(new)
        return new


def _stamp(lease: Lease) -> str | None:
    """It changes with the files of a model that is used in place. Those in the cache never do."""
    if not lease.local:
        return None
    inside = (Path(folder, name) for folder, _, names in os.walk(lease.path) for name in names)
    digest = hashlib.sha256()
    for file in sorted(inside) or [lease.path]:
        # As for the sidecar, hidden files and Python's own are no part of a revision.
        if not any(p.startswith((".", "__pycache__")) for p in file.relative_to(lease.path).parts):
            with suppress(OSError):
                status = file.stat()
                digest.update(b"%b %d %d" % (os.fsencode(file), status.st_size, status.st_mtime_ns))
    return digest.hexdigest()

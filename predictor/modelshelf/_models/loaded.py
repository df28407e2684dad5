"""A loaded model, and the steps that make one. A worker takes the same steps for its models."""

import logging
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from modelshelf_sidecar.contract.errors import (
    CacheFull,
    InvalidModel,
    ModelShelfError,
    ServerUnavailable,
)
from modelshelf_sidecar.contract.names import version_number
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._sidecar.encoding import LOCALE_REMEDY, is_ascii_locale
from .._sidecar.lease_tree import Key, LeaseTree
from ..runtimes._base import Batching, Description, RuntimeModel
from ..runtimes._example import run_example

log = logging.getLogger("modelshelf")

Unloader = Callable[[Any], object]


@dataclass(eq=False, slots=True)
class LoadedModel:
    """It keeps its files leased, since its weights may be mapped from them."""

    model: Any  # as the user's code sees it
    runner: Any  # the RuntimeModel that calls it
    usual_call: Any  # a shortcut for a call with no method or parameters; None if it queues
    files: LeaseTree
    description: Description
    size: int = 0  # as it was measured after its load
    extra: int = 0  # what it has taken since: for copies in other workers, and in its calls
    growth: int = 0  # by how much the process grew while it loaded
    keys: set[Key] = field(default_factory=set)  # those that it serves
    users: list[int] = field(default_factory=list)
    hits: int = 0
    needs: dict[Key, "LoadedModel"] = field(default_factory=dict)  # They stay while it does.
    dependents: int = 0  # the loaded models that need it

    @classmethod
    def of(cls, runner: RuntimeModel, files: LeaseTree, batching: Batching | None) -> "LoadedModel":
        """`batching` is the predictor's."""
        batching = runner._batching(batching)
        about = Description(files.version, files.lease.revision, runner._signature, batching)
        return cls(runner._exposed, runner, None if batching else runner._usual_call, files, about)

    def has_need_of(self, key: Key) -> bool:
        return key in self.needs or any(needed.has_need_of(key) for needed in self.needs.values())

    @property
    def is_idle(self) -> bool:
        return not (self.users or self.dependents)

    @property
    def bytes(self) -> int:
        """What it counts for in the budget."""
        return self.size + self.extra

    def flaw_shown_by_example(self) -> ModelShelfError | None:
        try:
            with explained(self.files, "its example fails: "):
                run_example(self.runner, self.files.name, bool(self.description.batching))
        except ModelShelfError as error:
            return error
        return None

    def size_by(self, size_of: Callable[[Any], int]) -> int:
        with explained(self.files, "size_of= failed: "):
            return max(int(size_of(self.model)), 0)

    def unload(self, unloaders: Iterable[Unloader]) -> bool:
        """Returns True if something still refers to the model, even if only the model itself."""
        for unload in unloaders:
            try:
                unload(self.model)
            except (Exception, SystemExit):  # No caller is to blame, and the model goes anyway.
                log.exception("the unloader failed on %r", self.files.name)
        model = self.model
        self.model = self.runner = self.usual_call = None
        watched = weakref.ref(model) if type(model).__weakrefoffset__ else None
        del model
        return watched is not None and watched() is not None


def own_settings(files: LeaseTree) -> ModelSettings:
    # Imported late, as `import modelshelf` should not pay for YAML.
    from modelshelf_sidecar.model_settings.files import ModelFiles
    from modelshelf_sidecar.model_settings.reading import read_own_settings

    return read_own_settings(ModelFiles.at(files.lease.path, files.lease._beside, depth=0))


def base_of(files: LeaseTree, own: ModelSettings) -> Key | None:
    """The model that an adapter needs."""
    from modelshelf_sidecar.model_settings import adapter
    from modelshelf_sidecar.model_settings.files import ModelFiles
    from modelshelf_sidecar.model_settings.reading import read_settings

    path = files.lease.path
    if own.loader or not (own.base or own.file or (path / adapter.CONFIG).exists()):
        return None
    if (base := read_settings(ModelFiles.at(path, files.lease._beside)).base) is None:
        return None
    name, _, version = base.rpartition(":")
    return (name, version_number(version)) if name and version.isdecimal() else (base, None)


def named(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


@contextmanager
def explained(files: LeaseTree, step: str = "") -> Iterator[None]:
    """Turns whatever the user's code raises, sys.exit included, into InvalidModel."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They hold half a model, and its files.
        if isinstance(error, ServerUnavailable | CacheFull):
            raise  # The model has no flaw, so no lower version is to serve in its place.
        cause = error if isinstance(error, ModelShelfError) else named(error)
        involves_unicode = isinstance(error, UnicodeError) or not f"{files.lease.path}".isascii()
        hint = f"; {LOCALE_REMEDY}" if involves_unicode and is_ascii_locale() else ""
        raise InvalidModel(f"cannot load {files}: {step}{cause}{hint}") from error

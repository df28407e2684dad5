"""Lets one `from_pretrained` run at a time, whoever calls it.

While transformers builds a model, it replaces some of its own and torch's functions, and then puts
back what it found. Two threads that overlap put back each other's replacements, for good.
"""

import sys
from collections.abc import Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from ..._threads.locks import ForkSafeLock

_PACKAGE, _MODULE = "transformers", "transformers.modeling_utils"
building = ForkSafeLock(is_reentrant=True)
_guarding = ForkSafeLock()


def guard_from_pretrained() -> None:
    """It imports nothing. If transformers comes later, it is guarded as it is imported."""
    with _guarding:
        if hasattr(sys.modules.get(_MODULE), "PreTrainedModel"):
            _guard(sys.modules[_MODULE])
        elif _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)


def _guard(module: ModuleType) -> None:
    unguarded = module.PreTrainedModel.from_pretrained.__func__
    if hasattr(unguarded, "_is_guarded"):
        return

    @wraps(unguarded)
    def from_pretrained(*arguments: Any, **options: Any) -> Any:
        with building:
            return unguarded(*arguments, **options)

    vars(from_pretrained)["_is_guarded"] = True
    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if self.name == _MODULE:
            _guard(module)
        elif (lazy := sys.modules[_PACKAGE]) is not module:
            # The package has put another module in its place, and a thread that was waiting for
            # this import goes on with the first.
            vars(module)["__getattr__"] = lambda name: getattr(lazy, name)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in (_PACKAGE, _MODULE) else None
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec

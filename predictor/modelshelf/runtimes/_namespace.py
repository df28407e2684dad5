"""One model's Python files, imported under a package of their own, so that names do not mix.

An `import` in those files goes straight there. Other code that imports them by name, such as
BaseHandler or pickle, meets a stand-in that leads to the module of the model that is running.
"""

import builtins
import importlib
import importlib.util
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from .._threads.locks import ForkSafeLock

_numbers = itertools.count()
_by_package: dict[str, "Namespace"] = {}
_running: ContextVar["Namespace | None"] = ContextVar("running", default=None)
_lock = ForkSafeLock()
_stand_ins: Counter[str] = Counter()  # how many calls need each
_displaced: dict[str, ModuleType] = {}  # the program's own modules of those names


class Namespace:
    def __init__(self, folders: Sequence[Path], model_file: str = "") -> None:
        """BaseHandler imports `model_file` by name, so that counts even if a library has it too."""
        self._folders = tuple(f"{folder}/" for folder in folders)
        self._package = f"_modelshelf_model_{next(_numbers)}"
        self.builtins = {**vars(builtins), "__import__": self._import}
        found = (file.relative_to(f).with_suffix("") for f in folders for file in f.rglob("*.py"))
        files = (file.parts for file in found if file.parts[0].isidentifier())
        dotted = {".".join(parts[:end]) for parts in files for end in range(1, len(parts) + 1)}
        self._names = {n for n in dotted if not n.endswith("__init__") and not _is_a_library(n)}
        self._names |= dotted & {model_file.partition(".")[0]} - sys.stdlib_module_names
        package = importlib.util.module_from_spec(ModuleSpec(self._package, None, is_package=True))
        self._roots: list[str] = package.__path__  # type: ignore[assignment]
        self._roots.extend(map(str, folders))
        with _lock:
            if _Finder not in sys.meta_path:
                sys.meta_path.insert(0, _Finder)
        sys.modules[self._package], _by_package[self._package] = package, self

    def has(self, name: str) -> bool:
        top = name.partition(".")[0]
        if f"{self._package}.{top}" in sys.modules:
            return True
        # A handler may put its subfolders on the path, which all models share.
        self._roots += [p for p in self._on_path() if p not in self._roots]
        spec = PathFinder.find_spec(top, self._roots)
        return bool(
            spec and top not in sys.builtin_module_names and (spec.origin or not _is_a_library(top))
        )

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self._package}.{name}")

    def claims(self, name: str) -> bool:
        """Whether other code that imports this name is to get the model's."""
        return name in self._names or (self.has(name) and not _is_a_library(name))

    def learn(self, name: str) -> ModuleType:
        """While it runs: a module that it has unpacked, or that lies in a subfolder."""
        with _lock:
            if name not in self._names:
                self._names.add(name)
                _put_stand_in(name)
            return sys.modules[name]

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        with _lock:
            for name in self._names:
                _put_stand_in(name)
        try:
            yield
        finally:
            _running.reset(token)
            with _lock:
                for name in self._names:
                    _take_stand_in(name)
                for entry in self._on_path():  # Others would find this model's files there.
                    sys.path.remove(entry)
                    self._roots += [entry] * (entry not in self._roots)

    def close(self) -> None:
        _by_package.pop(self._package, None)
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == self._package]:
            vars(sys.modules.pop(name)).clear()  # typing's caches keep its classes, and so these.
        for path in [p for p in list(sys.path_importer_cache) if self._is_inside(p)]:
            del sys.path_importer_cache[path]

    def _on_path(self) -> list[str]:
        return list(filter(self._is_inside, sys.path))

    def _is_inside(self, path: object) -> bool:
        return isinstance(path, str) and f"{path}/".startswith(self._folders)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level or not self.has(name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        found = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        if _running.get() is self and not _is_a_library(name):
            self.learn(name)  # pickle asks this function, and then looks in sys.modules.
        return found if fromlist else self.module(name.partition(".")[0])


def _put_stand_in(name: str) -> None:
    _stand_ins[name] += 1
    if _stand_ins[name] == 1:
        _displaced.pop(name, None)
        if name in sys.modules:
            _displaced[name] = sys.modules[name]
        sys.modules[name] = _StandIn(name)


def _take_stand_in(name: str) -> None:
    _stand_ins[name] -= 1
    if _stand_ins[name]:
        return
    del _stand_ins[name]
    if name in _displaced:
        sys.modules[name] = _displaced[name]
    else:
        sys.modules.pop(name, None)


class _StandIn(ModuleType):
    """Much code looks at the dunders of all modules, which must run none of a model's files."""

    def __getattribute__(self, attribute: str) -> Any:
        is_dunder = attribute.startswith("__") and attribute != "__path__"
        meant = _meant(super().__getattribute__("__name__"), may_import=not is_dunder)
        return getattr(meant, attribute) if meant else super().__getattribute__(attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        if attribute.startswith("__") or isinstance(value, _StandIn):  # as an import sets them
            super().__setattr__(attribute, value)
        else:
            setattr(_meant(super().__getattribute__("__name__")), attribute, value)

    def __dir__(self) -> list[str]:
        return dir(_meant(super().__getattribute__("__name__")))


def _meant(name: str, may_import: bool = True) -> ModuleType | None:
    if (namespace := _running.get()) and namespace.claims(name):
        return (
            namespace.module(name)
            if may_import
            else sys.modules.get(f"{namespace._package}.{name}")
        )
    if may_import and name not in _displaced:  # The program imports its own for the first time.
        parent = name.rpartition(".")[0]
        spec = PathFinder.find_spec(
            name, getattr(_meant(parent), "__path__", []) if parent else None
        )
        if spec and spec.loader:
            _displaced[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(_displaced[name])
    return _displaced.get(name)


def _is_a_library(name: str) -> bool:
    top = name.partition(".")[0]
    spec = PathFinder.find_spec(top, [path for path in sys.path if "-packages" in str(path)])
    return top in sys.stdlib_module_names or bool(spec and spec.origin)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _by_package[self.name.partition(".")[0]].builtins
        super().exec_module(module)

    def set_data(self, *_: Any, **__: Any) -> None:
        """It writes no __pycache__, as the folder may be the cache's or the user's."""


class _StandInLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        namespace = _running.get()
        assert namespace
        return namespace.learn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _by_package:
            is_a_models = (namespace := _running.get()) and namespace.claims(name)
            return ModuleSpec(name, _StandInLoader()) if is_a_models else None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec

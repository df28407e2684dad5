"""What a flag names as MODULE:NAME."""

import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest, ModelShelfError


def imported(name: str, flag: str) -> Any:
    """The current folder comes last, so that a user's yaml.py does not stand in for ours."""
    module, colon, inside = name.partition(":")
    if not (colon and inside) or "/" in module:
        raise BadRequest(
            f"{flag} takes MODULE:NAME, such as my_models:load for `load` in my_models.py, "
            "which is in the current folder or on PYTHONPATH"
        )
    sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(f"{module.removesuffix('.py')}:{inside}")
    except ModelShelfError:
        raise
    except Exception as error:
        raise BadRequest(f"{flag}: cannot import {name}: {type(error).__name__}: {error}") from None


def imported_loader(name: str) -> Callable[[Path], Any]:
    if not callable(loader := imported(name, "--loader")):
        raise BadRequest(f"--loader takes a function, not a {type(loader).__name__}")
    return loader  # type: ignore[no-any-return]


@dataclass(frozen=True)
class LoaderByName:
    """It is imported where it is unpickled, so only workers pay for its libraries."""

    name: str

    def __call__(self, path: Path) -> Any:
        return imported_loader(self.name)(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return imported_loader, (self.name,)

"""What a runtime is told besides the path."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel

from .._sidecar.lease import cache_folder_of

_DEVICE = re.compile(r"cpu|mps|cuda(:\d{1,3})?")


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    trust_code: bool = False
    module: Any = None
    method: str | None = None
    # A predictor's model serves on while a local file is overwritten, until it is swapped.
    must_outlast_overwrite: bool = False
    after_import: Callable[[], None] | None = None  # runs between a library's import and a load

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device).strip().lower())
        if not _DEVICE.fullmatch(self.device):
            raise BadRequest(f"device={self.device!r:.40} is not cpu, cuda, cuda:N or mps")
        if not isinstance(self.trust_code, bool):  # The text "false" is true.
            raise BadRequest(f"trust_code={self.trust_code!r:.40} must be True or False")

    def may_map(self, path: Path) -> bool:
        """Whether weights may stay mapped from these files.

        Writing over a mapped file changes the model's answers, or ends the process with SIGBUS.
        Files in a cache folder never change.
        """
        return not self.must_outlast_overwrite or cache_folder_of(path) is not None

    def require_trust(self, what: str) -> None:
        if not self.trust_code:
            raise InvalidModel(
                f"{what} can run code as it loads: if you trust its source, give trust_code=True"
            )

    def method_of(self, model: Any, default: str) -> Any:
        name = self.method or default
        if not callable(method := getattr(model, name, None)):
            raise InvalidModel(
                f"a {type(model).__name__} has no method {name!r}: "
                "name another with runtimes.load(path, method=...)"
            )
        return method


# Those of the predictor whose loader is running, so that `runtimes.load` inherits them.
inherited: ContextVar[Options] = ContextVar("options", default=Options())  # noqa: B039 (frozen)

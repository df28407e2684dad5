"""What a runtime is told besides the path."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from modelshelf_sidecar.contract.errors import BadRequest
from modelshelf_sidecar.contract.names import version_number
from modelshelf_sidecar.model_settings.record import NeedsSetup

from .._sidecar.lease import Lease, cache_folder_of

_DEVICE = re.compile(r"cpu|mps|cuda(:\d{1,3})?")


@dataclass(frozen=True)
class Options:
    NEEDS_MODULE: ClassVar[str] = (
        "holds weights without their network: give a loader= that calls "
        "modelshelf.runtimes.load(path, module=YourNetwork)"
    )

    device: str = "cpu"
    trust_code: bool = False
    module: Any = None
    method: str | None = None  # one to offer besides the model's prediction methods
    lease: Lease | None = None  # on the files that a predictor is loading
    opened: dict[Any, Path] | None = None  # In a loader: what `runtimes.load` gave, and from where
    base: Any = None  # the RuntimeModel that an adapter needs
    is_in_own_loader: bool = False
    # A predictor's model serves on while a local file is overwritten, until it is swapped.
    must_outlast_overwrite: bool = False
    after_import: Callable[[], None] | None = None  # runs between a library's import and a load

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device).strip().lower())
        if not _DEVICE.fullmatch(self.device):
            raise BadRequest(f"device={self.device!r:.40} is not cpu, cuda, cuda:N or mps")
        if not isinstance(self.trust_code, bool):  # The text "false" is true.
            raise BadRequest(f"trust_code={self.trust_code!r:.40} must be True or False")

    def beside(self, path: Path) -> Path | None:
        """The folder with the files that all versions share, if `path` is one version's."""
        if self.lease and path == self.lease.path:
            return self.lease._beside
        is_version = path.is_dir() and version_number(path.absolute().name) is not None
        return path.absolute().parent if is_version else None

    def may_map(self, path: Path) -> bool:
        """Whether weights may stay mapped from these files.

        Writing over a mapped file changes the model's answers, or ends the process with SIGBUS.
        Files in a cache folder never change.
        """
        return not self.must_outlast_overwrite or cache_folder_of(path) is not None

    def require_trust(self, what: str) -> None:
        if not self.trust_code:
            raise NeedsSetup(
                f"{what} can run code as it loads: if you trust its source, give trust_code=True"
            )


# Those of the predictor whose loader is running, so that `runtimes.load` inherits them.
inherited: ContextVar[Options] = ContextVar("options", default=Options())  # noqa: B039 (frozen)

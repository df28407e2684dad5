"""A way out of TorchServe: its handlers, with no server."""

import os
from typing import Any

from .._sidecar.lease_tree import LeaseTree
from ..runtimes._interface import Runtime
from ..runtimes._torchserve.model import Handler
from ..runtimes._torchserve.settings import read_properties


class TorchServeHandlers(Runtime):
    """Runs each model's handler in this process. It needs `trust_code=True`."""

    def __init__(self, *, config_properties: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self._properties = read_properties(config_properties)

    def _load(self, files: LeaseTree) -> Any:
        return Handler(files.lease.path, self._options, self._properties, files.name)

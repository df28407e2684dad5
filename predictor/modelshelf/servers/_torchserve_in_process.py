"""A way out of TorchServe: its handlers, with no server."""

import os

from modelshelf_sidecar.model_settings.record import ModelSettings

from .._sidecar.lease_tree import LeaseTree
from ..runtimes._interface import Runtime
from ..runtimes._torchserve.model import Handler
from ..runtimes._torchserve.settings import read_properties


class TorchServeHandlers(Runtime):
    """Runs each model's handler in this process. It needs `trust_code=True`."""

    def __init__(self, *, config_properties: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self._properties = read_properties(config_properties)

    def _load(self, files: LeaseTree, own: ModelSettings) -> Handler:
        handler = Handler(files.lease.path, self._options, self._properties, files.name)
        handler._configure(own)
        return handler

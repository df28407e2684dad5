"""TorchServe's models, as a .mar file or a no-archive folder."""

from pathlib import Path

from modelshelf_sidecar.model_settings.record import ModelSettings

from .._options import Options
from .model import Handler


def load(folder: Path, settings: ModelSettings, options: Options) -> Handler:
    return Handler(folder / settings.file, options, {}, None)

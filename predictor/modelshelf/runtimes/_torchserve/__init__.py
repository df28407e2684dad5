"""TorchServe's models, as a .mar file or a no-archive folder."""

from .._files import ModelFiles
from .._options import Options
from .model import Handler


def load(files: ModelFiles, options: Options) -> Handler:
    return Handler(files.path, options, {}, None)

"""A .mar file or a no-archive folder."""

from ._files import ModelFiles
from ._handlers.model import Handler
from ._options import Options


def load(files: ModelFiles, options: Options) -> Handler:
    return Handler(files.path, options, {}, None)

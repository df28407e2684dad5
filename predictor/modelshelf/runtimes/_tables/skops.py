"""skops' format, which runs no code unless it holds types that skops does not know."""

from pathlib import Path

import skops.io

from modelshelf_sidecar.model_settings.record import ModelSettings

from .._options import Options
from .estimators import table_model
from .model import TableModel


def load(folder: Path, settings: ModelSettings, options: Options) -> TableModel:
    file = folder / settings.file
    if unknown := skops.io.get_untrusted_types(file=file):
        options.require_trust(f"{settings.file} holds a {unknown[0]}, which")
    return table_model(skops.io.load(file, trusted=unknown), settings, options.method)

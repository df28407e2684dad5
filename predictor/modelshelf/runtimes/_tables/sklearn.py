"""scikit-learn, and whatever else is pickled with a `predict`."""

from pathlib import Path

import joblib

from modelshelf_sidecar.model_settings.record import ModelSettings

from .._options import Options
from .estimators import table_model
from .model import TableModel


def load(folder: Path, settings: ModelSettings, options: Options) -> TableModel:
    estimator = joblib.load(folder / settings.file)  # It reads plain pickles too.
    return table_model(estimator, settings, options.method)

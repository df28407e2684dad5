"""scikit-learn, and whatever else is pickled with a `predict`."""

import joblib

from ._files import ModelFiles
from ._options import Options
from ._tables import TableModel


def load(files: ModelFiles, options: Options) -> TableModel:
    file = files.one()
    options.require_trust(f"the pickle {file.name}")
    estimator = joblib.load(file)  # It reads plain pickles too.
    return TableModel(estimator, options.method_of(estimator, "predict"))

"""XGBoost's own formats, UBJSON and JSON."""

from typing import Any

import numpy
import xgboost

from ._files import ModelFiles
from ._options import Options
from ._tables import TableModel


def load(files: ModelFiles, options: Options) -> TableModel:
    # From bytes, since from a path XGBoost goes by the suffix.
    content = bytearray(files.one().read_bytes())
    device = options.device if options.device.startswith("cuda") else "cpu"
    if options.method not in (None, "predict"):  # Only the classifier has the others.
        classifier = xgboost.XGBClassifier()
        classifier.load_model(content)
        return TableModel(classifier, options.method_of(classifier.set_params(device=device), ""))
    booster = xgboost.Booster({"device": device}, model_file=content)

    def predict(rows: Any) -> Any:
        if isinstance(rows, xgboost.DMatrix):
            return booster.predict(rows)
        is_table = hasattr(rows, "columns") or hasattr(rows, "nnz")
        return booster.inplace_predict(rows if is_table else numpy.asarray(rows, numpy.float32))

    return TableModel(booster, predict)

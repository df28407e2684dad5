"""XGBoost's own formats, UBJSON and JSON."""

from typing import Any

import numpy
import xgboost

from ._files import ModelFiles
from ._options import Options
from ._tables import TableModel, is_whole_table


def load(files: ModelFiles, options: Options) -> TableModel:
    # From bytes, since from a path XGBoost goes by the suffix.
    content = bytearray(files.one().read_bytes())
    device = options.device if options.device.startswith("cuda") else "cpu"
    booster = xgboost.Booster({"device": device}, model_file=content)
    saved_by_estimator = booster.attr("scikit_learn") or ""
    if options.method:  # The methods are those of the scikit-learn interface.
        is_classifier = "classifier" in saved_by_estimator or options.method == "predict_proba"
        estimator = xgboost.XGBClassifier() if is_classifier else xgboost.XGBRegressor()
        estimator.load_model(content)
        return TableModel(estimator, options.method_of(estimator.set_params(device=device), ""))
    # An estimator that stopped early predicts with its best trees, and a bare booster with all.
    best = booster.attr("best_iteration") if saved_by_estimator else None
    trees = (0, int(best) + 1 if best else 0)

    def predict(rows: Any) -> Any:
        if isinstance(rows, xgboost.DMatrix):
            return booster.predict(rows, iteration_range=trees)
        table = rows if is_whole_table(rows) else numpy.asarray(rows, numpy.float32)
        return booster.inplace_predict(table, iteration_range=trees)

    return TableModel(booster, predict)

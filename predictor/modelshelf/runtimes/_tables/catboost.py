"""CatBoost's own formats, CBM and JSON."""

from pathlib import Path
from typing import Any

import catboost

from modelshelf_sidecar.model_settings.record import ModelSettings

from ..._protocols.frames import Column
from .._options import Options
from .form import TableForm
from .model import TableModel

_RANKING = ("Pair", "Yeti", "Query", "Stochastic", "LambdaMart", "GroupQuantile")


def load(folder: Path, settings: ModelSettings, options: Options) -> TableModel:
    with open(file := folder / settings.file, "rb") as opened:
        format = "cbm" if opened.read(4) == b"CBM1" else "json"
    model = catboost.CatBoost().load_model(str(file), format)
    # The class decides what `predict` means, and the file tells it only by its loss.
    loss = str(model.get_all_params().get("loss_function"))
    kind = "Classifier" if len(model.classes_) else "" if loss.startswith(_RANKING) else "Regressor"
    if kind and not settings.is_plain_catboost:
        model = getattr(catboost, f"CatBoost{kind}")().load_model(str(file), format)
    names = filter(None, ("predict", "predict_proba", "predict_log_proba", options.method))
    methods: dict[str | None, Any] = {n: getattr(model, n) for n in names if hasattr(model, n)}
    return TableModel(model, {None: model.predict, **methods}, form_of(model).declared(settings))


def form_of(model: Any) -> TableForm:
    if not model.is_fitted():
        return TableForm("anything")
    names = list(model.feature_names_)
    if names == list(map(str, range(len(names)))) or not all(names):
        names = list(range(len(names)))
    kinds = dict.fromkeys(model.get_cat_feature_indices(), "label")
    kinds |= dict.fromkeys(model.get_text_feature_indices(), "str")
    kinds |= dict.fromkeys(model.get_embedding_feature_indices(), "object")
    columns = tuple(Column(name, kinds.get(index, "number")) for index, name in enumerate(names))
    return TableForm("frames" if kinds else "arrays", columns)

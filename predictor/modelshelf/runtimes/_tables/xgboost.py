"""XGBoost's own formats, UBJSON and JSON."""

import codecs
import json
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy
import xgboost

from modelshelf_sidecar.model_settings.record import ModelSettings

from ..._protocols.frames import Column
from ..._protocols.signature import Spec
from .._options import Options
from .form import TableForm
from .model import TableModel

# By their codes in its JSON.
_WHOLE_NUMBERS = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], start=9))
_WITH_PROBABILITIES = ("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax")


def load(folder: Path, settings: ModelSettings, options: Options) -> TableModel:
    # From bytes, since from a path XGBoost goes by the suffix.
    content = bytearray((folder / settings.file).read_bytes().removeprefix(codecs.BOM_UTF8))
    device = options.device if options.device.startswith("cuda") else "cpu"
    booster = xgboost.Booster({"device": device}, model_file=content)
    saved_as = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
    has_classes = saved_as == "classifier" or (not saved_as and objective in _WITH_PROBABILITIES)
    # The methods are those of the scikit-learn interface. Its booster is then the one to keep.
    kind = (
        "XGBClassifier" if has_classes else "XGBRanker" if saved_as == "ranker" else "XGBRegressor"
    )
    estimator = getattr(xgboost, kind)(enable_categorical=True)
    estimator.load_model(content)
    booster = estimator.set_params(device=device).get_booster()
    # An estimator that stopped early predicts with its best trees, and a bare booster with all.
    best = booster.attr("best_iteration") if saved_as else None
    plain = predictor_of(booster, trees=(0, int(best) + 1 if best else 0))
    names = filter(None, ("predict", "predict_proba", options.method))
    methods: dict[str | None, Any] = {None: plain}
    methods |= {name: getattr(estimator, name) for name in names if hasattr(estimator, name)}
    if not (gives_labels := saved_as == "classifier"):
        methods["predict"] = plain
    if has_classes and not saved_as:
        every_tree = (0, booster.num_boosted_rounds())
        methods["predict_proba"] = partial(estimator.predict_proba, iteration_range=every_tree)
    return TableModel(
        estimator if settings.method else booster,
        methods,
        form_of(booster).declared(settings),
        booster,
        _outputs(booster, objective, gives_labels),
    )


def predictor_of(booster: Any, trees: tuple[int, int] = (0, 0)) -> Callable[..., Any]:
    """`Booster.predict`, for a table as well as for a DMatrix."""
    is_linear = (
        json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear"
    )

    def predict(table: Any, **parameters: Any) -> Any:
        parameters["iteration_range"] = parameters.get("iteration_range") or trees
        if not isinstance(table, xgboost.DMatrix):
            if len(parameters) == 1 and not is_linear:
                return booster.inplace_predict(table, **parameters)
            names = None if hasattr(table, "columns") else booster.feature_names
            table = xgboost.DMatrix(table, feature_names=names, enable_categorical=True)
        return booster.predict(table, **parameters)

    return predict


def form_of(model: Any) -> TableForm:
    if not isinstance(model, xgboost.Booster) and not model.__sklearn_is_fitted__():
        return TableForm("anything")
    booster = model if isinstance(model, xgboost.Booster) else model.get_booster()
    names = booster.feature_names or range(booster.num_features())
    columns = [Column(name, "number") for name in names]
    if "c" in (booster.feature_types or ()):
        for index, saved in enumerate(_saved_categories(booster)):
            if saved["values"]:
                columns[index] = _categorical(columns[index].name, saved)
    has_categories = any(column.categories for column in columns)
    return TableForm("frames" if has_categories else "arrays", tuple(columns))


def _saved_categories(booster: Any) -> list[dict[str, Any]]:
    """An entry for each column. Before 3.1, XGBoost saved none."""
    _, _, rest = booster.save_raw("json").partition(b'"cats":{"enc":')
    return json.JSONDecoder().raw_decode(rest.decode())[0] if rest else []  # and not its trees


def _categorical(name: str | int, saved: dict[str, Any]) -> Column:
    if_unseen = "which the model was not trained on"
    if "offsets" not in saved:
        categories = tuple(numpy.array(saved["values"], _WHOLE_NUMBERS[saved["type"]]))
        return Column(name, "category", categories, if_unseen=if_unseen)
    # XGBoost counts these in characters and keeps that many bytes, so it can lose the last ones.
    text = bytes(value & 0xFF for value in saved["values"]).decode(errors="ignore")
    whole = tuple(text[a:b] for a, b in pairwise(saved["offsets"]) if b <= len(text))
    if len(text) < saved["offsets"][-1]:
        if_unseen += ", or which XGBoost lost as it saved them: train it on categories in ASCII"
    return Column(name, "category", whole or ("",), if_unseen=if_unseen)


def _outputs(booster: Any, objective: str, gives_labels: bool) -> dict[str | None, Spec]:
    sizes = json.loads(booster.save_config())["learner"]["learner_model_param"]
    count, floats = max(int(sizes["num_class"]), int(sizes["num_target"])), numpy.dtype("float32")
    raw = Spec(floats, (-1,) if count == 1 or objective == "multi:softmax" else (-1, count))
    labels = Spec(numpy.dtype("int64"), (-1,))
    probabilities = Spec(floats, (-1, max(count, 2)))
    return {None: raw, "predict": labels if gives_labels else raw, "predict_proba": probabilities}

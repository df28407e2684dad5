"""Any object with the methods of scikit-learn, however it was saved."""

from importlib import import_module
from typing import Any

from modelshelf_sidecar.contract.errors import InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from .._base import PREDICTION_METHODS
from .model import Methods, TableModel
from .sklearn_columns import booster_library, form_of, steps_of


def table_model(estimator: Any, settings: ModelSettings, also: str | None) -> TableModel:
    """`also` is a method to offer besides the usual ones."""
    methods = _methods_of(estimator, also)
    if None not in methods and not settings.method:
        raise InvalidModel(
            f"{settings.file} holds a {type(estimator).__name__}, which has no method 'predict': "
            "in modelshelf.yaml, name the model's file with `file`, or another `method`"
        )
    form = form_of(estimator).declared(settings)
    return TableModel(estimator, methods, form, steps_of(estimator)[-1])


class LoadersTable(TableModel):
    """An estimator that a loader returned, which `use` hands out as it is."""

    def __init__(self, estimator: Any, also: str | None) -> None:
        super().__init__(estimator, _methods_of(estimator, also), form_of(estimator))

    @property
    def _exposed(self) -> Any:
        return self.model


def _methods_of(estimator: Any, also: str | None = None) -> Methods:
    names = filter(None, (*PREDICTION_METHODS, also))
    methods: dict[str | None, Any] = {
        name: method for name in names if callable(method := getattr(estimator, name, None))
    }
    if booster_library(estimator) == "xgboost" and type(estimator).__name__ == "Booster":
        methods["predict"] = import_module(".xgboost", __package__).predictor_of(estimator)
    if booster_library(estimator) == "lightgbm":
        methods = import_module(".lightgbm", __package__).with_categories(estimator, methods)
    return {None: methods["predict"], **methods} if "predict" in methods else methods

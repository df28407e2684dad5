"""LightGBM's text format."""

import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import lightgbm
import numpy

from modelshelf_sidecar.contract.errors import BadRequest, InvalidModel
from modelshelf_sidecar.model_settings.record import ModelSettings

from ..._protocols.frames import Column
from ..._protocols.signature import Spec
from .._options import Options
from .form import TableForm
from .model import Methods, TableModel

_TWO_CLASSES = ("binary", "cross_entropy")
_MANY_CLASSES = ("multiclass", "multiclassova")


def load(folder: Path, settings: ModelSettings, options: Options) -> TableModel:
    # As text, since the file's own offsets do not allow for CRLF or a BOM.
    text = (folder / settings.file).read_text("utf-8-sig")
    if "\nend of trees\n" not in text:  # LightGBM would read past the end, and abort the process.
        raise InvalidModel(f"{settings.file} is cut short or damaged: upload it again")
    booster = lightgbm.Booster(model_str=text)
    methods: dict[str | None, Any] = {None: booster.predict, "predict": booster.predict}
    if booster.params.get("objective") in (*_TWO_CLASSES, *_MANY_CLASSES):
        methods["predict_proba"] = _probabilities(booster)
    form = form_of(booster).declared(settings)
    return TableModel(booster, with_categories(booster, methods), form, outputs=_outputs(booster))


def form_of(model: Any) -> TableForm:
    if (booster := _booster(model)) is None:
        return TableForm("anything")
    names, categories = booster.feature_name(), _categories(booster)
    if names == [f"Column_{index}" for index in range(len(names))]:
        names = list(range(len(names)))
    columns = [Column(name, None if categories is None else "number") for name in names]
    for index, values in (categories or {}).items():
        columns[index] = Column(names[index], "category", tuple(values))
    # An estimator warns of every array if it was trained with names.
    needs_frames = categories != {} or (model is not booster and isinstance(names[0], str))
    return TableForm("frames" if needs_frames else "arrays", tuple(columns), has_underscores=True)


def with_categories(model: Any, methods: Methods) -> Methods:
    """For a model that does not say which columns its categories belong to: those with texts."""
    if (booster := _booster(model)) is None or _categories(booster) is not None:
        return methods

    def taking_texts(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def predict(table: Any, **parameters: Any) -> Any:
            if hasattr(table, "columns"):
                texts = [name for name, kind in table.dtypes.items() if kind.kind == "O"]
                if len(texts) != (count := len(booster.pandas_categorical)):
                    raise BadRequest(
                        f"the model has {count} columns of categories, and does not say which: "
                        "send a text in each of those, and in no other"
                    )
                table = table.astype(dict.fromkeys(texts, "category"))
            return method(table, **parameters)

        return predict

    return {name: taking_texts(method) for name, method in methods.items()}


def _booster(model: Any) -> Any:
    return model if isinstance(model, lightgbm.Booster) else getattr(model, "booster_", None)


def _categories(booster: Any) -> dict[int, list[Any]] | None:
    """By the column's position, or None if that is not certain.

    LightGBM saves the lists of categories in order, and not which columns they belong to. But for
    each column it saves the codes that it saw, or their range if the categories were ordered.
    """
    if not (lists := booster.pandas_categorical):
        return {}
    seen = re.findall("^feature_infos=(.*)", booster.model_to_string(1), re.MULTILINE)[0].split()
    marked = booster._get_loaded_param().get("categorical_feature") or ()

    def fits(column: int, values: list[Any]) -> bool:
        if column not in marked:
            return str(seen[column]) == f"[0:{len(values) - 1}]"
        return all(int(code) < len(values) for code in re.findall(r"\d+", seen[column]))

    def places(columns: list[int], lists: list[list[Any]]) -> list[int | None]:
        rest = iter(columns)
        return [next((column for column in rest if fits(column, values)), None) for values in lists]

    for columns in sorted(marked), list(range(len(seen))):
        earliest, latest = places(columns, lists), places(columns[::-1], lists[::-1])[::-1]
        if None not in earliest:
            return dict(zip(earliest, lists, strict=True)) if earliest == latest else None  # type: ignore[arg-type]
    return None


def _outputs(booster: Any) -> dict[str | None, Spec]:
    count, floats = booster.num_model_per_iteration(), numpy.dtype(float)
    scores = Spec(floats, (-1,) if count == 1 else (-1, count))
    return {None: scores, "predict": scores, "predict_proba": Spec(floats, (-1, max(count, 2)))}


def _probabilities(booster: Any) -> Callable[[Any], Any]:
    """A column for each class, as LGBMClassifier gives them."""

    def predict_proba(table: Any, *, start_iteration: int = 0, num_iteration: Any = None) -> Any:
        scores = booster.predict(table, start_iteration, num_iteration)
        return scores if scores.ndim == 2 else numpy.column_stack([1.0 - scores, scores])

    return predict_proba

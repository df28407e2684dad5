"""Seeded table models: each a library, a table of mixed columns, and a way of saving it."""

import gzip
import pickle
import random
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, methodcaller

import joblib
import numpy
import pandas

from .helpers import write

NAMES = ["age", "plan", "monthly fee", "Größe", "zip", "x.y", "0a", "since", "note", "is_new"]
WORDS = ["free", "pro", "NO", "01234", "team plan", "null?", "a,b", 'say "hi"']
ROWS = 120


@dataclass
class Case:
    name: str
    frame: pandas.DataFrame  # rows that the model was not trained on
    answers: dict  # the library's own, by method; None is a call that names none
    has_names: bool


def draw_table(draw, kinds):
    """At least one column of each kind. Floats and texts have missing values."""
    numbers = numpy.random.default_rng(draw.getrandbits(32))

    def with_gaps(values):
        return pandas.Series(values).mask(numbers.random(ROWS) < 0.15)

    makers = {
        "float": lambda: numbers.normal(size=ROWS) * 10.0 ** draw.randint(-3, 6),
        "gaps": lambda: with_gaps(numbers.normal(size=ROWS)),
        "int": lambda: numbers.integers(-50, 50, ROWS),
        "bool": lambda: numbers.random(ROWS) < 0.5,
        "text": lambda: numbers.choice(draw.sample(WORDS, 3), ROWS).tolist(),
        "text with gaps": lambda: with_gaps(numbers.choice(draw.sample(WORDS, 3), ROWS).tolist()),
        "code": lambda: numbers.choice([30, 10, 20], ROWS),
        "date": lambda: (
            pandas.Timestamp("2025-01-01")
            + pandas.to_timedelta(numbers.integers(0, 9000, ROWS), "h")
        ),
        "words": lambda: [" ".join(draw.choices(WORDS, k=3)) for _ in range(ROWS)],
    }
    chosen = draw.sample(kinds, len(kinds)) + draw.choices(kinds, k=draw.randint(0, 2))
    columns = dict(zip(draw.sample(NAMES, len(chosen)), chosen, strict=True))
    frame = pandas.DataFrame({name: makers[kind]() for name, kind in columns.items()})
    # Every column counts, so that a wrong value in any of them changes the answer.
    score = sum(
        pandas.factorize(values, sort=True)[0] / values.nunique() for _, values in frame.items()
    )
    return frame, columns, score


def _labels(draw, score, may_be_texts=True):
    count = draw.choice([2, 3])
    classes = pandas.qcut(score, count, labels=False)
    names = draw.choice([["stays", "leaves", "é"], [7, -1, 2**40], [0, 1, 2]])
    return numpy.array(names)[classes] if may_be_texts else classes


def _of_kind(columns, *kinds):
    return [name for name, kind in columns.items() if kind in kinds]


def _pipeline(draw):
    from sklearn import ensemble, linear_model, preprocessing
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.impute import SimpleImputer
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline

    kinds = [
        "float",
        "gaps",
        "text with gaps",
        *draw.sample(["int", "bool", "code", "date", "words"], 3),
    ]
    frame, columns, score = draw_table(draw, kinds)
    of = partial(_of_kind, columns)
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    imputed = make_pipeline(SimpleImputer(strategy="most_frequent"), encoder)
    steps = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), preprocessing.StandardScaler()),
            of("float", "gaps", "int"),
        ),
        (draw.choice([encoder, imputed]), of("text with gaps")),
        (encoder, of("code")),
        (
            preprocessing.FunctionTransformer(methodcaller("apply", attrgetter("dt.month"))),
            of("date"),
        ),
        *((TfidfVectorizer(), name) for name in of("words")),
        remainder="passthrough",
    )
    last = draw.choice(
        [
            linear_model.LogisticRegression(max_iter=2000),
            ensemble.RandomForestClassifier(5, random_state=0),
            linear_model.Ridge(),
        ]
    )
    model = make_pipeline(steps, last)
    model = draw.choice([model, GridSearchCV(model, {}, cv=2)])
    target = score if isinstance(last, linear_model.Ridge) else _labels(draw, score)
    return model.fit(frame, target), frame


def _estimator(draw):
    from sklearn import ensemble, linear_model

    frame, _, score = draw_table(draw, ["float", "int", "gaps"])
    if draw.random() < 0.5:
        return ensemble.HistGradientBoostingRegressor(max_iter=5).fit(frame, score), frame
    rows = frame.fillna(0).to_numpy()
    return linear_model.LogisticRegression(max_iter=20).fit(rows, _labels(draw, score)), rows


def _booster_table(draw, kinds):
    """With categories, with numbers alone, or without names."""
    way = draw.choice(["categories", "categories", "numbers", "unnamed"])
    frame, columns, score = draw_table(
        draw, ["float", "gaps", "int", "bool", *kinds * (way == "categories")]
    )
    categories = _of_kind(columns, *kinds)
    table = (
        frame.to_numpy(float)
        if way == "unnamed"
        else frame.astype(dict.fromkeys(categories, "category"))
    )
    return table, categories, score


def _xgboost(draw):
    import xgboost

    table, _, score = _booster_table(draw, ["text with gaps", "code"])
    options = {"n_estimators": 4, "enable_categorical": True, "n_jobs": 1}
    if draw.random() < 0.3:
        return xgboost.XGBRegressor(**options).fit(table, score), table
    return xgboost.XGBClassifier(**options).fit(table, _labels(draw, score, False)), table


def _lightgbm(draw):
    import lightgbm

    table, _, score = _booster_table(draw, ["text with gaps", "code"])
    options = {
        "n_estimators": 4,
        "verbose": -1,
        "n_jobs": 1,
        "min_child_samples": 3,
        "min_data_per_group": 3,
    }
    if draw.random() < 0.3:
        return lightgbm.LGBMRegressor(**options).fit(table, score), table
    return lightgbm.LGBMClassifier(**options).fit(table, _labels(draw, score)), table


def _catboost(draw):
    import catboost

    table, categories, score = _booster_table(draw, ["text", "code"])
    options = {"iterations": 4, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
    options |= {"cat_features": categories, "one_hot_max_size": 5}
    if draw.random() < 0.3:
        return catboost.CatBoostRegressor(**options).fit(table, score), table
    return catboost.CatBoostClassifier(**options).fit(table, _labels(draw, score)), table


def _own_answers(model, table):
    names = ("predict", "predict_proba", "decision_function")
    answers = {name: getattr(model, name)(table) for name in names if hasattr(model, name)}
    return {None: answers["predict"], **answers}


def _pickled(name, model, table, file):
    import skops.io

    if name.endswith(".skops"):
        skops.io.dump(model, file)
    elif "joblib" in name:
        joblib.dump(model, file, compress=3 * (name != "model.joblib"))
    else:
        file.write_bytes((gzip.compress if name.endswith(".gz") else bytes)(pickle.dumps(model)))
    return _own_answers(model, table)


def _as_xgboost(name, model, table, file):
    import xgboost

    booster, saved = model.get_booster(), file.with_name("m.json" if "json" in name else "m.ubj")
    raw = booster.predict(xgboost.DMatrix(table, enable_categorical=True))
    if name == "xgboost-model.pkl":
        file.with_suffix("").write_bytes(pickle.dumps(booster))
        return {None: raw, "predict": raw}
    (booster if name.startswith("xgboost") else model).save_model(saved)
    saved.rename(file)
    return (
        _own_answers(model, table)
        | {None: raw}
        | ({"predict": raw} if name.startswith("xgboost") else {})
    )


def _as_lightgbm(name, model, table, file):
    text = model.booster_.model_to_string()
    file.write_bytes((text.replace("\n", "\r\n") if name == "windows.txt" else text).encode())
    answers = dict.fromkeys([None, "predict"], model.booster_.predict(table))
    return answers | (
        {"predict_proba": model.predict_proba(table)} if hasattr(model, "classes_") else {}
    )


def _as_catboost(name, model, table, file):
    import catboost

    pool = catboost.Pool(table, cat_features=model.get_cat_feature_indices())
    model.save_model(str(file), *(("json", None, pool) if "json" in name else ()))
    return _own_answers(model, table)


def _ways(save, names):
    return [(name, save) for name in names.split()]


_PICKLES = _ways(
    _pickled, "model.joblib churn.joblib.z model.pkl model.pickle m.sav model.pkl.gz model"
)
_SKOPS = _ways(_pickled, "model.skops")
_XGBOOST = "model.ubj model.json model.bst model.xgb xgboost-model xgboost.model xgboost-model.pkl"
KINDS = [
    *((_pipeline, way) for way in _PICKLES + _SKOPS),
    *((_estimator, way) for way in _PICKLES[:3] + _SKOPS),
    *((_xgboost, way) for way in _ways(_as_xgboost, _XGBOOST) + _PICKLES[:2]),
    *((_lightgbm, way) for way in _ways(_as_lightgbm, "model.bst model.lgb model.txt windows.txt")),
    *((_lightgbm, way) for way in _PICKLES[:2] + _SKOPS),
    *(
        (_catboost, way)
        for way in _ways(_as_catboost, "model.cbm model.bin model.json") + _PICKLES[:2]
    ),
]


def draw_case(seed, models):
    """Trains and saves it under `models`."""
    draw = random.Random(seed)
    train, (file, save) = KINDS[seed % len(KINDS)]
    model, table = train(draw)
    name, rows = f"{train.__name__[1:]}-{seed}", draw.sample(range(ROWS), draw.choice([1, 2, 7]))
    has_names = isinstance(table, pandas.DataFrame)
    table = table.iloc[rows] if has_names else table[rows]
    extras = {"metrics.json": '{"auc": 0.9}', "README.md": "churn", "features.txt": "age"}
    if draw.random() < 0.4:
        extras["modelshelf.yaml"] = "max_batch_size: 8\nmax_batch_delay: 2ms"
    answers = save(file, model, table, write(models / name / "1", extras) / file)
    return Case(name, pandas.DataFrame(table).reset_index(drop=True), answers, has_names)

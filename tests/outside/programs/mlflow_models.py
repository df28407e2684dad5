"""Saves a model of each flavor, and writes down what MLflow's own server code says to requests.

It is a process of its own, since MLflow puts each model's code on sys.path.
"""

import io
import json
from functools import partial
from pathlib import Path

import catboost
import lightgbm
import mlflow
import numpy
import onnx
import pandas
import sentence_transformers
import transformers
import xgboost
from mlflow.models import infer_signature
from mlflow.pyfunc import scoring_server
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from support import requests
from support.models import network, save_onnx
from support.texts import save_tiny_bert

HELPER = """
OFFSET = 1000
def offset():
    return OFFSET
def shifted(table):
    return table + OFFSET
"""
MODEL = """
import mlflow, pandas
class Model(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        import helper
        total = model_input["visits"] * params["scale"] + helper.offset()
        month = model_input["since"].dt.month
        return pandas.DataFrame({"total": total, "zip": model_input["zip"], "month": month})
mlflow.models.set_model(Model())
"""

numbers = numpy.random.default_rng(0)
frame = pandas.DataFrame(
    {
        "age": numbers.normal(size=60).astype("float32"),
        "visits": numbers.integers(0, 9, 60, "int32"),
        "zip": numbers.choice(["01234", "77"], 60),
        "since": pandas.to_datetime(numbers.choice(["2025-06-01", "2025-07-02"], 60)).as_unit("ns"),
    }
)
plain, target, answers = frame[["age", "visits"]], (frame["age"] > 0).astype(int), {}


def save(name, flavor, model, example, bodies=None, **options):
    path = f"models/{name}"
    arguments = {"path": path, "input_example": example, "pip_requirements": [], **options}
    flavor.save_model(*[model] * (model is not None), **arguments)
    loaded, answers[name] = mlflow.pyfunc.load_model(path), []
    for body in bodies or bodies_for(example):
        is_csv = isinstance(body, str)
        content, kind = (body, "text/csv") if is_csv else (json.dumps(body), "application/json")
        reply = scoring_server.invocations(
            content, kind, loaded, loaded.metadata.get_input_schema()
        )
        assert reply.status == 200, reply
        answers[name].append((body, json.load(io.StringIO(reply.response))["predictions"]))


def bodies_for(table):
    backwards = table.iloc[:, ::-1]
    return [
        {"dataframe_split": requests.as_split(backwards)},
        {"dataframe_records": requests.as_records(table)},
        {"inputs": requests.as_columns(backwards)},
        {"instances": requests.as_records(backwards)},
        *[table.to_csv(index=False)] * ("since" not in table),
    ]


Path("helper.py").write_text(HELPER)
Path("script.py").write_text(MODEL)
import helper  # noqa: E402

pickled = partial(save, serialization_format="cloudpickle")
save("skops", mlflow.sklearn, Ridge().fit(plain.to_numpy(), target), plain[:3])
steps = make_column_transformer((OneHotEncoder(), ["zip", "since"]), remainder="passthrough")
pipeline = make_pipeline(steps, LogisticRegression()).fit(frame, target)
pickled("probabilities", mlflow.sklearn, pipeline, frame[:3], pyfunc_predict_fn="predict_proba")
shifting = make_pipeline(FunctionTransformer(helper.shifted), Ridge()).fit(plain, target)
pickled("with-code", mlflow.sklearn, shifting, plain[:3], code_paths=["helper.py"])
save("xgboost", mlflow.xgboost, xgboost.XGBClassifier(n_estimators=3).fit(plain, target), plain[:3])
save(
    "lightgbm",
    mlflow.lightgbm,
    lightgbm.train({"verbose": -1}, lightgbm.Dataset(plain, target), 3),
    plain[:3],
)
cats = catboost.CatBoostClassifier(3, cat_features=["zip"], verbose=0, allow_writing_files=False)
save(
    "catboost", mlflow.catboost, cats.fit(frame[["age", "zip"]], target), frame[["age", "zip"]][:3]
)

exec(MODEL, scope := {"__name__": "__main__"})
signature = infer_signature(frame, params={"scale": 2})
bodies = [*bodies_for(frame[:3]), bodies_for(frame[:3])[0] | {"params": {"scale": 5}}]
for name, model in {"python": scope["Model"](), "script": "script.py"}.items():
    options = {"python_model": model, "signature": signature, "code_paths": ["helper.py"]}
    save(name, mlflow.pyfunc, None, frame[:3], bodies, **options)

rows = numbers.normal(size=(2, 4)).astype("float32")
save(
    "torch",
    mlflow.pytorch,
    network(),
    rows,
    [{"inputs": rows.tolist()}, {"instances": rows.tolist()}],
)
save_onnx(Path("m.onnx"), numpy.arange(8.0).reshape(4, 2))
save("onnx", mlflow.onnx, onnx.load("m.onnx"), rows, [{"inputs": rows.tolist()}])

texts = ["what a film", "a"]
save_tiny_bert("bert", "BertForSequenceClassification")
classifier = transformers.pipeline("text-classification", model="bert")
save("transformers", mlflow.transformers, classifier, texts, [{"inputs": texts}])
embedder = sentence_transformers.SentenceTransformer("bert")
save("embedder", mlflow.sentence_transformers, embedder, texts, [{"inputs": texts}])

Path("answers.json").write_text(json.dumps(answers))

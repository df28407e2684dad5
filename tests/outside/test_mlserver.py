"""The same folders and requests under a real MLServer and under the gateway."""

import json
import re
from pathlib import Path

import pytest

from support.gateway import Gateway
from support.helpers import free_port, write
from support.mlserver import mlserver
from support.sidecar import ask

pytestmark = [
    pytest.mark.outside,
    pytest.mark.xdist_group("mlserver"),
    pytest.mark.filterwarnings("ignore"),
]

IMPLEMENTATIONS = {
    "sklearn": "mlserver_sklearn.SKLearnModel",
    "xgboost": "mlserver_xgboost.XGBoostModel",
    "lightgbm": "mlserver_lightgbm.LightGBMModel",
}
PAGE = (Path(__file__).parents[2] / "docs/from-mlserver.md").read_text()
# The page's command, with a free port.
GRPC = re.search(r"modelshelf gateway --models \S+ --trust-code (.*):8081", PAGE)[1].split()
GRPC[-1] += ":0"
NAMES = ["pipeline", "probabilities", "xgboost", "lightgbm"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folder, and the table that each model takes."""
    import random

    import joblib
    import lightgbm
    import xgboost
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    from support.tables import draw_table

    folder = tmp_path_factory.mktemp("models")
    frame, columns, score = draw_table(random.Random(1), ["float", "int", "text"])
    texts, target = [name for name in columns if columns[name] == "text"], score > score.mean()
    numbers = frame.drop(columns=texts).astype(float)

    def home(name, library, **parameters):
        settings = {
            "name": name,
            "implementation": IMPLEMENTATIONS[library],
            "parameters": parameters,
        }
        return write(folder / name, {"model-settings.json": json.dumps(settings)})

    steps = make_column_transformer((OneHotEncoder(), texts), remainder="passthrough")
    pipeline = make_pipeline(steps, LogisticRegression()).fit(frame, target.astype(int))
    joblib.dump(pipeline, home("pipeline", "sklearn") / "model.joblib")
    chosen = {"uri": "./b.pkl", "content_type": "pd", "extra": {"predict_fn": "predict_proba"}}
    joblib.dump(pipeline, home("probabilities", "sklearn", **chosen) / "b.pkl")
    joblib.dump(None, folder / "probabilities/a.pkl")
    trees = xgboost.XGBClassifier(n_estimators=3).fit(numbers.to_numpy(), target)
    trees.save_model(home("xgboost", "xgboost") / "model.json")
    booster = lightgbm.train(
        {"objective": "binary", "verbose": -1}, lightgbm.Dataset(numbers, target), 3
    )
    booster.save_model(home("lightgbm", "lightgbm") / "model.bst")
    return folder, dict(zip(NAMES, [frame[:5], frame[:5], numbers[:5], numbers[:5]], strict=True))


@pytest.fixture(scope="module")
def both(models, pytestconfig, tmp_path_factory):
    """Sends one request to MLServer and to the gateway."""
    scratch = tmp_path_factory.mktemp("mlserver")
    gateway = Gateway(("--models", models[0], "--trust-code", *GRPC), scratch / "cache").start()
    their_grpc = free_port()

    def post(name, request):
        target, headers = f"/v2/models/{name}/infer", {"Content-Type": "application/json"}
        return [ask(port, "POST", target, request, headers) for port in (theirs, gateway.port)]

    try:
        home = pytestconfig.option.mlserver
        with mlserver(home, models[0], scratch, workers=0, grpc_port=their_grpc) as (theirs, _):
            post.grpc_addresses = f"127.0.0.1:{their_grpc}", gateway.grpc_address
            yield post
    finally:
        gateway.kill()


def request_for(name, frame, *outputs):
    from support.requests import as_lists, as_tensors

    asked = {"outputs": [{"name": output} for output in outputs]} if outputs else {}
    if name in NAMES[:2]:
        return {"inputs": as_tensors(frame, [1]), "parameters": {"content_type": "pd"}, **asked}
    tensor = {"name": "x", "datatype": "FP64", "shape": frame.shape, "data": as_lists(frame)}
    return {"inputs": [tensor], **asked}


@pytest.mark.parametrize("name", NAMES)
def test_the_values_are_equal_and_only_a_name_and_a_dimension_differ(both, models, name):
    from support.requests import arrays_in, assert_same

    for asked in [], ["predict"], ["predict_proba", "predict"] * (name != "lightgbm"):
        theirs, ours = map(arrays_in, both(name, request_for(name, models[1][name], *asked)))

        assert list(ours) == (asked or ["output-0"])
        assert list(theirs) == (
            asked or ["predict_proba" if name == "probabilities" else "predict"]
        )
        for their, our in zip(theirs.values(), ours.values(), strict=True):
            assert_same(our.reshape(len(our), -1), their)  # It gives [N, 1] for [N].


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_the_same_over_grpc(both, models, name, is_raw):
    from support.grpc_client import GrpcClient
    from support.requests import assert_same

    request, answers = request_for(name, models[1][name], "predict"), []
    for address in both.grpc_addresses:
        with GrpcClient(address) as client:
            options = {"parameters": request.get("parameters", {}), "is_raw": is_raw}
            answers.append(client.infer(name, request["inputs"], ["predict"], **options)["predict"])

    theirs, ours = answers
    assert_same(ours.reshape(len(ours), -1), theirs)


def test_where_mlserver_fails_or_answers_wrongly(both, models):
    from support.requests import arrays_in, as_tensors

    def statuses(name, request):
        return [reply.status for reply in both(name, request)]

    frame, numbers = models[1]["pipeline"], models[1]["lightgbm"]
    assert statuses("pipeline", request_for("pipeline", frame, "no_such_thing")) == [400, 400]
    assert statuses("pipeline", request_for("pipeline", frame.iloc[:, 1:])) == [500, 400]

    right = arrays_in(both("lightgbm", request_for("lightgbm", numbers))[1])["output-0"].tolist()
    backwards = {
        "inputs": as_tensors(numbers.iloc[:, ::-1], [1]),
        "parameters": {"content_type": "pd"},
    }
    theirs, ours = (
        next(iter(arrays_in(r).values())).ravel().tolist() for r in both("lightgbm", backwards)
    )
    assert ours == right != theirs  # It goes by the order of the columns.

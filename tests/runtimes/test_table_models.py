"""Table models that the generated ones in tests/gateway/test_tables.py do not cover."""

import copy
import json
import pickle

import numpy
import pytest
from numpy.testing import assert_array_equal

from modelshelf import BadRequest, InvalidModel, Predictor, runtimes
from support.helpers import until, write
from support.models import place, trained

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("ignore")]

TEXTS = ["what a film", "a bore", "what a bore", "film"]


def saved(model, folder):
    import joblib

    joblib.dump(model, place(folder / "model.joblib"))
    return folder


def loaded(model, folder):
    return runtimes.load(saved(model, folder), trust_code=True)


def after(*steps):
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline

    return make_pipeline(*steps, LinearRegression())


def frame(**columns):
    import pandas

    return pandas.DataFrame(columns)


def upper(table):
    return table.assign(plan=table["plan"].str.upper())


class Upper:
    """A step of the user's own, which records nothing of its input."""

    def fit(self, table, target=None):
        return self

    def transform(self, table):
        return upper(table)


def test_a_vectorizer_takes_texts_in_any_shape(tmp_path):
    from sklearn.feature_extraction.text import TfidfVectorizer

    own = after(TfidfVectorizer()).fit(TEXTS, [1, 2, 3, 4])
    model, column = loaded(own, tmp_path), frame(review=TEXTS)

    for given in TEXTS, [[t] for t in TEXTS], column, column["review"], column.to_dict("records"):
        assert_array_equal(model(given), own.predict(TEXTS))
    assert_array_equal(model("a bore"), own.predict(["a bore"]))
    with pytest.raises(BadRequest, match="one column of texts"):
        model(frame(a=TEXTS, b=TEXTS))


def test_a_dict_vectorizer_takes_rows_that_lack_keys(tmp_path):
    from sklearn.feature_extraction import DictVectorizer

    rows = [{"plan": "free", "age": 3.0}, {"plan": "pro"}, {"age": 9.0}]
    own = after(DictVectorizer()).fit(rows, [1, 2, 4])
    model = loaded(own, tmp_path)

    for given in rows, {"plan": ["free", "pro", None], "age": [3, None, 9]}:
        assert_array_equal(model(given), own.predict(rows))


def test_a_first_step_of_the_users_own_gets_a_frame(tmp_path):
    from sklearn.preprocessing import OneHotEncoder

    table = frame(plan=["free", "pro"])
    own = after(Upper(), OneHotEncoder()).fit(table, [1, 2])

    assert_array_equal(loaded(own, tmp_path)(table.to_dict("records")), own.predict(table))


def test_an_encoder_that_ignores_what_it_has_not_seen_gets_the_very_values(tmp_path):
    import pandas
    from sklearn.preprocessing import OneHotEncoder

    table = frame(
        day=pandas.to_datetime(["2025-06-01", "2025-06-02", "2025-06-03"]),
        plan=pandas.Series(["free", None, "pro"], dtype=object),
        id=[2**53 + 1, 2**53, 7],
    )
    own = after(OneHotEncoder(handle_unknown="ignore")).fit(table, [1, 2, 4])
    model = loaded(own, tmp_path)

    for row, expected in zip(table.astype({"day": str}).to_dict("records"), [1, 2, 4], strict=True):
        assert model(row) == pytest.approx([expected])
    with pytest.raises(BadRequest, match="'plan' takes texts, and has 5"):
        model({"day": "2025-06-01", "plan": 5, "id": 7})
    with pytest.raises(BadRequest, match="'day' takes dates"):
        model({"day": "06/01/2025", "plan": "pro", "id": 7})
    with pytest.raises(BadRequest, match="row 2 lacks the column 'id'"):
        model([{"day": None, "plan": "pro", "id": 7}, {"day": None, "plan": "pro"}])


def test_a_column_that_the_model_drops_may_be_left_out(tmp_path):
    from sklearn.compose import make_column_transformer

    table = frame(name=["a", "b"], age=[1.0, 2.0])
    own = after(make_column_transformer(("passthrough", ["age"]))).fit(table, [1, 2])

    assert_array_equal(loaded(own, tmp_path)({"age": [1, 2]}), own.predict(table))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_categories_that_pass_through_a_pipeline_to_a_booster(tmp_path, library):
    import lightgbm
    import xgboost
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    table = frame(age=range(60), plan=["free", "pro", "team"] * 20).astype({"plan": "category"})
    steps = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    booster = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True)
    if library == "lightgbm":
        booster = lightgbm.LGBMRegressor(n_estimators=3, min_child_samples=2, verbose=-1)
    own = make_pipeline(steps.set_output(transform="pandas"), booster).fit(table, [1, 5, 9] * 20)

    answer = loaded(own, tmp_path)(table.to_dict("records")[2:3])

    assert_array_equal(answer, own.predict(table)[2:3])


def test_lightgbm_that_does_not_say_which_columns_have_its_categories(tmp_path):
    import lightgbm

    table = frame(plan=["free", "pro", "team"] * 20, a=[0, 1] * 30, b=range(60))
    table = table.astype({"plan": "category"})
    data = lightgbm.Dataset(table, [1, 5, 9] * 20, categorical_feature=["plan", "a"])
    own = lightgbm.train({"verbose": -1, "min_data_in_leaf": 2}, data, 3)
    own.save_model(tmp_path / "model.txt")

    assert_array_equal(
        runtimes.load(tmp_path)(table.to_dict("records")[2:3]), own.predict(table)[2:3]
    )

    text = (tmp_path / "model.txt").read_text()
    with pytest.raises(InvalidModel, match="cut short"):
        runtimes.load(write(tmp_path, {"model.txt": text[: text.index("Tree=2")]}))


def test_parameters_reach_the_library(tmp_path):
    import xgboost
    from sklearn.linear_model import BayesianRidge

    trees, rows = trained(xgboost.XGBClassifier(n_estimators=3))
    trees.save_model(place(tmp_path / "models/trees/model.json"))
    saved(ridge := trained(BayesianRidge())[0], tmp_path / "models/ridge")

    with Predictor(models=tmp_path / "models", cache_dir=tmp_path / "c", trust_code=True) as p:
        margins = p.predict("trees", rows, parameters={"output_margin": True})
        first = p.predict(
            "trees", rows, method="predict_proba", parameters={"iteration_range": [0, 1]}
        )
        spread = p.predict("ridge", rows, parameters={"return_std": True})
        with pytest.raises(BadRequest, match="it takes return_std"):
            p.predict("ridge", rows, parameters={"std": True})

    assert_array_equal(margins, trees.predict(rows, output_margin=True))
    assert_array_equal(first, trees.predict_proba(rows, iteration_range=(0, 1)))
    assert_array_equal(spread, ridge.predict(rows, return_std=True))


def test_skops_needs_trust_only_for_types_that_it_does_not_know(tmp_path):
    import skops.io
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

    table = frame(plan=["free", "pro"])
    skops.io.dump((own := trained(after())[0]), place(tmp_path / "plain/model.skops"))
    custom = after(FunctionTransformer(upper), OneHotEncoder()).fit(table, [1, 2])
    skops.io.dump(custom, place(tmp_path / "custom/model.skops"))

    assert runtimes.load(tmp_path / "plain")([[1, 2, 3, 4]]) == own.predict([[1, 2, 3, 4]])
    with pytest.raises(InvalidModel, match=r"upper, which can run code.*trust_code=True"):
        runtimes.load(tmp_path / "custom")


def test_a_models_own_failure_is_a_500_with_a_log_line_and_a_count(serve, gateway, tmp_path):
    from sklearn.preprocessing import StandardScaler

    models, (sound, rows) = tmp_path / "models", trained(after(StandardScaler()))
    saved(after(StandardScaler()), models / "never-fitted")
    sound.steps[-1][1].fit(rows[:, :2], rows[:, 0])
    saved(sound, models / "steps-do-not-fit")
    saved(trained(after())[0], models / "sound")
    sidecar = serve("--models", models)
    served = gateway("--sidecar", sidecar.url, "--trust-code")

    for name in "never-fitted", "steps-do-not-fit":
        assert served.predict(name, rows.tolist()).status == 500
        assert f"'{name}' version 1 failed on a request" in served.log
    for mistake in [[1, 2, 3, None]], [[1, 2, 3, json.loads("Infinity")]], [[1, 2, 3, "x"]]:
        assert served.predict("sound", mistake).status == 400
    until(lambda: b'failures_total{code="internal"} 2.0' in sidecar.ask("GET", "/metrics").json)
    assert numpy.shape(served.predict("sound", rows.tolist()).json["predictions"]) == (6,)


def with_log_and_month(table):
    table["income"] = numpy.log1p(table["income"])  # in place, before it fails on texts
    table["day"] = table["day"].dt.month.fillna(0)
    return table


def from_records(rows):
    return frame(age=[row["age"] for row in rows])


def lengths(rows):
    return [[len(row)] for row in rows]


def twice_the_age(table):
    return table.assign(age=table["age"] * 2)


def test_a_function_as_the_first_step(tmp_path):
    import pandas
    from sklearn.preprocessing import FunctionTransformer as Function

    days = ["2025-06-01", "2025-09-02", None]
    dated = frame(income=[10.0, 200.0, 7.0], day=pandas.to_datetime(days))
    sent = [{"income": income, "day": day} for income, day in zip([10, 200, 7], days, strict=True)]
    records, ragged = [{"age": 1}, {"age": 5}, {"age": 6}], [[1], [1, 2], [1, 2, 3, 4]]

    for function, table, given in [
        (with_log_and_month, dated, sent),
        (from_records, records, records),
        (lengths, ragged, ragged),
    ]:
        own = after(Function(function)).fit(copy.deepcopy(table), [1, 2, 4])
        model, expected = loaded(own, tmp_path), own.predict(copy.deepcopy(table))

        assert model(given) == pytest.approx(expected)
        assert model(given[2:]) == pytest.approx(expected[2:])


def test_categories_behind_a_step_of_the_users_own(tmp_path):
    import lightgbm
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    table = frame(age=range(60), plan=["free", "pro", "team"] * 20).astype({"plan": "category"})
    booster = lightgbm.LGBMRegressor(n_estimators=3, min_child_samples=2, verbose=-1)
    own = make_pipeline(FunctionTransformer(twice_the_age), booster).fit(table, [1, 5, 9] * 20)

    assert loaded(own, tmp_path)(table.to_dict("records")[2:3]) == own.predict(table)[2:3]


def test_lightgbm_keeps_large_whole_numbers_and_finds_ordered_categories(tmp_path):
    import lightgbm
    import pandas

    days = frame(age=[1] * 60, day=[20240115, 20240117, 20240119] * 20)
    tiers = frame(tier=pandas.Categorical([1, 2, 3] * 20, ordered=True), store=[7, 8] * 30)
    for table, marked in (days, "auto"), (tiers, ["store"]):
        data = lightgbm.Dataset(table, [1, 5, 9] * 20, categorical_feature=marked)
        own = lightgbm.train({"verbose": -1, "min_data_in_leaf": 2}, data, 3)
        own.save_model(tmp_path / "model.txt")
        model = runtimes.load(write(tmp_path, {"encoder.pkl": pickle.dumps(None)}))

        assert len(set(own.predict(table))) == 3
        for given in table.to_dict("records"), table.to_numpy().tolist():
            assert_array_equal(model(given), own.predict(table))


def test_xgboost_with_categories_of_any_kind_and_numbers_for_names(tmp_path):
    import xgboost

    cities = ["Berlin", "Köln", "München", "Wien"]
    table = frame(city=cities * 15, code=numpy.int32([7, 3, 5] * 20)).astype("category")
    own = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True)
    model = loaded(own.fit(table, numpy.arange(60) % 12), tmp_path)

    for index, row in enumerate(table.to_dict("records")[:3]):
        assert model(row) == own.predict(table)[index]
    with pytest.raises(BadRequest, match=r"'Wien'.*XGBoost lost"):
        model({"city": "Wien", "code": 3})

    numbered = frame(a=range(60), b=[0, 1] * 30).set_axis([1, 0], axis=1)
    for booster in "gbtree", "gblinear":
        own = xgboost.XGBRegressor(n_estimators=3, booster=booster).fit(numbered, numpy.arange(60))
        own.save_model(place(tmp_path / booster / "model.json"))
        assert_array_equal(runtimes.load(tmp_path / booster)(numbered), own.predict(numbered))


def test_items_of_a_batch_and_several_outputs_get_their_own_answers(gateway, tmp_path, background):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    own, rows = trained(make_pipeline(StandardScaler(copy=False), LogisticRegression()))
    own[0].mean_ += 1
    models = saved(own, tmp_path / "models/m").parent
    table = frame(age=[1.0, 2.0], fee=[3.0, 9.0])
    saved(named := after().fit(table, [1, 2]), models / "named")
    served = gateway("--models", models, "--trust-code")

    asked = [{"name": "predict"}, {"name": "predict_proba"}]
    reply = served.infer("m", ("x", "FP64", [1, 4], rows[0].tolist()), outputs=asked)
    assert reply.json["outputs"][1]["data"] == own.predict_proba(rows[:1].copy())[0].tolist()
    for text, cause in (
        ("1,2,3,4\n5,6,7,8", "line of names"),
        ("a,b,c,d\n,,,\n1,2,3,4", "row 1 is empty"),
    ):
        assert (
            cause in served.post("/invocations/m", text, {"Content-Type": "text/csv"}).json["error"]
        )
    meant = served.post(
        "/v1/models/m:predict", {"inputs": [[1] * 4], "parameters": {"raw_score": True}}
    )
    assert "no parameter 'raw_score'" in meant.json["error"]

    items = table.iloc[1, ::-1], {"fee": 9, "age": 2}, [2, 9]
    with Predictor(models=models, cache_dir=tmp_path / "c", trust_code=True, max_batch_size=3) as p:
        calls = [background(p.predict, "named", item) for item in items]
        assert [call.result() for call in calls] == pytest.approx([named.predict(table)[1]] * 3)


def test_csv_as_people_type_it(gateway, tmp_path):
    from sklearn.preprocessing import OneHotEncoder

    table = frame(plan=["free", "pro"], land=["no", "se"])
    own = after(OneHotEncoder(handle_unknown="ignore")).fit(table, [1, 5])
    served = gateway("--models", saved(own, tmp_path / "models/m").parent, "--trust-code")

    for text in (
        'land, plan\nno, "free"\nse, pro',
        " \r\nsep=;\r\nplan;land\r\nfree;no\r\n  \r\npro;se\r\n;\r\n",
    ):
        reply = served.post("/invocations/m", text.encode(), {"Content-Type": "text/csv"})
        assert reply.json == {"predictions": own.predict(table).tolist()}

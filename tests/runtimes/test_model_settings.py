"""modelshelf.yaml: what it sets, how it may be saved, and its example and loader."""

import json
import pickle
import tarfile

import numpy
import pytest

from modelshelf import BadRequest, InvalidModel, runtimes
from support.helpers import fingerprint, until, write
from support.models import save_onnx
from support.relay import Answer
from support.sidecar import OFTEN, run


class Scorer:
    def __init__(self, offset=0):
        self.offset = offset

    def predict(self, input):
        return self.offset if self.offset >= 0 else 1 / 0

    def predict_proba(self, input):
        return self.offset + 0.5

    def explain(self, input):
        return "because"


SCORER = pickle.dumps(Scorer())
ECHO = "def load(path):\n    return lambda input, top_k=1, scale=1: [input, top_k, scale]\n"


@pytest.fixture
def predictor(serve, attach, tmp_path):
    def make(files, **options):
        sidecar = serve("--models", write(tmp_path / "models", files))
        return attach(sidecar, **{"loader": None, "trust_code": True} | options)

    return make


def checked(path, *flags):
    done = run("check", path, "--json", *flags)
    return done.returncode, [found["message"] for found in json.loads(done.stdout)["findings"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("modelshelf.yaml", "method: predict_proba"),
        ("modelshelf.yml", "\ufeff# ours\r\n\r\nmethod: 'predict_proba' \r\nexample:\r\n"),
        ("ModelShelf.YAML", "---\nMethod: predict_proba\nmax-batch-delay:\nFormat: Scikit_Learn"),
        ("modelshelf.yaml", "method: predict_proba\r\nfile: .\\model.pkl".encode("utf-16")),
        ("modelshelf.yaml", '{"method": "predict_proba", "file": "./model.pkl"}'),
    ],
)
def test_as_people_save_it(tmp_path, name, text):
    model = runtimes.load(write(tmp_path, {"model.pkl": SCORER, name: text}), trust_code=True)

    assert model([1]) == 0.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("methd: predict", "unknown key 'methd': did you mean method?"),
        ("method:predict", "with a space after the :"),
        (
            "method: a\nmethod: b",
            "line 2 of its modelshelf.yaml is not valid YAML: 'method' is set twice",
        ),
        ("parameters:\n\ttop_k: 1", "line 2 of its modelshelf.yaml is not valid YAML"),
        ("format: xgbost", "did you mean xgboost?"),
        ("file: ../other.pkl", "not among its files (model.pkl, modelshelf.yaml)"),
        ("file: /etc/hostname", "not among its files"),
        ("parameters: top_k=2", "write a mapping"),
        ("loader: serve.py", "write MODULE:FUNCTION"),
        ("max_batch_size: 0", "at least 1"),
        ("max_batch_delay: 100", "write 5ms"),
        ("base: bert", "it is no adapter"),
        (b"method: \xe9", "save it as UTF-8"),
        (
            "a: &a [1, 1]\n"
            + "".join(
                f"{'a' * (n + 1)}: &{'a' * (n + 1)} [*{'a' * n}, *{'a' * n}]\n"
                for n in range(1, 40)
            ),
            "over 5,000,000 values",
        ),
    ],
    ids=range(14),
)
def test_a_load_and_check_say_the_same_of_a_bad_one(tmp_path, text, cause):
    folder = write(tmp_path / "m", {"model.pkl": SCORER, "modelshelf.yaml": text})

    with pytest.raises(InvalidModel) as raised:
        runtimes.load(folder, trust_code=True)

    assert cause in str(raised.value)
    assert checked(folder) == (5, [f"version 1 will not load: {raised.value}"])


def test_check_says_what_a_load_would_of_the_files(bucket):
    booster = '{"learner":{"attributes":{}}}'
    bucket.put({"json/1/model.json": booster, "bst/model.bst": "tree\nversion=v4\n"})
    bucket.put({"lora/adapter_config.json": "{}", "lora/adapter_model.bin": "x", "odd/w": "x"})
    config = '{"peft_type": "LORA", "base_model_name_or_path": "bert"}'
    bucket.put({"tuned/adapter_config.json": config, "tuned/adapter_model.bin": "x"})
    bucket.put({"two/a.onnx": "x", "two/b.onnx": "x", "llm/m.gguf": "x"})
    bucket.put({f"c{n}/model.pkl": SCORER for n in range(5)})

    report = json.loads(run("check", bucket.uri, "--json").stdout)
    said = {found["model"]: (found["code"], found["message"]) for found in report["findings"]}
    formats = {model["name"]: model["versions"][0]["format"] for model in report["models"]}

    assert (formats["json"], formats["bst"], formats["tuned"]) == ("xgboost", "lightgbm", "peft")
    assert said.keys().isdisjoint(["json", "bst"])
    for name, code, cause in [
        ("lora", "invalid_model", "adapter without its base"),
        ("two", None, "a.onnx and b.onnx"),
        ("odd", None, "no known format: give a --loader"),
        ("llm", None, "no built-in runtime for gguf"),
        ("c0", None, "give --trust-code"),
    ]:
        assert (said[name][0], cause in said[name][1]) == (code, True), said[name]
    assert "warning: c0, c1, c2 and 2 more: a load would say" in run("check", bucket.uri).stdout
    assert checked(f"{bucket.uri}/c0", "--trust-code") == (0, [])
    assert checked(f"{bucket.uri}/lora", "--loader", "own:load") == (0, [])


def test_the_versions_own_wins_key_by_key(repository, serve, attach):
    repository.put({f"m/{n}/serve.py": ECHO for n in (1, 2)})
    repository.put({"m/modelshelf.yaml": "loader: serve:load\nparameters: {top_k: 2}"})
    repository.put({"m/2/modelshelf.yml": "parameters: {scale: 1e-3}"})
    predictor = attach(serve("--models", repository.uri), None, trust_code=True)

    assert predictor.predict("m", "x", version=1) == ["x", 2, 1]
    assert predictor.predict("m", "x") == ["x", 1, 0.001]
    assert predictor.predict("m", "x", parameters={"top_k": 3}) == ["x", 3, 0.001]


def test_it_is_found_beside_a_linked_version_and_an_archive_and_not_above_a_model(
    predictor, tmp_path
):
    proba, models = "method: predict_proba", tmp_path / "models"
    write(tmp_path, {"runs/a/model.pkl": SCORER, "models/packed/1/modelshelf.yaml": proba})
    with tarfile.open(models / "packed/1/model.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "runs/a/model.pkl", "model.pkl")
    write(models, {"linked/modelshelf.yaml": proba})
    (models / "linked/1").symlink_to(tmp_path / "runs/a")

    serving = predictor({"modelshelf.yaml": proba, "1/model.pkl": SCORER})

    assert [serving.predict(name, [1]) for name in ("linked", "packed", "1")] == [0.5, 0.5, 0]


def test_a_change_to_it_is_a_new_revision(bucket, polling, attach):
    bucket.put({"m/1/model.pkl": SCORER})
    predictor = attach(polling, None, trust_code=True)
    first = predictor.infer("m", [1])

    bucket.put({"m/modelshelf.yaml": "method: predict_proba"})

    second = until(lambda: (answer := predictor.infer("m", [1])).output == 0.5 and answer)
    assert (first.output, first.version, second.version) == (0, 1, 1)
    assert first.revision != second.revision


def test_a_call_names_only_prediction_methods_and_the_one_in_the_settings(predictor):
    files = {
        "m/model.pkl": SCORER,
        "own/model.pkl": SCORER,
        "own/modelshelf.yaml": "method: explain",
    }
    serving = predictor(files | {"no/model.pkl": SCORER, "no/modelshelf.yaml": "method: decide"})

    assert [serving.predict("own", [1], method=m) for m in (None, "predict")] == ["because", 0]
    for method in "explain", "__reduce__", "offset", "":
        with pytest.raises(BadRequest, match=r"it has predict, predict_proba$"):
            serving.predict("m", [1], method=method)
    with pytest.raises(InvalidModel, match="no method 'decide'"):
        serving.load("no")


class TestWithAPredictorsLoader:
    def test_they_hold_for_a_model_that_it_opens_by_its_file(self, predictor):
        serving = predictor(
            {"m/model.pkl": SCORER, "m/modelshelf.yaml": "method: predict_proba"},
            loader=lambda path: runtimes.load(path / "model.pkl"),
        )

        assert serving.predict("m", [1]) == 0.5

    def test_only_with_trust_do_they_name_any_method(self, predictor):
        files = {"m/w": "1", "m/modelshelf.yaml": "method: explain"}

        assert predictor(files, loader=lambda _: Scorer()).predict("m", [1]) == "because"
        with pytest.raises(InvalidModel, match="no method 'explain'"):
            predictor(files, loader=lambda _: Scorer(), trust_code=False).load("m")

    def test_an_object_that_it_binds_is_no_parameter(self, predictor):
        def loader(path):
            return lambda input, k=1, path=path: k

        with pytest.raises(BadRequest, match=r"no parameter 'path': it takes k$"):
            predictor({"m/w": "1"}, loader=loader).predict("m", 1, parameters={"path": "/"})

    def test_no_call_changes_the_defaults(self, predictor):
        serving = predictor(
            {"m/w": "1", "m/modelshelf.yaml": "parameters: {stops: [a, b]}"},
            loader=lambda _: lambda input, stops=(): stops.pop(),
        )

        assert [serving.predict("m", 1) for _ in range(3)] == ["b"] * 3


class TestPromise11AVersionThatFailsItsExample:
    def test_or_gives_a_batch_too_few_answers_does_not_load(self, predictor):
        settings = "example: {instances: [1, 2]}\nmax_batch_size: 2"
        serving = predictor({"m/w": "1", "m/modelshelf.yaml": settings}, loader=lambda _: sum)

        with pytest.raises(InvalidModel, match=r"its example fails: .* for a batch of 2"):
            serving.load("m")

    def test_never_replaces_one_that_works(self, repository, serve, attach):
        repository.put({"m/modelshelf.yaml": "example: [1]", "m/1/model.pkl": SCORER})
        sidecar = serve("--models", repository.uri, *OFTEN)
        predictor = attach(sidecar, None, trust_code=True)
        assert predictor.predict("m", [1]) == 0

        repository.put({"m/2/model.pkl": pickle.dumps(Scorer(-1))})
        refreshed = run("refresh", "m", "--wait", "--sidecar", sidecar.url)

        why = "its example fails: ZeroDivisionError"
        assert (refreshed.returncode != 0, why in refreshed.stderr) == (True, True)
        assert why in run("status", "m", "--sidecar", sidecar.url).stdout
        assert predictor.infer("m", [1]).version == 1
        assert attach(sidecar, None, trust_code=True).infer("m", [1]).version == 1
        repository.put({"m/3/model.pkl": pickle.dumps(Scorer(3))})
        until(lambda: predictor.predict("m", [1]) == 3)

    def test_is_unloaded_and_a_loaders_model_runs_it_too(self, predictor):
        seen, unloaded = [], []
        example = "example: {country: NO, zip: 01234, day: 2025-06-01, image: {b64: /w==}}"
        files = {
            "m/w": "1",
            "m/modelshelf.yaml": example,
            "no/w": "1",
            "no/modelshelf.yaml": "example: 1",
        }
        serving = predictor(
            files, loader=lambda _: lambda x: seen.append(dict(x)), unloader=unloaded.append
        )

        serving.load("m")
        with pytest.raises(InvalidModel, match="its example fails: TypeError"):
            serving.load("no")

        assert seen == [{"country": "NO", "zip": "01234", "day": "2025-06-01", "image": b"\xff"}]
        assert len(unloaded) == 1

    @pytest.mark.parametrize(
        "body", ["[[1, 2]]", "{instances: [{x: [1, 2]}]}", "{inputs: {x: [[1, 2]]}}"]
    )
    def test_may_be_an_input_or_a_request(self, predictor, tmp_path, body):
        for version, width in (1, 2), (2, 3):
            save_onnx(tmp_path / f"models/m/{version}/model.onnx", numpy.ones((width, 1)))

        assert (
            predictor({"m/modelshelf.yaml": f"example: {body}"}).infer("m", [[1, 2]]).version == 1
        )


class TestAModelsOwnLoader:
    def files(self, name, word):
        serve = "def load(path):\n    def model(input):\n        from helpers.words import WORD\n"
        return {
            f"{name}/modelshelf.yaml": "loader: serve.py:load",
            f"{name}/1/serve.py": f"{serve}        return [WORD, input]\n    return model\n",
            f"{name}/1/helpers/words.py": f"WORD = {word!r}",
        }

    def test_keeps_to_its_own_modules_and_writes_nothing(self, predictor, tmp_path, monkeypatch):
        monkeypatch.setattr("sys.dont_write_bytecode", False)
        serving = predictor(self.files("a", "A") | self.files("b", "B"), max_batch_size=2)
        before = fingerprint(tmp_path / "models")

        assert [serving.predict(name, 1) for name in "abab"] == [["A", 1], ["B", 1]] * 2
        assert fingerprint(tmp_path / "models") == before

    def test_needs_trust(self, predictor, tmp_path):
        files = {
            "m/modelshelf.yaml": "loader: serve:load",
            "m/serve.py": f"open({str(tmp_path / 'ran')!r}, 'w')",
        }

        with pytest.raises(InvalidModel, match=r"its loader serve:load can run code.*trust_code"):
            predictor(files, trust_code=False).load("m")
        assert not (tmp_path / "ran").exists()

    def test_can_wrap_the_built_in_runtime_and_batch(self, predictor, background):
        serve = (
            "from modelshelf import runtimes\ndef load(path):\n    model = runtimes.load(path)\n"
        )
        serve += "    return lambda items: [[model([i]), len(items)] for i in items]"
        settings = (
            "loader: serve:load\nmethod: predict_proba\nmax_batch_size: 2\nmax_batch_delay: 20s"
        )
        serving = predictor(
            {"m/model.pkl": SCORER, "m/serve.py": serve, "m/modelshelf.yaml": settings}
        )

        calls = [background(serving.predict, "m", n) for n in range(2)]

        assert [call.result() for call in calls] == [[0.5, 2]] * 2

    @pytest.mark.parametrize(
        ("loader", "cause"), [("os:getcwd", "no os.py"), ("serve:lod", "no function lod")]
    )
    def test_must_be_among_its_files(self, tmp_path, loader, cause):
        with pytest.raises(InvalidModel, match=cause):
            runtimes.load(
                write(tmp_path, {"serve.py": ECHO, "modelshelf.yaml": f"loader: {loader}"}),
                trust_code=True,
            )


def test_calls_with_other_parameters_do_not_share_a_batch(predictor, background):
    def loader(_):
        return lambda items, scale=1: [item * scale for item in items]

    serving = predictor({"m/w": "1"}, loader=loader, max_batch_size=4, max_batch_delay=20)

    calls = [background(serving.predict, "m", n, parameters={"scale": 1 + n % 2}) for n in range(4)]

    assert [call.result() for call in calls] == [0, 2, 2, 6]


def test_a_file_with_a_lesser_suffix_gives_way_to_one_with_the_same_stem(predictor):
    serving = predictor({"a.pkl": SCORER, "a.pickle": pickle.dumps(Scorer(1)), "b.pickle": SCORER})

    assert [serving.predict(name, [1]) for name in ("a", "a.pickle", "b")] == [0, 1, 0]


def test_the_gateways_callers_get_flags_and_none_of_the_operators_places(
    gateway, bucket, relay, tmp_path
):
    failing = "def load(path):\n    return lambda _: (path / 'no such file').read_text()"
    bucket.put({"pickle/model.pkl": SCORER, "odd/w": "x", "cut/1/model.safetensors": "x"})
    bucket.put(
        {"cut2/model.onnx": "x", "latest/LATEST": "9", "latest/1/w": "x", "big/m.onnx": bytes(9000)}
    )
    bucket.put(
        {"fails/serve.py": failing, "fails/modelshelf.yaml": "loader: serve:load", "down/w": "x"}
    )
    plain = gateway("--models", bucket.uri, "--memory-budget", "8KiB")
    trusting = gateway("--models", bucket.uri, "--trust-code")

    said = {
        name: plain.predict(name, [1])
        for name in ("pickle", "odd", "cut", "latest", "big", "no", "odd/versions/3")
    }
    said |= {name: trusting.predict(name, [1]) for name in ("fails", "cut2")}
    relay.fault = lambda request: Answer(403, "AccessDenied")
    said["down"] = plain.predict("down", [1])

    for name, words in {
        "pickle": "--trust-code",
        "odd": "--loader",
        "big": "--memory-budget",
    }.items():
        assert words in said[name].json["error"]
    assert [said[name].status for name in ("no", "fails", "down")] == [404, 500, 502]
    for reply in said.values():
        for secret in bucket.uri.split("/")[2], "127.0.0.1", "s3:", tmp_path.name, "snapshots":
            assert secret not in reply.json["error"], reply.json
    assert bucket.uri.split("/")[2] in plain.log

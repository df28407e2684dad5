"""Each runtime beside its library's own answers."""

import pickle
import sys
from functools import partial

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from modelshelf import BadRequest, InvalidModel, ModelTooLarge, Predictor, runtimes
from support.helpers import MiB, write
from support.models import network, place, save_exported, save_onnx, trained

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
    pytest.mark.xdist_group("torch"),  # Only one worker then has to import the libraries.
]

ROWS = [[1, 2, 3, 4], [0, -1, 2, 1], [5, 0, 0, 0]]
WEIGHTS = numpy.arange(8.0).reshape(4, 2)


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def predictor(models, tmp_path):
    made = []

    def make(**options):
        made.append(Predictor(models=models, cache_dir=tmp_path / "cache", **options))
        return made[-1]

    yield make
    for one in made:
        one.close()


def is_mapped(tensor, file):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if line.rstrip().endswith(str(file))]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


@pytest.mark.parametrize("kind", ["exported", "exported as .pt", "torchscript", "pickled module"])
def test_torch_programs_need_trust_and_take_lists_arrays_and_tensors(torch, tmp_path, kind):
    own, file = network(), tmp_path / ("model.pt2" if kind == "exported" else "model.pt")
    if kind.startswith("exported"):
        save_exported(own, tmp_path / "model.pt2")
        (tmp_path / "model.pt2").rename(file)
    elif kind == "torchscript":
        torch.jit.script(own).save(file)
    else:
        torch.save(own, file)
    with pytest.raises(InvalidModel, match=r"can run code.*trust_code=True"):
        runtimes.load(tmp_path)

    model, tensor = runtimes.load(tmp_path, trust_code=True), torch.tensor(ROWS).float()

    for rows in ROWS, numpy.array(ROWS, float), tensor, (tensor,):
        assert torch.equal(model(rows), own(tensor))
    assert not model(ROWS).requires_grad


@pytest.mark.parametrize("file", ["model.pt", "model.safetensors", "trainer.ckpt"])
@pytest.mark.parametrize("given_as", ["function", "instance"])
def test_weights_are_mapped_into_the_users_module(torch, tmp_path, file, given_as):
    from safetensors.torch import save_file

    own = network(seed=1)
    if file == "trainer.ckpt":
        wrapped = {f"module.{name}": tensor for name, tensor in own.state_dict().items()}
        torch.save({"epoch": 3, "state_dict": wrapped}, tmp_path / file)
    else:
        (torch.save if file == "model.pt" else save_file)(own.state_dict(), tmp_path / file)
    module = network if given_as == "function" else network()

    model = runtimes.load(tmp_path, module=module)

    assert torch.equal(model(ROWS), own(torch.tensor(ROWS).float()))
    if sys.platform == "linux":
        assert all(is_mapped(tensor, tmp_path / file) for tensor in model.parameters())
    if given_as == "instance":
        assert torch.equal(module[0].weight, network()[0].weight)
    with pytest.raises(InvalidModel, match="module=YourNetwork"):
        runtimes.load(tmp_path)
    with pytest.raises(InvalidModel, match="do not fit the module"):
        runtimes.load(tmp_path, module=partial(network, width=3))


def test_a_module_with_ids_unsaved_buffers_and_a_method_of_its_own(torch, tmp_path):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(9, 2)
            self.register_buffer("scale", torch.tensor(3.0), persistent=False)

        def encode(self, ids, mask):
            return self.words(ids) * mask[..., None] * self.scale

    torch.save((own := Tagger()).state_dict(), tmp_path / "model.pt")

    answer = runtimes.load(tmp_path, Tagger, "encode")({"ids": [1, 8], "mask": [1, 0]})

    assert torch.equal(answer, own.encode(torch.tensor([1, 8]), torch.tensor([1, 0])))


def test_a_checkpoint_saved_on_a_gpu_loads_on_a_cpu(torch, tmp_path, monkeypatch):
    # The tag is all that tells such a file from another, so no GPU is needed to write one.
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(network(1).state_dict(), tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(tmp_path / "model.pt")

    assert torch.equal(
        runtimes.load(tmp_path, network)(ROWS), network(1)(torch.tensor(ROWS).float())
    )


def test_a_pickle_that_poses_as_weights_runs_nothing(torch, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"w": Touches()}, place(tmp_path / "torch/model.pt"))
    write(tmp_path, {"plain/model.pkl": pickle.dumps(Touches())})

    for folder, module in ("torch", network), ("torch", None), ("plain", None):
        with pytest.raises(InvalidModel, match="trust_code=True"):
            runtimes.load(tmp_path / folder, module)
    assert not (tmp_path / "ran").exists()


def test_a_librarys_own_advice_on_a_missing_module_is_shown(tmp_path):
    class Advises:
        def __reduce__(self):
            return exec, ("raise ModuleNotFoundError('please install foo')",)

    with pytest.raises(InvalidModel, match="please install foo"):
        runtimes.load(write(tmp_path, {"model.pkl": pickle.dumps(Advises())}), trust_code=True)


def test_onnx(torch, tmp_path):
    save_onnx(tmp_path / "model.onnx", WEIGHTS)
    save_onnx(tmp_path / "model_quantized.onnx", -WEIGHTS)
    model = runtimes.load(tmp_path)

    for rows in ROWS, numpy.array(ROWS, float), torch.tensor(ROWS), {"x": ROWS}:
        assert_array_equal(model(rows), ROWS @ WEIGHTS)
    assert model.get_inputs()[0].name == "x"
    with pytest.raises(BadRequest, match=r"takes a dict of \['x'\]"):
        model({"input": ROWS})

    (tmp_path / "model.onnx").rename(tmp_path / "other.onnx")
    with pytest.raises(InvalidModel, match=r"choose it with `file`"):
        runtimes.load(tmp_path)


@pytest.mark.outside
def test_a_published_onnx_model_answers_as_onnxruntime_does(bucket, tmp_path):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    download = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")
    file, encoded = download("onnx/model.onnx"), Tokenizer.from_file(download("tokenizer.json"))
    encoded = encoded.encode("What a film!")
    inputs = {"input_ids": [encoded.ids], "attention_mask": [encoded.attention_mask]}
    inputs["token_type_ids"] = [encoded.type_ids]
    (own,) = onnxruntime.InferenceSession(file).run(
        None, {k: numpy.array(v) for k, v in inputs.items()}
    )
    with open(file, "rb") as weights:
        bucket.put({"embed/1/onnx/model.onnx": weights.read()})

    with Predictor(models=bucket.uri, cache_dir=tmp_path / "cache") as predictor:
        assert_allclose(predictor.predict("embed", inputs), own, atol=1e-6)


def test_scikit_learn_and_a_loader_that_inherits_trust(models, predictor):
    import joblib
    from sklearn.ensemble import RandomForestClassifier

    own, rows = trained(RandomForestClassifier(10, random_state=0))
    joblib.dump(own, place(models / "forest/model.joblib"))
    write(models, {"plain.pkl": pickle.dumps(own)})
    probabilities = partial(runtimes.load, method="predict_proba")

    for name in "forest", "plain":
        assert_array_equal(
            predictor(trust_code=True).predict(name, rows.tolist()), own.predict(rows)
        )
    trusting = predictor(trust_code=True, loader=probabilities)
    assert_array_equal(trusting.predict("forest", rows), own.predict_proba(rows))
    with pytest.raises(InvalidModel, match="trust_code=True"):
        predictor(loader=probabilities).load("forest")
    with pytest.raises(InvalidModel, match="has no method 'decide'"):
        runtimes.load(models / "forest", method="decide", trust_code=True)


@pytest.mark.parametrize("file", ["model.ubj", "churn.json"])
def test_xgboost(tmp_path, file):
    import xgboost

    own, rows = trained(xgboost.XGBClassifier(n_estimators=5))
    own.save_model(tmp_path / file)
    write(tmp_path, {"metrics.json": "{}", "columns.pickle": pickle.dumps(["a"])})

    expected = own.get_booster().predict(xgboost.DMatrix(rows))
    for given in rows, rows.tolist(), xgboost.DMatrix(rows):
        assert_array_equal(runtimes.load(tmp_path)(given), expected)
    assert_array_equal(
        runtimes.load(tmp_path, method="predict_proba")(rows), own.predict_proba(rows)
    )
    assert_array_equal(runtimes.load(tmp_path, method="predict")(rows), own.predict(rows))


@pytest.mark.parametrize(
    ("file", "library", "extra"),
    [
        ("m.onnx", "onnxruntime", "onnx"),
        ("m.pt2", "torch", "torch"),
        ("m.joblib", "joblib", "sklearn"),
        ("m.skops", "skops", "sklearn"),
        ("m.ubj", "xgboost", "xgboost"),
        ("m.lgb", "lightgbm", "lightgbm"),
        ("m.cbm", "catboost", "catboost"),
    ],
)
def test_a_missing_extra_gets_its_install_command(tmp_path, monkeypatch, file, library, extra):
    monkeypatch.setitem(sys.modules, library, None)

    with pytest.raises(InvalidModel, match=rf"pip install 'modelshelf\[{extra}\]'"):
        runtimes.load(write(tmp_path, {file: "x"}))


def test_exported_programs_load_side_by_side(torch, models, predictor, background):
    save_exported(network(), models / "m0.pt2")
    write(models, {f"m{i}.pt2": (models / "m0.pt2").read_bytes() for i in range(1, 12)})
    serving = predictor(trust_code=True)

    calls = [background(serving.predict, f"m{i}", ROWS) for i in range(12)]

    assert all(torch.equal(call.result(), network()(torch.tensor(ROWS).float())) for call in calls)


def test_bad_models_say_why_and_the_others_go_on_serving(torch, models, predictor):
    save_onnx(models / "good.onnx", WEIGHTS)
    save_onnx(models / "huge.onnx", numpy.ones((2048, 5000)))
    torch.save(network().state_dict(), whole := place(models / "whole.pt"))
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9"
    write(models, {"lfs.onnx": pointer, "lfs2/weights.bin": pointer, "odd/notes.txt": "x"})
    write(models, {"cut.onnx": (models / "good.onnx").read_bytes()[:60], "llm.gguf": "x"})
    write(models, {"cut2.pt": whole.read_bytes()[:-99], "cut3.ubj": "{L", "cut4.pkl": b"\x80\4"})
    serving = predictor(memory_budget=32 * MiB, trust_code=True)

    for name, error, cause in [
        *((name, InvalidModel, "Git LFS pointer") for name in ("lfs", "lfs2")),
        *((name, InvalidModel, "cut short") for name in ("cut", "cut2", "cut3", "cut4")),
        ("odd", InvalidModel, r"\(notes.txt\) are of no known format: give a loader="),
        ("llm", InvalidModel, "no built-in runtime for gguf"),
        ("huge", ModelTooLarge, "raise memory_budget"),
    ]:
        with pytest.raises(error, match=f"'{name}' version 1.*{cause}"):
            serving.predict(name, ROWS)
        assert_array_equal(serving.predict("good", ROWS), ROWS @ WEIGHTS)


def test_items_are_stacked_and_split_whatever_their_shapes(torch, models, predictor, background):
    import joblib
    from sklearn.linear_model import LogisticRegression

    own, (regression, _) = network(), trained(LogisticRegression())
    save_onnx(models / "onnx.onnx", WEIGHTS)
    save_exported(own, models / "exported.pt2")
    torch.jit.script(own).save(models / "script.pt")
    joblib.dump(regression, models / "regression.joblib")
    answers = {
        "onnx": lambda rows: rows @ WEIGHTS,
        "regression": regression.predict,
        **dict.fromkeys(["exported", "script"], lambda x: own(torch.tensor(x).float()).detach()),
    }
    items = [*ROWS, ROWS[:1], ROWS[:2], ROWS[1:], numpy.array(ROWS[0], float)]
    batching = predictor(trust_code=True, max_batch_size=len(items) + 1, max_batch_delay=20)

    for name, answer in answers.items():
        calls = [background(batching.predict, name, item) for item in [*items, [1, 2, 3]]]

        assert calls.pop().exception()
        for item, call in zip(items, calls, strict=True):
            expected = answer(numpy.atleast_2d(item))
            expected = expected[0] if numpy.ndim(item) == 1 else expected
            assert_allclose(call.result(), expected, atol=1e-6)
            assert call.result().shape == expected.shape


def test_an_output_that_has_the_batchs_length_by_chance_is_not_split(
    torch, models, predictor, background
):
    two_layers = partial(torch.nn.GRU, 4, 3, num_layers=2, batch_first=True)
    torch.save(two_layers().state_dict(), place(models / "m.pt"))
    loader = partial(runtimes.load, module=two_layers)
    batching = predictor(loader=loader, max_batch_size=2, max_batch_delay=20)

    for call in [background(batching.predict, "m", ROWS) for _ in range(2)]:
        assert "cannot be split" in str(call.exception())


def test_a_child_can_predict_after_its_parent_has(torch, models, tmp_path, program):
    torch.jit.script(network(width=1024)).save(place(models / "m.pt"))

    status = program().do(f"""
        import signal
        predictor = Predictor(models="{models}", cache_dir="{tmp_path}/c", trust_code=True)
        first = predictor.predict("m", [[1, 2, 3, 4]] * 256).tolist()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(len(predictor.predict("m", [[1, 2, 3, 4]] * 256)) != len(first))
        answer = os.waitpid(child, 0)[1]
    """)

    assert status == 0


@pytest.mark.not_forked  # A fork would have the library already.
def test_the_first_model_of_a_library_counts_in_full(models, tmp_path, program):
    import joblib
    from sklearn.linear_model import LinearRegression

    (own := LinearRegression()).coef_ = numpy.ones(40 * MiB // 8)
    joblib.dump(own, place(models / "m.joblib"), compress=3)

    size = program().do(f"""
        predictor = Predictor(models="{models}", cache_dir="{tmp_path}/c", trust_code=True)
        predictor.load("m")
        answer = predictor.stats()["loaded"][0]["bytes"]
    """)

    assert size == pytest.approx(40 * MiB, rel=0.2)


def test_onnx_takes_numbers_that_its_type_can_hold(tmp_path):
    import onnx
    from onnx import helper

    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.UINT8, [2]) for n in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "same", [x], [y])
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), tmp_path / "m.onnx")
    model = runtimes.load(tmp_path)

    assert model([1, 255]).tolist() == [1, 255]
    for unfit in [1, 256], [1, 0.5], ["1", "2"]:
        with pytest.raises(BadRequest, match="'x' takes uint8"):
            model(unfit)


def test_xgboost_that_stopped_early(tmp_path):
    import xgboost

    rows, noise = numpy.random.default_rng(0).normal(size=(2, 200, 4))
    own = xgboost.XGBRegressor(n_estimators=50, early_stopping_rounds=5)
    own.fit(rows, rows[:, 0], eval_set=[(noise, noise[:, 1])], verbose=False)
    own.save_model(tmp_path / "model.ubj")

    for method in None, "predict":
        assert_array_equal(runtimes.load(tmp_path, method=method)(rows), own.predict(rows))


def test_alike_items_run_as_one_call(torch, models, predictor, background):
    sizes = []

    def counting():
        module = network()
        module.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
        return module

    torch.save(network().state_dict(), place(models / "m.pt"))
    loader = partial(runtimes.load, module=counting)
    batching = predictor(loader=loader, max_batch_size=3, max_batch_delay=20)

    calls = [background(batching.predict, "m", row) for row in ROWS]

    assert [call.result().shape for call in calls] == [(2,)] * 3
    assert sizes == [1, 3]  # The first shows that the output follows the batch's length.

import json

import pytest

from modelshelf import BadRequest, InvalidModel, Predictor
from support.helpers import fingerprint, read, write
from support.texts import published, save_tiny_bert

pytestmark = pytest.mark.xdist_group("torch")

TEXT = "What a film!"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def own_answer(task, folder, text=TEXT):
    import transformers

    return transformers.pipeline(task, model=str(folder))(text)


@pytest.fixture
def predict(serve, tmp_path):
    sidecar = serve("--models", tmp_path / "models")

    def call(name, text=TEXT, **options):
        with Predictor(sidecar=sidecar.url, **options) as predictor:
            return predictor.predict(name, text)

    return call


def test_a_folder_loads_as_the_pipeline_for_its_architecture(predict, tmp_path):
    for architecture, task, text in [
        ("BertForSequenceClassification", "text-classification", TEXT),
        ("BertForTokenClassification", "token-classification", TEXT),
        ("BertForMaskedLM", "fill-mask", "What a [MASK]!"),
        ("BertModel", "feature-extraction", TEXT),
    ]:
        save_tiny_bert(folder := tmp_path / "models" / task, architecture)

        assert predict(task, text) == own_answer(task, folder, text)

    save_tiny_bert(tmp_path / "models/choice", "BertForMultipleChoice")
    with pytest.raises(InvalidModel, match=r"no pipeline.*BertForMultipleChoice.*loader="):
        predict("choice")


def test_pipelines_load_and_run_side_by_side(predict, tmp_path, background):
    for index in range(6):
        save_tiny_bert(folder := tmp_path / f"models/m{index}", "BertForMaskedLM")

    calls = [background(predict, f"m{index}", "a [MASK]") for index in range(6)]

    assert [call.result() for call in calls] == [own_answer("fill-mask", folder, "a [MASK]")] * 6


@pytest.mark.parametrize(
    ("architecture", "config", "side"),
    [
        ("Bert", {}, "right"),
        # Padding would change the answers of these.
        ("Bert", {}, "left"),
        ("ConvBert", {"embedding_size": 8}, "right"),
        ("GPT2", {"pad_token_id": 1}, "right"),
    ],
)
def test_a_batch_gives_each_text_the_answer_it_would_get_alone(
    serve, tmp_path, background, architecture, config, side
):
    folder = tmp_path / "models/m"
    save_tiny_bert(folder, f"{architecture}ForSequenceClassification", **config)
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    write(folder, {"tokenizer_config.json": json.dumps(saved | {"padding_side": side})})
    sidecar, texts = serve("--models", folder.parent), [TEXT, "film", "a a a a film !"]

    with Predictor(sidecar=sidecar.url, max_batch_size=3, max_batch_delay=20) as predictor:
        answers = [call.result() for call in [background(predictor.predict, "m", t) for t in texts]]

    for text, (answer,) in zip(texts, answers, strict=True):
        assert answer == pytest.approx(own_answer("text-classification", folder, text)[0])


def test_pickled_weights_need_trust(predict, tmp_path):
    import torch

    model = save_tiny_bert(folder := tmp_path / "models/m", "BertForSequenceClassification")
    expected = own_answer("text-classification", folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")

    with pytest.raises(InvalidModel, match="trust_code=True"):
        predict("m")
    assert predict("m", trust_code=True) == expected


def test_a_models_own_code_never_runs_without_trust(predict, tmp_path):
    save_tiny_bert(folder := tmp_path / "models/m", "BertModel")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}
    ran = tmp_path / "ran"
    write(folder, {"config.json": json.dumps(config), "own.py": f"open({str(ran)!r}, 'w')"})

    with pytest.raises(InvalidModel, match="brings its own code"):
        predict("m")
    assert not ran.exists()


@pytest.mark.outside
def test_a_published_model_answers_as_transformers_does(bucket, serve, tmp_path):
    wanted = ["config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"]
    folder = published(SENTIMENT)
    expected = own_answer("text-classification", folder)
    files = {f"sentiment/1/{name}": data for name, data in read(folder).items() if name in wanted}
    bucket.put(files)
    local = write(tmp_path / "models", files)
    before = fingerprint(local)

    for arguments in [
        {"models": bucket.uri, "cache_dir": tmp_path / "from-s3"},
        {"models": local, "cache_dir": tmp_path / "in-place"},
        {"sidecar": serve("--models", bucket.uri).url},
    ]:
        with Predictor(**arguments) as predictor:
            assert predictor.predict("sentiment", TEXT) == expected

    assert expected[0]["label"] == "POSITIVE"
    assert fingerprint(local) == before


def test_a_pipeline_behind_the_gateway(gateway, tmp_path):
    save_tiny_bert(folder := tmp_path / "models/m", "BertForSequenceClassification")
    [expected] = own_answer("text-classification", folder)
    served = gateway("--models", folder.parent)

    assert served.post("/predictions/m", TEXT).json == [pytest.approx(expected)]
    assert served.predict("m", [TEXT] * 2).json["predictions"] == [pytest.approx(expected)] * 2
    label, score = served.infer("m", ("text", "BYTES", [1], [TEXT])).json["outputs"]
    assert {"label": label["data"][0], "score": score["data"][0]} == pytest.approx(expected)
    assert served.predict("m", [[1.5]]).status == 400


def test_no_caller_of_the_gateway_has_a_pipeline_open_a_path_or_an_address():
    from modelshelf._protocols.inputs import model_input
    from modelshelf._protocols.signature import Signature

    for kind in "images", "sounds":
        for input in "photo.png", [["http://127.0.0.1:9/a"]], [{"url": "a"}], ("a", "b"):
            with pytest.raises(BadRequest, match="no path or address"):
                model_input(Signature(kind), input)
    assert model_input(Signature("images"), [b"\xff"]) == ["data:image/*;base64,/w=="]

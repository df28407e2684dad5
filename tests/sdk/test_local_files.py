"""A local model whose files are written over while it is loaded, and an ASCII locale."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from support.helpers import write
from support.sidecar import environment, run

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.xdist_group("torch")
def test_a_loaded_model_keeps_its_answers_while_its_files_are_written_over(
    serve, program, tmp_path
):
    """In one process of its own, since a mapped file that is cut short ends a process."""
    models = tmp_path / "models"
    models.mkdir()
    sidecar, user = serve("--models", models, "--refresh-interval", "1h"), program()
    user.do(f"url, models = {sidecar.url!r}, __import__('pathlib').Path({str(models)!r})")
    user.do("""
        import numpy, onnx, safetensors.torch, torch, transformers
        from onnx import TensorProto, helper, numpy_helper

        def network():
            return torch.nn.Linear(256, 256)

        def folder(name):
            (models / name).mkdir()
            return models / name

        safetensors.torch.save_file(network().state_dict(), folder("safe") / "model.safetensors")
        torch.save(network().state_dict(), folder("zip") / "model.pt")

        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 256])
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [256, 256])
        bias = numpy_helper.from_array(numpy.random.rand(256, 256).astype("float32"), "b")
        add = helper.make_node("Add", ["x", "b"], ["y"])
        graph = helper.make_graph([add], "g", [x], [y], [bias])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        onnx.save(model, folder("onnx") / "model.onnx", save_as_external_data=True, location="data")

        words = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good"])}
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.BertConfig(vocab_size=8, intermediate_size=32, **sizes)
        transformers.BertForSequenceClassification(config).save_pretrained(folder("bert"))
        transformers.BertTokenizer(words).save_pretrained(models / "bert")

        def load(path):
            return runtimes.load(path, module=network if path.name in ("safe", "zip") else None)

        predictor = Predictor(sidecar=url, loader=load)

        def predict(name):
            output = predictor.predict(name, "good" if name == "bert" else [[1.0] * 256])
            return output[0]["score"] if name == "bert" else float(output.sum())
    """)
    weights = {
        "safe": "model.safetensors",
        "zip": "model.pt",
        "onnx": "data",
        "bert": "model.safetensors",
    }

    def answers():
        return user.do(f"answer = {{name: predict(name) for name in {list(weights)}}}")

    before, files = answers(), [models / name / file for name, file in weights.items()]

    for file in files:
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    assert answers() == before
    for file in files:
        os.truncate(file, 0)  # as `cp` does first
    assert answers() == before


@pytest.mark.xdist_group("torch")
def test_a_cached_model_stays_mapped(sidecar, bucket, timed):
    import safetensors.torch
    import torch

    from modelshelf import runtimes

    network = torch.nn.Linear(4, 4)
    bucket.put({"m/model.safetensors": safetensors.torch.save(network.state_dict())})
    predictor = timed(sidecar, loader=lambda path: runtimes.load(path, module=network))

    with predictor.use("m"), open("/proc/self/maps") as mappings:
        assert str(sidecar.cache) in mappings.read()


@pytest.fixture
def accented(serve, tmp_path):
    return serve("--models", write(tmp_path / "models", {"café/w": "noir", "thé/é": "vert"}))


def test_the_sdk_under_an_ascii_locale_serves_or_names_the_locale(accented):
    code = f"""
        import json
        from modelshelf import *

        def load(path):
            word = (path / ("w" if "caf" in path.name else "\\xe9")).read_text()
            return lambda _: word

        def outcome(call):
            try:
                return call()
            except ModelShelfError as error:
                return "names the locale" if "LC_ALL=C.UTF-8" in str(error) else str(error)

        predictor = Predictor(sidecar={accented.url!r}, loader=load)
        print(json.dumps([outcome(call) for call in (
            lambda: predictor.predict("caf\\xe9", None),
            lambda: (Client({accented.url!r}).load("caf\\xe9").path / "w").read_text(),
            lambda: Predictor(models="models", cache_dir="c", loader=load).predict("caf\\xe9", 0),
            lambda: predictor.predict("th\\xe9", None),
            lambda: Predictor(models="caf\\xe9", cache_dir="cache"),
            lambda: Predictor(models="models", cache_dir="caf\\xe9"),
            lambda: Client("unix:caf\\xe9").stats(),
            lambda: runtimes.load("caf\\xe9"),
        )]))
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    said = subprocess.check_output(command, env=environment(ASCII), cwd=accented.cache.parent)

    assert json.loads(said) == ["noir"] * 3 + ["names the locale"] * 5


def test_the_commands_work_under_an_ascii_locale(accented, tmp_path):
    pulled = run("pull", "café", "--sidecar", accented.url, env=ASCII)
    listed = run("ls", "--sidecar", accented.url, env=ASCII)

    assert pulled.stdout == f"{tmp_path}/models/café\n"
    assert "café" in listed.stdout

"""TorchServe's models, on the real server and as handlers in this process."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from modelshelf import BadRequest, InvalidModel, ServerUnavailable
from modelshelf.runtimes._torchserve.settings import read_properties
from support.helpers import until, write
from support.servers import TorchServe, handler_model, under

NETWORK = """
import torch
class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def forward(self, x):
        return x * self.weight + %d
"""
HANDLER = """
import torch
from ts.torch_handler.base_handler import BaseHandler
class Handler(BaseHandler):
    def preprocess(self, data):
        self.context.metrics.add_counter("rows", len(data))
        return torch.tensor([row.get("data") or row.get("body") for row in data])
"""
ECHO = """
def handle(data, context):
    if data and data[0]["body"] == "bad":
        context.set_response_status(422, "no good", 0)
    size = context.system_properties["batch_size"]
    kinds = [type(row["body"]).__name__.replace("array", "s") for row in data or ()]
    return [[kind, len(data), size] for kind in kinds]
"""
PROPERTIES = """\
# ours
load_models=all
models={\\
  "original": {"1.0": {"defaultVersion": true, "batchSize": 3, "maxBatchDelay": 5000}}\\
}
"""


def archived(folder, number, form="default"):
    """By TorchServe's own archiver. Both have a model.py and a handler.py."""
    import torch

    write(folder, {"model.py": NETWORK % number, "handler.py": HANDLER})
    torch.save({"weight": torch.tensor([2.0])}, folder / "weights.pth")
    command = [Path(sys.executable).with_name("torch-model-archiver"), "--model-name", folder.name]
    command += ["--version", "1.0", "--model-file", "model.py", "--serialized-file", "weights.pth"]
    command += ["--handler", "handler.py", "--archive-format", form, "--export-path", "../models"]
    (folder.parent / "models").mkdir(exist_ok=True)
    subprocess.run(command, cwd=folder, check=True)


ON_THE_SERVER = [pytest.mark.outside, pytest.mark.xdist_group("torchserve")]


@pytest.fixture(
    params=[
        pytest.param("in process", marks=pytest.mark.xdist_group("torch")),
        pytest.param("served", marks=ON_THE_SERVER),
    ]
)
def predictor_for(request, serve, attach, drive):
    def make(models, **options):
        from modelshelf.servers import TorchServeHandlers

        sidecar = serve("--models", models)
        if request.param == "served":
            return drive(sidecar, request.getfixturevalue("torchserve"), **options)
        return attach(sidecar, None, runtime=TorchServeHandlers(**options), trust_code=True)

    return make


def test_base_handlers_from_a_mar_and_a_folder(predictor_for, tmp_path, background):
    archived(tmp_path / "mar", 10)
    archived(tmp_path / "folder", 20, "no-archive")
    predictor = predictor_for(tmp_path / "models")
    calls = [background(predictor.predict, name, [1.0, 2.0]) for name in ("mar", "folder")]

    assert [call.result() for call in calls] == [[12, 14], [22, 24]]
    assert {"model", "handler"}.isdisjoint(sys.modules)


def test_batches_by_the_models_own_config_or_the_properties(predictor_for, tmp_path, background):
    own = handler_model(ECHO, config="batchSize: 2\nmaxBatchDelay: 5000")
    files = under("own", own) | under("listed", handler_model(ECHO))
    models = write(tmp_path / "models", files | under("single", handler_model(ECHO, name="other")))
    properties = write(tmp_path, {"config.properties": PROPERTIES}) / "config.properties"
    predictor = predictor_for(models, config_properties=properties)

    for name, inputs in {
        "own": ["a", b"a"],
        "listed": [{"a": 1}, [1], "a"],
        "single": ["a"],
    }.items():
        predictor.load(name)
        calls = [background(predictor.predict, name, input) for input in inputs]
        assert [call.result() for call in calls] == [
            [type(i).__name__, len(inputs), len(inputs)] for i in inputs
        ]
    with pytest.raises(BadRequest, match="422"):
        predictor.predict("single", "bad")


def test_code_with_the_same_names_does_not_mix(serve, attach, tmp_path, monkeypatch, background):
    code = """
import importlib, os, pickle, sys, time
sys.path.insert(0, os.path.dirname(__file__) + "/src")
import shared, hidden
from package.inner import WORD
class Handler:
    def initialize(self, context):
        time.sleep(0.2)
        self.thing = pickle.loads(b"cshared\\nThing\\n(tR.")
        open(context.system_properties["model_dir"] + "/scribble", "w").close()
    def handle(self, data, context):
        import late
        dynamic = importlib.import_module("package.inner")
        return [{shared.Thing.word, self.thing.word, WORD, hidden.WORD, late.WORD, dynamic.WORD}]
"""
    for word in "ab":
        modules = dict.fromkeys(["late", "package/inner", "src/hidden"], f"WORD = {word!r}")
        files = handler_model(code, shared=f"class Thing: word = {word!r}", **modules)
        write(tmp_path / "models", under(word, files))
    monkeypatch.syspath_prepend(write(tmp_path / "program", {"shared.py": "OURS = True"}))
    ours, path = importlib.import_module("shared"), list(sys.path)
    predictor = attach(serve("--models", tmp_path / "models"), None, trust_code=True)
    calls = [background(predictor.predict, word, None) for word in "abab"]
    while not all(call.done() for call in calls):
        assert importlib.import_module("shared").OURS

    assert [call.result() for call in calls] == [{"a"}, {"b"}] * 2
    assert (sys.modules.pop("shared"), sys.path) == (ours, path)
    assert not list(tmp_path.rglob("scribble"))
    with predictor.use("a") as model:
        folder = Path(model._context.system_properties["model_dir"])
    del model
    predictor.close()
    until(lambda: not folder.exists())
    assert not [name for name in sys.modules if name.startswith("_modelshelf_model")]


@pytest.mark.parametrize(
    "load",
    [
        "sys.path.insert(0, folder + '/src'); thing = foreign(b'cnet\\nThing\\n(tR.')",
        "sys.path.append(folder + '/src'); thing = pickle.loads(b'cnet\\nThing\\n(tR.')",
        "shutil.copytree(folder + '/src', folder + '/new'); importlib.invalidate_caches(); "
        "thing = importlib.import_module('new.net').Thing",
    ],
    ids=["by a library", "by pickle", "unpacked"],
)
def test_code_that_shows_only_as_a_handler_starts_does_not_mix(serve, attach, tmp_path, load):
    code = f"""
import importlib, os, pickle, shutil, sys
from pickle import _loads as foreign
folder = os.path.dirname(__file__)
{load}
def handle(data, context): return [thing.word]
"""
    for word in "ab":
        files = handler_model(code, **{"src/net": f"class Thing: word = {word!r}"})
        write(tmp_path / "models", under(word, files))
    predictor = attach(serve("--models", tmp_path / "models"), None, trust_code=True)

    assert [predictor.predict(word, None) for word in "aba"] == list("aba")
    assert {"net", "new", "new.net"}.isdisjoint(sys.modules)


def test_handlers_that_are_refused(serve, attach, tmp_path):
    files = under("short", handler_model("def handle(data, context): return []"))
    files |= under("classless", handler_model("")) | under(
        "config", handler_model("", "batchSize: x")
    )
    files |= under("exits", handler_model("import sys; sys.exit()"))
    sidecar = serve("--models", write(tmp_path / "models", files))
    predictor = attach(sidecar, None, trust_code=True)

    with pytest.raises(InvalidModel, match="give trust_code=True"):
        attach(sidecar, None).load("short")
    for name, cause in {
        "exits": "called sys.exit",
        "short": "must return a list of 1",
        "classless": "must have a function handle, or one class",
        "config": "batchSize of 'model-config.yaml' is 'x'",
    }.items():
        with pytest.raises(InvalidModel, match=cause):
            predictor.predict(name, "x")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + PROPERTIES.replace("\n", "\r\n"),
        PROPERTIES.replace("models={", "  models = {").replace("\\\n", "\\ \n"),
        PROPERTIES.replace(":", "\\:").replace("# ours", "#models={}\\"),
    ],
)
def test_properties_as_people_save_them(saved, tmp_path):
    write(tmp_path, {"clean": PROPERTIES, "saved": saved, "cut": PROPERTIES.replace("\\", "")})

    assert read_properties(tmp_path / "saved") == read_properties(tmp_path / "clean") != {}
    assert read_properties(write(tmp_path, {"plain": "load_models=all"}) / "plain") == {}
    with pytest.raises(BadRequest, match="with a backslash at the end"):
        read_properties(tmp_path / "cut")


@pytest.mark.outside
def test_the_servers_keys(bucket, sidecar, drive, tmp_path):
    server = TorchServe(tmp_path, "--no-config-snapshots").start()
    try:
        bucket.put(server.model("m", 1, 7))
        with (
            drive(sidecar, server) as predictor,
            pytest.raises(ServerUnavailable, match="key_file="),
        ):
            predictor.load("m")
        key_file = tmp_path / "key_file.json"
        with drive(sidecar, server, key_file=key_file) as predictor:
            assert server.ask(predictor, "m") == 7
        assert json.loads(key_file.read_text())["inference"]["key"]
    finally:
        server.stop()

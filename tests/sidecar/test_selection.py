"""`include` and `exclude`."""

import hashlib

import pytest

from modelshelf import BadRequest, Predictor
from modelshelf_sidecar.config.settings import load_settings
from support.archives import Link, tar
from support.helpers import content, read, write

FILES = {"model.onnx": b"o", "model.pt": b"p", "data/train.csv": b"t", "data/vocab.json": b"v"}


def serving(serve, tmp_path, config):
    return serve("--config", write(tmp_path, {"c.yaml": config}) / "c.yaml")


def test_one_source_makes_a_model_for_each_choice(serve, bucket, relay, tmp_path):
    sums = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in FILES.items())
    bucket.put({f"m/1/{name}": data for name, data in (FILES | {"SHA256SUMS": sums}).items()})
    junk = {"data/huge.csv": bytes(20 << 20), "log": Link("/var/log/x")}
    bucket.put({"m/config.pbtxt": "", "m/train.log": "l", "packed.tgz": tar(FILES | junk)})
    config = f"""
        disk_budget: 10MiB
        model:
          onnx: {{uri: {bucket.uri}/m, include: ["*.onnx", "**/*.json"], exclude: "*.log"}}
          lean: {{uri: {bucket.uri}/m, exclude: [./data/]}}
          none: {{uri: {bucket.uri}/m, include: 1/model.onnx}}
          packed: {{uri: {bucket.uri}/packed.tgz, include: data, exclude: "*.csv"}}
    """
    sidecar = serving(serve, tmp_path, config)

    for _ in range(2):
        onnx = {"1/model.onnx", "1/data/vocab.json", "1/SHA256SUMS", "config.pbtxt"}
        assert read(sidecar.path("onnx").parent).keys() == onnx
        assert read(sidecar.path("lean")).keys() == {"model.onnx", "model.pt", "SHA256SUMS"}
        assert read(sidecar.path("packed")) == {"data/vocab.json": b"v"}
        assert "leave no file" in sidecar.load("none").message
        sidecar.restart()
    assert (len(relay.reads("m/1/model.onnx")), relay.reads("m/1/data/train.csv")) == (1, [])


def test_patterns_override_the_hubs_one_set(serve, hub, hub_relay, tmp_path):
    hub.put({name: content(name) for name in ("a.Q4.gguf", "a.Q8.gguf", "model.onnx", "README")})
    config = f"""
        model:
          q4: {{uri: {hub.uri}, include: "*.Q4.gguf"}}
          next-best: {{uri: {hub.uri}, exclude: ["*.onnx", "*Q4*"]}}
    """
    sidecar = serving(serve, tmp_path, config)

    assert read(sidecar.path("q4")).keys() == {"a.Q4.gguf"}
    assert read(sidecar.path("next-best")).keys() == {"a.Q8.gguf", "README"}


def test_what_a_local_model_excludes_makes_no_new_revision(tmp_path):
    folder = write(tmp_path / "m", FILES)
    models = {"m": {"uri": folder, "exclude": "data"}}
    with Predictor(
        models=models, cache_dir=tmp_path / "c", loader=lambda p: lambda _: p
    ) as predictor:
        before = predictor.infer("m", None)
        write(folder, {"data/train.csv": "more"})
        predictor.refresh("m")

        assert (before.output, predictor.infer("m", None).revision) == (folder, before.revision)
    with pytest.raises(BadRequest, match="'include': \\[patterns\\]"):
        Predictor(models={"m": {"uri": folder, "includes": ["*"]}})


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("{include: a}", "has no address"),
        ("{uri: a, includes: a}", "takes the keys uri, include and exclude"),
        ("{uri: a, include: a, Include: b}", "include is set twice"),
        ("{uri: a, include: '*.json, *.onnx'}", "looks like several patterns"),
        ("{uri: a, exclude: '!logs'}", "starts with !"),
        ("{uri: a, include: *.json}", "put a pattern that starts with \\* in quotes"),
        ("a\ninclude: a", "belongs under one model's name"),
    ],
)
def test_mistakes(model, cause, tmp_path):
    with pytest.raises(BadRequest, match=cause):
        load_settings({"config": write(tmp_path, {"c": f"model:\n  m: {model}"}) / "c"}, {})

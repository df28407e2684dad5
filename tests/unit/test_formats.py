import json

import pytest

from modelshelf import InvalidModel
from modelshelf_sidecar import formats
from support.helpers import safetensors, write

SAVED_MODEL = ["saved_model.pb", "variables/variables.index"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["config.json", "model.safetensors", "model.onnx"], "transformers"),
        (["config.json", "pytorch_model.bin"], "transformers"),
        (["config.json", *SHARDS], "transformers"),
        (["config.json", "Model.ONNX"], "onnx"),
        (SAVED_MODEL, "savedmodel"),
        (["model.tar.gz", ".keep"], "archive"),
        (["weights.bin", "data.zip"], None),
        (["notes.txt", "deep/model.onnx", "._model.onnx"], None),
    ],
)
def test_detection(paths, expected):
    assert formats.detect(paths) == expected


@pytest.mark.parametrize(
    "paths",
    [
        [*SAVED_MODEL, *(f"variables/variables.data-0000{i}-of-00002" for i in (0, 1))],
        [INDEX, *SHARDS],
    ],
)
def test_each_missing_part_is_noticed(paths):
    assert formats.missing_file(paths) is None
    for path in paths:
        assert formats.missing_file(set(paths) - {path}) == path


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"w.safetensors": safetensors()[:-1]}, "its header says"),
        ({"w.safetensors": safetensors() + b"x"}, "its header says"),
        ({"w.safetensors": safetensors()[:20]}, "not in the format"),
        ({"w.safetensors": b""}, "not in the format"),
        ({"w.safetensors": b"\2" + bytes(7) + b"[]"}, "not in the format"),
        ({"w.safetensors": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({INDEX: json.dumps({"weight_map": {"w": "gone.safetensors"}})}, "'gone.safetensors'"),
        ({INDEX: "{}"}, "not in the format"),
    ],
)
def test_contents_that_are_cut_short(tmp_path, files, cause):
    with pytest.raises(InvalidModel, match=cause):
        formats.check_contents(write(tmp_path, files), files)

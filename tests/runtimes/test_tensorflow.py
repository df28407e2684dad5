"""SavedModels, in this process and in TensorFlow Serving or its stand-in."""

import numpy
import pytest

from modelshelf import BadRequest, InvalidModel, runtimes
from support.servers import saved_model, under

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("tf_serving")]


@pytest.fixture(params=["in process", "served"])
def predictor_for(request, bucket, sidecar, attach, drive):
    bucket.put(under("m/1", saved_model(1)))

    def make(signature=None):
        if request.param == "served":
            return drive(sidecar, request.getfixturevalue("tf_serving"), signature=signature)
        return attach(sidecar, signature and (lambda path: runtimes.load(path, method=signature)))

    return make


def test_lists_dicts_and_arrays(predictor_for):
    predictor, large = predictor_for(), numpy.arange(2_000_000, dtype=numpy.float32)

    for input in ([1, 2], {"x": [1.0, 2.0]}, numpy.array([1, 2])):
        assert predictor.predict("m", input).tolist() == [2, 3]
    assert numpy.array_equal(predictor.predict("m", large), large + 1)  # 8 MB each way
    for wrong, cause in (({"z": [1]}, r"takes a dict of \['x'\]"), (["a"], "takes float32")):
        with pytest.raises(BadRequest, match=cause):
            predictor.predict("m", wrong)


def test_another_signature_with_texts(predictor_for):
    outputs = predictor_for("shout").predict("m", {"text": ["ü", b"a\0"], "times": [1, 2]})

    assert {name: array.tolist() for name, array in outputs.items()} == {
        "loud": ["ü!".encode(), b"a\0!"],
        "length": [2, 4],
    }


def test_a_request_can_name_the_default_where_the_settings_name_another(bucket, gateway):
    bucket.put(under("m/1", saved_model(1)) | {"m/modelshelf.yaml": "method: shout"})
    body = {"signature_name": "serving_default", "inputs": [1]}

    reply = gateway("--models", bucket.uri).post("/v1/models/m:predict", body)

    assert reply.json == {"outputs": [2]}


def test_a_signature_that_is_not_there(predictor_for):
    with pytest.raises(InvalidModel, match="choose one of serving_default, shout"):
        predictor_for("whisper").load("m")

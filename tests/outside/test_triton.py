"""What is particular to Triton, against the real server."""

import hashlib

import numpy
import pytest

from modelshelf import BadRequest, InvalidModel, ModelInUse
from support.archives import tar
from support.helpers import until
from support.sidecar import run

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("triton")]


def ensemble(name, first, second):
    return {
        f"{name}/config.pbtxt": f"""
            name: "{name}" platform: "ensemble"
            input [{{ name: "x" data_type: TYPE_FP32 dims: [-1] }}]
            output [{{ name: "y" data_type: TYPE_FP32 dims: [-1] }}]
            ensemble_scheduling {{ step [
              {{ {first}
                 input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "half" }} }},
              {{ {second}
                 input_map {{ key: "x" value: "half" }} output_map {{ key: "y" value: "y" }} }}
            ] }}"""
    }


def test_versions_side_by_side_with_the_checksum_agent(triton, bucket, sidecar, drive):
    files = triton.model("m", "v007", 7) | triton.model("m", "2025-06-01", 8)
    md5 = hashlib.md5(files["m/v007/model.py"].encode()).hexdigest()
    files["m/config.pbtxt"] += f"""
        version_policy: {{ specific: {{ versions: [1] }} }}
        model_repository_agents {{ agents [{{
            name: "checksum" parameters {{ key: "MD5:7/model.py" value: "{md5}" }}
        }}] }}"""
    bucket.put(files)
    predictor = drive(sidecar, triton)

    assert (triton.ask(predictor, "m", version=7), triton.ask(predictor, "m")) == (7, 8)
    assert len(triton.loaded()) == 2
    large = numpy.arange(2_000_000, dtype=numpy.float32)
    assert numpy.array_equal(predictor.predict("m", {"x": large}), large + 8)
    with pytest.raises(BadRequest, match="unexpected shape"):
        predictor.predict("m", [[1]])


def test_an_ensemble_holds_and_follows_its_steps(triton, bucket, polling, drive):
    bucket.put(triton.model("a", 1, 1) | triton.model("b", 1, 10) | triton.model("b", 2, 20))
    bucket.put(
        ensemble("inner", 'model_name: "a" model_version: -1', 'model_name: "b" model_version: 1')
    )
    bucket.put(
        ensemble(
            "outer", 'model_name: "inner" model_version: -1', "model_name: 'a' model_version: -1"
        )
    )
    predictor = drive(polling, triton)

    assert (triton.ask(predictor, "outer"), triton.ask(predictor, "a")) == (12, 1)
    assert len(triton.loaded()) == 4
    with pytest.raises(ModelInUse):
        polling.client.evict("b")

    bucket.put(triton.model("a", 2, 100))
    until(lambda: triton.ask(predictor, "outer") == 210, seconds=60)
    until(lambda: len(triton.loaded()) == 4, seconds=60)
    predictor.evict("outer")
    assert polling.client.evict("b") == [1]
    assert triton.ask(predictor, "a") == 100


def test_an_ensemble_outlives_a_broken_step(triton, bucket, sidecar, drive):
    bucket.put(triton.model("a", 1, 1) | ensemble("e", 'model_name: "a"', 'model_name: "a"'))
    predictor = drive(sidecar, triton)
    predictor.load("e")
    bucket.put(triton.model("a", 2, 2, start="raise ValueError"))

    assert (
        "its step 'a' does not load"
        in run("refresh", "a", "--wait", "--sidecar", sidecar.url).stderr
    )
    assert triton.ask(predictor, "e") == 2
    predictor.evict("e")
    assert triton.ask(predictor, "e") == 2


def test_warm_up_data_comes_along(triton, bucket, sidecar, drive):
    files = triton.model("m", 1, 1) | {"m/warmup/raw": bytes(4)}
    files["m/config.pbtxt"] += """model_warmup [{ name: "w" batch_size: 1 inputs {
        key: "x" value { data_type: TYPE_FP32 dims: 1 input_data_file: "raw" } } }]"""
    bucket.put(files)

    assert triton.ask(drive(sidecar, triton), "m") == 1


def test_a_driver_leaves_only_when_it_is_done(triton, bucket, sidecar, drive, program):
    bucket.put(triton.model("m", 1, 1))
    with (old := drive(sidecar, triton)).use("m"):
        old.close()
        with pytest.raises(ModelInUse, match="one process drives"):
            drive(sidecar, triton)
    until(lambda: not triton.loaded() and not list(triton.folder.glob(".*.json")))

    script = program()
    script.do(f"""
        from modelshelf.servers import Triton
        runtime = Triton({triton.address!r}, **{triton.options!r})
        predictor = Predictor(sidecar={sidecar.url!r}, runtime=runtime)
        predictor.load("m")
    """)
    script.process.stdin.close()
    script.process.wait()
    assert (triton.loaded(), sidecar.client.evict("m")) == ([], [1])


def test_ensembles_that_cannot_be(triton, bucket, sidecar, drive):
    bucket.put(ensemble("circle", 'model_name: "circle"', 'model_name: "circle"'))
    bucket.put(
        ensemble("lacking", 'model_name: "a"', 'model_name: "none"') | triton.model("a", 1, 1)
    )
    predictor = drive(sidecar, triton)

    with pytest.raises(InvalidModel, match="'circle' has 'circle' as a step"):
        predictor.load("circle")
    with pytest.raises(InvalidModel, match="has the step 'none', and 'none' is not among"):
        predictor.load("lacking")
    assert sidecar.client.evict("a") == [1]


def test_texts_and_batches_from_a_sagemaker_archive(triton, bucket, sidecar, drive, background):
    config = (triton.CONFIG % "m").replace("FP32", "STRING").replace("size: 0", "size: 8")
    code = triton.CODE.format(start="", answer="x + b'%d' % len(x)")
    bucket.put(
        {"m.tar.gz": tar({"m/config.pbtxt": config.encode(), "m/3/model.py": code.encode()})}
    )
    predictor = drive(sidecar, triton, predictor={"max_batch_size": 2, "max_batch_delay": 5})
    calls = [background(predictor.predict, "m", [text]) for text in ("ü", b"\0")]

    assert [call.result().tolist() for call in calls] == [["ü2".encode()], [b"\x002"]]

"""Promise 10 for tables: generated models, each asked in every way, beside its library's answer."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelshelf import BadRequest, Predictor
from support.gateway import Gateway

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("ignore")]

SEEDS = range(int(os.environ.get("TABLE_CASES", 33)))  # each way of saving, once


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    from support.tables import draw_case

    models = tmp_path_factory.mktemp("tables")
    return models, [draw_case(seed, models) for seed in SEEDS]


@pytest.fixture(scope="module")
def served(cases, tmp_path_factory):
    flags = "--models", cases[0], "--trust-code", "--grpc-listen", "127.0.0.1:0"
    gateway = Gateway(flags, tmp_path_factory.mktemp("gateway") / "cache")
    yield gateway.start()
    gateway.kill()


@pytest.fixture(scope="module")
def predictor(cases, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with Predictor(models=cases[0], cache_dir=cache, trust_code=True) as predictor:
        yield predictor


def shuffled(case, draw):
    """With a column more, which a model with names leaves out."""
    if not case.has_names:
        return case.frame
    frame = case.frame.assign(customer="c-1")
    return frame[draw.sample(list(frame), frame.shape[1])]


def ways_to_ask(served, case, draw):
    """Each is a function from a method to the answer."""
    from support import requests as form
    from support.grpc_client import GrpcClient

    frame, name = shuffled(case, draw), case.name

    def posting(target, key, body):
        def ask(method):
            reply = served.post(target, body | {"method": method, "parameters": {"trace": "t-1"}})
            assert reply.status == 200, reply.json
            return reply.json[key]

        return ask

    def inferring(tensors, is_binary=False, **parameters):
        def ask(method):
            request = {"inputs": tensors, "parameters": parameters}
            request |= {"outputs": [{"name": method}]} if method else {}
            body = form.in_binary(request) if is_binary else [request]
            return form.arrays_in(served.post(f"/v2/models/{name}/infer", *body))[
                method or "output-0"
            ]

        return ask

    def over_grpc(is_raw):
        def ask(method):
            tensors, outputs = form.as_tensors(frame, nulls=False), [method] * bool(method)
            with GrpcClient(served.grpc_address) as client:
                return client.infer(name, tensors, outputs, is_raw)[method or "output-0"]

        return ask

    predict, invoke = f"/v1/models/{name}:predict", f"/invocations/{name}"
    ways = {
        "records": posting(predict, "predictions", {"instances": form.as_records(frame)}),
        "columns": posting(predict, "outputs", {"inputs": form.as_columns(frame)}),
        "lists": posting(predict, "predictions", {"instances": form.as_lists(case.frame)}),
        "split": posting(invoke, "predictions", {"dataframe_split": form.as_split(frame)}),
        "frame records": posting(
            invoke, "predictions", {"dataframe_records": form.as_records(frame)}
        ),
        "tensors": inferring(form.as_tensors(frame)),
        "pd": inferring(form.as_tensors(frame, shape=[1]), content_type="pd"),
        "binary": inferring(form.as_tensors(frame), is_binary=True),
    }
    if all(None not in tensor["data"] for tensor in form.as_tensors(frame, nulls=False)):
        ways |= {"gRPC, typed": over_grpc(is_raw=False), "gRPC, raw": over_grpc(is_raw=True)}
    if all(kind.kind in "fib" for kind in case.frame.dtypes):
        rows = [[None if v is None else float(v) for v in row] for row in form.as_lists(case.frame)]
        tensor = {"name": "input", "datatype": "FP64", "shape": case.frame.shape, "data": rows}
        ways["one tensor"] = inferring([tensor])
    return ways


@pytest.mark.parametrize("seed", SEEDS)
def test_every_way_of_asking_gives_the_librarys_answer(served, cases, predictor, seed):
    from support.requests import as_records, assert_same

    case, draw = cases[1][seed], random.Random(seed)
    ways, frame = ways_to_ask(served, case, draw), shuffled(case, draw)
    for way, input in {"frame": frame, "SDK records": as_records(frame)}.items():
        ways[way] = lambda method, input=input: predictor.predict(case.name, input, method=method)

    # All at once, so that those with batching get mixed batches.
    with ThreadPoolExecutor(8) as threads:
        asked = {(w, m): threads.submit(ask, m) for w, ask in ways.items() for m in case.answers}
    for (way, method), answer in asked.items():
        assert_same(answer.result(), case.answers[method], (case.name, way, method))

    separator = draw.choice(",;\t")
    text = "\ufeff" + frame.to_csv(index=False, sep=separator, lineterminator="\r\n") + "\r\n"
    reply = served.post(f"/invocations/{case.name}", text.encode(), {"Content-Type": "text/csv"})
    assert_same(reply.json.get("predictions", reply.json), case.answers[None], (case.name, text))


@pytest.mark.parametrize("seed", SEEDS)
def test_what_cannot_be_honoured_is_refused_by_name(served, cases, predictor, seed):
    from support.requests import as_lists, as_records, as_tensors

    case, draw = cases[1][seed], random.Random(seed)
    frame, target = case.frame, f"/v1/models/{case.name}:predict"
    lacking = draw.choice(list(frame))
    number = next(name for name, kind in frame.dtypes.items() if kind.kind == "f")
    rows, tensors = as_lists(frame), as_tensors(frame)
    refusals = [
        ({"instances": [row[1:] for row in rows]}, f"expecting {frame.shape[1]} values"),
        ({"instances": [rows[0], rows[0][1:]]}, "differ in length"),
        ({"instances": []}, "rows"),
        (
            {
                "instances": as_lists(
                    frame.astype({number: object}).assign(**{number: "n/a!"})
                    if case.has_names
                    else frame.astype(object).replace({frame[number][0]: "n/a!"})
                )
            },
            "n/a!",
        ),
        *(
            ({"instances": rows, "method": m}, "it has predict")
            for m in ("fit", "__init__", "model", 1)
        ),
    ]
    if case.has_names:
        named = lacking.replace(" ", "_") if "lightgbm" in case.name else lacking
        refusals.append(
            ({"instances": as_records(frame.drop(columns=lacking))}, f"{named!r} is missing")
        )
    else:
        refusals.append(({"instances": as_records(frame.add_prefix("c"))}, "without column names"))

    for body, cause in refusals:
        reply = served.post(target, body)
        assert (reply.status, cause in reply.json.get("error", "")) == (400, True), (
            body,
            reply.json,
        )
    unknown = {"inputs": tensors, "outputs": [{"name": "predict"}, {"name": "no_such_thing"}]}
    reply = served.post(f"/v2/models/{case.name}/infer", unknown)
    assert (reply.status, "'predict'" in reply.json["error"]) == (400, True)
    with pytest.raises(BadRequest, match="no parameter 'trace'"):
        predictor.predict(case.name, frame, parameters={"trace": 1})
    assert "Traceback" not in served.log


@pytest.mark.parametrize("seed", SEEDS)
def test_a_client_that_follows_the_metadata_is_answered_as_it_says(served, cases, seed):
    from support.requests import as_columns, as_lists

    case = cases[1][seed]
    about, columns = served.get(f"/v2/models/{case.name}").json, as_columns(case.frame)
    if case.has_names:
        assert [i["name"].replace("_", " ") for i in about["inputs"]] == [
            n.replace("_", " ") for n in columns
        ]
        data = [{"shape": [len(values)], "data": values} for values in columns.values()]
    else:
        assert about["inputs"][0]["shape"] == [-1, len(columns)]
        data = [{"shape": case.frame.shape, "data": as_lists(case.frame)}]
    inputs = [described | values for described, values in zip(about["inputs"], data, strict=True)]
    for tensor in inputs:  # A pipeline does not record that a column held dates or words.
        if any(isinstance(value, str) for value in tensor["data"]) and "pipeline" in case.name:
            tensor["datatype"] = "BYTES"
        elif tensor["datatype"] == "BYTES" and "catboost" in case.name:  # To it, 10 is "10".
            tensor["data"] = list(map(str, tensor["data"]))
    asked = [{"name": output["name"]} for output in about["outputs"]]

    reply = served.post(f"/v2/models/{case.name}/infer", {"inputs": inputs, "outputs": asked})

    assert reply.status == 200, reply.json
    assert {"output-0", *filter(None, case.answers)} <= {output["name"] for output in asked}
    for said, given in zip(about["outputs"], reply.json["outputs"], strict=True):
        assert (said["name"], said["datatype"]) == (given["name"], given["datatype"])
        assert all(n in (-1, m) for n, m in zip(said["shape"], given["shape"], strict=True)), said

"""Every kind of input and output of ONNX, TorchScript and torch.export, through the gateway."""

import base64
import json

import numpy
import pytest

from support.gateway import Gateway
from support.helpers import write
from support.models import place, save_onnx
from support.requests import arrays_in, assert_same
from support.servers import handler_model, under

pytestmark = [pytest.mark.xdist_group("torch"), pytest.mark.filterwarnings("ignore")]

WEIGHTS = numpy.arange(4.0).reshape(2, 2)

HAS_X = "g (optional(float[N]) x, bool b) => (bool y) {h = OptionalHasElement(x) y = And(h, b)}"
HANDLER = """
def handle(data, context):
    if data:
        context.set_response_content_type(0, "image/png")
        context.set_response_header(0, "X-Seen", context.get_request_header(0, "x-tenant"))
        fields = {name: bytes(value) for name, value in data[0].items()}
        return [repr((fields, context.get_request_header(0, "authorization"))).encode()]
"""


def save_graph(path, text):
    import onnx

    header = '<ir_version: 9, opset_import: ["" : 18, "ai.onnx.ml" : 3]>'
    onnx.save(onnx.parser.parse_model(header + text), place(path))


def save_script(path, source):
    import torch

    module = torch.jit.script(type(f"Script{abs(hash(path))}", (torch.nn.Module,), {})())
    module.define(source + "\n")
    module.save(place(path))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    gateway = Gateway(("--models", models, "--trust-code"), tmp_path_factory.mktemp("g") / "cache")
    yield gateway.start()
    gateway.kill()


def asking(*names):
    return {"outputs": [{"name": name} for name in names]}


def tensors_of(served, name):
    about = served.get(f"/v2/models/{name}").json
    return [[tuple(tensor.values()) for tensor in about[side]] for side in ("inputs", "outputs")]


def test_a_classifier_from_skl2onnx_with_its_zipmap_and_an_input_for_each_column(served, models):
    import onnxruntime
    import pandas
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    table = pandas.DataFrame({"age": numpy.float32([1, 2, 9]), "plan": ["a", "é", "a"]})
    steps = make_column_transformer((OneHotEncoder(), ["plan"]), remainder="passthrough")
    own = make_pipeline(steps, LogisticRegression()).fit(table, ["no", "yes", "yes"])
    content = to_onnx(own, table.astype({"plan": object})).SerializeToString()
    write(models, {"zipmap/model.onnx": content})
    feed = {name: table[[name]].to_numpy() for name in table}
    labels, maps = onnxruntime.InferenceSession(content).run(None, feed)
    rows = [{"output_label": a, "output_probability": b} for a, b in zip(labels, maps, strict=True)]

    assert served.predict("zipmap", table.to_dict("records")).json == {"predictions": rows}
    csv = served.post("/invocations/zipmap", table.to_csv().encode(), {"Content-Type": "text/csv"})
    assert csv.json == {"predictions": rows}
    age, plan = ("age", "FP32", [3, 1], [1, 2, 9]), ("plan", "BYTES", [3, 1], ["a", "é", "a"])
    answer = arrays_in(served.infer("zipmap", plan, age))
    assert_same(answer["output_label"], labels.tolist())
    assert list(map(json.loads, answer["output_probability"])) == maps


@pytest.mark.parametrize(
    ("graph", "inputs", "outputs"),
    [
        ("g (float[N] x, float[1] k = {2}) => (float[N] y) {y = Mul(x, k)}", {"x": [1, 2]}, [2, 4]),
        (
            "g (float[N] x, float[1] k = {2}) => (float[N] y) {y = Mul(x, k)}",
            {"x": [1], "k": [5]},
            [5],
        ),
        (
            "g (seq(float[N]) x) => (float[M] y) {y = ConcatFromSequence<axis=0>(x)}",
            [[1], [2, 3]],
            [1, 2, 3],
        ),
        (
            "g (int64[N] x) => (seq(int64[M]) y) {y = SequenceConstruct(x, x)}",
            [2**62 + 1],
            [[2**62 + 1]] * 2,
        ),
        (
            HAS_X,
            {"b": True},
            False,
        ),
        (
            HAS_X,
            {"x": [1], "b": True},
            True,
        ),
        (
            "g (map(string, float) x) => (float[1, 2] y) "
            '{y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "b"]>(x)}',
            {"b": 3},
            [[0, 3]],
        ),
        ("g (string[N] x) => (string[N] y) {y = Identity(x)}", ["é", {"b64": "YQ=="}], ["é", "a"]),
        ("g (float16[N] x) => (float16[N] y) {y = Identity(x)}", [0.5], [0.5]),
        ("g (float[N] x) => (bool[N] y) {y = IsNaN(x)}", [1, None], [False, True]),
    ],
    ids=range(10),
)
def test_onnx(served, models, request, graph, inputs, outputs):
    save_graph(models / (name := f"onnx{request.node.callspec.id}") / "model.onnx", graph)

    assert served.post(f"/v1/models/{name}:predict", {"inputs": inputs}).json == {
        "outputs": outputs
    }
    assert all(tensors_of(served, name))


def test_onnx_refuses_by_name_what_would_change_a_value(served, models):
    save_graph(models / "half.onnx", "g (float16[N] x) => (float16[N] y) {y = Identity(x)}")
    save_graph(models / "brain.onnx", "g (bfloat16[N] x) => (bfloat16[N] y) {y = Identity(x)}")

    assert "cannot hold [70000]" in served.predict("half", [70000]).json["error"]
    assert "tensor(bfloat16), which NumPy lacks" in served.predict("brain", [1]).json["error"]


def test_tritons_layouts(served, models):
    import onnx

    save_onnx(file := models / "folder/1/model.onnx/model.onnx", WEIGHTS)
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="w", size_threshold=0)
    for name, weights in {"a.onnx": -WEIGHTS, "b.onnx": WEIGHTS}.items():
        save_onnx(models / "named/1" / name, weights)
    write(models, {"named/config.pbtxt": 'default_model_filename: "b.onnx"'})

    for name in "folder", "named":
        assert served.predict(name, [[1, 1]]).json == {"predictions": [[2, 4]]}


def test_torchscript_under_tritons_names(served, models):
    source = "def forward(self, a, b):\n    return a - b, (a > b).long()"
    for name in "tuple", "configured":
        save_script(models / name / "1/model.pt", source)
    tensor = '{{name: "{}", data_type: TYPE_{}, dims: [1]}}'.format
    config = f"max_batch_size: 8 input [{tensor('left', 'FP32')}, {tensor('right', 'FP32')}]"
    config += f" output [{tensor('gap', 'FP32')}, {tensor('is_more', 'INT64')}]"
    write(models, {"configured/config.pbtxt": config})

    def outputs(model, first, second, *asked):
        given = (second, "FP32", [1, 1], [2]), (first, "FP32", [1, 1], [5])
        return {
            name: a.item()
            for name, a in arrays_in(served.infer(model, *given, **asking(*asked))).items()
        }

    assert outputs("tuple", "INPUT__0", "INPUT__1", "OUTPUT__1", "OUTPUT__0") == {
        "OUTPUT__1": 1,
        "OUTPUT__0": 3,
    }
    assert (
        outputs("tuple", "a", "b")
        == outputs("configured", "left", "right")
        == {"output-0": 3, "output-1": 1}
    )
    assert outputs("configured", "left", "right", "is_more") == {"is_more": 1}
    assert tensors_of(served, "configured")[1] == [
        ("gap", "FP32", [-1, 1]),
        ("is_more", "INT64", [-1, 1]),
    ]
    beyond = served.infer(
        "tuple", ("a", "FP32", [1], [1]), ("b", "FP32", [1], [1]), **asking("OUTPUT__2")
    )
    assert (beyond.status, "['output-0', 'output-1'" in beyond.json["error"]) == (400, True)


@pytest.mark.parametrize(
    ("arguments", "result", "inputs", "output"),
    [
        (
            "d: Dict[str, Tensor]",
            "d['a'] - d['b']",
            [("b", "FP32", [1], [2]), ("a", "FP32", [1], [5])],
            [3],
        ),
        ("d: Dict[str, Tensor]", "d['a']", [("a", "FP32", [1], [5])], [5]),
        (
            "words: List[str]",
            "[w + '!' for w in words]",
            [("INPUT__0", "BYTES", [2, 1], ["a", "é"])],
            ["a!", "é!"],
        ),
        (
            "x, k: int, scale: float = 2.0",
            "x[:k] * scale",
            [("x", "FP32", [2], [1, 2]), ("k", "INT64", [1], [1])],
            [2],
        ),
        (
            "x, mask: Optional[Tensor] = None",
            "x if mask is None else x * mask",
            [("x", "FP32", [1], [3])],
            [3],
        ),
        (
            "parts: List[Tensor]",
            "torch.cat(parts)",
            [("INPUT__1", "INT32", [1], [2]), ("INPUT__0", "INT32", [1], [1])],
            [1, 2],
        ),
    ],
    ids=range(6),
)
def test_torchscript(served, models, request, arguments, result, inputs, output):
    name = f"script{request.node.callspec.id}"
    save_script(models / name / "model.pt", f"def forward(self, {arguments}):\n    return {result}")

    assert (
        arrays_in(served.infer(name, *inputs, **asking("OUTPUT__0")))["OUTPUT__0"].tolist()
        == output
    )


def config_of(**types):
    inputs = (f'{{name: "{n}", data_type: TYPE_{t}, dims: [-1]}}' for n, t in types.items())
    return f"input [{', '.join(inputs)}]"


def test_torchscripts_inputs_keep_their_places(served, models):
    optional = "b: Optional[Tensor] = None, c: Optional[Tensor] = None"
    source = f"def forward(self, a, {optional}):\n    return a if c is None else a * c"
    save_script(models / "gap/model.pt", source)
    joining = "def forward(self, parts: List[Tensor]):\n    return torch.cat(parts)"
    save_script(models / "parts/1/model.pt", joining)
    write(models, {"parts/config.pbtxt": config_of(head="FP32", tail="FP32")})

    def answer(model, **values):
        reply = served.infer(model, *((n, "FP32", [1], [v]) for n, v in values.items()))
        return reply.json["outputs"][0]["data"] if reply.status == 200 else reply.json["error"]

    assert answer("gap", INPUT__2=5, INPUT__0=3) == [15]
    assert "leave none out" in answer("gap", INPUT__0=3, INPUT__7=5)
    assert answer("parts", tail=2, head=1) == [1, 2]


@pytest.mark.parametrize("settings", ["", "max_batch_size: 4"], ids=["alone", "batched"])
def test_torchscript_gets_the_whole_numbers_of_its_config(served, models, settings):
    source = "def forward(self, x, mask: Optional[Tensor] = None):\n    return x.long()"
    for kind in "INT64", "INT8":
        save_script(models / (name := f"{kind}-{len(settings)}") / "1/model.pt", source)
        write(models / name, {"config.pbtxt": config_of(x=kind), "modelshelf.yaml": settings})

    exact = served.predict(name.replace("INT8", "INT64"), [[2**53 + 1]])

    assert exact.json == {"predictions": [[2**53 + 1]]}
    assert served.predict(name, [{"x": [7], "mask": [1]}]).json == {"predictions": [[7]]}
    assert "cannot hold" in served.predict(name, [[300]]).json["error"]


def test_torchscript_with_optional_arguments_is_batched(serve, attach, background, tmp_path):
    source = "def forward(self, x, k: int = 1):\n    return x * k + x.size(0)"
    save_script(tmp_path / "models/m/model.pt", source)
    options = {"trust_code": True, "max_batch_size": 3, "max_batch_delay": 20}
    predictor = attach(serve("--models", tmp_path / "models"), None, **options)

    inputs = [10.0], {"x": [20.0]}, {"x": [30.0], "k": 2}
    calls = [background(predictor.predict, "m", input) for input in inputs]

    assert [call.result().tolist() for call in calls] == [[12], [22], [61]]


@pytest.mark.parametrize("flavor", ["onnx", "pytorch"])
def test_columns_that_mlflow_names_make_one_tensor_in_its_order(served, models, flavor):
    import pandas

    from modelshelf import runtimes

    folder, weights = models / f"logged-{flavor}", [[1], [10]]
    if flavor == "onnx":
        save_onnx(folder / "model.onnx", numpy.array(weights))
    else:
        source = "def forward(self, x):\n    return x[:, :1] + 10 * x[:, 1:]"
        save_script(folder / "data/model.pth", source)
    columns = json.dumps([{"name": name, "type": "long"} for name in "ab"])
    logged = {"flavors": {flavor: {"version": 1}}, "signature": {"inputs": columns}}
    write(folder, {"MLmodel": json.dumps(logged)})
    row, path = {"b": 2, "id": 7, "a": 1}, f"/invocations/{folder.name}"

    for body in (
        {"dataframe_records": [row]},
        {"dataframe_split": {"data": [[1, 2]]}},
        {"instances": [row]},
        {"inputs": {"b": [2], "a": [1]}},
        {"inputs": [[1, 2]]},
    ):
        assert served.post(path, body).json == {"predictions": [[21]]}, body
    tensors = ("b", "INT64", [1, 1], [2]), ("a", "INT64", [1], [1])
    assert served.infer(folder.name, *tensors).json["outputs"][0]["data"] == [21]
    assert "'a' is missing" in served.post(path, {"dataframe_records": [{"b": 2}]}).json["error"]
    assert runtimes.load(folder, trust_code=True)(pandas.DataFrame([row])).tolist() == [[21]]


def test_a_callers_mistake_with_tensors_is_a_400(served, models):
    save_graph(models / "sum.onnx", "g (float[N] a, float[M] b) => (float[N] y) {y = Add(a, b)}")
    serve = "def load(path):\n    return lambda input: input + 1"
    write(models, {"plus/serve.py": serve, "plus/modelshelf.yaml": "loader: serve:load"})

    replies = [
        served.predict("sum", [{"a": 1, "b": 2}, {"a": 1}]),
        served.post("/v1/models/sum:predict", {"inputs": {"a": [1, 2], "b": [1, 2, 3]}}),
        served.infer("plus", ("x", "INT64", [2], [1, None])),
        *(
            served.infer("plus", ("x", kind, [1], json.loads("[" * depth + "null" + "]" * depth)))
            for kind in ("INT64", "BYTES")
            for depth in (40, 70, 400)
        ),
    ]

    assert [reply.status for reply in replies] == [400] * len(replies)
    assert "instance 2 lacks 'b'" in replies[0].json["error"]


def test_a_table_for_onnx_with_a_default_and_a_map_as_its_only_output(served, models):
    graph = (
        "g (float[N, 2] x, float[1] k = {2}) => (seq(map(int64, float)) scores) "
        "{y = Mul(x, k) scores = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(y)}"
    )
    save_graph(models / "scores.onnx", graph)

    csv = served.post("/invocations/scores", b"a,b\n1,2", {"Content-Type": "text/csv"})
    maps = arrays_in(served.infer("scores", ("x", "FP32", [1, 2], [1, 2])))["scores"]

    assert csv.json["predictions"] == list(map(json.loads, maps)) == [{"0": 2, "1": 4}]


def test_a_loaders_frame_of_numbers_is_one_tensor_unless_columns_are_asked_for(served, models):
    serve = "import pandas\ndef load(path):\n"
    serve += "    return lambda rows: pandas.DataFrame(rows, columns=['a', 'b'])"
    write(models, {"frame/serve.py": serve, "frame/modelshelf.yaml": "loader: serve:load"})
    rows = "x", "FP32", [1, 2], [1, 2]

    assert arrays_in(served.infer("frame", rows))["output-0"].tolist() == [[1, 2]]
    assert arrays_in(served.infer("frame", rows, **asking("b")))["b"].tolist() == [2]


def test_torchscripts_own_methods(served, models):
    save_script(
        models / "two-ways/model.pt",
        "def forward(self, x):\n    return x\ndef embed(self, x):\n    return -x",
    )

    both = arrays_in(
        served.infer("two-ways", ("x", "FP32", [1], [2]), **asking("embed", "output-0"))
    )
    saving = served.post("/v1/models/two-ways:predict", {"inputs": [1], "method": "save"})

    assert {name: array.item() for name, array in both.items()} == {"embed": -2, "output-0": 2}
    assert (saving.status, "it has forward, embed" in saving.json["error"]) == (400, True)


def test_an_exported_program_tells_its_tensors_and_takes_them_by_name(served, models):
    import torch

    class Tagger(torch.nn.Module):
        def forward(self, ids, scale, *, mask):
            return {"sum": (ids * mask).sum(1) * scale, "any": mask.any(1)}

    rows = {0: torch.export.Dim("rows")}
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 3, dtype=torch.bool)
    shapes = {"ids": rows, "scale": None, "mask": rows}
    program = torch.export.export(Tagger(), (ids, 2), {"mask": mask}, dynamic_shapes=shapes)
    torch.export.save(program, place(models / "tagger/model.pt2"))

    assert tensors_of(served, "tagger") == [
        [("ids", "INT64", [-1, 3]), ("mask", "BOOL", [-1, 3])],
        [("sum", "INT64", [-1]), ("any", "BOOL", [-1])],
    ]
    answer = served.predict("tagger", [{"mask": [True, False, True], "ids": [1, 2, 4]}] * 2)
    assert answer.json == {"predictions": [{"sum": 10, "any": True}] * 2}


def test_bytes_are_as_in_tensorflow_serving(served, models):
    serve = "def load(path):\n    return lambda input: {'image_bytes': input, 'text': input}"
    write(models, {"echo/serve.py": serve, "echo/modelshelf.yaml": "loader: serve:load"})

    def echo(text):
        return served.post("/v1/models/echo:predict", {"inputs": {"b64": text}})

    assert echo("YW Jj\nZA").json["outputs"] == {"image_bytes": {"b64": "YWJjZA=="}, "text": "abcd"}
    for text in "-_-_AQIDBAUG", "YQ==YQ==", "é", "Y":
        assert (echo(text).status, "is not base64" in echo(text).json["error"]) == (400, True)
    assert base64.b64decode(echo("/+8=").json["outputs"]["text"]["b64"]) == b"\xff\xef"


def test_a_handler_gets_its_headers_and_fields_and_sets_its_type(served, models):
    write(models, under("handler/1", handler_model(HANDLER)))
    part = '--b\r\nContent-Disposition: form-data; name="{}"; filename="f"\r\n\r\n{}\r\n'.format
    headers = {"X-Tenant": "acme", "Authorization": "Bearer ours"}

    for body, kind, fields in [
        (
            part("image", "I") + part("mask", "M") + "--b--",
            "multipart/form-data; boundary=b",
            {"image": b"I", "mask": b"M"},
        ),
        (part("image", "I") + "--b--", "multipart/form-data; boundary=b", {"image": b"I"}),
        ("image=I%21&mask=M", "application/x-www-form-urlencoded", {"image": b"I!", "mask": b"M"}),
        ("I", "image/png", {"body": b"I"}),
    ]:
        reply = served.post("/predictions/handler?k=3", body, headers | {"Content-Type": kind})

        assert (reply.headers["Content-Type"], reply.headers["X-Seen"]) == ("image/png", "acme")
        assert reply.json.decode() == repr(({"k": b"3"} | fields, None))

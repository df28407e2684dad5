"""Small real models, saved by their own libraries."""

import numpy


def network(seed=0, width=8):
    import torch

    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, width), torch.nn.Linear(width, width), torch.nn.Linear(width, 2)
    return torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], layers[2]).eval()


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_exported(module, path):
    import torch

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=(batch,))
    torch.export.save(program, place(path))


def save_onnx(path, weights):
    """y = x @ weights"""
    import onnx
    from onnx import helper

    inputs, outputs = weights.shape
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", inputs])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", outputs])],
        [onnx.numpy_helper.from_array(weights.astype(numpy.float32), "w")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, place(path))


def trained(estimator):
    """On a table of four columns and two classes. Returns the table too."""
    rows = numpy.random.default_rng(0).normal(size=(200, 4))
    return estimator.fit(rows, rows[:, 0] + rows[:, 1] * rows[:, 2] > 0), rows[:6]

"""Runs the example of a model's settings, which must get an answer before the model serves."""

from typing import Any

from .._protocols.bodies import MLFLOW_KEYS, request_in, with_bytes
from .._protocols.payloads import Instances, Request, Table
from ._base import RuntimeModel, run_batch


def run_example(model: RuntimeModel, name: str, is_batched: bool) -> None:
    """The example is an input, or a whole request as `:predict` or `/invocations` takes it."""
    if model._settings.example is None:
        return
    signature, request = model._signature, _request(model, with_bytes(model._settings.example))
    input = request.payload
    is_request = isinstance(input, Instances | Table)
    if is_request or signature.kind != "other":  # A loader's function may do without NumPy.
        from .._protocols.inputs import model_input

        input = model_input(signature, input)
    call = signature.call(request.method, request.parameters)
    if is_batched and signature.kind == "other":
        items = input if is_request and isinstance(input, list) else [input]
        run_batch([model] * (len(items) or 1), items, call, name)
    else:
        model._predict(input, call)


def _request(model: RuntimeModel, example: Any) -> Request:
    keys = example.keys() if isinstance(example, dict) else set()
    is_body = not keys.isdisjoint(MLFLOW_KEYS) and keys.isdisjoint(model._signature.inputs)
    is_body &= keys <= {*MLFLOW_KEYS, "method", "parameters", "params", "signature_name"}
    return request_in(example, MLFLOW_KEYS) if is_body else Request(example)

"""Between what inference requests carry and what models take and give."""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from traceback import walk_tb
from typing import Any

import numpy

from modelshelf_sidecar.contract.errors import BadRequest

# torch has one error for all, so only its words tell a caller's mistake from a fault.
_ABOUT_THE_INPUT = re.compile(
    r"shape|dtype|dimension|size of tensor|size mismatch|argument|scalar type|out of range"
    r"|expected input|guard failed|missing value",
    re.IGNORECASE,
)
_ABOUT_THE_GPU = re.compile("CUDA error|cuDNN|CUBLAS")
_LIBRARIES_OWN = ("InvalidArgument", "PipelineException")  # of ONNX Runtime and transformers
_TEXT_TASKS = (
    "text-classification",
    "token-classification",
    "text-generation",
    "fill-mask",
    "feature-extraction",
)


def are_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(r, Mapping) for r in value)


def columns(rows: list[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {key: [row.get(key) for row in rows] for key in {k: None for row in rows for k in row}}


def as_rows(output: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(output, row, strict=True)) for row in zip(*output.values(), strict=False)]


def texts_if_possible(array: Any) -> Any:
    """Lists of text are what a pipeline takes."""
    with suppress(UnicodeDecodeError):
        decode = numpy.vectorize(lambda s: s.decode() if isinstance(s, bytes) else s, [object])
        return decode(array).tolist()
    return array


def without_paths(task: str | None, input: Any) -> Any:
    """Makes a request's input safe for a pipeline with this task.

    A pipeline for images or sound takes a text for a path or an address, and would open it.
    """
    if task in _TEXT_TASKS:
        return input
    if isinstance(input, list | tuple) or getattr(input, "dtype", None) == "O":
        return [without_paths(task, item) for item in input]
    if isinstance(input, bytes) and not str(task).startswith(("audio", "automatic")):
        return f"data:image/*;base64,{base64.b64encode(input).decode()}"
    if isinstance(input, str | Mapping):
        raise BadRequest(
            f"a pipeline for {task} takes a file's bytes here, and no path or address: "
            'send them as the body, as BYTES, or as {"b64": ...}'
        )
    return input


def plain(output: Any) -> Any:
    """What JSON can hold."""
    if isinstance(output, Mapping):
        return {str(key): plain(value) for key, value in output.items()}
    if isinstance(output, list | tuple):
        return list(map(plain, output))
    if isinstance(output, bytes):
        with suppress(UnicodeDecodeError):
            return output.decode()
        return {"b64": base64.b64encode(output).decode()}
    if not hasattr(output, "tolist"):
        return output
    is_plain = not str(getattr(output, "dtype", "object")).startswith(("object", "|S"))
    return output.tolist() if is_plain else plain(output.tolist())


def named_arrays(output: Any, lone_name: str | None) -> dict[str, Any]:
    """A model's output as tensors. `lone_name` is for an output that is one unnamed tensor."""
    output = columns(output) if are_rows(output) else output
    if not isinstance(output, Mapping):
        parts = output if isinstance(output, tuple) else [output]
        output = {f"output-{index}": part for index, part in enumerate(parts)}
        if lone_name and len(parts) == 1:
            output = {lone_name: parts[0]}
    return {str(name): _array(value) for name, value in output.items()}


def _array(value: Any) -> Any:
    """What is neither numbers nor texts comes as JSON."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat" in str(value.dtype) else value  # NumPy lacks that.
    try:
        array = numpy.asarray(value)
    except ValueError:  # Its rows differ in length.
        array = numpy.fromiter(value, object)
    if array.dtype.kind not in "SUO":
        return array
    # From the value again, since NumPy's texts lose a last NUL.
    items = (array if array.dtype.kind == "O" else numpy.asarray(value, object)).flat
    texts = (item if isinstance(item, str | bytes) else json.dumps(plain(item)) for item in items)
    return numpy.fromiter(texts, object).reshape(array.shape)


def as_bad_request(error: Exception) -> BadRequest | None:
    """None unless the model's error is about its input, as a ValueError is taken to be."""
    if isinstance(error, BadRequest):
        return error
    if isinstance(error, ValueError) or type(error).__name__ in _LIBRARIES_OWN:
        return BadRequest(str(error).partition("Stack trace:")[0].strip())  # XGBoost adds that.
    cause = str(error).strip().rpartition("\n")[2]  # TorchScript puts its code first.
    is_about_input = _ABOUT_THE_INPUT.search(cause) and not _ABOUT_THE_GPU.search(str(error))
    return BadRequest(cause) if is_about_input and _came_through_torch(error) else None


def _came_through_torch(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.startswith("torch.") for module in modules)

"""Tells a caller's mistake from a model's own failure, by the error that the model raised."""

import re
from traceback import walk_tb

from modelshelf_sidecar.contract.errors import BadRequest

from .messages import without_places
from .signature import Signature, Spec
from .tensors import DATATYPES

# These libraries have one error for all, so only its words can tell.
_ONE_ERROR_FOR_ALL = ("torch.", "onnxruntime.", "catboost", "lightgbm")
_ABOUT_THE_INPUT = re.compile(
    r"shape|dtype|dimension|size of tensor|size mismatch|argument|scalar type|out of range"
    r"|expected input|guard failed|missing value|bad value|invalid type|cannot convert"
    r"|failed to enforce|invalid param|prediction.?type|invalid value|invalid input|input size"
    r"|tree.*(interval|range|index)",
    re.IGNORECASE,
)
# A table has been held to the model's columns before the call, so if they do not fit, its steps
# do not fit each other.
_STEPS_DO_NOT_FIT = re.compile(
    r"features, but \w+ is expecting|feature names should match|Feature shape mismatch"
)
_ABOUT_THE_MODEL = re.compile(
    r"CUDA error|cuDNN|CUBLAS|not fitted|need to call fit|no trained model|ffmpeg was not found"
)
_NO_SUCH_VALUES = re.compile(r"Can only use \.\w+ accessor|^'list' object has no attribute")
_LIBRARIES_OWN = ("InvalidArgument", "PipelineException")  # of ONNX Runtime and transformers
_MAX_LISTED = 20


def callers_mistake(signature: Signature, error: Exception) -> BadRequest | None:
    """None if the model is to blame. A ValueError is taken to be about the input."""
    if isinstance(error, BadRequest):
        cause: str | None = str(error)
    elif _is_the_models(signature, error):
        return None
    else:
        cause = _about_the_input(signature, error)
        cause = cause and without_places(cause)
    if cause is None or signature.kind != "tensors" or not signature.inputs:
        return None if cause is None else BadRequest(cause)
    wanted = [_described(name, spec) for name, spec in signature.inputs.items()][:_MAX_LISTED]
    return BadRequest(f"the model takes {', '.join(wanted)}, and refused this input: {cause}")


def _is_the_models(signature: Signature, error: Exception) -> bool:
    if type(error).__name__ == "NotFittedError" or _ABOUT_THE_MODEL.search(str(error)):
        return True
    was_checked = signature.kind == "table" and bool(signature.inputs)
    return was_checked and bool(_STEPS_DO_NOT_FIT.search(str(error)))


def _about_the_input(signature: Signature, error: Exception) -> str | None:
    # In a user's own code, a TypeError is more likely a bug.
    is_wrong_type = isinstance(error, TypeError) and signature.kind not in ("other", "handler")
    if is_wrong_type or isinstance(error, ValueError) or type(error).__name__ in _LIBRARIES_OWN:
        return str(error).partition("Stack trace:")[0].strip()  # XGBoost adds that.
    if signature.kind == "table":
        if isinstance(error, KeyError) and not signature.inputs:  # Nothing has checked its columns.
            return f"the model looks for the column {error}, which was not given"
        if isinstance(error, OverflowError) or _NO_SUCH_VALUES.search(str(error)):
            return f"a column has values of another kind than the model takes: {error}"
    lines = str(error).strip()
    cause = lines.rpartition("\n")[2] if "TorchScript" in lines else lines  # Its code comes first.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    if signature.kind == "images" and any(module.startswith("PIL.") for module in modules):
        return f"the image cannot be read: {cause}"
    is_theirs = any(module.startswith(_ONE_ERROR_FOR_ALL) for module in modules)
    is_theirs |= any(kind.__name__ == "MlflowException" for kind in type(error).__mro__)
    return cause if is_theirs and _ABOUT_THE_INPUT.search(cause) else None


def _described(name: str, spec: Spec) -> str:
    shape = "any shape" if spec.shape is None else f"the shape {list(spec.shape)}"
    return f"{name!r} as {DATATYPES.get(spec.dtype, spec.dtype)} of {shape}"

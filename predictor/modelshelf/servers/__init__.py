"""The cache in front of a model server: `Predictor(runtime=Triton(...))` and its like."""

import importlib
from typing import TYPE_CHECKING, Any

from modelshelf_sidecar.contract.errors import BadRequest

if TYPE_CHECKING:
    from ._kserve import KServeRepository
    from ._ray import RayServeReplica
    from ._tensorflow_serving import TensorFlowServing
    from ._torchserve import TorchServe
    from ._torchserve_in_process import TorchServeHandlers
    from ._triton import Triton

__all__ = [
    "KServeRepository",
    "RayServeReplica",
    "TensorFlowServing",
    "TorchServe",
    "TorchServeHandlers",
    "Triton",
]

_MODULES_AND_EXTRAS = {
    "KServeRepository": ("_kserve", "kserve"),
    "RayServeReplica": ("_ray", "ray"),
    "TensorFlowServing": ("_tensorflow_serving", "tensorflow-serving"),
    "TorchServe": ("_torchserve", "torchserve"),
    "TorchServeHandlers": ("_torchserve_in_process", "torchserve"),
    "Triton": ("_triton", "triton"),
}


def __getattr__(name: str) -> Any:
    """Each is imported when it is asked for, since some bring a whole framework."""
    if name not in _MODULES_AND_EXTRAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra = _MODULES_AND_EXTRAS[name]
    try:
        return getattr(importlib.import_module(f".{module}", __name__), name)
    except ModuleNotFoundError as missing:
        raise BadRequest(
            f"{name} needs {missing.name}: pip install 'modelshelf[{extra}]'"
        ) from None

"""A predictor as the model repository of KServe's ModelServer."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import kserve
import numpy
from kserve import errors as kserve_errors
from kserve.model import InferenceModel, InferenceVerb
from kserve.utils.numpy_codec import from_np_dtype
from kserve.utils.utils import generate_uuid

from modelshelf_sidecar.contract import errors

from .. import _calls
from ..predictor import Predictor

_WORTH_A_RETRY = (
    errors.CacheFull,
    errors.ModelNotReady,
    errors.ServerUnavailable,
    errors.SidecarUnavailable,
    errors.UpstreamError,
)


class KServeRepository(kserve.ModelRepository):  # type: ignore[misc]
    """For `ModelServer(registered_models=…)`. Every model of the predictor's source is in it."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self._predictor = predictor

    def get_model(self, name: str) -> Any:
        return self.models.get(name) or _OnDemand(name, self._predictor)

    def get_models(self) -> dict[str, Any]:
        """Those that are loaded: KServe asks on its event loop, where no bucket can be listed."""
        return {name: self.get_model(name) for name in (*self.models, *self._loaded())}

    async def is_model_ready(self, name: str) -> bool:
        """Whether a request could be served. It loads nothing."""
        if name in self.models:
            return bool(await super().is_model_ready(name))
        if not self._predictor._memory.copy_for((name, None)):
            with _in_kserves_terms(name), suppress(errors.UpstreamError):  # It may be cached.
                try:
                    await asyncio.to_thread(self._predictor._transport.run, _calls.model(name))
                except errors.BadRequest:
                    raise kserve_errors.ModelNotFound(name) from None
        return True

    async def load(self, name: str) -> bool:
        """A model that is loaded already is refreshed."""
        is_loaded = name in self._loaded()
        await asyncio.to_thread(
            self._predictor.refresh if is_loaded else self._predictor.load, name
        )
        return True

    def unload(self, name: str) -> None:
        """From memory alone, since KServe unloads all as it stops."""
        if name not in self._loaded():
            super().unload(name)
            return
        with suppress(errors.ModelInUse):
            self._predictor._memory.evict(name, "all")

    def _loaded(self) -> list[str]:
        return sorted({name for (name, _), _ in self._predictor._memory.serving()})


class _OnDemand(InferenceModel):  # type: ignore[misc]
    def __init__(self, name: str, predictor: Predictor) -> None:
        super().__init__(name)
        self.ready, self._predictor = True, predictor

    async def __call__(
        self, body: Any, headers: Any = None, verb: Any = InferenceVerb.PREDICT
    ) -> tuple[Any, dict[str, str]]:
        with _in_kserves_terms(self.name):
            async with self._predictor._holding(self.name) as resident:
                if isinstance(resident.model, InferenceModel):  # The user's own, from a loader=.
                    answer: tuple[Any, dict[str, str]] = await resident.model(body, headers, verb)
                    return answer
                if verb != InferenceVerb.PREDICT:
                    raise NotImplementedError("only a kserve.Model of your own can explain")
                output = await self._predictor._acall(resident, _input(body), None)
        if isinstance(body, kserve.InferRequest):
            return _response(body, self.name, resident.lease.version, output), {}
        return {"predictions": _plain(output)}, {}


def _input(body: Any) -> Any:
    if isinstance(body, kserve.InferRequest):
        arrays = {tensor.name: _array(tensor) for tensor in body.inputs}
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays
    if not isinstance(body, dict) or not {"instances", "inputs"} & body.keys():
        raise errors.BadRequest('send JSON with "instances" or "inputs"')
    return body.get("instances", body.get("inputs"))


def _array(tensor: Any) -> Any:
    array = tensor.as_numpy()
    if tensor.datatype != "BYTES":
        return array
    with suppress(UnicodeDecodeError):  # Text is what a pipeline takes.
        return numpy.vectorize(lambda s: s.decode() if isinstance(s, bytes) else s, [object])(
            array
        ).tolist()
    return array


def _plain(output: Any) -> Any:
    if isinstance(output, Mapping):
        return {str(key): _plain(value) for key, value in output.items()}
    if isinstance(output, list | tuple):
        return list(map(_plain, output))
    if isinstance(output, bytes):
        return output.decode(errors="replace")
    if not hasattr(output, "tolist"):
        return output
    is_plain = str(getattr(output, "dtype", "object")) != "object"
    return output.tolist() if is_plain else _plain(output.tolist())


def _response(request: Any, name: str, version: int, output: Any) -> Any:
    if isinstance(output, list) and output and all(isinstance(row, Mapping) for row in output):
        output = {key: [row[key] for row in output] for key in output[0]}
    if not isinstance(output, Mapping):
        parts = output if isinstance(output, tuple) else [output]
        output = {f"output-{index}": part for index, part in enumerate(parts)}
    tensors = []
    for key, value in output.items():
        array = numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        array = array.astype(object) if array.dtype.kind in "SU" else array
        tensors.append(kserve.InferOutput(str(key), list(array.shape), from_np_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array, binary_data=request.use_binary_outputs)
    return kserve.InferResponse(
        request.id or generate_uuid(),
        name,
        tensors,
        model_version=str(version),
        use_binary_outputs=request.use_binary_outputs,
        requested_outputs=request.request_outputs,
    )


@contextmanager
def _in_kserves_terms(name: str) -> Iterator[None]:
    try:
        yield
    except errors.ModelNotFound:
        raise kserve_errors.ModelNotFound(name) from None
    except errors.BadRequest as error:
        raise kserve_errors.InvalidInput(str(error)) from None
    except _WORTH_A_RETRY as error:
        raise kserve_errors.ModelNotReady(name, str(error)) from None
    except errors.ModelShelfError as error:
        raise kserve_errors.InferenceError(str(error)) from None

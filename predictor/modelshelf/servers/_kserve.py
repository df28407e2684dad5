"""A predictor as the model repository of KServe's ModelServer."""

import asyncio
import base64
import json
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
from ..runtimes._tensors import TensorModel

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
                with _blaming_the_input():
                    input = _input(body)
                    if in_rows := isinstance(resident.model, TensorModel) and _are_rows(input):
                        input = _columns(input)
                    output = await self._predictor._acall(resident, input, None)
        if isinstance(body, kserve.InferRequest):
            return _response(body, self.name, resident.lease.version, output), {}
        if isinstance(output := _plain(output), dict) and in_rows:
            output = [
                dict(zip(output, row, strict=True)) for row in zip(*output.values(), strict=False)
            ]
        return {"predictions": output}, {}


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(r, Mapping) for r in value)


def _columns(rows: list[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {key: [row.get(key) for row in rows] for key in {k: None for row in rows for k in row}}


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
        with suppress(UnicodeDecodeError):
            return output.decode()
        return {"b64": base64.b64encode(output).decode()}
    if not hasattr(output, "tolist"):
        return output
    is_plain = str(getattr(output, "dtype", "object")) != "object"
    return output.tolist() if is_plain else _plain(output.tolist())


def _response(request: Any, name: str, version: int, output: Any) -> Any:
    output, asked = _columns(output) if _are_rows(output) else output, request.request_outputs or []
    if not isinstance(output, Mapping):
        parts = output if isinstance(output, tuple) else [output]
        output = {f"output-{index}": part for index, part in enumerate(parts)}
        if len(parts) == len(asked) == 1:  # A lone output has lost its name.
            output = {asked[0].name: parts[0]}
    tensors = []
    for key, value in output.items():
        array = _output_array(value)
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


def _output_array(value: Any) -> Any:
    """What is neither numbers nor texts comes as JSON."""
    try:
        array = numpy.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError:  # Its rows differ in length.
        array = numpy.fromiter(value, object)
    if array.dtype.kind not in "SUO":
        return array
    texts = (
        i if isinstance(i, str | bytes) else json.dumps(_plain(i))
        for i in array.astype(object).flat
    )
    return numpy.fromiter(texts, object).reshape(array.shape)


@contextmanager
def _blaming_the_input() -> Iterator[None]:
    """NumPy and scikit-learn raise ValueError for a wrong shape, and ONNX Runtime its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ValueError) or type(error).__name__ == "InvalidArgument":
            raise errors.BadRequest(str(error)) from error
        raise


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

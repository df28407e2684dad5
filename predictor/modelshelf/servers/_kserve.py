"""A predictor as the model repository of KServe's ModelServer."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import kserve
import numpy
from kserve import errors as kserve_errors
from kserve.model import InferenceModel, InferenceVerb
from kserve.utils.numpy_codec import from_np_dtype
from kserve.utils.utils import generate_uuid

from modelshelf_sidecar.contract import errors

from .._inference import answer_in_json, answer_in_tensors, serving
from .._models.host import ModelHandle, ModelHost
from .._models.jobs import ModelFailed
from .._protocols.bodies import PREDICT_KEYS, request_in, with_bytes
from .._protocols.messages import for_callers
from .._protocols.payloads import NamedTensors, Request
from ..predictor import Predictor, host_of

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
        self._predictor = predictor  # A predictor that nothing refers to closes itself.
        self._host = host_of(predictor)

    def get_model(self, name: str) -> Any:
        return self.models.get(name) or _OnDemand(name, self._host)

    def get_models(self) -> dict[str, Any]:
        """Those that are loaded: KServe asks on its event loop, where no bucket can be listed."""
        return {name: self.get_model(name) for name in (*self.models, *self._host.loaded())}

    async def is_model_ready(self, name: str) -> bool:
        """Whether a request could be served. It loads nothing."""
        if name in self.models:
            return bool(await super().is_model_ready(name))
        if not self._host.is_loaded(name):
            with _in_kserves_terms(name), suppress(errors.UpstreamError):  # It may be cached.
                try:
                    await self._host.versions(name)
                except errors.BadRequest:
                    raise kserve_errors.ModelNotFound(name) from None
        return True

    async def load(self, name: str) -> bool:
        await self._host.load(name)
        return True

    def unload(self, name: str) -> None:
        """From memory alone, since KServe unloads all as it stops."""
        if name not in self._host.loaded():
            super().unload(name)
            return
        with suppress(errors.ModelInUse):
            self._host.unload(name)


class _OnDemand(InferenceModel):  # type: ignore[misc]
    def __init__(self, name: str, host: ModelHost) -> None:
        super().__init__(name)
        self.ready, self._host = True, host

    async def __call__(
        self, body: Any, headers: Any = None, verb: Any = InferenceVerb.PREDICT
    ) -> tuple[Any, dict[str, str]]:
        with _in_kserves_terms(self.name):
            async with self._host.hold(self.name) as model:
                if (own := model.object_if(InferenceModel)) is not None:  # It came from a loader=.
                    answer: tuple[Any, dict[str, str]] = await own(body, headers, verb)
                    return answer
                if verb != InferenceVerb.PREDICT:
                    raise NotImplementedError("only a kserve.Model of your own can explain")
                return await _answer(model, self.name, body), {}


async def _answer(model: ModelHandle, name: str, body: Any) -> Any:
    try:
        if isinstance(body, kserve.InferRequest):
            return await _infer(model, name, body)
        return {"predictions": await model.run(serving, answer_in_json, _request(model, body))}
    except ModelFailed as error:
        cause = error.__cause__  # A loader's function may raise KServe's own errors.
        if type(cause).__module__ == kserve_errors.__name__ or type(cause) is NotImplementedError:
            raise cause or error from None
        raise


def _request(model: ModelHandle, body: Any) -> Request:
    """A loader's function gets the JSON as KServe gives it, and as one item of a batch."""
    if model.description.signature.kind not in ("other", "handler"):
        return request_in(with_bytes(body), PREDICT_KEYS)
    if isinstance(body, dict) and not body.keys().isdisjoint(PREDICT_KEYS):
        call = {key: body.get(key) for key in ("method", "parameters")}
        body = call | {"inputs": body.get("instances", body.get("inputs"))}
    return request_in(body, PREDICT_KEYS)


async def _infer(model: ModelHandle, name: str, request: Any) -> Any:
    parameters = _parameters(request)
    tensors = NamedTensors(
        {tensor.name: _array(tensor) for tensor in request.inputs},
        {tensor.name: _parameters(tensor).get("content_type") for tensor in request.inputs},
        are_columns=parameters.get("content_type") == "pd",
        may_be_numbered=model.description.signature.kind != "other",
    )
    asked, outputs = [output.name for output in request.request_outputs or ()], []
    arrays = await model.run(serving, answer_in_tensors, tensors, parameters, asked)
    for key, array in arrays.items():
        outputs.append(kserve.InferOutput(key, list(array.shape), from_np_dtype(array.dtype)))
        outputs[-1].set_data_from_numpy(array, binary_data=request.use_binary_outputs)
    return kserve.InferResponse(
        request.id or generate_uuid(),
        name,
        outputs,
        model_version=str(model.description.version),
        use_binary_outputs=request.use_binary_outputs,
        requested_outputs=request.request_outputs,
    )


def _array(tensor: Any) -> Any:
    """Texts as bytes, as the gateway reads them."""
    try:
        array = tensor.as_numpy()
    except (ValueError, TypeError, OverflowError) as error:
        raise errors.BadRequest(f"the tensor {tensor.name!r:.80} cannot be read: {error}") from None
    if tensor.datatype != "BYTES":
        return array
    items = (item.encode() if isinstance(item, str) else item for item in array.flat)
    return numpy.fromiter(items, object).reshape(array.shape)


def _parameters(message: Any) -> dict[str, Any]:
    """Over gRPC, each value is a message with one field set."""
    return {
        name: value.ListFields()[0][1] if hasattr(value, "ListFields") else value
        for name, value in (message.parameters or {}).items()
    }


@contextmanager
def _in_kserves_terms(name: str) -> Iterator[None]:
    try:
        yield
    except errors.ModelNotFound:
        raise kserve_errors.ModelNotFound(name) from None
    except errors.BadRequest as error:
        raise kserve_errors.InvalidInput(str(error)) from None
    except _WORTH_A_RETRY as error:
        raise kserve_errors.ModelNotReady(name, for_callers(error, name)) from error
    except errors.ModelShelfError as error:
        raise kserve_errors.InferenceError(for_callers(error, name)) from error

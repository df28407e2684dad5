"""A predictor as the model repository of KServe's ModelServer."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import kserve
from kserve import errors as kserve_errors
from kserve.model import InferenceModel, InferenceVerb
from kserve.utils.numpy_codec import from_np_dtype
from kserve.utils.utils import generate_uuid

from modelshelf_sidecar.contract import errors

from .._models.host import ModelHost
from .._protocols.payloads import (
    are_rows,
    as_bad_request,
    as_rows,
    columns,
    named_arrays,
    plain,
    texts_if_possible,
)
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
                with _blaming_the_input():
                    input = _input(body)
                    if in_rows := model.description.takes_tensors and are_rows(input):
                        input = columns(input)
                    output = await model.call(input)
        if isinstance(body, kserve.InferRequest):
            return _response(body, self.name, model.description.version, output), {}
        if isinstance(output := plain(output), dict) and in_rows:
            output = as_rows(output)
        return {"predictions": output}, {}


def _input(body: Any) -> Any:
    if isinstance(body, kserve.InferRequest):
        arrays = {tensor.name: _array(tensor) for tensor in body.inputs}
        return next(iter(arrays.values())) if len(arrays) == 1 else arrays
    if not isinstance(body, dict) or not {"instances", "inputs"} & body.keys():
        raise errors.BadRequest('send JSON with "instances" or "inputs"')
    return body.get("instances", body.get("inputs"))


def _array(tensor: Any) -> Any:
    array = tensor.as_numpy()
    return texts_if_possible(array) if tensor.datatype == "BYTES" else array


def _response(request: Any, name: str, version: int, output: Any) -> Any:
    asked, tensors = request.request_outputs or [], []
    for key, array in named_arrays(output, asked[0].name if len(asked) == 1 else None).items():
        tensors.append(kserve.InferOutput(key, list(array.shape), from_np_dtype(array.dtype)))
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
def _blaming_the_input() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if mistake := as_bad_request(error):
            raise mistake from None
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

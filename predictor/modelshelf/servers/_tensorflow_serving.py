"""TensorFlow Serving, over gRPC.

A reload that brings a new name holds the server's one lock until that has loaded, however long
it takes. New versions of a known name load in the background. So the server gets one name, which
an empty model keeps alive, and each revision is a version of it with a number of its own.
"""

import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import tensorflow
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    InvalidModel,
    ModelShelfError,
    ServerUnavailable,
)

from .._protocols.signature import Call, Spec
from .._sidecar.lease_tree import LeaseTree
from ..runtimes._mirror import Mirror
from ..runtimes._tensorflow import choose_signature, spec_of
from ..runtimes._tensors import SpecifiedModel, Tensors
from ._driver import UNLOAD_SECONDS, ModelServer, NotLoaded, Registration
from ._http import parse_server

NAME = "modelshelf"

_ANCHOR = 0
_QUICK_SECONDS = 30
_FLUSH_SECONDS = 10
_STATES = get_model_status_pb2.ModelVersionStatus
_CHANNEL = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 200),  # The usual two minutes would outlast a restart.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.enable_http_proxy", 0),
]


class TensorFlowServing(ModelServer):
    """`address` is the server's gRPC port, and it must see `folder` under the same path."""

    def __init__(
        self,
        address: str = "localhost:8500",
        *,
        folder: str | os.PathLike[str],
        signature: str | None = None,
        max_models: int | None = None,
        load_timeout: float = 300,
        call_timeout: float = 300,
    ) -> None:
        _, target = parse_server(address, "localhost:8500")
        what = f"TensorFlow Serving at {target}"
        super().__init__(what, folder, max_models, load_timeout, call_timeout)
        self._signature = signature
        channel = grpc.insecure_channel(target, _CHANNEL)
        self._models = model_service_pb2_grpc.ModelServiceStub(channel)
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._listed: set[int] = set()
        self._listing = threading.Lock()
        self._numbering, self._last_number = threading.Lock(), 0

    def _name_for(self, files: LeaseTree) -> str:
        """Never the same twice, since the server remembers how a version ended."""
        with self._numbering:
            self._last_number = max(self._last_number + 1, time.time_ns() // 1000)
            return str(self._last_number)

    def _lay_out(self, registration: Registration) -> None:
        if not (registration.lease.path / "saved_model.pb").is_file():
            raise InvalidModel("it has no saved_model.pb, and TensorFlow Serving takes only that")
        Mirror().add(registration.lease.path, registration.folder)

    def _register(self, registration: Registration) -> "_ServedModel":
        version = int(registration.name)
        self._reload(add=version)

        def has_settled() -> bool:
            if (state := self._state(version)) is None:
                if self._state(_ANCHOR) is None:  # It has restarted meanwhile.
                    self._reload()
                return False
            if state.state == _STATES.END:
                cause = state.status.error_message or "it was unloaded"
                raise InvalidModel(f"TensorFlow Serving says: {cause:.2000}")
            return bool(state.state == _STATES.AVAILABLE)

        if not self._wait(has_settled, self._load_timeout):
            raise self._hung()
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=_spec(version), metadata_field=["signature_def"]
        )
        with self._explained():
            answer = self._predictions.GetModelMetadata(request, timeout=_QUICK_SECONDS)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        answer.metadata["signature_def"].Unpack(signatures)
        chosen = choose_signature(signatures.signature_def, self._signature, "signature=")
        return _ServedModel(self, registration, chosen, signatures.signature_def[chosen])

    def _unregister(self, name: str) -> None:
        def is_gone() -> bool:
            state = self._state(int(name))
            if state and state.state == _STATES.LOADING:  # Nothing stops a load that has begun.
                raise self._hung()
            # One that is delisted before its load began is dropped with no word of that.
            is_flushed = state and state.state == _STATES.START and time.monotonic() > flushed_by
            return state is None or is_flushed or state.state == _STATES.END

        self._reload(drop=int(name))
        flushed_by = time.monotonic() + _FLUSH_SECONDS
        if not self._wait(is_gone, UNLOAD_SECONDS):
            raise self._no_answer(f"it is still unloading version {name}")

    def _reload(self, add: int | None = None, drop: int | None = None) -> None:
        """Each reload replaces the whole list, so they must arrive in order."""
        with self._listing:
            self._listed = (self._listed | {add or _ANCHOR}) - {drop, _ANCHOR}
            self._make_anchor()
            if self._state(_ANCHOR) is None:
                self._send(set())
            self._send(self._listed)

    def _make_anchor(self) -> None:
        if not (anchor := self._folder / str(_ANCHOR)).exists():
            shutil.rmtree(draft := self._folder / ".modelshelf.anchor", ignore_errors=True)
            tensorflow.saved_model.save(tensorflow.Module(), str(draft))
            draft.rename(anchor)

    def _send(self, versions: set[int]) -> None:
        request = model_management_pb2.ReloadConfigRequest()
        request.config.model_config_list.config.add(
            name=NAME,
            base_path=str(self._folder),
            model_platform="tensorflow",
            model_version_policy={"specific": {"versions": sorted({_ANCHOR, *versions})}},
        )
        try:
            with self._explained():
                status = self._models.HandleReloadConfigRequest(
                    request, timeout=_QUICK_SECONDS
                ).status
            if status.error_code:
                raise ModelShelfError(status.error_message)
        except ModelShelfError as error:
            raise ServerUnavailable(
                f"{self._what} did not take the list of models ({error}): "
                f"check that it runs, and sees {self._folder} under that path"
            ) from None

    def _state(self, version: int) -> Any:
        """None if the server has not heard of it."""
        request = get_model_status_pb2.GetModelStatusRequest(model_spec=_spec(version))
        try:
            with self._explained():
                answer = self._models.GetModelStatus(request, timeout=_QUICK_SECONDS)
        except NotLoaded:
            return None
        return answer.model_version_status[0]

    def _predict(self, version: int, signature: str, tensors: Tensors) -> dict[str, Any]:
        request = predict_pb2.PredictRequest(model_spec=_spec(version, signature))
        for name, array in tensors.items():
            request.inputs[name].CopyFrom(tensorflow.make_tensor_proto(array))
        with self._explained(on_timeout=self._too_slow()):
            answer = self._predictions.Predict(request, timeout=self._call_timeout)
        return {
            name: tensorflow.make_ndarray(answer.outputs[name]) for name in sorted(answer.outputs)
        }

    @contextmanager
    def _explained(self, on_timeout: ModelShelfError | None = None) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
            if code == grpc.StatusCode.NOT_FOUND and NAME in details:
                raise NotLoaded from None
            if code == grpc.StatusCode.DEADLINE_EXCEEDED and on_timeout:
                raise on_timeout from None
            if code.name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "CANCELLED"):
                raise self._no_answer(code.name) from None
            kind = BadRequest if code == grpc.StatusCode.INVALID_ARGUMENT else ModelShelfError
            raise kind(f"TensorFlow Serving says: {details:.2000}") from None


class _ServedModel(SpecifiedModel):
    def __init__(
        self, server: TensorFlowServing, registration: Registration, signature: str, described: Any
    ) -> None:
        self._server, self._registration, self._name = server, registration, signature
        self._specify(_specs(described.inputs), _specs(described.outputs))

    def _run_named(self, tensors: Tensors, call: Call) -> dict[str, Any]:
        server, version = self._server, int(self._registration.name)
        return server._call(
            self._registration, lambda: server._predict(version, self._name, tensors)
        )


def _specs(tensors: Any) -> dict[str, Spec]:
    return {
        name: spec_of(tensors[name].dtype, tensors[name].tensor_shape) for name in sorted(tensors)
    }


def _spec(version: int, signature: str = "") -> dict[str, Any]:
    return {"name": NAME, "version": {"value": version}, "signature_name": signature}

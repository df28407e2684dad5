"""A stand-in for TensorFlow Serving, as a program: `python -m support.tf_serving PORT`.

It has the real stubs, runs real SavedModels, and keeps the real server's traps. A model with the
file assets.extra/hang never finishes loading.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

STATES = get_model_status_pb2.ModelVersionStatus
POLL_SECONDS = 0.1


class Server:
    def __init__(self):
        self._configs, self._reloading, self._loading = {}, threading.Lock(), threading.Lock()
        self._states = {}  # by name and version. An END stays for good.
        self._aspired, self._loaded = set(), {}
        threading.Thread(target=self._poll, daemon=True).start()

    def HandleReloadConfigRequest(self, request, context):
        configs = {config.name: config for config in request.config.model_config_list.config}
        with self._reloading:  # One lock, and no timeout.
            new, earlier = configs.keys() - self._configs.keys(), dict(self._states)
            self._configs = configs  # What is left out unloads.
            for name in new:
                while not (settled := self._settled(name, earlier)):
                    time.sleep(0.01)
                if settled.state == STATES.END:
                    context.abort(grpc.StatusCode.UNKNOWN, "1 servable(s) did not become available")
        return model_management_pb2.ReloadConfigResponse()

    def GetModelStatus(self, request, context):
        states = [
            s for (name, _), s in list(self._states.items()) if name == request.model_spec.name
        ]
        if request.model_spec.HasField("version"):
            states = [s for s in states if s.version == request.model_spec.version.value]
        if not states:
            message = f"Could not find any versions of model {request.model_spec.name}"
            context.abort(grpc.StatusCode.NOT_FOUND, message)
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=states)

    def GetModelMetadata(self, request, context):
        if list(request.metadata_field) != ["signature_def"]:
            context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, "must specify at least one metadata_field"
            )
        answer = get_model_metadata_pb2.GetModelMetadataResponse()
        signatures = self._servable(request, context)[1]
        answer.metadata["signature_def"].Pack(
            get_model_metadata_pb2.SignatureDefMap(signature_def=signatures)
        )
        return answer

    def Predict(self, request, context):
        model, _ = self._servable(request, context)
        inputs = {
            name: tf.constant(tf.make_ndarray(proto)) for name, proto in request.inputs.items()
        }
        try:
            outputs = model.signatures[request.model_spec.signature_name or "serving_default"](
                **inputs
            )
        except (TypeError, tf.errors.InvalidArgumentError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:500])
        return predict_pb2.PredictResponse(
            outputs={n: tf.make_tensor_proto(t) for n, t in outputs.items()}
        )

    Classify = Regress = MultiInference = PredictStreamed = None

    def _servable(self, request, context):
        key = request.model_spec.name, request.model_spec.version.value
        if key not in self._loaded:
            context.abort(
                grpc.StatusCode.NOT_FOUND, f"Servable not found for request: Specific{key}"
            )
        return self._loaded[key]

    def _settled(self, name, earlier):
        changed = (
            s
            for key, s in list(self._states.items())
            if key[0] == name and s is not earlier.get(key)
        )
        return next((s for s in changed if s.state in (STATES.AVAILABLE, STATES.END)), None)

    def _poll(self):
        while True:
            time.sleep(POLL_SECONDS)
            configs = list(self._configs.values())
            if not all(Path(config.base_path).is_dir() for config in configs):
                continue  # One missing base path stops the poll for all.
            folders = {
                (config.name, version): folder
                for config in configs
                for version in config.model_version_policy.specific.versions
                if (folder := Path(config.base_path, str(version))).is_dir()
            }
            for key in folders.keys() - self._aspired:
                self._set(key, STATES.LOADING)
                threading.Thread(target=self._load, args=(key, folders[key]), daemon=True).start()
            self._aspired = set(folders)
            for key, state in list(self._states.items()):
                if state.state == STATES.UNLOADING:
                    self._set(key, STATES.END)
                elif key not in folders and self._loaded.pop(key, None):
                    self._set(key, STATES.UNLOADING)

    def _load(self, key, folder):
        if (folder / "assets.extra/hang").exists():
            return
        try:
            with self._loading:
                saved = saved_model_pb2.SavedModel.FromString(
                    (folder / "saved_model.pb").read_bytes()
                )
                self._loaded[key] = (
                    tf.saved_model.load(str(folder)),
                    saved.meta_graphs[0].signature_def,
                )
        except Exception as error:
            self._set(key, STATES.END, status={"error_code": 2, "error_message": str(error)})
        else:
            self._set(key, STATES.AVAILABLE)

    def _set(self, key, state, **more):
        self._states[key] = STATES(version=key[1], state=state, **more)


if __name__ == "__main__":
    unlimited = [("grpc.max_receive_message_length", -1)]
    server, service = grpc.server(ThreadPoolExecutor(32), options=unlimited), Server()
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(service, server)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, server)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()

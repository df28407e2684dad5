"""Model servers as processes on loopback, each with a model that answers with a number."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy

from .helpers import accepts, free_port, read, until, write


class _Server:
    can_stop = True

    def __init__(self, scratch):
        self.scratch, self.folder, self.port = scratch, scratch / "served", free_port()
        self.folder.mkdir()
        self.address, self._process = f"127.0.0.1:{self.port}", None

    def start(self):
        command, env = self.command()
        with (self.scratch / "log").open("a") as log:
            self._process = subprocess.Popen(
                map(str, command),
                env=os.environ | env,
                cwd=self.scratch,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        until(lambda: self._process.poll() is not None or self._is_up(), seconds=120)
        assert self._process.poll() is None, (self.scratch / "log").read_text()
        return self

    def stop(self):
        """With the workers that it has started."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            until(lambda: not accepts(self.port))
        self._process = None

    def runtime(self, **options):
        from modelshelf import servers

        return getattr(servers, type(self).__name__)(self.address, **self.options | options)

    @property
    def options(self):
        return {"folder": str(self.folder)}

    def _is_up(self):
        return accepts(self.port)


def _json(url, body=None):
    with urllib.request.urlopen(url, body) as answer:
        return json.load(answer)


class Triton(_Server):
    CONFIG = """
        name: "%s"  backend: "python"  max_batch_size: 0
        input [{ name: "x" data_type: TYPE_FP32 dims: [-1] }]
        output [{ name: "y" data_type: TYPE_FP32 dims: [-1] }]
        instance_group [{ kind: KIND_CPU }]
    """
    CODE = """
import os, time, triton_python_backend_utils as pb
{start}
class TritonPythonModel:
    def execute(self, requests):
        inputs = (pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests)
        return [pb.InferenceResponse([pb.Tensor("y", {answer})]) for x in inputs]
"""

    def __init__(self, scratch, venv):
        super().__init__(scratch)
        self._venv = Path(venv)

    def model(self, name, version, number, start=""):
        code = self.CODE.format(start=start, answer=f"x + {number}")
        return {f"{name}/config.pbtxt": self.CONFIG % name, f"{name}/{version}/model.py": code}

    def ask(self, predictor, name, **options):
        return predictor.predict(name, [0], **options)[0]

    def loaded(self):
        index = _json(f"http://{self.address}/v2/repository/index", b"{}")
        return [entry["name"] for entry in index if entry.get("state") in ("READY", "UNLOADING")]

    def command(self):
        [packages] = self._venv.glob("lib/python3*/site-packages")
        home, python = (
            packages / "pytriton/tritonserver",
            packages.parent.name.removeprefix("python"),
        )
        if not (stub := home / "backends/python/triton_python_backend_stub").exists():
            shutil.copy(home / "python_backend_stubs" / python / stub.name, stub)
            stub.chmod(0o755)
        command = [home / "bin/tritonserver", f"--model-repository={self.folder}"]
        command += [f"--backend-directory={home}/backends", "--model-control-mode=explicit"]
        command += ["--http-address=127.0.0.1", f"--http-port={self.port}"]
        command += ["--allow-grpc=false", "--allow-metrics=false"]
        # A killed server leaves its shared memory behind, under this prefix.
        command += [f"--backend-config=python,shm-region-prefix-name=test{self.port}_"]
        return command, {
            "PATH": f"{self._venv}/bin:{os.environ['PATH']}",
            "PYTHONPATH": str(packages),
        }

    def stop(self):
        super().stop()
        for region in Path("/dev/shm").glob(f"test{self.port}_*"):
            region.unlink()


def handler_model(code, config=None, name="original", **files):
    """A no-archive folder's files."""
    model = {"modelName": name, "modelVersion": "1.0", "handler": "handler.py"}
    model |= {"configFile": "model-config.yaml"} if config else {}
    manifest = json.dumps({"runtime": "python", "model": model})
    files = {f"{module}.py": text for module, text in files.items()}
    return {"MAR-INF/MANIFEST.json": manifest, "handler.py": code, **files} | (
        {"model-config.yaml": config} if config else {}
    )


def under(prefix, files):
    return {f"{prefix}/{path}": data for path, data in files.items()}


class TorchServe(_Server):
    def __init__(self, scratch, *flags):
        super().__init__(scratch)
        self._flags, self._management = (
            flags or ["--disable-token-auth"],
            f"127.0.0.1:{free_port()}",
        )
        settings = {
            "inference_address": f"http://{self.address}",
            "management_address": f"http://{self._management}",
            "metrics_address": f"http://127.0.0.1:{free_port()}",
            "grpc_inference_port": free_port(),
            "grpc_management_port": free_port(),
            "disable_system_metrics": "true",
        }
        write(scratch, {"config.properties": "".join(f"{k}={v}\n" for k, v in settings.items())})
        (scratch / "store").mkdir()
        self._temporary = tempfile.TemporaryDirectory()  # short, as it has the workers' sockets

    @property
    def options(self):
        return super().options | {"management": self._management}

    def model(self, name, version, number, start=""):
        code = f"import os, time\n{start}\ndef handle(data, _): return data and [{number}]"
        return under(f"{name}/{version}", handler_model(code))

    def ask(self, predictor, name, **options):
        return predictor.predict(name, "x", **options)

    def loaded(self):
        return [
            model["modelName"] for model in _json(f"http://{self._management}/models")["models"]
        ]

    def command(self):
        programs = Path(sys.executable).parent
        Path(self._temporary.name, ".model_server.pid").unlink(missing_ok=True)
        command = [
            programs / "torchserve",
            "--start",
            "--foreground",
            "--ncs",
            "--enable-model-api",
        ]
        command += ["--model-store", "store", "--ts-config", "config.properties", *self._flags]
        return command, {"TEMP": self._temporary.name, "TMPDIR": self._temporary.name}

    def _is_up(self):
        return accepts(self.port) and accepts(int(self._management.rpartition(":")[2]))


@cache
def saved_model(number):
    """y = x + number, and with the signature `shout`, a text with ! after it and its length."""
    import tensorflow as tf

    module = tf.Module()
    module.number = tf.Variable(float(number))
    add = tf.function(lambda x: {"y": x + module.number})
    shout = tf.function(
        lambda text, times: {"loud": text + "!", "length": tf.strings.length(text) * times}
    )
    signatures = {
        "serving_default": add.get_concrete_function(tf.TensorSpec([None], tf.float32, "x")),
        "shout": shout.get_concrete_function(
            tf.TensorSpec([None], tf.string, "text"), tf.TensorSpec([None], tf.int32, "times")
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures)
        return read(folder)


class TensorFlowServing(_Server):
    """The stand-in, unless a real server's address is given."""

    def __init__(self, scratch, address=None):
        super().__init__(scratch)
        self.address, self.can_stop = address or self.address, not address

    def start(self):
        return super().start() if self.can_stop else self

    def model(self, name, version, number, start=""):
        flaw = {"saved_model.pb": b"broken"} if "raise" in start else {}
        hang = {"assets.extra/hang": b"x"} if "sleep" in start else {}
        return under(f"{name}/{version}", saved_model(number) | flaw | hang)

    def ask(self, predictor, name, **options):
        return predictor.predict(name, numpy.zeros(1), **options)[0]

    def loaded(self):
        import grpc
        from tensorflow_serving.apis import get_model_status_pb2, model_service_pb2_grpc

        request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "modelshelf"})
        with grpc.insecure_channel(self.address) as channel:
            answer = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request)
        return [s.version for s in answer.model_version_status if s.version and s.state in (30, 40)]

    def command(self):
        tests = str(Path(__file__).parent.parent)
        return [sys.executable, "-m", "support.tf_serving", self.port], {"PYTHONPATH": tests}

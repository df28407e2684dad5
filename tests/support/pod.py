"""Does what a kubelet would with a pod's spec: its volumes, variables, order, probes and stop."""

import base64
import os
import signal
import socket
from contextlib import suppress

from .containers import Container
from .helpers import until, write
from .sidecar import ask

# A probe comes to the pod's address, so it misses a server that listens on 127.0.0.1 alone.
POD_IP = "127.0.0.2"


class Pod:
    """`objects` has the ConfigMaps and Secrets, and `images` what stands for each container's."""

    def __init__(self, workload, objects, images, folder):
        self._spec, self._objects, self._images = (
            workload["spec"]["template"]["spec"],
            objects,
            images,
        )
        self._specs = [*self._spec.get("initContainers", ()), *self._spec["containers"]]
        self._folder, self.containers = folder, {}
        self.volumes = {volume["name"]: self._volume(volume) for volume in self._spec["volumes"]}

    def __enter__(self):
        try:
            for spec in self._specs:
                self.start(spec["name"])
            for spec in self._specs:
                self._await(spec, "readinessProbe")
                self._await(spec, "livenessProbe")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name, container in self.containers.items():
            print(name, container.log)
            with suppress(ProcessLookupError):
                os.killpg(container.process.pid, signal.SIGKILL)
            container.process.wait()

    def start(self, name):
        [spec] = (spec for spec in self._specs if spec["name"] == name)
        mounts = {
            mount["mountPath"]: (self.volumes[mount["name"]], mount.get("readOnly", False))
            for mount in spec["volumeMounts"]
        }
        user, log = spec["securityContext"]["runAsUser"], self._folder / f"{name}.log"
        container = Container(self._images[name], self._env(spec), mounts, log, user)
        self.containers[name] = container.start(spec.get("command"), spec.get("args"))
        self._await(spec, "startupProbe")

    def terminate(self):
        """Returns the exit codes. Sidecars stop last, in reverse order."""
        codes = {}
        for name, container in reversed(self.containers.items()):
            container.process.terminate()
            codes[name] = container.process.wait(
                self._spec.get("terminationGracePeriodSeconds", 30)
            )
        return codes

    def _volume(self, volume):
        (folder := self._folder / volume["name"]).mkdir(parents=True)
        if "emptyDir" in volume:
            folder.chmod(0o777)
        elif "secret" in volume:
            write(folder, self._data("Secret", volume["secret"]["secretName"]))
        else:
            write(folder, self._data("ConfigMap", volume["configMap"]["name"]))
        return folder

    def _env(self, spec):
        env = {}
        for entry in spec.get("envFrom", ()):
            [(key, reference)] = entry.items()
            env |= self._data("Secret" if key == "secretRef" else "ConfigMap", reference["name"])
        return env | {entry["name"]: entry["value"] for entry in spec.get("env", ())}

    def _data(self, kind, name):
        [found] = (o for o in self._objects if (o["kind"], o["metadata"]["name"]) == (kind, name))
        decode = (lambda text: base64.b64decode(text).decode()) if kind == "Secret" else str
        return {k: decode(v) for k, v in found.get("data", {}).items()} | found.get(
            "stringData", {}
        )

    def _await(self, spec, probe):
        container = self.containers[spec["name"]]
        ports = {port["name"]: port["containerPort"] for port in spec.get("ports", ())}

        def passes():
            assert container.process.poll() is None, container.log
            with suppress(ConnectionError):
                if how := spec[probe].get("exec"):
                    return not container.run(*how["command"]).returncode
                if how := spec[probe].get("httpGet"):
                    return ask(ports[how["port"]], "GET", how["path"], host=POD_IP).status < 400
                socket.create_connection((POD_IP, spec[probe]["tcpSocket"]["port"])).close()
                return True

        if probe in spec:
            until(passes, seconds=90)

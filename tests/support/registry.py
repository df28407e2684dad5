"""A real `mlflow server` on loopback, filled through its REST API."""

import os
import re
import signal
import subprocess
from pathlib import Path
from urllib.parse import quote

from .helpers import accepts, free_port, until
from .sidecar import ask, environment


class Registry:
    def __init__(self, environment_folder, folder, *flags, env=None):
        self.port, self.folder = free_port(), Path(folder)
        self.url = f"http://127.0.0.1:{self.port}"
        command = [Path(environment_folder, "bin/mlflow"), "server", "--workers", "1", *flags]
        command += ["--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
        settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **(env or {})}
        with open(self.folder / "log", "w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment(settings),
                stdout=log,
                stderr=log,
                start_new_session=True,  # It has workers of its own.
            )
        until(lambda: accepts(self.port) and ask(self.port, "GET", "/health").status == 200, 120)

    def stop(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def call(self, method, route, **body):
        headers = {"Content-Type": "application/json"}
        reply = ask(self.port, method, f"/api/2.0/mlflow/{route}", body, headers)
        assert reply.status == 200, reply.json
        return reply.json

    def new_run(self):
        """The address of its files."""
        return self.call("POST", "runs/create", experiment_id="0")["run"]["info"]["artifact_uri"]

    def upload(self, files, folder=None):
        """Through the server's proxy. Returns their address."""
        folder = folder or f"{self.new_run().partition(':/')[2]}/model"
        for name, data in files.items():
            target = f"/api/2.0/mlflow-artifacts/artifacts/{folder}/{quote(name)}"
            assert ask(self.port, "PUT", target, data).status == 200
        return f"mlflow-artifacts:/{folder}"

    def register(self, name, source, alias=None):
        more = {"run_id": run[1]} if (run := re.search("/([0-9a-f]{32})/", source)) else {}
        headers = {"Content-Type": "application/json"}
        ask(self.port, "POST", "/api/2.0/mlflow/registered-models/create", {"name": name}, headers)
        made = self.call("POST", "model-versions/create", name=name, source=source, **more)
        version = int(made["model_version"]["version"])
        if alias:
            self.alias(name, alias, version)
        return version

    def add(self, name, word, alias=None):
        return self.register(name, self.upload({"w": word}), alias)

    def alias(self, name, alias, version):
        self.call("POST", "registered-models/alias", name=name, alias=alias, version=str(version))

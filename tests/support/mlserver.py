"""A real MLServer, from a virtual environment of its own."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .helpers import accepts, free_port, until
from .sidecar import ask, environment


@contextmanager
def mlserver(home, models, scratch, workers, **more):
    """Gives its port and its process, once every model in the folder is ready."""
    port = free_port()
    settings = {"http_port": port, "grpc_port": free_port(), "metrics_port": free_port()}
    settings |= {"host": "127.0.0.1", "parallel_workers": workers, **more}
    env = environment({f"MLSERVER_{name.upper()}": value for name, value in settings.items()})
    command = [Path(home, "bin/mlserver"), "start", models]
    with open(scratch / "mlserver.log", "w") as log:
        process = psutil.Popen(command, env=env, cwd=scratch, stdout=log, stderr=subprocess.STDOUT)
    try:
        until(lambda: accepts(port) or process.poll() is not None, seconds=120)
        for model in models.iterdir():
            target = f"/v2/models/{model.name}/ready"
            until(lambda target=target: ask(port, "GET", target).status == 200, seconds=180)
        yield port, process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in *process.children(recursive=True), process:
                member.kill()
        process.wait()

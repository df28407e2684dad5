"""Starts Python programs by a fork of support/template.py, which has done their imports.

A fork is a child of the process that asked, with its own pid, variables, folder, umask and streams.
So a test can signal it and wait for it as for any other.
"""

import ctypes
import inspect
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

from modelshelf._sidecar import embedded
from modelshelf._workers.pool import environment

COMMAND = str(Path(sys.executable).with_name("modelshelf"))

# Together these take over ten seconds. A test that needs another adds it here.
ML_LIBRARIES = (
    "catboost",
    "lightgbm",
    "networkx",  # torch imports it for the first exported program.
    "onnxruntime",
    "peft",
    "sentence_transformers",
    "sklearn.linear_model",
    "skops.io",
    "torch._dynamo",
    "torch.export.passes",
    "torch.export.pt2_archive._package",
    "transformers.models.bert.modeling_bert",
    "transformers.pipelines",
    "xgboost",
)

# conftest.py sets these for each test. The benchmarks never fork.
allowed = False
ml_libraries = ()

templates = {}  # a socket to each, by what it has imported besides modelshelf

# Python or a library reads these at its start, so a fork would not notice a change.
_READ_EARLY = "PYTHON", "LANG", "LC_", "TZ", "HOME", "SSL", "GCE_", "NO_GCE", "CLOUDSDK_"
_PR_SET_CHILD_SUBREAPER = 36
_one_at_a_time = threading.Lock()
_first_env, _started = {}, []


def install():
    """Templates get the variables as they are now, and the SDK starts forks too."""
    _first_env.update(os.environ)
    embedded.subprocess = environment.subprocess = SimpleNamespace(
        **vars(subprocess) | {"Popen": popen}
    )


def popen(command, env, imports=(), **options):
    """As subprocess.Popen. It runs the real command wherever a fork could act otherwise."""
    command = [str(word) for word in command]
    is_python = command[0] in (COMMAND, sys.executable) and "-X" not in command
    if allowed and is_python and _read_early(env) == _read_early(_first_env):
        return _Fork(imports, command, env=env, **options)
    return subprocess.Popen(command, env=env, **options)


def _read_early(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_EARLY)}


def _template(imports):
    """A socket to it. The template ends when this process does, since the socket then closes."""
    if imports not in templates:
        templates[imports], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-m", "support.template", *imports]
        with theirs:
            tests = Path(__file__).parents[1]
            _started.append(subprocess.Popen(command, stdin=theirs, env=_first_env, cwd=tests))
    return templates[imports]


class _Fork(subprocess.Popen):
    """Only the start differs. Pipes, signals and waiting are Popen's own."""

    def __init__(self, imports, command, **options):
        self._imports = imports
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = given["p2cread"], given["c2pwrite"], given["errwrite"]
        request = {
            "command": given["args"],
            "env": given["env"],
            "cwd": os.path.abspath(given["cwd"] or "."),
            "umask": int(Path("/proc/self/status").read_text().split("Umask:")[1].split()[0], 8),
            "new_session": given["start_new_session"],
        }
        streams = [own if end < 0 else end for own, end in enumerate(ends)]
        self.pid, self._child_created = _fork(self._imports, request, streams), True
        pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        self._close_pipe_fds(*(given[end] for end in pipes))


def _fork(imports, request, streams):
    """The template leaves the new process an orphan, and Linux hands an orphan to a subreaper."""
    with _one_at_a_time:
        link = _template(imports)
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(link, [json.dumps(request).encode()], streams)
            return int(link.recv(32))
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

"""Starts `modelshelf` by a fork of support/template.py, which saves a second of imports.

A fork is a child of the test's process, with its own pid, variables, folder, umask and streams.
So the test can signal it and wait for it as for any other.
"""

import ctypes
import functools
import inspect
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("modelshelf"))

allowed = False  # conftest.py sets it for each test. The benchmarks never fork.

# Python or a library reads these at its start, so a fork would not notice a change.
_READ_EARLY = "PYTHON", "LANG", "LC_", "TZ", "HOME", "SSL", "GCE_", "NO_GCE", "CLOUDSDK_"
_PR_SET_CHILD_SUBREAPER = 36
_one_at_a_time = threading.Lock()
_first_env = {}


def _read_early(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_EARLY)}


def popen(command, env, **options):
    """As subprocess.Popen. It runs the real command wherever a fork could act otherwise."""
    command = [str(word) for word in command]
    can_fork = allowed and command[0] == COMMAND and _read_early(env) == _read_early(_first_env)
    return (_Fork if can_fork else subprocess.Popen)(command, env=env, **options)


def note_environment():
    """The template gets the variables as they are now, before any test has changed them."""
    _first_env.update(os.environ)


@functools.cache
def _template():
    """A socket to it. The template ends when this process does, since the socket then closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", Path(__file__).with_name("template.py")]
        return ours, subprocess.Popen(command, stdin=theirs, env=_first_env)


class _Fork(subprocess.Popen):
    """Only the start differs. Pipes, signals and waiting are Popen's own."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        streams = [given[end] for end in ("p2cread", "c2pwrite", "errwrite")]
        request = {
            "command": given["args"],
            "env": given["env"],
            "cwd": os.path.abspath(given["cwd"] or "."),
            "umask": int(Path("/proc/self/status").read_text().split("Umask:")[1].split()[0], 8),
        }
        self.pid = _fork(request, [own if end < 0 else end for own, end in enumerate(streams)])
        self._child_created = True
        pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        self._close_pipe_fds(*(given[end] for end in pipes))


def _fork(request, streams):
    """The template leaves the new process an orphan, and Linux hands an orphan to a subreaper."""
    with _one_at_a_time:
        link, _ = _template()
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(link, [json.dumps(request).encode()], streams)
            return int(link.recv(32))
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

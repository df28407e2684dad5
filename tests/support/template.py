"""A process that has imported `modelshelf` and its arguments, and forks. See support/forks.py."""

import atexit
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import socket
import sys
import types
from contextlib import closing

import boto3
import botocore.session
from botocore import hooks, loaders

import modelshelf_sidecar
from modelshelf.cli._parser import build_parser

from . import forks

exit_code = [1]  # as after an exception that nothing catches


def warm_up(imports):
    gc.disable()  # Imports make little garbage.
    inside = pkgutil.walk_packages(modelshelf_sidecar.__path__, "modelshelf_sidecar.")
    ours = "gateway._server", "_workers.runtime", "_workers.inside.fork_server"
    for name in *(f"modelshelf.{n}" for n in ours), *(module.name for module in inside), *imports:
        if not name.endswith("__main__"):
            importlib.import_module(name)
    # Most of a boto client's cost is the same for all: S3's description, and checks of its hooks.
    # So these remember their answers. The client that asks them first is not kept.
    loaders.create_loader = functools.cache(loaders.create_loader)
    hooks.accepts_kwargs = functools.cache(hooks.accepts_kwargs)
    alias = functools.cache(hooks.EventAliaser(None)._alias_event_name)
    hooks.EventAliaser._alias_event_name = staticmethod(alias)
    session = botocore.session.Session()
    session.register_component("data_loader", loaders.create_loader())
    with closing(boto3.Session(botocore_session=session).client("s3")) as client:
        client.generate_presigned_url("list_objects_v2", {"Bucket": "any"})  # It sends nothing.
    build_parser()  # Both compile patterns, which Python keeps.
    gc.freeze()  # A collection in a fork would copy every page that it goes through.
    gc.enable()


def fork_on_request(link):
    """Returns in each new process, with its request and streams."""
    while True:
        request, streams, _, _ = socket.recv_fds(link, 1 << 20, 3)
        if not request:
            os._exit(0)
        reading, writing = os.pipe()
        if not (go_between := os.fork()):
            if not (pid := os.fork()):
                os.close(reading)
                os.close(writing)
                return json.loads(request), streams
            os.write(writing, b"%d" % pid)
            os._exit(0)
        os.waitpid(go_between, 0)  # With its end, the new process has become the test's child.
        os.close(writing)
        link.send(os.read(reading, 32))
        for descriptor in reading, *streams:
            os.close(descriptor)


def wait_for_a_program(link):
    with link:
        request, streams = fork_on_request(link)
    command = request["command"]
    if command[1:2] in (["gateway"], ["-c"]) and "inside.fork_server" not in " ".join(command):
        # It may start processes, and can adopt only a descendant. So a copy of it is its template.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not os.fork():
            ours.close()
            for stream in streams:
                os.close(stream)
            return wait_for_a_program(theirs)
        theirs.close()
        forks.templates[()], forks.allowed = ours, True
    return request, streams


def become(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    if request["new_session"]:
        os.setsid()


def run(command):
    """As Python itself would."""
    words = command[1:] if command[0] == sys.executable else command
    if words[0] == "-P":
        del words[0], sys.path[0]
    else:
        sys.path[0] = os.path.abspath(os.path.dirname(words[0]))
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(words[1], vars(main))
    elif words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def leave():
    """Python has waited for threads and run the other exit hooks. Freeing each module is slow."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code[0])


if __name__ == "__main__":
    atexit.register(leave)  # The first to be registered is the last to run.
    warm_up(sys.argv[1:])
    forks.install()
    request, streams = wait_for_a_program(socket.socket(fileno=os.dup(0)))
    become(request, streams)
    try:
        run(request["command"])
        exit_code[0] = 0
    except SystemExit as end:
        exit_code[0] = 1 if isinstance(end.code, str) else end.code or 0
        raise

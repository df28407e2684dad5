"""A process that has imported all of `modelshelf`, and forks to run it. See support/forks.py."""

import atexit
import functools
import gc
import importlib
import json
import os
import pkgutil
import socket
import sys

import boto3
import botocore.session
from botocore import hooks, loaders

exit_code = [1]  # as after an exception that nothing catches


def warm_up():
    package = importlib.import_module("modelshelf_sidecar")
    for module in pkgutil.walk_packages(package.__path__, "modelshelf_sidecar."):
        importlib.import_module(module.name)
    # Most of a boto client's cost is the same for all: S3's description, and checks of its hooks.
    # So these remember their answers. The client that asks them first is not kept.
    loaders.create_loader = functools.cache(loaders.create_loader)
    hooks.accepts_kwargs = functools.cache(hooks.accepts_kwargs)
    alias = functools.cache(hooks.EventAliaser(None)._alias_event_name)
    hooks.EventAliaser._alias_event_name = staticmethod(alias)
    session = botocore.session.Session()
    session.register_component("data_loader", loaders.create_loader())
    boto3.Session(botocore_session=session).client("s3").close()
    gc.collect()
    gc.freeze()  # A collection in a fork would copy every page that it goes through.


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


def become(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    sys.argv = request["command"]


def leave():
    """Python has waited for threads and run the other exit hooks. Freeing each module is slow."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code[0])


if __name__ == "__main__":
    atexit.register(leave)  # The first to be registered is the last to run.
    main = importlib.import_module("modelshelf.cli").main
    warm_up()
    with socket.socket(fileno=os.dup(0)) as tests:
        wanted = fork_on_request(tests)
    become(*wanted)
    try:
        exit_code[0] = main() or 0
    except SystemExit as end:
        exit_code[0] = end.code or 0

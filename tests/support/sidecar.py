"""`modelshelf serve` and the SDK's users, as real processes."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psutil
from prometheus_client.parser import text_string_to_metric_families

from modelshelf import Client

from . import forks
from .forks import COMMAND, popen
from .helpers import allocated, free_port, until

OFTEN = ("--refresh-interval", "100ms", "--poll-rate", "1000")


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    json: dict  # or the bytes, if they are no JSON

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"]

    @property
    def message(self):
        return self.json["error"]["message"]


def ask(port, method, target, body=None, headers=None, host="127.0.0.1"):
    with closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, target, data, headers or {})
        response = connection.getresponse()
        data, is_json = response.read(), "json" in response.headers.get("Content-Type", "")
    return Reply(response.status, response.headers, json.loads(data) if is_json and data else data)


def metrics_in(reply):
    return {
        ":".join([name.removeprefix("modelshelf_"), *labels.values()]): value
        for family in text_string_to_metric_families(reply.json.decode())
        for name, labels, value, *_ in family.samples
    }


class Sidecar:
    def __init__(self, flags, cache, env=None, wrapper=()):
        self._wrapper = wrapper
        self.flags, self.cache, self.env = [str(flag) for flag in flags], cache, env or {}
        self._log, self.port = cache.with_name(f"{cache.name}.log"), free_port()

    def launch(self):
        flags = "--cache-dir", self.cache, "--listen", f"127.0.0.1:{self.port}", *self.flags
        with self._log.open("w") as log:
            self.process = popen(
                [*self._wrapper, COMMAND, "serve", *flags],
                env=environment(self.env),
                stderr=log,
            )

    def start(self, *more_flags):
        """After a stop, on the same port and folder. A later flag beats an earlier one."""
        self.flags += map(str, more_flags)
        self.launch()

        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on (\S+),", self.log)

        self.url = until(address)[1]
        if self.url.startswith("http"):
            self.port = int(self.url.rpartition(":")[2])
        self.client = Client(self.url)
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(20)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, *more_flags):
        assert self.stop() == 0
        return self.start(*more_flags)

    def crash_and_restart(self, *more_flags):
        self.kill()
        return self.start(*more_flags)

    @property
    def log(self):
        return self._log.read_text()

    def ask(self, method, target, body=None, headers=None, port=None):
        return ask(port or self.port, method, target, body, headers)

    def load(self, name, **body):
        """Over plain HTTP, so without a hold."""
        return self.ask("POST", f"/v1/models/{quote(name, safe='')}/load", body)

    def path(self, name, **body):
        reply = self.load(name, **body)
        assert reply.status == 200, reply.json
        return Path(reply.json["path"])

    def status(self, name):
        return self.ask("GET", f"/v1/models/{quote(name, safe='')}").json

    def metrics(self, port=None):
        """By names like "hits_total:disk"."""
        return metrics_in(self.ask("GET", "/metrics", port=port))

    def error(self, name):
        return self.status(name).get("last_error") or {"code": None, "message": ""}

    def checked(self, name):
        """Each file that has passed a check, and against what, once that is settled."""
        until(lambda: not any(s["checking"] for s in self.status(name)["snapshots"]))
        [snapshot] = self.status(name)["snapshots"]
        return {
            (file, check["against"], check["algorithm"])
            for check in snapshot["checked"]
            for file in check["files"]
        }

    def let_poll(self, times):
        wanted = self.client.stats()["polls"] + times
        until(lambda: self.client.stats()["polls"] >= wanted)

    def cached(self):
        return {model["name"] for model in self.client.models() if model["state"] == "cached"}

    def leftovers(self):
        """Files of a fetch that did not finish."""
        unlinked = [blob for blob in (self.cache / "blobs").iterdir() if blob.stat().st_nlink == 1]
        return [*(self.cache / "staging").iterdir(), *unlinked]

    def is_tidy(self):
        """No reservation, no file of an unfinished fetch, and no descriptor of any model's file."""
        try:
            links = map(os.readlink, Path(f"/proc/{self.process.pid}/fd").glob("*"))
            opened = [path for path in links if re.search("/(blobs|staging)/", path)]
            return not (opened or self.leftovers() or self.client.stats()["disk"]["reserved"])
        except FileNotFoundError:
            return False

    def allocated(self):
        """With the sidecar frozen, so that the walk sees one moment."""
        process = psutil.Process(self.process.pid)
        process.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(process.pid, os.WUNTRACED)
            return allocated(self.cache)
        finally:
            process.send_signal(signal.SIGCONT)


def environment(changes):
    """A value of None removes the variable."""
    return {name: str(value) for name, value in (os.environ | changes).items() if value is not None}


def run(*arguments, env=None, cwd=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with popen([COMMAND, *arguments], environment(env or {}), cwd=cwd, **pipes) as process:
        try:
            said = process.communicate(timeout=60)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *said)


class Program:
    """Python in another process, which runs what it is sent and answers with a value."""

    _LOOP = """
        import json, os, sys
        from modelshelf import *
        for line in sys.stdin:
            answer = None
            exec(json.loads(line))
            print(json.dumps(answer, default=str), flush=True)
    """

    def __init__(self, env=None):
        self.process = popen(
            [sys.executable, "-c", textwrap.dedent(self._LOOP)],
            env=environment(env or {}),
            imports=forks.ml_libraries,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def do(self, code):
        self.send(code)
        return self.receive()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()

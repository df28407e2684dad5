import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from support.helpers import MiB, content, free_port, read
from support.sidecar import COMMAND, run


@pytest.fixture
def cli(sidecar):
    return lambda *arguments: run(*arguments, env={"MODELSHELF_SIDECAR": sidecar.url})


def rows(result):
    return [line.split() for line in result.stdout.splitlines()]


def test_for_people(cli, bucket):
    bucket.put({"m/1/model.onnx": "old", "m/2/model.onnx": "onnx", "[bold]/notes.txt": "?"})

    pulled = cli("pull", "m:v1")
    assert (read(pulled.stdout.strip()), pulled.stderr) == ({"model.onnx": b"old"}, "")
    assert cli("pin", "m").stdout == "pinned m\n"
    assert rows(cli("ls", "--all")) == [
        ["NAME", "STATE", "LATEST", "HERE", "SIZE", "FORMAT", "HELD", "BY"],
        ["[bold]", "absent", "1", "-", "1", "B", "unknown", "-"],
        ["m", "cached", "2", "1,2", "4", "B", "onnx", "pin"],
    ]
    assert cli("refresh", "m").stdout.startswith("m is still at version 2")
    assert cli("unpin", "m/").returncode == 0
    assert cli("evict", "m").stdout == "evicted m version 1, 2\n"
    assert ["evictions", "2"] in rows(cli("stats"))


def test_for_scripts(cli, bucket):
    bucket.put({"a:b/2025-06-01T08:30:00/w": "w"})

    def answer(*arguments):
        return json.loads(cli(*arguments, "--json").stdout)

    assert answer("pull", "a:b:2025-06-01T08:30:00")["version"] == 20250601083000
    assert answer("refresh", "a:b")["version"] == 20250601083000
    assert [model["name"] for model in answer("ls")["models"]] == ["a:b"]
    assert answer("evict", "a:b:latest") == {"evicted": [20250601083000]}
    assert answer("stats")["misses"] == 1
    assert answer("pull", "absent")["error"]["code"] == "not_found"


def test_exit_codes_and_one_line_errors(cli, sidecar, bucket):
    bucket.put({"held/w": "w", "twice/1/w": "w", "twice/01/w": "w", "big/w": content(1, MiB)})
    sidecar.restart("--disk-budget", "1MiB").client.pin("held")

    for code, *arguments in [
        (2, "pull", "../m"),
        (2, "pull", "s3://b/m"),
        (2, "pin", "held:3"),
        (2, "stats", "--token-file", "/no/such/file"),
        (2, "serve", "--models", "m", "--disk-budget", "20", "--cache-dir", f"{sidecar.cache}2"),
        (3, "pull", "absent"),
        (4, "evict", "held"),
        (5, "pull", "twice"),
        (7, "pull", "big"),
        (8, "ls", "--sidecar", f"127.0.0.1:{free_port()}"),
    ]:
        result = cli(*arguments, *(["--listen", "127.0.0.1:0"] if "serve" in arguments else []))
        assert (result.returncode, result.stdout) == (code, ""), arguments
        assert result.stderr.startswith("modelshelf: ")
        assert result.stderr.count("\n") == 1


def test_pull_shows_progress_on_a_terminal(sidecar, bucket, relay):
    bucket.put({"m/w": content("w", 6 * MiB)})
    gate = relay.gate_reads("m/", past=0)
    screen, terminal = pty.openpty()
    command = [COMMAND, "pull", "m", "--sidecar", sidecar.url]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env) as pull:
        os.close(terminal)
        shown = b""
        while b"2.0/6.0 MiB" not in shown:
            shown += os.read(screen, 4096)
        gate.open()
        with suppress(OSError):  # Linux's way to say that the other end is closed.
            while os.read(screen, 4096):
                pass
        printed = pull.stdout.read().decode()
    os.close(screen)

    assert printed == f"{sidecar.path('m')}\n"

"""Promise 13: publishers race and are killed, while a gateway is under load."""

import os
import random
import subprocess
import threading
import time
from itertools import groupby
from pathlib import Path

import pytest

import modelshelf
from support.forks import COMMAND, popen
from support.helpers import KiB, read, until, write
from support.releases import RELEASES, Code, extract
from support.sidecar import OFTEN, environment

FILES = [f"part{number}" for number in range(12)]


def load(path):
    """The gateway's loader. A model answers with the names that its files carry."""
    found = [(path / name).read_text().split() if (path / name).exists() else [] for name in FILES]
    marks = sorted({f"{words[0]} x {len(words)}" if words else "missing" for words in found})
    return lambda _: marks


def trained(folder, mark):
    return write(folder / mark, dict.fromkeys(FILES, f"{mark} " * 8 * KiB))


@pytest.mark.heavy
@pytest.mark.parametrize("store", ["local", "s3"], indirect=True)
def test_each_answer_comes_from_one_whole_version(store, gateway, background, tmp_path):
    model, stop, marks = f"{store.uri}/m", threading.Event(), {}
    modelshelf.publish(trained(tmp_path, "first"), model)
    flags = "--models", store.uri, "--loader", f"{Path(__file__).stem}:load", *OFTEN
    served = gateway(
        *flags, env={"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2]))}
    )

    def ask(version=""):
        reply = served.post(f"/v1/models/m{version}:predict", {"inputs": 0})
        if version and reply.status == 404:
            return None
        assert reply.status == 200, reply.json
        [mark], number = reply.json["outputs"], int(reply.headers["Modelshelf-Version"])
        assert (mark.endswith(f" x {8 * KiB}"), marks.setdefault(number, mark)) == (True, mark)
        return number

    def call(by_number):
        numbers = []
        while not stop.is_set():
            numbers.append(ask(f"/versions/{max(marks) + len(numbers) % 6}" if by_number else ""))
        return numbers

    def publish_often(name):
        """Gives the mark of each version that it was told of, and how often it was killed."""
        chance, told, kills, took = random.Random(name), {}, 0, None
        for turn in range(10):
            command = [COMMAND, "publish", trained(tmp_path, mark := f"{name}{turn}"), model]
            with popen(command, environment({}), stdout=subprocess.PIPE, text=True) as process:
                began = time.monotonic()
                try:
                    said, _ = process.communicate(timeout=took and took * chance.uniform(0.5, 1.1))
                    told[int(said)], took = mark, time.monotonic() - began
                except subprocess.TimeoutExpired:
                    process.kill()
                    kills += 1
        return told, kills

    ask()
    callers = [background(call, by_number) for by_number in (False, False, True)]
    try:
        publishers = [background(publish_often, name) for name in "abcd"]
        results = [publisher.result() for publisher in publishers]
        last = modelshelf.publish(trained(tmp_path, "last"), model)
        until(lambda: ask() == last)
    finally:
        stop.set()

    told = [pair for versions, _ in results for pair in versions.items()]
    assert len(dict(told)) == len(told)
    assert sum(kills for _, kills in results) >= 5
    for number, mark in told:
        until(
            lambda number=number: ask(f"/versions/{number}")
        )  # An earlier 404 stands for a while.
        assert marks[number].startswith(f"{mark} x")
    for caller in callers[:2]:
        assert caller.result() == sorted(caller.result())
    assert callers[2].result()
    for number in range(1, last):
        ask(f"/versions/{number}")


@pytest.mark.also_on_minio
@pytest.mark.on_s3
@pytest.mark.parametrize("store", ["s3"], indirect=True)
@pytest.mark.parametrize("release", [None, pytest.param(-1, marks=pytest.mark.outside)])
def test_a_sidecar_sees_all_or_nothing_after_each_write(
    store, publish, relay, serve, s3, tmp_path, release
):
    """So it does after a kill at any point. That holds for the last release too."""
    env = {"AWS_ENDPOINT_URL": s3.url}
    if release:
        (tmp_path / "code").mkdir()
        env |= Code(extract(RELEASES[release], tmp_path / "code")).env
    store.put({"other/w": "w"})
    sidecar, seen = serve("--models", store.uri, "--refresh-interval", "0", env=env), []

    def look(request, *answer):
        with one_at_a_time:
            if request.method == "PUT":
                sidecar.ask("POST", "/v1/models/m/refresh")
                sidecar.client.evict("m")
                seen.append([words(version) for version in (None, 1, 2, 3)])
        return answer

    def words(version):
        reply = sidecar.load("m", version=version)
        files = read(reply.json["path"]) if reply.status == 200 else {}
        return b"".join(files[name] for name in sorted(files.keys() - {"SHA256SUMS"})).decode()

    relay.amend, one_at_a_time = look, threading.Lock()
    publish({"a": "o", "b": "n", "c": "e"})
    publish({"a": "t", "b": "w", "c": "o"}, promote=False)
    modelshelf.promote(f"{store.uri}/m", 2, "canary")
    publish({"a": "s", "b": "i", "c": "x"})
    modelshelf.rollback(f"{store.uri}/m")

    assert [words for words, _ in groupby(row[0] for row in seen)] == ["", "one", "six", "one"]
    for version, word in enumerate(["one", "two", "six"], 1):
        assert {row[version] for row in seen} <= {"", word}
        until(lambda version=version, word=word: words(version) == word)

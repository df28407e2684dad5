"""Pods roll one by one, so a release's SDK and sidecar each meet today's other half."""

import json

import psutil
import pytest

from modelshelf_sidecar.contract.owner import read_owner
from support.helpers import MiB, content, until
from support.sidecar import OFTEN, run

pytestmark = pytest.mark.outside

LOADER = "lambda path: lambda _, word=(path / 'w').read_bytes()[:3].decode(): word"


@pytest.fixture(params=["released SDK", "released sidecar"])
def mix(request, release, today):
    """The code of the SDK, and that of the sidecar."""
    return (release, today) if request.param == "released SDK" else (today, release)


class User:
    """A process with a predictor `p`. Its models answer with the start of their file."""

    def __init__(self, program, **options):
        self.program = program
        program.do(f"p = Predictor(loader={LOADER}, **{options!r})")

    def value(self, expression):
        return self.program.do(f"answer = {expression}")

    def error(self, expression):
        code = f"try: {expression}\nexcept ModelShelfError as error: answer = type(error).__name__"
        return self.program.do(code)

    def predict(self, name):
        return self.value(f"p.predict({name!r}, None)")

    def loaded(self):
        return sorted(model["name"] for model in self.value("p.stats()['loaded']"))


@pytest.fixture
def pair(mix, serve, program, bucket):
    def start(*flags):
        sidecar = serve("--models", bucket.uri, *flags, env=mix[1].env)
        user = User(program(mix[0].env), sidecar=sidecar.url)
        user.program.do(f"import asyncio; c = Client({sidecar.url!r})")
        return sidecar, user

    return start


def reported(sidecar, name):
    return [entry["version"] for entry in sidecar.status(name)["predictors"]]


def put_large(bucket, names):
    bucket.put({f"{name}/1/w": name.encode() * 3 + content(name, MiB) for name in names})


def test_every_call_of_a_client(pair, bucket):
    bucket.put({"m/1/w": "one", "other/w": "w"})
    sidecar, user = pair()
    loading = "(lease := c.load('m')).hit, lease.version, (lease.path / 'w').read_text()"

    assert [user.value(loading), user.value(loading)] == [[False, 1, "one"], [True, 1, "one"]]
    assert user.error("c.evict('m')") == "ModelInUse"
    assert user.error("c.load('none')") == "ModelNotFound"
    user.value("lease.close(), c.pin('m')")
    bucket.put({"m/2/w": "two"})
    assert user.value("c.refresh('m')").items() >= {"changed": True, "version": 2}.items()
    listed = {m["name"]: (m["state"], m["pinned"]) for m in user.value("c.models(all=True)")}
    assert listed == {"m": ("cached", True), "other": ("absent", False)}
    assert user.value(f"asyncio.run(AsyncClient({sidecar.url!r}).stats())['fetches']") == 2
    assert 2 in user.value("c.unpin('m') or c.evict('m')")
    assert user.value("c.stats()['models']") == 0


def test_a_miss_hits_and_what_stats_and_status_say(pair, mix, bucket):
    bucket.put({"m/1/w": "one"})
    sidecar, user = pair()

    assert [user.predict("m") for _ in range(4)] == ["one"] * 4
    until(lambda: user.value("p.stats()['memory_hits']") == 3)

    [shown] = user.value("p.stats()['predictors']")
    assert (shown["pid"], shown["models"]) == (user.program.process.pid, 1)
    assert sidecar.metrics()["misses_total:memory"] == 1
    for command in ["stats"], ["status", "m"]:
        said = run(*command, "--sidecar", sidecar.url, env=mix[0].env)
        assert f":{shown['pid']} " in said.stdout, said.stderr
    assert user.value("p.evict('m')") == [1]


def test_a_refresh_waits_for_the_swap(pair, mix, bucket):
    bucket.put({"m/1/w": "one"})
    sidecar, user = pair("--refresh-interval", "0")
    user.predict("m")
    until(lambda: reported(sidecar, "m") == [1])
    bucket.put({"m/2/w": "two"})

    said = run("refresh", "m", "--wait", "--json", "--sidecar", sidecar.url, env=mix[0].env)

    assert json.loads(said.stdout)["version"] == 2
    assert (reported(sidecar, "m"), user.predict("m")) == ([2], "two")


def test_a_poll_brings_a_version_and_one_that_does_not_load_changes_nothing(pair, bucket):
    bucket.put({"m/1/w": "one"})
    sidecar, user = pair(*OFTEN)
    user.predict("m")

    bucket.put({"m/2/w": "two"})
    until(lambda: user.predict("m") == "two")
    bucket.put({"m/3/w": b"\xff"})

    until(lambda: any(entry["error"] for entry in sidecar.status("m")["predictors"]))
    assert (reported(sidecar, "m"), user.predict("m")) == ([2], "two")
    assert sidecar.metrics()["load_failures_total"] == 1


def test_an_idle_model_gives_way_when_the_disk_is_full(pair, bucket):
    put_large(bucket, "abc")
    sidecar, user = pair("--disk-budget", "2.5MiB")

    assert [user.predict(name) for name in "abc"] == ["aaa", "bbb", "ccc"]
    assert (user.loaded(), sidecar.cached()) == (["b", "c"], {"b", "c"})


def test_the_sidecar_is_replaced_under_a_predictor_and_put_back(mix, serve, program, bucket):
    put_large(bucket, "abcd")
    own, other = mix
    sidecar = serve("--models", bucket.uri, "--disk-budget", "2.5MiB", env=own.env)
    user = User(program(own.env), sidecar=sidecar.url)
    user.predict("a")
    user.predict("b")

    for version, (code, new) in enumerate([(other, "c"), (own, "d")], 2):
        assert sidecar.stop() == 0
        assert user.value("p.infer('a', None).version") == version - 1
        sidecar.env = code.env
        sidecar.start()
        until(lambda: reported(sidecar, "a"))
        bucket.put({f"a/{version}/w": f"v{version}"})
        sidecar.client.refresh("a")
        until(lambda wanted=f"v{version}": user.predict("a") == wanted)
        assert user.predict(new) == new * 3
        assert "Traceback" not in sidecar.log


def test_an_embedded_sidecar_is_shared_and_started_anew(mix, program, bucket, relay, tmp_path):
    bucket.put({"a/1/w": "one", "b/1/w": "bbb"})
    options = {"models": bucket.uri, "cache_dir": str(cache := tmp_path / "cache")}
    starter = User(program(mix[1].env), **options)
    joiner = User(program(mix[0].env), **options)
    first = psutil.Process(read_owner(cache)["pid"])

    assert first.environ()["PYTHONPATH"] == mix[1].env["PYTHONPATH"]
    assert [starter.predict("a"), joiner.predict("a"), len(relay.reads())] == ["one", "one", 1]
    bucket.put({"a/2/w": "two"})
    starter.value("p.refresh('a')")
    until(lambda: joiner.predict("a") == "two")

    starter.program.kill()
    assert (joiner.predict("b"), read_owner(cache)["pid"]) == ("bbb", first.pid)
    first.kill()
    assert joiner.value("p.refresh('a')['changed'], p.stats()['bytes_fetched']") == [False, 0]
    assert (
        psutil.Process(read_owner(cache)["pid"]).environ()["PYTHONPATH"] == mix[0].env["PYTHONPATH"]
    )
    joiner.value("p.close()")
    until(lambda: read_owner(cache) is None)

"""Recording a trace, and replaying it."""

import asyncio
import gzip
import json
import random
from collections import OrderedDict

import pytest

from modelshelf import BadRequest
from modelshelf_sidecar.service import trace_recorder as recorder
from modelshelf_sidecar.tools.simulate.replay import replay
from modelshelf_sidecar.tools.simulate.trace import Request, read_trace
from support.helpers import MiB, content, until, write
from support.sidecar import run

CLEAN = "time,model,bytes\n1,a,4000000000\n2,b,1500\n10,a,4000000000\n"
REQUESTS = [("a", 4 * 10**9), ("b", 1500), ("a", 4 * 10**9)]


@pytest.fixture
def saved(tmp_path):
    return lambda data: write(tmp_path, {"trace.csv": data}) / "trace.csv"


def simulate(*arguments):
    done = run("simulate", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_replay_of_a_recorded_trace_misses_as_the_cache_did(serve, bucket, tmp_path):
    bucket.put({f"{name}/1/w": content(name, MiB) for name in "abcde"})
    flags = "--models", bucket.uri, "--disk-budget", "3.5MiB", "--trace", tmp_path / "t.csv"
    sidecar, chance = serve(*flags), random.Random(1)
    for _ in range(30):
        sidecar.path(chance.choice("aabbcde"))
    stats = sidecar.client.stats()
    sidecar.stop()

    replayed = simulate(tmp_path / "t.csv", "--disk-budget", "3.5MiB")

    assert (
        replayed.items() >= {key: stats[key] for key in ("hits", "misses", "bytes_fetched")}.items()
    )


def test_what_a_trace_records(serve, bucket, tmp_path, attach):
    bucket.put({'=a,"b/1/w': "12345", "m/1/w": "123"})
    local, trace = write(tmp_path / "local", {"w": "w"}), tmp_path / "t.csv"
    sidecar = serve("--models", bucket.uri, "--model", f"here={local}", "--trace", trace)
    sidecar.path('=a,"b')
    sidecar.restart().path("m", version=1)
    sidecar.path("here")
    sidecar.load("absent")
    (predictor := attach(sidecar)).load("m")
    predictor.predict("m", None)  # a hit in memory
    sidecar.path("m", version=1)  # which is the latest by now

    expected = [("'=a,\"b", 5), ("m:1", 3), ("here", 0), *[("m", 3)] * 3]
    until(lambda: trace.read_text().count("\n") > 6)
    assert read_trace(trace)[:6] == expected


def test_a_trace_keeps_to_two_files(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_BYTES", 100)

    async def record(number):
        writer = recorder.TraceRecorder(tmp_path / "t.csv")
        writer.record(str(number), None, 1)
        await writer.flush()

    for number in range(22):
        asyncio.run(record(number))

    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.csv", "t.csv.1"]
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 130
    joined = (tmp_path / "t.csv.1").read_text() + (tmp_path / "t.csv").read_text()
    numbers = [int(model) for model, _ in read_trace(write(tmp_path, {"j": joined}) / "j")]
    assert numbers == list(range(numbers[0], 22))


@pytest.mark.parametrize(
    ("trace", "cause"),
    [("notes", "not a trace"), ("cache/t.csv", "outside it"), ("no/t.csv", "cannot write")],
)
def test_a_place_where_no_trace_can_go(tmp_path, trace, cause):
    write(tmp_path, {"notes": "mine"})
    flags = "--models", "m", "--cache-dir", "cache", "--listen", "127.0.0.1:0", "--trace", trace

    refused = run("serve", *flags, cwd=tmp_path)

    assert (refused.returncode, cause in refused.stderr) == (2, True)
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("seed", range(5))
def test_it_misses_as_a_plain_lru_does(seed):
    chance = random.Random(seed)
    models = [Request(str(number), chance.randint(1, 40)) for number in range(30)]
    requests = chance.choices(models, [1 / rank for rank in range(1, 31)], k=2000)
    cached, missed = OrderedDict(), []
    for model, size in requests:
        missed += [size] * (cached.pop(model, None) is None)
        cached[model] = size
        while sum(cached.values()) > 200:
            cached.popitem(last=False)

    replayed = replay(requests, 200, replicas=1)

    assert (replayed["misses"], replayed["bytes_fetched"]) == (len(missed), sum(missed))
    assert replay(requests, 200, replicas=4)["misses"] < len(missed) / 2


def test_new_sizes_local_models_and_models_that_never_fit():
    rows = [("a", 5), ("huge", 11), ("a", 5), ("local", 0), ("a", 6), ("b", 4), ("a", 6)]

    replayed = replay([Request(*row) for row in rows], 10, replicas=1)

    assert replayed.items() >= {"misses": 4, "too_large": 1, "bytes_fetched": 15}.items()


def test_one_budget_several_and_a_curve(saved):
    trace = saved(CLEAN)
    assert simulate(trace, "--disk-budget", "4GB", "--replicas", 1) == {
        "disk_budget": 4 * 10**9,
        "replicas": 1,
        "requests": 3,
        "hits": 0,
        "misses": 3,
        "too_large": 0,
        "bytes_fetched": 8 * 10**9 + 1500,
    }
    several = simulate(trace, "--disk-budget", "5GB, 4GB", "--disk-budget", "4Gi")
    assert [result["misses"] for result in several] == [2, 3, 2]

    assert run("simulate", trace).stdout.splitlines()[2:] == [
        "BUDGET  MISSES  MISS RATE  FETCHED",
        "4 GB    3       100.0%     8 GB     " + "#" * 40,
        "4.1 GB  2       66.7%      4 GB     " + "#" * 27,
    ]
    for flags in (["--disk-budget", "1,5GB"], ["--disk-budget", "80%"], ["--replicas", "0"]):
        assert run("simulate", trace, *flags).returncode == 2


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(CLEAN.encode()),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.partition("\n")[2],
        "sep=;\nRequests, week 3;;\n;;\n" + CLEAN.replace(",", ";") + ";;\n\n",
        '"Bytes", "Model ", Time,note\n"4,000,000,000",a,1\n"1,500", b ,2,x\n4E+09,a,10,',
        "time;model;bytes\n0,5;a;4.000.000.000\n2;b;1 500\n10;a;4,00E+09",
        "time,model,bytes\n2,b,1500.0\n10,a,4GB\n1,a,4000000000.00",
        "time,model,bytes\n2025-06-01 10:00,b,1500\n2025-06-01T09:00Z,a,4GB\n2025-06-02,a,4GB",
        "time,model,bytes\n6/1/25,a,4GB\n# lunch\n6/2/25,b,1.5kB\n6/10/25,a,4GB",
        "model,bytes\na,4GB\nb,1500\na,4GB",
    ],
    ids=range(12),
)
def test_a_trace_as_spreadsheets_save_it(saved, data):
    assert read_trace(saved(data)) == REQUESTS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "no header line"),
        ("when,name,size\n1,a,1", "start it with time,model,bytes"),
        ("time,model,bytes\n", "no requests"),
        (CLEAN + "11,a\n", "line 5: it lacks"),
        (CLEAN + "11,,5\n", "line 5: it names no model"),
        (CLEAN + "11,a,1.5\n", "line 5: '1.5' is not a size"),
        (CLEAN + "11,a,-1\n", "line 5: '-1' is not a size"),
        (CLEAN + "11,a,4,000\n", "line 5 has more cells"),
        (CLEAN + "x" * 5000, "over 4,096 characters"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "cut gzip"),
    ],
    ids=range(11),
)
def test_a_trace_that_cannot_be_read_is_told_why(saved, data, cause):
    with pytest.raises(BadRequest, match=cause):
        read_trace(saved(data))

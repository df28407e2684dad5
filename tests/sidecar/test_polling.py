"""Changes that nobody announces."""

import os
import shutil
import threading
import time
from collections import Counter
from itertools import islice
from urllib.request import urlopen

import pytest

from modelshelf import ModelNotFound, Predictor
from modelshelf_sidecar.contract.owner import read_owner
from modelshelf_sidecar.service.schedule import PollQueue
from support.helpers import MiB, content, read, reader, safetensors, until, write
from support.relay import Answer
from support.sidecar import OFTEN, run


@pytest.fixture
def source(repository, serve):
    repository.put({"m/1/w": "one", "other/w": "w"})
    repository.sidecar = serve("--models", repository.uri, *OFTEN)
    return repository


def serves(predictor, word, version="latest"):
    until(lambda: predictor.predict("m", None, version) == word.encode())


def is_gone(predictor):
    try:
        predictor.load("m")
    except ModelNotFound:
        return True


def test_each_kind_of_change_reaches_a_busy_predictor(source, attach, background):
    predictor, done, seen = attach(source.sidecar), threading.Event(), []

    def call():
        while not done.wait(0.001):
            if [answer := predictor.predict("m", None)] != seen[-1:]:
                seen.append(answer)

    predictor.load("m")
    caller = background(call)
    until(lambda: seen)
    for change, word in [
        (lambda: source.put({"m/2/w": "two"}), b"two"),
        (lambda: source.put({"m/2/w": "TWO"}), b"TWO"),
        (lambda: source.put({"m/LATEST": "1"}), b"one"),
        (lambda: source.delete("m/LATEST"), b"TWO"),
        (lambda: source.delete("m/2/w"), b"one"),
    ]:
        change()
        until(lambda: caller.done() or seen[-1] == word)  # noqa: B023
    done.set()

    caller.result()
    assert seen == [b"one", b"two", b"TWO", b"one", b"TWO", b"one"]
    assert predictor.stats()["predictor"]["misses"] == 1
    until(lambda: source.sidecar.load("m", version=2).status == 404)

    source.delete("m/1/w")
    until(lambda: is_gone(predictor) and not source.sidecar.status("m")["snapshots"])


def test_a_version_by_number_follows_its_own_folder(source, attach):
    predictor = attach(source.sidecar)
    serves(predictor, "one", version=1)

    source.put({"m/2/w": "two", "m/1/w": "ONE"})

    serves(predictor, "ONE", version=1)
    assert {snapshot["version"] for snapshot in source.sidecar.status("m")["snapshots"]} == {1}


def test_the_status_shows_what_latest_holds_back(source):
    sidecar = source.sidecar
    sidecar.path("m")
    source.put({"m/LATEST": "1"})
    source.put({"m/2/w": "two"})

    until(lambda: sidecar.status("m")["held_below"] == 2)
    for command in (["status", "m"], ["ls"]):
        assert "LATEST holds it below version 2" in run(*command, "--sidecar", sidecar.url).stdout


def test_the_old_revision_is_released_when_its_last_call_ends(polling, bucket, attach):
    bucket.put({"m/1/w": "old"})
    unloaded = []
    predictor = attach(polling, unloader=unloaded.append)
    with predictor.use("m") as old:
        path = polling.path("m")
        bucket.put({"m/1/w": "new"})
        serves(predictor, "new")
        assert (unloaded, read(path)) == ([], {"w": b"old"})

    assert unloaded == [old]
    until(lambda: not path.exists())


@pytest.mark.parametrize(
    ("name", "files", "requests"),
    [
        ("m", {"m/1/w": "1", "m/2/w": "2", "m/config.pbtxt": "c"}, 1),
        ("m", {"m/1/w": "1", "m/2/w": "2", "m/LATEST": "2"}, 2),
        ("m", {"m.onnx": "1"}, 2),
        ("m.onnx", {"m.onnx": "1"}, 2),
    ],
)
def test_an_untouched_model_costs_little(polling, bucket, relay, attach, name, files, requests):
    bucket.put(files)
    loads = []
    predictor = attach(polling, loader=loads.append)
    for version in (1, "latest"):
        predictor.load(name, version)
    loaded, polls = len(loads), polling.client.stats()["polls"]
    relay.requests.clear()

    polling.let_poll(10)

    made = len(relay.requests)
    assert made <= requests * (polling.client.stats()["polls"] - polls + 1)
    assert len(loads) == loaded
    assert polling.client.stats()["oldest_check"] == pytest.approx(time.time(), abs=10)


def test_polls_keep_to_the_rate_and_reach_every_model(serve, bucket, relay):
    names = [f"m{number}" for number in range(8)]
    bucket.put({f"{name}.onnx": name for name in names})  # Two listings find each of these.
    sidecar = serve("--models", bucket.uri, "--refresh-interval", "10ms", "--poll-rate", "20")
    for name in names:
        sidecar.path(name)
    relay.requests.clear()
    began = time.monotonic()

    sidecar.let_poll(30)

    listings = relay.listings()
    assert len(listings) <= 20 * (time.monotonic() - began) + 10
    assert {r.query["prefix"] for r in listings} >= {f"models/{name}/" for name in names}


def test_under_the_cap_those_in_use_come_first_and_none_is_left_out():
    queue, turns = PollQueue("host", interval=30), Counter()
    for number in range(2000):
        queue.record_check(str(number), now=0)
    for tick in range(150, 5000):  # five turns a second
        for busy in ("1998", "1999"):
            queue.record_use(busy, tick / 5)
        if name := queue.next(tick / 5):
            queue.record_check(name, tick / 5)
            turns[name] += 1

    assert len(turns) == 2000
    assert min(turns["1998"], turns["1999"]) >= 970 // 31


def test_what_is_evicted_or_not_to_be_polled_costs_nothing(polling, serve, bucket, relay):
    bucket.put({"m/w": "w", "other/w": "w"})
    serve("--models", bucket.uri, "--refresh-interval", "0").path("m")
    for name in ("m", "other"):
        polling.path(name)
    polling.client.evict("m")
    polling.let_poll(2)
    relay.requests.clear()

    polling.let_poll(5)

    assert {request.query["prefix"] for request in relay.listings()} == {"models/other/"}


def test_a_change_is_taken_only_when_it_has_stood_still(polling, bucket, relay):
    bucket.put({"m/1/w": "one"})
    polling.path("m")
    parts = iter(range(10_000))
    relay.fault = lambda request: bucket.put({f"m/2/part{next(parts)}": "p"})

    polling.let_poll(8)
    assert (polling.load("m").json["version"], relay.reads("m/2")) == (1, [])

    relay.fault = lambda request: None
    until(lambda: polling.load("m").json["version"] == 2)


def test_a_source_that_never_rests_is_followed_all_the_same(polling, bucket, relay):
    bucket.put({"m/1/w": "1"})
    polling.path("m")
    numbers = iter(range(2, 10_000))

    def change(request):
        if not request.key:
            bucket.put({f"m/{(number := next(numbers))}/w": "w", "m/log.txt": str(number)})

    relay.fault = change
    until(lambda: polling.load("m").json["version"] > 1)
    bucket.put({"m/LATEST": "1"})
    until(lambda: polling.load("m").json["version"] == 1)


def test_a_deleted_version_says_nothing_about_the_latest(polling, bucket):
    bucket.put({"m/1/w": "one", "m/2/w": "two"})
    path = polling.path("m", version=1)

    bucket.delete("m/1/w")

    until(lambda: not path.exists())
    assert (polling.error("m")["code"], polling.load("m").status) == (None, 200)


def test_a_refresh_that_waits_for_room_lets_misses_pass(serve, bucket, relay, background):
    bucket.put({name: content(name, MiB) for name in ("m/1/w", "slow/w")} | {"tiny/w": "t"})
    sidecar = serve("--models", bucket.uri, "--disk-budget", "2.5MiB", *OFTEN)
    sidecar.path("m")
    gate = relay.gate_reads("slow/")
    background(sidecar.load, "slow")
    gate.wait()
    bucket.put({"m/2/w": content(2, MiB)})
    until(lambda: sidecar.status("m")["fetches"])

    assert sidecar.load("tiny", timeout=5).status == 200


def test_a_version_waits_for_its_ready_file(serve, bucket):
    bucket.put({"m/1/w": "one", "m/1/READY": "", "m/2/w": "two"})
    sidecar = serve("--models", bucket.uri, "--ready-file", "READY", *OFTEN)
    sidecar.path("m")
    sidecar.let_poll(4)
    assert "'READY' is missing" in sidecar.error("m")["message"]

    bucket.put({"m/2/READY": ""})

    until(lambda: sidecar.load("m").json["version"] == 2 and not sidecar.error("m")["code"])


@pytest.mark.parametrize("version", [2, 3])
def test_a_flawed_upload_leaves_what_serves_and_is_tried_with_backoff(
    polling, bucket, relay, version
):
    bucket.put({f"m/{n}/w.safetensors": safetensors(n) for n in (1, 2)})
    path = polling.path("m")
    relay.requests.clear()

    bucket.put({f"m/{version}/w.safetensors": safetensors()[:-1]})
    until(lambda: len(relay.reads()) == 2)
    for _ in range(10):
        polling.let_poll(1)
        assert "its header says" in polling.error("m")["message"]
    assert (polling.path("m"), len(relay.reads())) == (path, 2)

    bucket.put({f"m/{version}/w.safetensors": safetensors()})
    until(lambda: polling.path("m") != path and not polling.error("m")["code"])


def test_a_version_that_fails_to_load_is_tried_again(source, attach):
    sidecar, mended, tries = source.sidecar, threading.Event(), []

    def loader(path):
        if path.name == "2" and not mended.is_set():
            tries.append(time.monotonic())
            raise ValueError("a library is missing")
        return reader(path)

    predictor = attach(sidecar, loader)
    predictor.load("m")
    source.put({"m/2/w": "two"})

    until(lambda: len(tries) == 2)
    assert tries[1] - tries[0] >= 1
    assert predictor.predict("m", None) == b"one"
    assert sidecar.error("m")["code"] == "invalid_model"
    assert "a library is missing" in sidecar.error("m")["message"]

    mended.set()
    serves(predictor, "two")
    until(lambda: not sidecar.error("m")["code"])


def test_a_rollback_clears_the_error_of_a_broken_version(source, attach):
    attach(source.sidecar).load("m")
    source.put({"m/2/w": "broken"})
    until(lambda: source.sidecar.error("m")["code"])

    source.put({"m/LATEST": "1"})

    until(lambda: not source.sidecar.error("m")["code"])
    assert [entry["error"] for entry in source.sidecar.status("m")["predictors"]] == [None]


def test_a_rollback_overtakes_the_fetch_that_it_undoes(polling, bucket, relay):
    bucket.put({"m/1/w": "one"})
    polling.path("m")
    gate = relay.gate_reads("m/2")
    bucket.put({"m/2/w": "two"})
    gate.wait()

    bucket.put({"m/LATEST": "1"})
    polling.let_poll(2)
    gate.open()

    until(lambda: polling.client.stats()["fetches"] == 2)
    assert "is served by version 2" not in polling.log
    assert polling.load("m").json["version"] == 1


def test_a_deleted_latest_serves_until_the_one_below_is_here(polling, bucket, relay):
    bucket.put({"m/1/w": "one", "m/2/w": "two"})
    path = polling.path("m")
    gate = relay.gate_reads("m/1")
    bucket.delete("m/2/w")
    gate.wait()

    polling.let_poll(4)
    assert polling.path("m") == path

    gate.open()
    until(lambda: polling.load("m").json["version"] == 1 and not path.exists())


@pytest.mark.parametrize("fault", [Answer(403, "AccessDenied"), Answer(404, "NoSuchBucket")])
def test_an_outage_deletes_nothing_and_changes_come_after_it(polling, bucket, relay, attach, fault):
    bucket.put({"m/1/w": "one"})
    (predictor := attach(polling)).load("m")
    relay.fault = lambda request: fault
    bucket.put({"m/2/w": "two"})

    polling.crash_and_restart().let_poll(5)
    assert (polling.load("m").json["hit"], predictor.predict("m", None)) == (True, b"one")
    assert polling.error("m")["code"].startswith("upstream")
    assert polling.log.count("cannot update") == 1

    relay.fault = lambda request: None
    serves(predictor, "two")


def test_a_local_root_that_goes_missing_unloads_nothing(serve, tmp_path, attach):
    models = write(tmp_path / "models", {"m/1/w": "one"})
    sidecar = serve("--models", models, *OFTEN)
    (predictor := attach(sidecar)).load("m")
    models.rename(tmp_path / "unmounted")

    sidecar.restart()

    until(lambda: sidecar.error("m")["code"] == "upstream_unavailable")
    assert predictor.predict("m", None) == b"one"


def test_a_stalled_store_does_not_stop_the_polls_of_others(serve, bucket, relay, tmp_path):
    bucket.put({f"m{number}/w": "w" for number in range(20)})
    local = write(tmp_path / "local", {"1/w": "one"})
    sidecar = serve("--models", bucket.uri, "--model", f"m={local}", *OFTEN)
    for name in ("m", *(f"m{number}" for number in range(20))):
        sidecar.path(name)
    relay.gate(lambda request: True).wait()

    write(local, {"2/w": "two"})

    until(lambda: sidecar.load("m").json["version"] == 2, seconds=8)


def test_preloads_and_pins_come_once_a_store_that_was_down_is_back(serve, bucket, relay):
    bucket.put({"pinned/w": "p", "wanted/w": "w"})
    sidecar = serve("--models", bucket.uri, *OFTEN)
    sidecar.client.pin("pinned")
    sidecar.stop()
    shutil.rmtree(sidecar.cache / "snapshots")
    relay.fault = lambda request: Answer(403)

    sidecar.start("--preload", "wanted").let_poll(2)
    assert sidecar.ask("GET", "/readyz").status == 200
    relay.fault = lambda request: None

    until(lambda: sidecar.cached() == {"pinned", "wanted"})


def test_a_blocked_refresh_is_counted_on_disk_and_in_memory(serve, bucket, attach):
    bucket.put({"big/1/w": content(1, MiB), "m/1/w": "one"})
    sidecar = serve("--models", bucket.uri, "--disk-budget", "1.5MiB", *OFTEN)
    sidecar.path("big")
    predictor = attach(sidecar, memory_budget=1000, size_of=lambda _: 600)
    predictor.load("m")

    bucket.put({"big/2/w": content(2, MiB), "m/2/w": "two"})

    until(lambda: sidecar.client.stats()["refresh_blocked"] == 2)
    assert (sidecar.load("big").json["version"], predictor.predict("m", None)) == (1, b"one")
    bucket.delete("big/2/w", "m/2/w")
    until(lambda: sidecar.client.stats()["refresh_blocked"] == 0)


def test_only_what_changed_is_fetched_and_the_stats_show_the_saving(polling, bucket):
    base = content("base", MiB)
    bucket.put({"m/1/base": base, "m/1/head": "1", "tuned/base": base, "tuned/head": "t"})
    for name in ("m", "tuned"):
        polling.path(name)
    bucket.put({"m/LATEST": "1"})
    bucket.put({"m/2/base": base, "m/2/head": "2"})
    bucket.put({"m/LATEST": "2"})

    until(lambda: polling.load("m").json["version"] == 2)
    stats = polling.client.stats()
    assert (stats["bytes_fetched"], stats["bytes_saved"]) == (MiB + 3, 2 * MiB)


def test_an_embedded_sidecar_polls_and_comes_back_without_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELSHELF_REFRESH_INTERVAL", "0.1")
    models = write(tmp_path / "models", {"m/1/w": "one"})
    with Predictor(models=models, cache_dir=tmp_path / "cache", loader=reader) as predictor:
        predictor.load("m")
        os.kill(read_owner(tmp_path / "cache")["pid"], 9)
        write(models, {"m/2/w": "two"})
        serves(predictor, "two")

        write(models, {"m/3/w": "three"})
        serves(predictor, "three")


class TestRefreshAndWait:
    @pytest.fixture
    def refresh(self, sidecar, bucket):
        bucket.put({"m/1/w": "one"})
        return lambda: run("refresh", "m", "--wait", "--sidecar", sidecar.url)

    def test_it_returns_when_the_slowest_has_swapped(
        self, sidecar, bucket, attach, background, refresh
    ):
        loading, go_on = threading.Event(), threading.Event()

        def slow(path):
            if path.name == "2":
                loading.set()
                go_on.wait(60)
            return reader(path)

        predictors = [attach(sidecar), attach(sidecar, slow)]
        attach(sidecar).load("m", version=1)
        attach(sidecar)
        for predictor in predictors:
            predictor.load("m")
        bucket.put({"m/2/w": "two"})

        waiting = background(refresh)
        assert loading.wait(20)
        until(lambda: predictors[0].predict("m", None) == b"two")
        with urlopen(f"{sidecar.url}/v1/events") as events:  # It keeps asking while it waits.
            assert len(list(islice((e for e in events if e == b"event: report\n"), 3))) == 3
        assert not waiting.done()
        go_on.set()

        assert waiting.result().returncode == 0
        assert [predictor.predict("m", None) for predictor in predictors] == [b"two", b"two"]

    def test_it_names_a_predictor_that_cannot(self, sidecar, bucket, attach, refresh):
        attach(sidecar).load("m")
        bucket.put({"m/2/w": "broken"})

        failed = refresh()
        assert failed.returncode == 5
        assert f":{os.getpid()}' has not swapped: cannot load 'm' version 2" in failed.stderr

        bucket.put({"m/2/w": "mended"})
        assert refresh().returncode == 0


class TestLocalLinks:
    @staticmethod
    def swap(link, target):
        os.symlink(target, link.with_name("..next"))
        link.with_name("..next").rename(link)

    @pytest.mark.parametrize("path", ["w", "1/w"])
    def test_a_volume_as_kubernetes_updates_it(self, serve, attach, tmp_path, path):
        volume, top = write(tmp_path / "volume", {f"..a/{path}": "one"}), path.split("/")[0]
        self.swap(volume / "..data", "..a")
        (volume / top).symlink_to(f"..data/{top}")
        predictor = attach(serve("--model", f"m={volume}", *OFTEN))
        serves(predictor, "one")

        write(volume, {f"..b/{path}": "two"})
        self.swap(volume / "..data", "..b")
        shutil.rmtree(volume / "..a")

        serves(predictor, "two")

    def test_a_link_to_the_current_release(self, serve, tmp_path):
        write(tmp_path, {"a/w": "same"})
        shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=os.link)
        self.swap(tmp_path / "current", "a")
        sidecar = serve("--model", f"m={tmp_path}/current", *OFTEN)
        assert sidecar.path("m") == tmp_path / "a"

        self.swap(tmp_path / "current", "b")

        until(lambda: sidecar.path("m") == tmp_path / "b")

    def test_a_link_to_a_flawed_release_leaves_the_old_one(self, serve, tmp_path):
        write(tmp_path, {"a/w": "one", "b/w": "two", "b/SHA256SUMS": f"{'0' * 64}  w"})
        self.swap(tmp_path / "current", "a")
        sidecar = serve("--model", f"m={tmp_path}/current", *OFTEN)
        sidecar.path("m")

        self.swap(tmp_path / "current", "b")

        until(lambda: sidecar.error("m")["code"] == "checksum_mismatch")
        sidecar.let_poll(4)
        assert sidecar.path("m") == tmp_path / "a"

    def test_the_hubs_cache_follows_its_main_branch(self, serve, attach, tmp_path):
        hub = tmp_path / "hub"

        def download(commit, word):
            repo = write(hub / "models--org--m", {f"blobs/{word}": word})
            (repo / "snapshots" / commit).mkdir(parents=True)
            (repo / "snapshots" / commit / "w").symlink_to(f"../../blobs/{word}")
            return write(repo, {"refs/main": commit})

        repo = download("a1", "one")
        flags = "--models", hub, "--model", f"m={repo}", "--model", f"fixed={repo}/snapshots/a1"
        predictor = attach(sidecar := serve(*flags, *OFTEN))
        serves(predictor, "one")

        download("b2", "two")

        serves(predictor, "two")
        assert sidecar.path("models--org--m") == repo / "snapshots/b2"
        assert predictor.predict("fixed", None) == b"one"

    def test_an_overwrite_that_keeps_size_and_time(self, serve, attach, tmp_path):
        file = write(tmp_path / "m", {"w": "one"}) / "w"
        before = file.stat()
        serves(predictor := attach(serve("--model", f"m={file.parent}", *OFTEN)), "one")

        file.write_text("two")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

        serves(predictor, "two")

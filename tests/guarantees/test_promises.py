"""The promises of docs/guarantees.md, each with real processes."""

import os
import random
import signal
import socket
import stat
import time
from pathlib import Path

import pytest

from modelshelf import ModelInUse, ModelTooLarge, Predictor
from modelshelf_sidecar.fetch.fair_share import SMALL_FILES_AT_ONCE
from support.helpers import KiB, MiB, content, fingerprint, read, until, write
from support.quick import QUICK
from support.relay import CUT, Answer
from support.sidecar import run


def put_models(bucket, size=MiB, **sizes):
    bucket.put({f"{name}/1/w": content(name, int(units * size)) for name, units in sizes.items()})


class TestPromise1TheBudgetIsHard:
    def test_under_concurrent_loads_and_kills(self, serve, bucket, background):
        budget, chance = 9 * MiB, random.Random(1)
        models = {f"m{i}": {"w": content(i, chance.randint(MiB, 4 * MiB))} for i in range(7)}
        models["many"] = {f"d{i % 9}/{'n' * 60}{i}": content(i, 9) for i in range(130)}
        models["twin"] = {**models["m0"], "extra": content("extra")}
        bucket.put({f"{m}/{f}": data for m, files in models.items() for f, data in files.items()})
        sidecar = serve("--models", bucket.uri, "--disk-budget", budget)
        peak = 0

        for crash in (True, True, False):
            names = chance.sample(sorted(models), len(models))
            loads = [background(sidecar.load, name, lease_seconds=0.05) for name in names]
            while sum(load.done() for load in loads) < (4 if crash else len(loads)):
                peak = max(peak, sidecar.allocated())
                time.sleep(0.005)
            if crash:
                sidecar.crash_and_restart()

        assert [load.result().status for load in loads] == [200] * len(models)
        assert sidecar.client.stats()["evictions"] > 0
        assert budget / 2 < peak <= budget
        assert sidecar.allocated() <= sidecar.client.stats()["disk"]["used"] <= budget

    def test_space_is_reserved_before_a_byte_is_written(self, sidecar, bucket, relay, background):
        put_models(bucket, a=3)
        gate = relay.gate_reads("a/")
        loading = background(sidecar.load, "a")
        gate.wait()
        during = sidecar.client.stats()["disk"]
        gate.open()
        loading.result()
        after = sidecar.client.stats()["disk"]

        assert 3 * MiB < during["reserved"] < 3.05 * MiB
        assert (after["reserved"], after["used"]) == (0, during["used"] + during["reserved"])

    def test_records_and_leases_count(self, serve, bucket):
        bucket.put({f"m{i}/f": content(i, 1) for i in range(30)})
        sidecar = serve("--models", bucket.uri, "--disk-budget", 300 * KiB)
        for i in range(30):
            sidecar.path(f"m{i}")
            assert sidecar.allocated() <= 300 * KiB
        for _ in range(500):
            sidecar.path("m29", lease_seconds=600)

        assert sidecar.allocated() <= sidecar.client.stats()["disk"]["used"] <= 300 * KiB

    def test_a_shared_file_is_fetched_and_counted_once(self, serve, bucket, relay):
        base = content("base", 2 * MiB)
        bucket.put({f"{m}/{f}": d for m in "abc" for f, d in {"base": base, "head": m}.items()})
        sidecar = serve("--models", bucket.uri, "--disk-budget", "3MiB")

        paths = [sidecar.path(name) for name in "abc"]

        assert [read(path) for path in paths] == [{"base": base, "head": m.encode()} for m in "abc"]
        assert sidecar.client.stats()["bytes_fetched"] == len(base) + 3
        assert sidecar.allocated() <= 3 * MiB

    def test_a_lowered_budget_is_met_as_soon_as_holds_allow(self, serve, bucket):
        put_models(bucket, a=1, b=1, c=1)
        sidecar = serve("--models", bucket.uri, "--disk-budget", "4MiB")
        a, _, _ = sidecar.client.load("a"), sidecar.path("b"), (c := sidecar.client.load("c"))

        sidecar.restart("--disk-budget", "1.5MiB")
        assert sidecar.cached() == {"a", "c"}
        a.close()

        until(lambda: sidecar.allocated() <= 1.5 * MiB)
        assert read(c.path) == {"w": content("c", MiB)}


class TestPromise2EvictionIsMinimal:
    def test_the_least_recently_used_go_and_no_more(self, serve, bucket):
        put_models(bucket, a=1, b=1, c=1, d=1, double=2)
        sidecar = serve("--models", bucket.uri, "--disk-budget", "4.5MiB")
        for name in "abcda":
            sidecar.path(name)

        sidecar.path("double")

        assert sidecar.cached() == {"d", "a", "double"}
        assert sidecar.client.stats()["evictions"] == 2

    def test_nothing_goes_for_a_model_that_can_never_fit(self, serve, bucket, relay):
        put_models(bucket, a=1, huge=3)
        sidecar = serve("--models", bucket.uri, "--disk-budget", "2.5MiB")
        sidecar.path("a")

        with pytest.raises(ModelTooLarge, match="raise --disk-budget"):
            sidecar.client.load("huge")

        assert sidecar.load("huge").refusal == (507, "too_large")
        assert sidecar.cached() == {"a"}
        assert relay.reads("huge") == []

    def test_nothing_goes_until_that_makes_enough_room(self, serve, bucket, background):
        put_models(bucket, held=2, idle=1, new=2)
        sidecar = serve("--models", bucket.uri, "--disk-budget", "3.5MiB")
        sidecar.path("idle")
        with sidecar.client.load("held"):
            assert sidecar.load("new", timeout=0.6).refusal == (503, "not_ready")
            assert sidecar.cached() == {"held", "idle"}
            sidecar.path("idle")

        sidecar.path("new")
        assert sidecar.cached() == {"idle", "new"}

    def test_a_snapshot_that_would_free_nothing_stays(self, serve, bucket):
        put_models(bucket, other=1, new=1)
        bucket.put({"twin/w": content("shared", MiB), "held/w": content("shared", MiB)})
        sidecar = serve("--models", bucket.uri, "--disk-budget", "2.5MiB")
        sidecar.path("twin")
        with sidecar.client.load("held"):
            sidecar.path("other")
            sidecar.path("new")

        assert sidecar.cached() == {"twin", "held", "new"}

    def test_files_that_the_newcomer_reuses_outlast_their_victim(self, serve, bucket, relay):
        base = content("base", MiB)
        bucket.put({f"{m}/base": base for m in "ab"} | {f"{m}/head": content(m, MiB) for m in "ab"})
        sidecar = serve("--models", bucket.uri, "--disk-budget", "2.5MiB")
        sidecar.path("a")

        assert read(sidecar.path("b")) == {"base": base, "head": content("b", MiB)}
        assert sidecar.cached() == {"b"}
        assert relay.reads("b/base") == []

    def test_the_order_outlasts_a_kill(self, serve, bucket):
        put_models(bucket, a=1, b=1, c=1)
        sidecar = serve("--models", bucket.uri, "--disk-budget", "2.5MiB")
        locks = {name: Path(sidecar.load(name).json["lock"]) for name in "aba"}
        until(lambda: locks["a"].stat().st_mtime_ns > locks["b"].stat().st_mtime_ns)

        sidecar.crash_and_restart().path("c")

        assert sidecar.cached() == {"a", "c"}


class TestPromise3APathIsWhole:
    FILES = {"big": content("big", 7 * MiB), "sub/small": content("small"), "empty": b""}  # noqa: RUF012

    @pytest.fixture(autouse=True)
    def _upload(self, bucket):
        bucket.put({f"m/1/{name}": data for name, data in self.FILES.items()})

    def test_after_a_kill_in_the_middle_of_a_fetch(self, sidecar, relay, background):
        gate = relay.gate_reads("m/1/big", past=0)
        background(sidecar.load, "m")
        gate.wait()
        until(lambda: sidecar.client.stats()["bytes_fetched"] >= 2 * MiB)

        sidecar.crash_and_restart()
        gate.open()

        assert (sidecar.cached(), sidecar.leftovers()) == (set(), [])
        assert read(sidecar.path("m")) == self.FILES

    def test_after_kills_at_any_moment(self, sidecar, relay, background):
        def crash_and_fetch():
            sidecar.kill()
            relay.fault = lambda request: None
            assert sidecar.start().leftovers() == []
            assert read(sidecar.path("m")) == self.FILES
            sidecar.checked("m")
            sidecar.client.evict("m")

        sidecar.path("m")
        reads = {(request.key, request.start) for request in relay.reads()}
        assert len(reads) >= 4
        crash_and_fetch()

        for held in sorted(reads):  # The fetch cannot end while one of its reads is held.
            gate = relay.gate(lambda r, held=held: r.is_read and (r.key, r.start) == held)
            loading = background(sidecar.load, "m")
            gate.wait()
            assert not loading.done()
            assert sidecar.client.stats()["disk"]["reserved"] > 7 * MiB
            crash_and_fetch()

        for pause in (0, 0.005, 0.01, 0.02):  # These race its last write and its publishing.
            gate = relay.gate_reads("m/1/sub/small")
            background(sidecar.load, "m")
            gate.wait()
            until(lambda: sidecar.status("m")["fetches"][0]["fetched"] >= 7 * MiB)
            gate.open()
            time.sleep(pause)
            crash_and_fetch()

    def test_when_bodies_are_cut_and_requests_fail(self, sidecar, relay):
        chance = random.Random(3)
        faults = [CUT, CUT, Answer(503, "SlowDown"), Answer(500)]
        relay.fault = lambda r: chance.choice(faults) if len(relay.requests) % 2 else None

        assert read(sidecar.path("m")) == self.FILES

    def test_a_cut_range_resumes_where_it_ended(self, sidecar, relay):
        relay.fault = lambda r: CUT if r.key == "m/1/big" and r.start == 0 else None

        assert read(sidecar.path("m")) == self.FILES
        assert MiB in [request.start for request in relay.reads("m/1/big")]

    @pytest.mark.parametrize("server_ignores_conditions", [False, True])
    def test_when_an_object_is_overwritten_during_the_fetch(
        self, sidecar, bucket, relay, background, server_ignores_conditions
    ):
        gate = relay.gate_reads("m/1/big", past=0)
        if server_ignores_conditions:
            relay.fault = lambda request: (request.headers.pop("If-Match", None), gate(request))[1]
        loading = background(sidecar.path, "m")
        until(lambda: sidecar.client.stats()["bytes_fetched"] >= 2 * MiB)

        bucket.put({"m/1/big": content("other", 7 * MiB)})
        gate.open()

        assert read(loading.result()) == self.FILES | {"big": content("other", 7 * MiB)}
        assert sidecar.leftovers() == []

    def test_when_a_server_ignores_ranges(self, sidecar, relay):
        relay.fault = lambda request: request.headers.pop("Range", None) and None

        assert "another range" in sidecar.load("m").message
        assert sidecar.leftovers() == []

    def test_a_fetch_that_fails_leaves_nothing(self, serve, bucket, relay):
        sidecar = serve("--models", bucket.uri, wrapper=QUICK)
        before = sidecar.client.stats()["disk"]
        relay.fault = lambda r: Answer(500) if r.key == "m/1/big" and r.start == 2 * MiB else None

        assert sidecar.load("m").refusal == (502, "upstream_unavailable")
        assert len([r for r in relay.reads("m/1/big") if r.start == 2 * MiB]) == 8
        assert (sidecar.client.stats()["disk"], sidecar.leftovers()) == (before, [])
        assert sidecar.status("m")["state"] == "failed"

    def test_files_are_read_only_and_open_to_every_user(self, serve, bucket):
        bucket.put({"m/1/stub": b"\x7fELF...", "m/1/run.sh": b"#!/bin/sh"})
        umask = os.umask(0o077)
        try:
            sidecar = serve("--models", bucket.uri)
        finally:
            os.umask(umask)
        path = sidecar.path("m")

        def mode(file):
            return stat.S_IMODE(file.stat().st_mode)

        assert {mode(path / name) for name in self.FILES} == {0o444}
        assert {mode(path / "stub"), mode(path / "run.sh")} == {0o555}
        folders = [
            path / "sub",
            path,
            *(p for p in path.parents if p.is_relative_to(sidecar.cache)),
        ]
        assert set(map(mode, folders)) == {0o755}


class TestPromise4InUseIsSafe:
    @pytest.fixture
    def room_for_one(self, serve, bucket):
        put_models(bucket, a=1, b=1)
        return serve("--models", bucket.uri, "--disk-budget", "1.5MiB")

    def test_a_lease_outlives_the_sidecar_and_ends_with_its_holder(self, room_for_one, program):
        sidecar, holder = room_for_one, program()
        path = holder.do(f"lease = Client({sidecar.url!r}).load('a'); answer = lease.path")

        sidecar.crash_and_restart()
        assert sidecar.load("b", timeout=0.5).refusal == (503, "not_ready")
        with pytest.raises(ModelInUse, match="a process holds it"):
            sidecar.client.evict("a")
        assert read(path) == {"w": content("a", MiB)}

        holder.kill()
        sidecar.path("b")
        assert not Path(path).exists()

    def test_a_forked_child_keeps_the_hold_that_its_parent_ends(self, room_for_one, program):
        sidecar, parent = room_for_one, program()
        child = parent.do(f"""
            with Client({sidecar.url!r}).load("a"):
                if not (answer := os.fork()):
                    __import__("time").sleep(60)
                    os._exit(0)
        """)
        try:
            assert sidecar.ask("POST", "/v1/models/a/evict").refusal == (409, "in_use")
        finally:
            os.kill(child, signal.SIGKILL)
        parent.do(f"os.waitpid({child}, 0)")

        assert sidecar.client.evict("a") == [1]

    def test_a_timed_lease_outlives_the_sidecar_and_then_expires(self, room_for_one):
        sidecar = room_for_one
        lease = sidecar.load("a", lease_seconds=600).json["lease"]
        route = f"/v1/leases/{lease['id']}"
        renewed = sidecar.ask("PUT", route, {"lease_seconds": 3600}).json
        assert renewed["expires"] >= lease["expires"] + 3000 - 0.001  # It is kept in whole ms.

        sidecar.crash_and_restart()
        assert sidecar.load("b", timeout=0.6).refusal == (503, "not_ready")
        assert sidecar.status("a")["snapshots"][0]["held_by"] == [lease["id"]]

        sidecar.ask("PUT", route, {"lease_seconds": 0.1})
        sidecar.path("b")
        assert sidecar.ask("PUT", route, {"lease_seconds": 1}).refusal == (404, "not_found")

    def test_a_pin_outlives_the_sidecar(self, room_for_one):
        sidecar = room_for_one
        sidecar.client.pin("a")

        sidecar.crash_and_restart()
        assert sidecar.load("b", timeout=0.5).refusal == (503, "not_ready")
        with pytest.raises(ModelInUse, match="unpin"):
            sidecar.client.evict("a")

        sidecar.client.unpin("a")
        sidecar.path("b")
        assert sidecar.crash_and_restart().client.stats()["pins"] == 0

    def test_holders_see_whole_files_while_others_evict(self, room_for_one, program):
        sidecar, holders = room_for_one, [program(), program()]
        for holder, name in zip(holders, "ab", strict=True):
            holder.send(f"""
                import random
                answer = []
                for _ in range(12):
                    with Client({sidecar.url!r}).load("{name}") as lease:
                        __import__("time").sleep(0.01)
                        data = (lease.path / "w").read_bytes()
                        answer.append(data == random.Random("{name}").randbytes({MiB}))
            """)
        until(lambda: sidecar.client.stats()["misses"])
        for name in "ab" * 100:
            sidecar.ask("POST", f"/v1/models/{name}/evict")
            time.sleep(0.005)

        assert [holder.receive() for holder in holders] == [[True] * 12] * 2
        assert sidecar.client.stats()["evictions"] >= 2


class TestPromise5AHitWaitsForNothing:
    @pytest.mark.not_forked  # Forks share a seed for hashes, which could hide a fault here.
    def test_no_upstream_request_even_after_a_restart(self, sidecar, bucket, relay):
        bucket.put({"a/1/w": "one", "a/2/w": "two", "single.onnx": "onnx"})
        asks = [("a", "latest"), ("a", 1), ("a", "v2"), ("single", "latest"), ("single.onnx", 1)]
        first = [sidecar.path(name, version=version) for name, version in asks]
        relay.requests.clear()

        sidecar.crash_and_restart()
        again = [sidecar.load(name, version=version).json for name, version in asks]

        assert [(Path(a["path"]), a["hit"]) for a in again] == [(path, True) for path in first]
        assert relay.requests == []

    def test_no_other_download_and_no_queue(self, serve, bucket, relay, background):
        put_models(bucket, hot=1, slow=3, queued=3)
        sidecar = serve("--models", bucket.uri, "--disk-budget", "4.5MiB")
        sidecar.path("hot")
        gate = relay.gate_reads("slow/")
        waiting = [background(sidecar.load, "slow")]
        gate.wait()
        waiting.append(background(sidecar.load, "queued"))
        until(lambda: sidecar.status("queued")["state"] == "fetching")

        assert sidecar.load("hot", lease_seconds=0.1).json["hit"]
        assert not any(load.done() for load in waiting)

    def test_a_small_miss_passes_a_large_one(self, sidecar, bucket, relay, background):
        bucket.put({f"large/{i}.bin": content(i, 5 * MiB) for i in range(11)} | {"small/w": "w"})
        relay.gate_reads("large/")
        large = background(sidecar.load, "large")
        until(lambda: len(relay.reads("large/")) == 32)

        assert read(sidecar.path("small")) == {"w": b"w"}
        assert not large.done()

    def test_a_stalled_model_stops_no_other(self, sidecar, bucket, relay, background):
        bucket.put(
            {f"stalled/{i}.bin": content(i) for i in range(SMALL_FILES_AT_ONCE + 8)}
            | {"sound/w": "w"}
        )
        relay.gate_reads("stalled/")
        background(sidecar.load, "stalled")
        until(lambda: len(relay.reads("stalled/")) == SMALL_FILES_AT_ONCE)

        assert sidecar.load("sound", timeout=8).status == 200

    def test_a_hit_in_memory_needs_no_sidecar(self, sidecar, bucket):
        bucket.put({"a/w": "weights"})
        with Predictor(
            sidecar=sidecar.url, loader=lambda path: lambda x: read(path)[x]
        ) as predictor:
            predictor.load("a")
            sidecar.kill()

            assert predictor.predict("a", "w") == b"weights"


class TestPromise6OneFetchForARevision:
    def test_however_many_ask_and_however_they_spell_it(self, sidecar, bucket, relay, background):
        bucket.put({"m/7/w": content("w", MiB)})
        gate = relay.gate_reads("m/")
        loads = [background(sidecar.path, "m", version=v) for v in ["latest", 7, "v7", "007"] * 10]
        loads.append(background(lambda: sidecar.client.refresh("m") and sidecar.path("m")))
        until(lambda: len(relay.requests) >= 4)  # listings for latest, 7 and refresh, and the read
        gate.open()

        assert len({load.result() for load in loads}) == 1
        assert len(relay.reads()) == sidecar.client.stats()["fetches"] == 1

    @pytest.mark.parametrize("leaves_by", ["timeout", "hanging up", "being killed"])
    def test_it_goes_on_when_the_first_caller_leaves(
        self, sidecar, bucket, relay, program, leaves_by
    ):
        put_models(bucket, m=1)
        gate = relay.gate_reads("m/")
        if leaves_by == "timeout":
            reply = sidecar.load("m", timeout=0)
            assert (reply.refusal, reply.headers["Retry-After"]) == ((503, "not_ready"), "1")
        elif leaves_by == "hanging up":
            with socket.create_connection(("127.0.0.1", sidecar.port)) as caller:
                caller.sendall(b"POST /v1/models/m/load HTTP/1.1\r\nHost: localhost\r\n\r\n")
                gate.wait()
        else:
            caller = program()
            caller.send(f"Client({sidecar.url!r}).load('m')")
            gate.wait()
            caller.kill()
        gate.open()

        until(lambda: sidecar.cached() == {"m"})
        assert sidecar.load("m").json["hit"]
        assert len(relay.reads()) == 1


class TestPromise9UsersFilesAreNotOurs:
    @pytest.mark.parametrize(
        "files", [{"thesis.txt": "x"}, {".git/HEAD": "x"}, {f"blobs/{'0' * 32}": "x"}]
    )
    def test_a_folder_with_other_files_is_refused_untouched(self, tmp_path, files):
        folder = write(tmp_path / "mine", files)
        before = fingerprint(folder)

        refused = run("serve", "--models", tmp_path / "models", "--cache-dir", folder)

        assert refused.returncode == 2
        assert "did not make" in refused.stderr
        assert fingerprint(folder) == before

    @pytest.mark.parametrize("stray", ["notes.txt", "snapshots/mine/w", "staging/w", "blobs/w"])
    def test_files_put_there_later_are_never_deleted(self, serve, tmp_path, stray):
        sidecar = serve("--models", tmp_path / "models")
        sidecar.kill()
        write(sidecar.cache, {stray: "mine"})

        refused = run("serve", "--models", tmp_path / "models", "--cache-dir", sidecar.cache)

        assert stray.removesuffix("/w") in refused.stderr
        assert (sidecar.cache / stray).read_text() == "mine"

    def test_what_a_volume_brings_is_let_be(self, serve, tmp_path):
        files = {"lost+found/1": b"x", ".DS_Store": b"x"}
        cache = write(tmp_path / "volume", files)

        serve("--models", tmp_path / "models", cache=cache).restart()

        assert read(cache).items() >= files.items()

    def test_one_sidecar_owns_a_folder_until_it_dies(self, sidecar, bucket, relay, background):
        put_models(bucket, m=1)
        gate = relay.gate_reads("m/")
        loading = background(sidecar.path, "m")
        gate.wait()

        second = run("serve", "--models", bucket.uri, "--cache-dir", sidecar.cache)
        gate.open()

        assert second.returncode == 4
        assert f"process {sidecar.process.pid}" in second.stderr
        assert read(loading.result()) == {"w": content("m", MiB)}
        assert sidecar.crash_and_restart().load("m").json["hit"]

"""Each fault ends in the right files or in a typed error, and leaves nothing behind."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest

from modelshelf import BadRequest, CacheFull, Predictor, UpstreamError
from modelshelf_sidecar.contract.owner import read_owner
from support.helpers import MiB, allocated, content, read, reader, until, write
from support.quick import QUICK
from support.relay import CUT, STALL, Answer, Relay
from support.sidecar import OFTEN, run

pytestmark = pytest.mark.also_on_minio

FILES = {"big": content("big", 5 * MiB), "small": b"small"}


@pytest.fixture(autouse=True)
def _upload(bucket):
    bucket.put({f"m/1/{name}": data for name, data in FILES.items()})


def wipe(folder):
    folder.rename(gone := folder.with_name("gone"))  # At one stroke, as it may still be writing.
    shutil.rmtree(gone, ignore_errors=True)


class TestTheStore:
    @pytest.fixture
    def quick(self, serve, bucket):
        return serve("--models", bucket.uri, wrapper=QUICK)

    @pytest.mark.parametrize(
        "fault",
        [Answer(503, "SlowDown"), Answer(429), Answer(500), Answer(502), Answer(408), CUT],
        ids=lambda fault: str(getattr(fault, "status", fault)),
    )
    def test_a_fault_that_passes(self, sidecar, relay, fault):
        tries = {}

        def three_times(request):
            place = request.key, request.headers.get("Range", "").partition("-")[2]
            tries[place] = tries.get(place, 0) + 1
            return fault if tries[place] <= 3 else None

        relay.fault = three_times

        assert read(sidecar.path("m")) == FILES
        until(sidecar.is_tidy)

    def test_throttling_that_lasts(self, quick, relay):
        relay.fault = lambda r: Answer(503, "SlowDown") if r.start == 2 * MiB else None

        with pytest.raises(UpstreamError, match="503 SlowDown; try again later"):
            quick.client.load("m")
        until(quick.is_tidy)

    def test_a_stalled_body_goes_on_where_it_stopped(self, quick, relay):
        relay.fault = lambda r: STALL if r.key == "m/1/big" and r.start == 0 else None

        assert read(quick.path("m")) == FILES
        assert quick.client.stats()["bytes_fetched"] == 5 * MiB + 5
        until(quick.is_tidy)

    def test_idle_connections_that_a_firewall_has_forgotten(self, quick, bucket, relay):
        bucket.put({f"warm/{number}": str(number) for number in range(12)} | {"late/w": "w"})
        all_at_once = threading.Barrier(12)
        relay.fault = lambda request: request.is_read and all_at_once.wait(20) and None
        quick.path("warm")
        stale = {request.connection for request in relay.reads()}
        relay.gate(lambda request: request.connection in stale)
        relay.requests.clear()

        assert read(quick.path("late")) == {"w": b"w"}
        assert len(relay.reads()) == 2

    def test_a_store_that_is_down_at_start(self, serve, bucket, relay):
        relay.fault = lambda request: CUT
        sidecar = serve("--models", bucket.uri, wrapper=QUICK)
        assert sidecar.ask("GET", "/readyz").status == 200
        assert sidecar.load("m").refusal == (502, "upstream_unavailable")

        relay.fault = lambda request: None

        assert read(sidecar.path("m")) == FILES


class TestALargeFetchResumes:
    LARGE = {"large": content("large", 24 * MiB + 5), "done": content("done", MiB)}  # noqa: RUF012

    @pytest.fixture
    def interrupt(self, bucket, relay, background):
        """Half of each range of the large file has come, and all of the other file."""
        bucket.put({f"l/1/{name}": data for name, data in self.LARGE.items()})

        def interrupt(sidecar, end):
            relay.fault = lambda r: STALL if r.key == "l/1/large" else None
            background(sidecar.load, "l")
            until(lambda: sidecar.client.stats()["bytes_fetched"] >= 13 * MiB)
            until(lambda: any(not b.stat().st_mode & 0o200 for b in sidecar.cache.glob("blobs/*")))
            disk = sidecar.client.stats()["disk"]
            assert sidecar.allocated() <= disk["used"] + disk["reserved"]
            end()
            relay.fault = lambda request: None

        return interrupt

    @pytest.mark.parametrize("end", ["stop", "kill"])
    def test_with_no_room_to_spare(self, serve, bucket, interrupt, end):
        sidecar = serve("--models", bucket.uri, "--disk-budget", "25.2MiB")
        interrupt(sidecar, getattr(sidecar, end))

        sidecar.start()

        until(lambda: sidecar.cached() == {"l"})
        assert read(sidecar.path("l")) == self.LARGE
        assert sidecar.client.stats()["bytes_fetched"] <= 12 * MiB + 5
        until(sidecar.is_tidy)

    def test_from_the_start_if_the_server_no_longer_gives_ranges(self, serve, site, background):
        site.data, relay = self.LARGE["large"], Relay(site.server_port)
        try:
            sidecar = serve("--model", f"l={relay.url}/models/large")
            relay.fault = lambda r: None if r.headers["Range"] == "bytes=0-63" else STALL
            background(sidecar.load, "l")
            until(lambda: sidecar.client.stats()["bytes_fetched"] >= 12 * MiB)
            sidecar.kill()
            site.has_ranges, relay.fault = False, lambda request: None

            assert sidecar.start().path("l").read_bytes() == site.data
            assert "cannot serve" not in sidecar.log
        finally:
            relay.stop()

    def test_through_one_crash_after_another(self, sidecar, relay, interrupt):
        interrupt(sidecar, sidecar.kill)
        for _ in range(2):
            gate = relay.gate_reads("l/")
            sidecar.start()
            gate.wait()
            sidecar.kill()
        relay.fault = lambda request: None

        assert read(sidecar.start().path("l")) == self.LARGE
        assert sidecar.client.stats()["bytes_fetched"] <= 12 * MiB + 5
        until(sidecar.is_tidy)

    def test_when_the_store_is_down_at_the_restart(self, sidecar, relay, interrupt):
        interrupt(sidecar, sidecar.kill)
        relay.fault = lambda request: Answer(403)
        sidecar.start()
        until(lambda: "cannot serve 'l'" in sidecar.log)
        relay.fault = lambda request: None

        assert read(sidecar.path("l")) == self.LARGE
        assert sidecar.client.stats()["bytes_fetched"] <= 12 * MiB + 5
        until(sidecar.is_tidy)

    def test_but_not_into_a_file_that_was_overwritten(self, serve, bucket, interrupt):
        sidecar = serve("--models", bucket.uri, "--disk-budget", "25.2MiB")
        interrupt(sidecar, sidecar.kill)
        bucket.put({"l/1/large": (other := content("other", 24 * MiB + 5))})

        assert read(sidecar.start().path("l")) == self.LARGE | {"large": other}
        until(sidecar.is_tidy)

    def test_but_not_after_a_reboot(self, sidecar, interrupt):
        interrupt(sidecar, sidecar.kill)
        [note] = sidecar.cache.glob("staging/*/fetching.json")
        note.write_text(json.dumps(json.loads(note.read_text()) | {"boot": "an earlier one"}))

        assert sidecar.start().leftovers() == []

    @pytest.mark.parametrize("flags", [(), ("--disk-budget", "1MiB")])
    def test_and_what_cannot_go_on_is_cleared(self, sidecar, bucket, interrupt, flags):
        interrupt(sidecar, sidecar.kill)
        if not flags:
            bucket.delete("l/1/large", "l/1/done")

        until(sidecar.start(*flags).is_tidy)
        assert sidecar.client.stats()["disk"]["used"] < 100_000


class TestAWipedCacheFolder:
    def test_is_made_anew_with_its_pins_and_leases(self, sidecar, bucket, attach):
        bucket.put({"pinned/w": "p", "loaded/w": "l", "idle/w": "i"})
        sidecar.client.pin("pinned")
        sidecar.path("idle")
        lease = sidecar.load("m", lease_seconds=600).json["lease"]
        (predictor := attach(sidecar)).load("loaded")

        wipe(sidecar.cache)

        assert predictor.predict("loaded", None) == b"l"
        assert read(sidecar.path("m")) == FILES
        until(lambda: sidecar.cached() == {"m", "pinned", "loaded"})
        until(
            lambda: [s["held_by"] for s in sidecar.status("loaded")["snapshots"]] == [["process"]]
        )
        assert read_owner(sidecar.cache)["pid"] == sidecar.process.pid
        assert sidecar.restart().status("pinned")["pinned"]
        assert sidecar.ask("DELETE", f"/v1/leases/{lease['id']}").status == 200

    def test_frees_the_room_of_what_was_leased(self, serve, bucket):
        sidecar = serve("--models", bucket.uri, "--disk-budget", "6MiB")
        sidecar.path("m", lease_seconds=600)
        bucket.put({"other/w": content("other", 5 * MiB)})

        wipe(sidecar.cache)

        assert sidecar.load("other", timeout=15).status == 200

    def test_and_taken_by_another_sidecar_ends_the_first(self, serve, sidecar, bucket):
        sidecar.process.send_signal(signal.SIGSTOP)
        wipe(sidecar.cache)
        second = serve("--models", bucket.uri, "--cache-dir", sidecar.cache)
        sidecar.process.send_signal(signal.SIGCONT)

        assert sidecar.process.wait(20) == 1
        assert "another sidecar has taken it" in sidecar.log
        assert read(second.path("m")) == FILES

    def test_in_the_middle_of_a_fetch(self, sidecar, relay, background):
        gate = relay.gate_reads("m/1/big", past=0)
        loading = background(sidecar.path, "m")
        until(lambda: sidecar.client.stats()["bytes_fetched"] >= 2 * MiB)

        wipe(sidecar.cache)
        gate.open()

        assert read(loading.result()) == FILES
        until(sidecar.is_tidy)

    @pytest.mark.parametrize("part", ["blobs", "snapshots", "staging", "holds", "modelshelf.json"])
    def test_or_one_part_of_it(self, sidecar, bucket, part):
        bucket.put({"twin/big": FILES["big"]})
        sidecar.client.pin("m")
        sidecar.checked("m")

        (sidecar.cache / part).rename(sidecar.cache.with_name("gone"))

        assert read(sidecar.path("twin")) == {"big": FILES["big"]}
        assert read(sidecar.path("m")) == FILES
        assert sidecar.allocated() <= sidecar.client.stats()["disk"]["used"]
        until(lambda: "made anew" in sidecar.log)
        assert sidecar.restart().status("m")["pinned"]

    def test_is_left_alone_once_it_is_anothers(self, sidecar, tmp_path):
        sidecar.path("m")
        sidecar.checked("m")
        sidecar.cache.rename(tmp_path / "gone")
        write(sidecar.cache, {"thesis.tex": "mine"})

        assert "holds files that modelshelf did not make" in sidecar.load("m").message
        assert sidecar.ask("GET", "/healthz").status == 500
        assert read(sidecar.cache) == {"thesis.tex": b"mine"}

    def test_of_an_embedded_sidecar(self, bucket, tmp_path):
        bucket.put({"a/w": "a", "b/w": "b"})
        with Predictor(models=bucket.uri, cache_dir=tmp_path / "c", loader=reader) as predictor:
            predictor.load("a")
            first = read_owner(tmp_path / "c")["pid"]
            for part in (tmp_path / "c").iterdir():
                part.rename(tmp_path / part.name)

            assert [predictor.predict(name, None) for name in "ab"] == [b"a", b"b"]
            until(lambda: not psutil.pid_exists(first))
            until(lambda: predictor.stats()["models"] == 2)


class TestTheVolume:
    @pytest.mark.outside
    def test_one_that_someone_else_fills(self, serve, bucket, tmp_path):
        (volume := tmp_path / "volume").mkdir()
        mounted = f'mount -t tmpfs -o size=12m none "{volume}" && exec "$@"'
        wrapper = ("unshare", "--map-root-user", "--mount", "sh", "-c", mounted, "sh")
        flags = "--models", bucket.uri, "--disk-budget", "11MiB", *OFTEN
        sidecar = serve(*flags, "--cache-dir", volume / "cache", wrapper=wrapper)
        inside = Path(f"/proc/{sidecar.process.pid}/root{volume}")
        sidecar.cache = inside / "cache"
        bucket.put({"old/1/w": "one"})
        sidecar.path("old")
        with pytest.raises(OSError, match="No space"):
            (inside / "theirs").write_bytes(bytes(12 * MiB))
        bucket.put({"old/2/w": "two"})

        with pytest.raises(CacheFull, match="volume is full although the budget is not"):
            sidecar.client.load("m")
        until(lambda: sidecar.error("old")["code"] == "cache_full")
        assert sidecar.load("old").json["version"] == 1
        until(sidecar.is_tidy)

        (inside / "theirs").unlink()
        assert sidecar.load("m").status == 200
        until(lambda: sidecar.load("old").json["version"] == 2)
        assert allocated(sidecar.cache) <= 11 * MiB

    @pytest.mark.parametrize(
        ("stand_in", "cause"),
        [
            ("fcntl.flock = failing(errno.ENOLCK)", "flock does not work .*No locks available"),
            ("fcntl.flock = lambda *_: None", "flock does not work .*grants one lock twice"),
            ("os.link = failing(errno.EPERM)", "has no hard links"),
        ],
    )
    def test_one_that_lacks_what_is_needed_is_refused(
        self, bucket, tmp_path, monkeypatch, stand_in, cause
    ):
        patch = (
            "import errno, fcntl, os\n"
            "def failing(code):\n"
            "    def fail(*_): raise OSError(code, os.strerror(code))\n"
            "    return fail\n"
        )
        write(tmp_path / "site", {"sitecustomize.py": patch + stand_in})
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

        refused = run("serve", "--models", bucket.uri, "--cache-dir", tmp_path / "cache")
        assert (refused.returncode, "choose a cache folder on a" in refused.stderr) == (2, True)
        with pytest.raises(BadRequest, match=cause):
            Predictor(models=bucket.uri, cache_dir=tmp_path / "cache")

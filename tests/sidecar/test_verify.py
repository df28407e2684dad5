"""The store's own checksums, and `verify`."""

import base64
import hashlib
import json
import shutil
import time
from itertools import pairwise

import psutil
import pytest

from modelshelf import ChecksumMismatch, UpstreamError
from modelshelf_sidecar.checksums.hashing import Method, digests
from modelshelf_sidecar.sources.base import File
from modelshelf_sidecar.sources.s3 import checksums as s3_checksums
from support.helpers import MiB, allocated, content, overwrite, read, until
from support.quick import QUICK
from support.relay import FLIP, Answer, Edit
from support.sidecar import OFTEN, run

pytestmark = pytest.mark.also_on_minio

DATA = content("w", 6 * MiB)
PARTS = [DATA[: 5 * MiB], DATA[5 * MiB :]]


def flipping(key, times=10**6):
    left = iter(range(times))
    return lambda r: (
        FLIP if r.is_read and r.key == key and not r.start and next(left, -1) + 1 else None
    )


def disguised(data, without=None):
    """As a server would be whose ETags look like an MD5, and are none."""
    real, other = hashlib.md5(data).hexdigest(), "1234abcd" * 4

    def fault(request):
        request.headers.pop("If-Match", None)
        return Edit({real: other}, without)

    return fault


def verify(sidecar, *name):
    done = run("verify", *name, "--json", "--sidecar", sidecar.url)
    damaged = [
        (entry["name"], entry["file"].removeprefix("1/"))
        for entry in json.loads(done.stdout)["damaged"]
    ]
    assert done.returncode == (5 if damaged else 0)
    return sorted(damaged)


class TestTheStoresChecksums:
    def test_an_etag_that_is_an_md5_takes_no_request(self, sidecar, bucket, relay):
        bucket.put({"m/w": "w", "one.onnx": "o"})
        for name in ("m", "one"):
            sidecar.path(name)

        assert sidecar.checked("m") == {("w", "ETag", "md5")}
        assert sidecar.restart().checked("one") == {("one.onnx", "ETag", "md5")}
        assert {request.method for request in relay.requests} == {"GET"}

    @pytest.mark.parametrize("options", [{}, {"ChecksumAlgorithm": "SHA256"}])
    def test_an_upload_in_parts_is_checked_part_by_part(self, sidecar, bucket, relay, options):
        bucket.put_in_parts("m/w", PARTS, **options)
        sidecar.path("m")

        assert [file for file, _, _ in sidecar.checked("m")] == ["w"]
        assert len(relay.reads()) == 3

    def test_parts_of_unequal_sizes_refuse_no_good_file(self, sidecar, bucket):
        bucket.put_in_parts("m/w", [DATA[: 5 * MiB], DATA, b"end"])
        path = sidecar.path("m")

        assert (sidecar.checked("m"), sidecar.path("m")) == (set(), path)

    @pytest.mark.parametrize("algorithm", ["CRC32", "SHA1", "SHA256"])
    def test_under_kms_the_checksum_stands_in_for_the_etag(self, sidecar, bucket, relay, algorithm):
        bucket.put({"m/w": DATA}, ServerSideEncryption="aws:kms", ChecksumAlgorithm=algorithm)
        relay.fault = disguised(DATA)  # MinIO does that itself, and moto does not.
        sidecar.path("m")

        assert sidecar.checked("m") == {("w", "S3 checksum", algorithm.lower())}

    @pytest.mark.parametrize("options", [{}, {"ServerSideEncryption": "aws:kms"}])
    def test_an_etag_that_is_no_md5_refuses_no_good_file(self, sidecar, bucket, relay, options):
        bucket.put({"m/w": "w"}, **options)
        relay.fault = disguised(b"w", without="checksum")
        path = sidecar.path("m")

        assert (sidecar.checked("m"), sidecar.path("m")) == (set(), path)
        assert len(relay.reads()) == (1 if options else 2)

    @pytest.mark.parametrize("in_parts", [False, True])
    def test_a_byte_changed_on_the_way_withdraws_the_snapshot(
        self, sidecar, bucket, relay, attach, in_parts
    ):
        bucket.put_in_parts("m/w", PARTS) if in_parts else bucket.put({"m/w": DATA})
        relay.fault = flipping("m/w", times=1)

        (predictor := attach(sidecar)).load("m")

        until(lambda: "withdrew 'm' version 1: 'w' differs from its" in sidecar.log)
        until(lambda: predictor.predict("m", None) == DATA[:9])
        assert read(sidecar.path("m")) == {"w": DATA}
        until(lambda: len(list((sidecar.cache / "blobs").iterdir())) == 1)

    def test_after_one_mismatch_nothing_is_served_unchecked(self, sidecar, bucket, relay):
        bucket.put({"m/w": "w"})
        relay.fault = flipping("m/w")
        sidecar.path("m")
        until(lambda: sidecar.error("m")["code"] == "checksum_mismatch")

        with pytest.raises(ChecksumMismatch, match="'w' differs from its S3 checksum"):
            sidecar.client.load("m")

        relay.fault = lambda request: None
        sidecar.client.refresh("m")
        assert read(sidecar.path("m")) == {"w": b"w"}

    def test_a_new_version_is_checked_before_it_is_swapped_in(self, polling, bucket, relay):
        bucket.put({"m/1/w": "one"})
        polling.path("m")
        relay.fault = flipping("m/2/w", times=1)
        bucket.put({"m/2/w": "two"})

        seen = set()
        until(lambda: seen.add(word := (polling.path("m") / "w").read_bytes()) or word == b"two")
        assert seen <= {b"one", b"two"}
        assert len(relay.reads("m/2")) == 2

    def test_a_load_does_not_wait_for_them_and_a_restart_takes_them_up(
        self, sidecar, bucket, relay
    ):
        bucket.put_in_parts("m/w", PARTS)
        gate = relay.gate(lambda request: request.method == "HEAD")
        sidecar.path("m")
        gate.wait()
        assert sidecar.status("m")["snapshots"][0]["checking"]

        sidecar.kill()
        gate.open()

        assert len(sidecar.start().checked("m")) == 1

    def test_a_server_that_cannot_tell_them_leaves_the_file_unchecked(self, sidecar, bucket, relay):
        bucket.put_in_parts("m/w", PARTS)
        relay.fault = lambda request: Answer(400) if request.method == "HEAD" else None
        sidecar.path("m")

        assert (sidecar.checked("m"), verify(sidecar)) == (set(), [])

    def test_an_outage_clears_no_doubt(self, sidecar, bucket, relay):
        def flip_and_then_deny(request):
            if request.key:
                return FLIP if relay.reads() == [request] else Answer(403, "ExpiredToken")
            return None

        bucket.put({"m/1/w": "one", "cold/w": "cold"})
        path = sidecar.path("m")
        bucket.put({"m/2/w": "two"})
        relay.fault = flip_and_then_deny
        relay.requests.clear()
        with pytest.raises(UpstreamError, match="'2/w' may be damaged"):
            sidecar.client.refresh("m")
        assert sidecar.path("m") == path

        relay.requests.clear()
        sidecar.path("cold")
        assert "1 snapshot were out of reach" in run("verify", "--sidecar", sidecar.url).stdout
        relay.fault = lambda request: None
        assert verify(sidecar) == [("cold", "w")]

    @pytest.mark.parametrize(
        ("name", "value"),  # what MinIO and moto both give for "hello"
        [("CRC32", "NhCmhg=="), ("CRC32C", "mnG7TA=="), ("CRC64NVME", "M3eFcAZSQlc=")],
    )
    def test_each_crc_of_a_whole_object(self, name, value):
        head = {f"Checksum{name}": value, "ChecksumType": "FULL_OBJECT"}

        checksum = s3_checksums.from_head(File("w", 5, f"{'0' * 32}-2"), head, None)

        assert (checksum.method, checksum.certain) == (Method(name.lower()), True)
        assert digests([b"he", b"llo"], [checksum.method]) == [base64.b64decode(value).hex()]


class TestNothingUnverifiedReplacesWhatServes:
    @pytest.mark.parametrize("by", ["a refresh", "a poll"])
    def test_a_copy_that_a_canary_brought(self, serve, bucket, relay, by):
        bucket.put({"m/1/w": "one", "m/LATEST": "1"})
        bucket.put_in_parts("m/2/w", PARTS)
        sidecar = serve("--models", bucket.uri, *(OFTEN if by == "a poll" else ()))
        sidecar.path("m")
        self.bring_a_damaged_canary(sidecar, relay)
        assert read(sidecar.path("m", version=2)) != {"w": DATA}

        bucket.put({"m/LATEST": "2"})
        if by == "a refresh":
            sidecar.client.refresh("m")

        until(lambda: sidecar.status("m")["latest"] == 2)
        assert read(sidecar.path("m")) == {"w": DATA}

    @pytest.mark.parametrize("is_canary", [False, True])
    def test_where_the_store_tells_no_checksum_a_second_reading_decides(
        self, sidecar, bucket, relay, is_canary
    ):
        bucket.put({"m/1/w": "one"})
        old, flip = sidecar.path("m"), flipping("m/2/w", times=1)
        bucket.put_in_parts("m/2/w", PARTS)
        relay.fault = lambda request: Answer(403) if request.method == "HEAD" else flip(request)
        if is_canary:
            sidecar.path("m", version=2)
        else:
            assert sidecar.client.refresh("m")["version"] == 1
            assert (sidecar.path("m"), sidecar.error("m")["code"]) == (old, "checksum_mismatch")

        assert sidecar.client.refresh("m")["version"] == 2
        assert read(sidecar.path("m")) == {"w": DATA}

    def test_a_copy_that_cannot_be_verified_now_waits(self, sidecar, bucket, relay):
        bucket.put({"m/1/w": "one"})
        old = sidecar.path("m")
        bucket.put_in_parts("m/2/w", PARTS)
        relay.fault = lambda request: Answer(403) if request.method == "HEAD" else None
        sidecar.path("m", version=2)
        relay.fault = lambda request: Answer(403) if request.key else None

        with pytest.raises(UpstreamError, match="'2/w' may be damaged"):
            sidecar.client.refresh("m")
        assert sidecar.path("m") == old

        relay.fault = lambda request: None
        assert sidecar.client.refresh("m")["version"] == 2

    def test_a_file_that_left_the_store_before_it_was_verified(self, sidecar, bucket, relay):
        bucket.put({"m/1/w": "one", "m/2/w": "good", "m/LATEST": "1"})
        sidecar.path("m")
        background_check = self.bring_a_damaged_canary(sidecar, relay)
        bucket.put({"m/3/w": "good", "m/LATEST": "3"})
        bucket.delete("m/2/w")
        background_check.open()
        sidecar.ask("POST", "/v1/verify")

        until(lambda: sidecar.ask("POST", "/v1/models/m/refresh").status == 200)
        assert sidecar.status("m")["latest"] == 3
        assert read(sidecar.path("m")) == {"w": b"good"}

    def test_a_canary_that_overtakes_a_refresh(self, sidecar, bucket, relay, background):
        bucket.put({"m/1/w": "one"})
        sidecar.path("m")
        bucket.put({"m/2/first": "first"})
        download = relay.gate_reads("m/2/first")
        relay.amend = lambda request, *answer: download(request) or answer
        relay.fault = lambda request: None
        refresh = background(sidecar.client.refresh, "m")
        download.wait()
        bucket.delete("m/2/first")
        bucket.put({"m/2/w": "good"})
        self.bring_a_damaged_canary(sidecar, relay)

        download.open()
        refresh.result()

        assert read(sidecar.path("m")) in ({"w": b"one"}, {"w": b"good"})

    def test_a_folder_that_takes_the_place_of_a_file(self, sidecar, bucket, relay):
        bucket.put({"m.onnx": "one"})
        sidecar.path("m")
        bucket.put({"m/2/w": "good"})
        heads, flip = iter([True]), flipping("m/2/w", times=1)
        # A check in the background must not be what finds the damage.
        slow = lambda r: r.method == "HEAD" and next(heads, False) and time.sleep(0.3)  # noqa: E731
        relay.fault = lambda request: slow(request) or flip(request)

        sidecar.load("m", version=2)

        assert read(sidecar.path("m")) == {"w": b"good"}

    @staticmethod
    def bring_a_damaged_canary(sidecar, relay):
        """Version 2 of `m`. Returns the gate at which its check in the background waits."""
        heads, flip = iter([True]), flipping("m/2/w", times=1)
        check = relay.gate(lambda r: r.method == "HEAD" and r.key == "m/2/w" and next(heads, False))
        relay.fault = lambda request: check(request) or flip(request)
        sidecar.path("m", version=2)
        check.wait()
        return check


class TestAStoreThatDeniesHead:
    @pytest.fixture
    def denials(self, bucket, relay):
        def deny(request):
            if request.method == "HEAD":
                times.append(time.monotonic())
                return Answer(403)
            return None

        bucket.put({"warm/w": "w"})
        bucket.put_in_parts("m/w", PARTS)
        times, relay.fault = [], deny
        return times

    @pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads")
    def test_costs_no_reading_of_the_file(self, sidecar, denials):
        sidecar.path("warm")
        sidecar.checked("warm")
        process = psutil.Process(sidecar.process.pid)
        before = process.io_counters().read_chars

        sidecar.path("m")
        assert sidecar.ask("POST", "/v1/verify").json["unchecked"] == 1

        assert denials
        assert process.io_counters().read_chars - before < len(DATA)

    def test_is_asked_ever_more_seldom_until_it_answers(self, serve, bucket, relay, denials):
        sidecar = serve("--models", bucket.uri, wrapper=QUICK)
        sidecar.path("m")

        until(lambda: len(denials) >= 5)
        pauses = [later - earlier for earlier, later in pairwise(denials[:5])]
        assert all(pause >= 0.045 * 2**number for number, pause in enumerate(pauses))

        relay.fault = lambda request: None
        assert len(sidecar.checked("m")) == 1


class TestVerify:
    FILES = {"w": content("w"), "sub/other": b"other"}  # noqa: RUF012

    @pytest.fixture
    def path(self, sidecar, bucket):
        bucket.put({f"m/1/{name}": data for name, data in self.FILES.items()})
        return sidecar.path("m")

    @pytest.mark.parametrize("harm", ["changed", "cut", "replaced", "removed"])
    def test_it_finds_the_file_and_the_next_load_fetches_no_other(self, sidecar, relay, path, harm):
        assert verify(sidecar) == []
        if harm in ("changed", "cut"):
            overwrite(path / "w", b"x" * (1 if harm == "changed" else 2000))
        else:
            (path / "w").unlink()
        if harm == "replaced":
            (path / "w").write_bytes(content("another"))
        relay.requests.clear()

        assert verify(sidecar, "m") == [("m", "w")]
        assert (verify(sidecar), sidecar.error("m")["code"]) == ([], "checksum_mismatch")

        assert read(sidecar.path("m")) == self.FILES
        assert {request.key for request in relay.reads()} <= {"m/1/w"}
        assert (verify(sidecar), sidecar.error("m")["code"]) == ([], None)
        assert not sidecar.client.refresh("m")["changed"]
        until(lambda: len(sidecar.status("m")["snapshots"]) == 1)

    def test_it_needs_no_store_and_trusts_no_time(self, sidecar, relay, path, tmp_path):
        sidecar.checked("m")
        shutil.copy2(path / "w", tmp_path / "as-it-was")
        overwrite(path / "w", b"x")
        shutil.copystat(tmp_path / "as-it-was", path / "w")
        sidecar.restart()
        relay.requests.clear()

        assert (verify(sidecar), relay.requests) == ([("m", "w")], [])

    def test_a_change_before_the_first_reading_is_found_too(self, sidecar, bucket, relay):
        bucket.put_in_parts("m/w", PARTS)
        gate = relay.gate(lambda request: request.method == "HEAD")
        relay.fault = lambda r: gate(r) or (Answer(403) if r.method == "HEAD" else None)
        path = sidecar.path("m")
        gate.wait()
        overwrite(path / "w", b"x")
        gate.open()
        until(lambda: "withdrew" in sidecar.log)

        assert verify(sidecar) == [("m", "w")]

    @pytest.mark.parametrize("restart", [False, True])
    def test_a_shared_file_heals_for_all_while_a_holder_keeps_its_own(
        self, sidecar, bucket, path, restart
    ):
        bucket.put({"tuned/w": self.FILES["w"]})
        with sidecar.client.load("tuned") as held:
            overwrite(path / "w", b"x")
            assert verify(sidecar, "m") == [("m", "w")]
            if restart:
                sidecar.crash_and_restart()

            assert read(sidecar.path("tuned")) == {"w": self.FILES["w"]}
            assert read(sidecar.path("m")) == self.FILES
            assert (held.path / "w").exists()
            assert allocated(sidecar.cache) <= sidecar.client.stats()["disk"]["used"]
        until(lambda: not held.path.exists())

    @pytest.mark.parametrize("restart", [False, True])
    def test_a_changed_file_is_not_passed_on_to_another_model(self, sidecar, bucket, path, restart):
        sidecar.checked("m")
        overwrite(path / "w", b"x")
        if restart:
            sidecar.restart()
        bucket.put({"tuned/w": self.FILES["w"]})

        assert read(sidecar.path("tuned")) == {"w": self.FILES["w"]}
        until(lambda: read(sidecar.path("m")) == self.FILES)

    def test_a_predictor_swaps_a_damaged_copy_for_the_healed_one(self, sidecar, attach, path):
        sidecar.checked("m")
        overwrite(path / "w", b"damaged..")
        predictor = attach(sidecar)
        assert predictor.predict("m", None) == b"damaged.."

        assert verify(sidecar) == [("m", "w")]

        until(lambda: predictor.predict("m", None) == self.FILES["w"][:9])

    def test_what_it_prints(self, sidecar, path):
        assert run("verify", "--sidecar", sidecar.url).stdout == (
            "read 2 files in 1 snapshot: none damaged\n"
        )
        (path / "w").unlink()
        assert "m version 1: '1/w' was removed" in run("verify", "--sidecar", sidecar.url).stdout
        assert run("verify", "other", "--sidecar", sidecar.url).returncode == 3

"""What others do to the cache folder, its volume and the user's mounts stops nothing else."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.helpers import MiB, allocated, content, read, until, write
from support.quick import SHORT_WAITS, after

# Root may delete anything, so the sidecar gives up that right.
AS_A_PLAIN_USER = """
import ctypes
libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint * 2)(0x20080522), (ctypes.c_uint * 6)()
assert libc.capget(header, sets) == 0
sets[0] = sets[1] = sets[0] & ~2  # CAP_DAC_OVERRIDE
assert libc.capset(header, sets) == 0
"""


class TestAFileThatCannotBeDeleted:
    @pytest.fixture
    def start(self, serve, bucket, tmp_path):
        def start(*code):
            bucket.put({f"{name}/1/w": content(name, MiB) for name in "abc"})
            flags = "--models", bucket.uri, "--disk-budget", "2.7MiB"
            sidecar = serve(*flags, wrapper=after(AS_A_PLAIN_USER, *code))
            theirs = write(sidecar.path("a") / "__pycache__", {"model.pyc": bytes(MiB // 4)})
            theirs.chmod(0o555)
            return sidecar

        yield start
        for folder in tmp_path.rglob("__pycache__"):
            folder.chmod(0o755)

    def test_breaks_no_load_and_no_start_and_goes_on_counting(self, start):
        sidecar = start()

        for restart in lambda: None, sidecar.restart, sidecar.crash_and_restart:
            restart()
            for name in "bca":
                assert read(sidecar.path(name)) == {"w": content(name, MiB)}
            assert sidecar.allocated() <= sidecar.client.stats()["disk"]["used"] <= 2.7 * MiB
            assert sidecar.log.count("cannot delete") == 1

    def test_gives_its_space_back_once_it_can_be(self, start):
        sidecar = start(SHORT_WAITS)
        assert sidecar.client.evict("a") == [1]
        assert sidecar.client.stats()["disk"]["used"] > MiB // 4

        next(sidecar.cache.rglob("__pycache__")).chmod(0o755)

        until(lambda: sidecar.is_tidy() and sidecar.client.stats()["disk"]["used"] < MiB // 8)


def test_a_snapshot_that_cannot_be_moved_stays_and_others_go(serve, bucket, request):
    bucket.put({f"{name}/1/w": content(name, MiB) for name in "abc"})
    sidecar = serve(
        "--models", bucket.uri, "--disk-budget", "2.7MiB", wrapper=after(AS_A_PLAIN_USER)
    )
    folder = Path(sidecar.load("a").json["lock"]).parent
    sidecar.checked("a")
    folder.chmod(0o555)
    request.addfinalizer(lambda: folder.chmod(0o755))

    for restart in lambda: None, sidecar.restart:
        restart()
        for name in "bcba":
            assert read(sidecar.path(name)) == {"w": content(name, MiB)}
        assert sidecar.allocated() <= 2.7 * MiB
    assert f"may not move {folder}" in sidecar.ask("POST", "/v1/models/a/evict").message


def test_tidying_goes_on_after_a_bug_in_it(serve, bucket, tmp_path):
    trigger = tmp_path / "trigger"
    fail_once = f"""
import os
real = os.path.isdir
def isdir(path):
    if str(path).endswith("/holds") and os.path.exists({str(trigger)!r}):
        os.unlink({str(trigger)!r})
        raise KeyError("injected")
    return real(path)
os.path.isdir = isdir
"""
    bucket.put({"m/1/w": "old"})
    sidecar = serve("--models", bucket.uri, wrapper=after(fail_once))
    old = sidecar.path("m")
    trigger.touch()
    until(lambda: not trigger.exists())

    bucket.put({"m/1/w": "new"})
    sidecar.client.refresh("m")

    until(lambda: not old.exists())
    assert "tidying the cache folder failed, and runs again" in sidecar.log
    assert "KeyError: 'injected'" in sidecar.log
    sidecar.restart()  # with a new log, since the fixture allows no traceback in it


def test_archives_on_a_mount_that_hangs_hold_up_no_other_model(serve, tmp_path, background):
    hang = """
import builtins, threading
real = builtins.open
def open(path, *arguments, **options):
    if str(path).endswith("hung.tar"):
        threading.Event().wait()
    return real(path, *arguments, **options)
builtins.open = open
"""
    models = write(tmp_path / "models", {f"m{number}/hung.tar": "-" for number in range(32)})
    shutil.make_archive(models / "sound/model", "tar", write(tmp_path / "sound", {"w": "w"}))
    sidecar = serve("--models", models, wrapper=after(hang))
    sidecar.path("sound")
    for number in range(32):
        assert sidecar.load(f"m{number}", timeout=0).status == 503
    until(lambda: sidecar.metrics()["fetches:running"] == 32)

    assert background(sidecar.status, "sound").result(20)["state"] == "cached"
    assert background(sidecar.client.evict, "sound").result(20) == [1]


@pytest.mark.outside
@pytest.mark.parametrize("flags", [(), ("--disk-budget", "11MiB")], ids=["default", "given"])
@pytest.mark.parametrize(("has_owner_file", "free"), [(True, 0), (False, 0), (True, MiB // 2)])
def test_a_start_on_a_full_volume_serves_what_is_cached(
    serve, bucket, tmp_path, request, flags, has_owner_file, free
):
    (volume := tmp_path / "volume").mkdir()
    mount = f'mount -t tmpfs -o size=12m none "{volume}" && echo && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = subprocess.Popen(["unshare", "--mount", "sh", "-c", mount], **pipes)
    request.addfinalizer(holder.communicate)
    assert holder.stdout.readline()
    inside = Path(f"/proc/{holder.pid}/root{volume}")
    bucket.put({f"{name}/w": content(name, MiB) for name in "ab"})
    wrapper = "nsenter", "--mount", "--target", str(holder.pid)
    sidecar = serve("--models", bucket.uri, "--cache-dir", volume / "c", *flags, wrapper=wrapper)
    for name in "ab":
        sidecar.path(name)
        sidecar.checked(name)

    assert sidecar.stop() == 0
    if not has_owner_file:  # Earlier releases deleted it when they stopped.
        (inside / "c/owner.json").unlink(missing_ok=True)
    with pytest.raises(OSError, match="No space"):
        (inside / "theirs").write_bytes(bytes(12 * MiB))
    os.truncate(inside / "theirs", (inside / "theirs").stat().st_size - free)
    sidecar.start()

    assert [sidecar.load(name).json["hit"] for name in "ab"] == [True, True]
    assert allocated(inside / "c") <= sidecar.client.stats()["disk"]["budget"]
    if not has_owner_file:
        (inside / "theirs").unlink()
    until(lambda: str(sidecar.process.pid) in (inside / "c/owner.json").read_text())

import gzip
import hashlib
import io
import random
import tarfile
import zipfile

import pytest

from modelshelf import InvalidModel, ModelTooLarge
from modelshelf_sidecar.fetch.archives.plan import plan
from modelshelf_sidecar.fetch.archives.reader import entries
from support.archives import Link, Program, tar, zipped
from support.helpers import MiB, content, fingerprint, overwrite, read, safetensors, until
from support.relay import FLIP

ENTRIES = {
    "./wrapper": None,
    "./wrapper/w": content(1),
    "./wrapper/code/run": Program(b"program"),
    "./wrapper/code/ü.py": b"#!/no/program",
    "./wrapper/assets": None,
    "./wrapper/empty": b"",
    "./wrapper/again": Link("code/../w"),
    "./wrapper/lib": Link("code"),
    "__MACOSX/wrapper/._w": b"fork",
    "._wrapper": b"fork",
}
CODE = {"run": b"program", "ü.py": b"#!/no/program"}
UNPACKED = {"w": content(1), "again": content(1), "empty": b""}
UNPACKED |= {f"{folder}/{name}": CODE[name] for folder in ("code", "lib") for name in CODE}


def planned(archive, budget=1 << 40):
    return plan(entries(io.BytesIO(archive)), budget, lambda _: True)


def test_every_kind_of_archive_in_every_place(serve, repository):
    archives = {
        "a.tar": tar(ENTRIES, "w"),
        "b.TGZ": tar(ENTRIES),
        "c.zip": zipped(ENTRIES),
        "d.mar": zipped(ENTRIES),
        "e/model.tar.gz": tar(ENTRIES, "w"),
        "f/3/model.tar.gz": tar(ENTRIES),
    }
    not_archives = dict.fromkeys(
        ["g.pt", "h.pt2", "i.keras", "j/w.zip", "j/data/x"], zipped(ENTRIES)
    )
    repository.put(archives | not_archives | {"f/config.pbtxt": "c"})
    sidecar = serve("--models", repository.uri)

    for name in "abcdef":
        path = sidecar.path(name)
        assert read(path) == UNPACKED
        modes = [
            (path / file).stat().st_mode & 0o7777 for file in ("code/run", "code/ü.py", "assets")
        ]
        assert modes == [0o555, 0o444, 0o755]
    assert (path.name, (path.parent / "config.pbtxt").read_text()) == ("3", "c")
    assert {sidecar.path(name).read_bytes() for name in "ghi"} == {zipped(ENTRIES)}
    assert read(sidecar.path("j")).keys() == {"w.zip", "data/x"}
    assert sidecar.leftovers() == []
    assert sidecar.allocated() <= (used := sidecar.client.stats()["disk"]["used"])

    sidecar.crash_and_restart()
    assert all(sidecar.load(name).json["hit"] for name in "abcdef")
    assert sidecar.client.stats()["disk"]["used"] == used
    assert not any(sidecar.client.refresh(name)["changed"] for name in "abcdef")
    assert sidecar.client.stats()["fetches"] == 0
    (path / "w").unlink()
    sidecar.client.refresh("f")
    assert read(sidecar.path("f")) == UNPACKED


def test_a_local_archive_is_only_read_and_is_followed(serve, tmp_path):
    (archive := tmp_path / "m.zip").write_bytes(zipped({"w": b"1"}))
    sidecar, before = serve("--model", f"m={archive}"), fingerprint(archive)

    assert sidecar.load("m").json["lock"]
    assert sidecar.client.evict("m") == [1]
    overwrite(sidecar.path("m") / "w", b"x")
    assert sidecar.ask("POST", "/v1/verify").json["damaged"]
    assert (read(sidecar.path("m")), fingerprint(archive)) == ({"w": b"1"}, before)

    archive.write_bytes(zipped({"w": b"2"})[:-9])
    assert "not a whole tar or zip file" in sidecar.ask("POST", "/v1/models/m/refresh").message
    assert read(sidecar.path("m")) == {"w": b"1"}
    archive.write_bytes(zipped({"w": b"2"}))
    sidecar.client.refresh("m")
    assert read(sidecar.path("m")) == {"w": b"2"}


def test_a_refused_archive_leaves_nothing_and_evicts_nothing(serve, bucket, relay, tmp_path):
    zeros = {f"part{i}": bytes(MiB) for i in range(30)}
    archives = {
        "escape.tar": (422, tar({"w": b"w", "../../../../escaped": b"x"})),
        "shard.tar": (422, tar({"model-00001-of-00002.safetensors": safetensors()})),
        "short.tar": (422, tar({"model.safetensors": safetensors()[:-1]})),
        "long.zip": (422, zipped({"w": b"w", "x" * 300: b"x"})),
        "bomb.tgz": (507, tar(zeros)),
        "bomb.zip": (507, zipped(zeros)),
        "fits-only-packed.tar": (507, tar({"w": content(2, 7 * MiB)}, "w")),
    }
    bucket.put(
        {name: data for name, (_, data) in archives.items()} | {"idle/w": content(1, 8 * MiB)}
    )
    sidecar = serve("--models", bucket.uri, "--disk-budget", "10MiB")
    sidecar.path("idle")
    used = sidecar.client.stats()["disk"]["used"]

    for name, (status, _) in archives.items():
        assert (name, sidecar.load(name).status) == (name, status)
    until(sidecar.is_tidy)
    assert (sidecar.cached(), sidecar.client.stats()["disk"]["used"]) == ({"idle"}, used)
    assert list(tmp_path.parent.rglob("escaped")) == []


def test_archives_that_each_need_more_room_take_turns(serve, bucket, relay, background):
    """All three fit while they are packed, and then none has room to unpack."""
    bucket.put({f"{name}.tar": tar({"w": content(name, 3 * MiB)}, "w") for name in "abc"})
    sidecar = serve("--models", bucket.uri, "--disk-budget", "10MiB")
    gate = relay.gate_reads("")
    loads = [background(sidecar.load, name) for name in "abc"]
    until(lambda: sidecar.client.stats()["disk"]["reserved"] > 9 * MiB)
    gate.open()
    while not all(load.done() for load in loads):
        assert sidecar.allocated() <= 10 * MiB

    assert [load.result().status for load in loads] == [200] * 3
    until(sidecar.is_tidy)


def test_versions_that_each_need_more_room_take_turns_in_a_refresh(serve, bucket):
    bucket.put({f"m/{version}/w": "w" for version in (1, 2, 3)})
    sidecar = serve("--models", bucket.uri, "--disk-budget", "8.7MiB")
    for version in 1, 2, None:
        sidecar.path("m", version=version)
    bucket.delete("m/1/w", "m/2/w")
    for version in "12":
        padded = tar({"w": content(version, MiB)}, "w").ljust(4 * MiB, b"\0")
        bucket.put({f"m/{version}/model.tar": padded})

    sidecar.client.refresh("m")

    for version in "12":
        assert read(sidecar.path("m", version=int(version))) == {"w": content(version, MiB)}


def test_checksums_hold_around_an_archive_and_in_it(sidecar, bucket, relay):
    def sums(name, data):
        return f"{hashlib.sha256(data).hexdigest()}  {name}\n".encode()

    good = tar({"w": b"w", "SHA256SUMS": sums("w", b"w")}, "w")
    bucket.put({"good/1/m.tar": good, "good/1/SHA256SUMS": sums("m.tar", good)})
    bucket.put({"outer/m.tar": good, "outer/SHA256SUMS": sums("m.tar", b"")})
    bucket.put({"member/m.tar": tar({"w": b"w"}), "member/SHA256SUMS": sums("w", b"")})
    bucket.put(
        {
            "inner.tar": tar({"w": b"w", "SHA256SUMS": sums("w", b"")}),
            "flipped.tar": good + bytes(512),
        }
    )
    flips = [FLIP]
    relay.fault = lambda r: flips.pop() if flips and r.is_read and r.key == "flipped.tar" else None

    for name in ("outer", "member", "inner", "flipped"):
        assert (name, sidecar.load(name).refusal) == (name, (422, "checksum_mismatch"))
    sidecar.path("good")
    checked = {(file, against) for file, against, _ in sidecar.checked("good")}
    assert checked >= {("1/m.tar", "ETag"), ("1/m.tar", "1/SHA256SUMS"), ("1/w", "1/SHA256SUMS")}


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize(
    ("inside", "cause"),
    [
        ({"a/../../x": b"x"}, "leads out"),
        ({"/etc/x": b"x"}, "leads out"),
        ({"C:\\x": b"x"}, "leads out"),
        ({"l": Link("/etc/passwd")}, "leads out"),
        ({"a/l": Link("../../x")}, "leads out"),
        ({"a/up": Link("../b"), "b/x": b"x", "l": Link("a/up/../..")}, "leads out"),
        ({"l": Link(".."), "l/x": b"x"}, "which is no folder"),
        ({"a": b"a", "a/x": b"x"}, "which is no folder"),
        ({"l": Link("nowhere")}, "which it does not hold"),
        ({"l": Link("k"), "k": Link("l")}, "which it does not hold"),
        ({"a/l": Link("."), "a/x": b"x"}, "a folder that holds it"),
        ({"a": None}, "holds no file"),
        (
            {f"{i}/{twin}": Link(f"../{i + 1}") for i in range(30) for twin in "ab"}
            | {"30/x": b"x"},
            "over 100,000 files",
        ),
    ],
)
def test_entries_that_are_refused(pack, inside, cause):
    with pytest.raises(InvalidModel, match=cause):
        planned(pack(inside))


def huge_header():
    header = tarfile.TarInfo("pax")
    header.type, header.size = tarfile.XHDTYPE, 1 << 32
    return gzip.compress(header.tobuf() + bytes(MiB))


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (tar({"l": Link("../x", tarfile.LNKTYPE)}), "leads out"),
        (tar({"pipe": Link("", tarfile.FIFOTYPE)}), "a device or a pipe"),
        (tar({"a": b"a", "b": b"b"}, "w")[:1024], "does not end as a tar file does"),
        (tar({"a": b"a"}, "w") * 2, "does not end as a tar file does"),
        (tar({"a": b"a"})[:-4], "not a whole tar or zip file"),
        (tar({"\udcff": b"a"}), "not UTF-8"),
        (zipped({"a": b"a"}, zipfile.ZIP_BZIP2), "another method than deflate"),
        (zipped({"..\\x": b"a"}), "leads out"),
        (huge_header(), "a header is over 1 MiB"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_refused(archive, cause):
    with pytest.raises(InvalidModel, match=cause):
        planned(archive)


@pytest.mark.parametrize(
    ("archive", "paths"),
    [
        (tar({"a/b/w": b"w"}), {"b/w"}),
        (tar({"a/w": b"w", "b/w": b"w"}), {"a/w", "b/w"}),
        (tar({"w": b"w"}), {"w"}),
        (tar({"PKU/model.pt": zipped({"data.pkl": b"d"})}, "w"), {"model.pt"}),
        (tar({"w": b"w", "v": Link("./w", tarfile.LNKTYPE)}), {"v", "w"}),
        (zipped({"m\\sub\\w": b"w", "m\\v": b"v"}), {"sub/w", "v"}),
        (zipped({"MAR-INF/MANIFEST.json": b"{}"}), {"MAR-INF/MANIFEST.json"}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else min(value),
)
def test_paths(archive, paths):
    assert planned(archive).files.keys() == paths


@pytest.mark.parametrize(
    "archive", [tar(ENTRIES, "w"), tar(ENTRIES), zipped(ENTRIES)], ids=list("tgz")
)
def test_any_damage_is_a_clear_error_or_none(archive):
    chance, outcomes = random.Random(1), set()
    for _ in range(300):
        damaged = bytearray(archive[: chance.choice([None, chance.randrange(1, len(archive))])])
        for _ in range(chance.randrange(4)):
            damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            planned(damaged, budget=MiB)
            for entry in entries(io.BytesIO(damaged)):
                outcomes.update(map(type, entry.pieces() if entry.size else ()))
        except (InvalidModel, ModelTooLarge):
            outcomes.add(InvalidModel)

    assert outcomes == {bytes, InvalidModel}

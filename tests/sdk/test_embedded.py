"""The sidecar that predictors start and share."""

import os
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest

from modelshelf import BadRequest, Predictor
from modelshelf_sidecar.contract.owner import read_owner
from support.helpers import fingerprint, until, write


def reader(path):
    return lambda file: (path / file).read_text()


def sidecar_of(cache):
    return psutil.Process(read_owner(cache)["pid"])


def has_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def starting(models, cache, budget="50MiB"):
    return f"""
        predictor = Predictor(
            models={str(models)!r}, cache_dir={str(cache)!r}, disk_budget={budget!r},
            loader=lambda path: lambda file: (path / file).read_text(),
        )
    """


@pytest.fixture
def models(tmp_path):
    return write(tmp_path / "models", {"a/w": "A", "b/w": "B"})


@pytest.mark.parametrize("folder", ["cache", "long" * 40])
def test_two_processes_share_one_sidecar_which_goes_when_both_have(
    bucket, relay, program, tmp_path, folder
):
    bucket.put({"a/w": "A", "b/w": "B"})
    cache, users = tmp_path / folder, [program(), program()]
    for user in users:
        user.send(starting(bucket.uri, cache))
    for user in users:
        user.receive()
        assert user.do("answer = predictor.predict('a', 'w')") == "A"
    sidecar = sidecar_of(cache)
    assert (len(relay.reads()), os.getsid(sidecar.pid)) == (1, sidecar.pid)

    users.sort(key=lambda user: user.process.pid != sidecar.ppid())
    users[0].kill()  # the one that started it
    assert users[1].do("answer = predictor.predict('b', 'w')") == "B"
    assert sidecar_of(cache) == sidecar

    users[1].kill()
    until(lambda: has_gone(sidecar))
    assert read_owner(cache) is None


def test_any_user_restarts_it_with_the_budget_that_it_had(bucket, program, tmp_path):
    bucket.put({"a/w": "A", "b/w": "B"})
    first = program()
    first.do(starting(bucket.uri, tmp_path / "cache"))
    with Predictor(models=f"{bucket.uri}/", cache_dir=tmp_path / "cache", loader=reader) as second:
        second.load("a")
        sidecar_of(tmp_path / "cache").kill()

        assert second.predict("b", "w") == "B"
        assert first.do("answer = predictor.stats()['disk']['budget']") == 50 << 20
        assert first.do("answer = predictor.predict('a', 'w'), predictor.stats()['hits']") == [
            "A",
            1,
        ]


def test_it_comes_back_after_its_folder_is_deleted(models):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        cache = Path(short, "cache")
        with Predictor(models=models, cache_dir=cache, loader=reader) as predictor:
            first = sidecar_of(cache)
            shutil.rmtree(cache)

            assert predictor.predict("a", "w") == "A"
            until(lambda: has_gone(first))
            assert sidecar_of(cache).is_running()


def test_a_forked_child_keeps_its_models_and_the_sidecar(models, program, tmp_path):
    parent = program()
    parent.do(starting(models, tmp_path / "cache"))
    sidecar = sidecar_of(tmp_path / "cache")

    answer = parent.do("""
        predictor.load("a")
        wait, go = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            answers = predictor.predict("a", "w"), predictor.predict("b", "w")
            os._exit(0 if (answers, predictor.stats()["misses"]) == (("A", "B"), 2) else 1)
        predictor.close()
        os.write(go, b"!")
        answer = os.waitpid(child, 0)[1]
    """)

    assert answer == 0
    until(lambda: has_gone(sidecar))


def test_joining_with_other_sources_or_another_budget_raises(models, tmp_path):
    same = {"models": models, "cache_dir": tmp_path / "cache", "disk_budget": "1MiB"}
    with Predictor(**same):
        Predictor(**same | {"models": models.as_uri(), "disk_budget": 1 << 20}).close()
        with pytest.raises(BadRequest, match="other sources"):
            Predictor(**same | {"models": {"a": models / "a"}})
        with pytest.raises(BadRequest, match=r"budget of 1\.0 MiB"):
            Predictor(**same | {"disk_budget": "2MiB"})

    with Predictor(**same | {"disk_budget": "2MiB"}) as later:
        assert later.stats()["disk"]["budget"] == 2 << 20


def test_the_default_folder_depends_on_the_models(models, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.chdir(write(models, {"yaml.py": "raise SystemExit('not this yaml')"}))

    with (
        Predictor(models=".", loader=reader) as relative,
        Predictor(models=models, loader=reader) as absolute,
        Predictor(models={"a": "b"}, loader=reader) as named,
    ):
        assert [p.predict("a", "w") for p in (relative, absolute, named)] == ["A", "A", "B"]
        assert len(list((tmp_path / "home").rglob("modelshelf.json"))) == 2


def test_folders_that_it_may_not_have(models, serve, tmp_path):
    theirs = write(tmp_path / "theirs", {"thesis.txt": "x"})
    served = serve("--models", models)
    before = fingerprint(theirs), fingerprint(models)

    for folder, cause in [
        (theirs, "did not make"),
        (theirs / "thesis.txt", "cannot use"),
        (models / "cache", "overlap"),
        (served.cache, f"sidecar='{served.url}'"),
    ]:
        with pytest.raises(BadRequest, match=cause):
            Predictor(models=models, cache_dir=folder)
    assert (fingerprint(theirs), fingerprint(models)) == before

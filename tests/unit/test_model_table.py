"""The records of models: what they remember, and for how long."""

from contextlib import closing

import pytest

from modelshelf import InvalidModel, ModelNotFound, UpstreamError
from modelshelf_sidecar.service import model_table
from modelshelf_sidecar.service.timing import Timing
from modelshelf_sidecar.shared.backoff import Backoff, Failures
from modelshelf_sidecar.status.models import ModelStatuses
from support.helpers import write
from support.shelf import Clock, RunningShelf


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def running(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(model_table, "MAX_ABSENT_NAMES", 20)
    models = write(tmp_path / "models", {f"m{number:03}/w": "w" for number in range(100)})
    with closing(RunningShelf(models, tmp_path / "cache", "1MiB", Timing(clock))) as running:
        yield running


def listed(running):
    page = running.run(ModelStatuses(running.shelf).page(False, False, "", 1000))
    return [model["name"] for model in page["models"]]


def test_only_the_last_names_that_have_left_are_kept(running):
    shelf = running.shelf
    running.run(shelf.load("m000"))
    running.run(shelf.pin("m001"))
    for number in range(2, 100):
        running.run(shelf.load(f"m{number:03}"))
        running.run(shelf.evict(f"m{number:03}"))

    names = listed(running)
    assert names[:2] == ["m000", "m001"]
    assert names[-20:] == [f"m{number:03}" for number in range(80, 100)]
    assert len(names) == len(shelf.index.models) <= 2 + 20 + 3
    assert not running.run(shelf.load("m002"))["hit"]
    assert "m002" in listed(running)


def test_names_that_failed_are_forgotten_too(running, tmp_path):
    write(tmp_path / "models", {f"bad{number}/w.safetensors": "cut" for number in range(60)})
    for number in range(60):
        with pytest.raises(InvalidModel):
            running.run(running.shelf.load(f"bad{number}"))

    assert 20 <= len(ModelStatuses(running.shelf).names_with_failed()) <= 23
    assert running.shelf.table.get("bad0") is None


def test_a_name_that_is_not_there_leaves_no_record_and_is_asked_again_later(
    running, tmp_path, clock
):
    for _ in range(2):
        with pytest.raises(ModelNotFound):
            running.run(running.shelf.load("late"))
        write(tmp_path / "models", {"late/w": "w"})
    assert running.shelf.table.get("late") is None

    clock.now += 5

    assert running.run(running.shelf.load("late"))["version"] == 1


def test_the_pause_after_a_failure_grows_up_to_its_limit(clock):
    failures, pauses = Failures(10, clock), []
    for _ in range(4):
        for _ in range(3):  # Callers of one attempt fail together.
            failure = failures.record("m", UpstreamError("down"), Backoff(1, 5, 60))
        with pytest.raises(UpstreamError, match="down"):
            failures.raise_if_backing_off("m")
        pauses.append(failure.pause)
        clock.now += failure.pause
        assert (failures.backing_off("m"), failures.last("m")) == (None, failure)

    assert pauses == [1, 5, 25, 60]

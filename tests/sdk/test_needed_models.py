"""A loader that takes another model with `use` gives a model that needs that one."""

import pytest

from support.helpers import until, write
from support.sidecar import OFTEN

MIB = 1 << 20


@pytest.fixture
def models(tmp_path):
    """A model's file has its own word, and then the names of those that its loader uses."""
    files = {"base": "old", "top": "top base", "a": "a", "b": "b", "c": "c", "all": "all a b c"}
    return write(tmp_path / "models", {f"{name}/1/w": text for name, text in files.items()})


@pytest.fixture
def room():
    return 3


@pytest.fixture
def predictor(serve, attach, models, room):
    def load(path):
        words, *names = (path / "w").read_text().split()
        loads.append(words)
        for name in names:
            with predictor.use(name) as other:
                words += " " + other(None)
        return lambda _: words

    loads, sidecar = [], serve("--models", models, *OFTEN)
    predictor = attach(sidecar, load, size_of=lambda _: MIB, memory_budget=room * MIB)
    predictor.loads = loads
    return predictor


def loaded(predictor):
    return sorted(model["name"] for model in predictor.stats()["loaded"])


def test_the_other_stays_for_as_long_as_it_does(predictor):
    for name in "top", "a", "top", "b", "top", "c":
        predictor.predict(name, None)

    assert loaded(predictor) == ["base", "c", "top"]
    predictor.evict("base")
    assert loaded(predictor) == ["c"]


def test_a_loader_may_use_more_models_than_fit_together(predictor):
    assert predictor.predict("all", None) == "all a b c"
    assert predictor.predict("top", None) == "top old"


@pytest.mark.parametrize("room", [4])
def test_it_is_loaded_again_on_a_new_version_of_the_other(predictor, models):
    assert predictor.predict("top", None) == "top old"

    write(models, {"base/2/w": "new"})

    until(lambda: predictor.predict("top", None) == "top new")
    until(lambda: predictor.stats()["predictor"]["models"] == 2)


def test_a_version_that_uses_the_one_before_it_is_loaded_once(predictor, models):
    predictor.load("a")
    write(models, {"a/2/w": "next a"})

    for _ in range(2):
        predictor.refresh("a")

    assert predictor.predict("a", None) == "next a"
    assert (predictor.loads, loaded(predictor)) == (["a", "next"], ["a"])

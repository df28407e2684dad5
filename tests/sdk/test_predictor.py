import threading
import weakref

import pytest

from modelshelf import BadRequest, InvalidModel, ModelInUse, ModelNotFound, ModelNotReady, Predictor
from support.helpers import until


class Greeter:
    def __init__(self, path):
        self.word = (path / "word").read_text()
        if self.word == "broken":
            raise ValueError("these weights are broken")

    def __call__(self, name):
        return f"{self.word}, {name}"


class Loader:
    """Counts loads, and can hold back that of one word."""

    def __init__(self):
        self.loaded, self.slow_word, self.go_on = [], None, threading.Event()

    def __call__(self, path):
        model = Greeter(path)
        self.loaded.append(model.word)
        if model.word == self.slow_word:
            self.go_on.wait(60)
        return model


@pytest.fixture
def loader():
    return Loader()


@pytest.fixture
def predictor(sidecar, bucket, loader):
    bucket.put({"en/1/word": "hi", "en/2/word": "hello", "fr/word": "salut"})
    with Predictor(sidecar=sidecar.url, loader=loader) as predictor:
        yield predictor


def test_predict_use_and_stats(predictor, loader):
    assert predictor.predict("en", "you") == "hello, you"
    assert predictor.predict("en", "you", version=1) == "hi, you"
    with predictor.use("en", "v2") as model:
        assert model.word == "hello"

    assert loader.loaded == ["hello", "hi"]
    assert [(m["name"], m["version"]) for m in predictor.stats()["loaded"]] == [
        ("en", 2),
        ("en", 1),
    ]
    with pytest.raises(ModelNotFound):
        predictor.predict("de", "you")


def test_one_load_however_many_ask_and_it_delays_no_other(predictor, loader, background):
    loader.slow_word = "hello"
    calls = [background(predictor.predict, "en", i, ("latest", 2)[i % 2]) for i in range(16)]
    until(lambda: loader.loaded)

    assert predictor.predict("fr", "toi") == "salut, toi"
    with pytest.raises(ModelNotReady):
        predictor.load("en", timeout=0.01)
    loader.go_on.set()

    assert [call.result() for call in calls] == [f"hello, {i}" for i in range(16)]
    assert loader.loaded == ["hello", "salut"]


def test_evict_drops_its_own_hold_first_but_never_a_model_in_use(predictor, sidecar):
    with predictor.use("fr") as model:
        with pytest.raises(ModelInUse, match="this predictor"):
            predictor.evict("fr")
        loaded = weakref.ref(model)
    del model
    with pytest.raises(ModelInUse):
        sidecar.client.evict("fr")

    assert predictor.evict("fr") == [1]
    assert loaded() is None
    assert predictor.predict("fr", "toi") == "salut, toi"


def test_refresh_loads_and_then_swaps(predictor, sidecar, bucket, loader, background):
    with predictor.use("en") as old:
        bucket.put({"en/3/word": "hey"})
        loader.slow_word = "hey"
        refreshing = background(predictor.refresh, "en")
        until(lambda: "hey" in loader.loaded)
        assert predictor.predict("en", "you") == "hello, you"

        loader.go_on.set()
        assert refreshing.result()["version"] == 3
        assert (predictor.predict("en", "you"), old("you")) == ("hey, you", "hello, you")
        with pytest.raises(ModelInUse):
            sidecar.client.evict("en", 2)

    assert sidecar.client.evict("en", 2) == [2]
    assert not predictor.refresh("en")["changed"]
    assert loader.loaded == ["hello", "hey"]


def test_a_version_that_fails_to_load_is_named_and_holds_nothing(predictor, sidecar, bucket):
    predictor.load("en")
    bucket.put({"en/3/word": "broken"})

    with pytest.raises(InvalidModel, match=r"'en' version 3.*these weights are broken"):
        predictor.refresh("en")

    assert predictor.predict("en", "you") == "hello, you"
    until(lambda: sidecar.ask("POST", "/v1/models/en/evict", {"version": 3}).status == 200)


def test_a_deleted_model_is_unloaded_by_refresh(predictor, bucket):
    predictor.load("fr")
    bucket.delete("fr/word")

    with pytest.raises(ModelNotFound):
        predictor.refresh("fr")

    assert predictor.stats()["loaded"] == []


def test_close_waits_for_nobody_and_takes_nothing_from_a_running_call(predictor, sidecar):
    with predictor.use("fr") as model:
        predictor.close()
        assert model("toi") == "salut, toi"
        with pytest.raises(ModelInUse):
            sidecar.client.evict("fr")

    assert sidecar.client.evict("fr") == [1]
    with pytest.raises(BadRequest, match="closed"):
        predictor.predict("fr", "toi")


@pytest.mark.parametrize(
    "arguments",
    [
        {"models": "m", "sidecar": "127.0.0.1:1"},
        {"disk_budget": "1GB"},
        {"models": {}},
        {"models": ["a"]},
        {"models": "m", "disk_budget": "lots"},
        {"sidecar": "https://somewhere"},
        {"loader": "module:function"},
        {"memory_budget": "4 gigs"},
        {"device": "gpu"},
        pytest.param({"device": "cuda:99"}, marks=pytest.mark.xdist_group("torch")),
        {"trust_code": "false"},
        {"max_batch_size": 0},
        {"max_batch_delay": 100},
        {"preload": [".."]},
    ],
)
def test_arguments_that_make_no_sense(arguments):
    with pytest.raises(BadRequest):
        Predictor(**arguments)

"""Models that are made of others, on a model server that is only a table in this process."""

import pytest

from modelshelf import InvalidModel
from modelshelf.runtimes._base import RuntimeModel
from modelshelf.servers._driver import ModelServer
from support.helpers import until


class Served(RuntimeModel):
    def __init__(self, word, steps):
        self.model, self._steps = word, steps

    def _predict(self, input, call):
        return " ".join([self.model, *(step.model(None) for step in self._steps)])


class TableServer(ModelServer):
    """A model's file has a word, and then the names of its steps. It answers with all the words."""

    def __init__(self, folder):
        super().__init__("the table", folder, None, 10, 10)
        self.registered = set()

    def _steps(self, lease):
        return [(name, None) for name in (lease.path / "w").read_text().split()[1:]]

    def _lay_out(self, registration):
        registration.folder.mkdir()

    def _register(self, registration):
        if (word := (registration.lease.path / "w").read_text().split()[0]) == "broken":
            raise InvalidModel("it is broken")
        self.registered.add(registration.name)
        return Served(word, registration.steps)

    def _unregister(self, name):
        self.registered.discard(name)


@pytest.fixture
def server(tmp_path):
    return TableServer(tmp_path / "served")


@pytest.fixture
def predictor(sidecar, bucket, attach, server):
    bucket.put({"whole/1/w": "whole middle leaf", "middle/1/w": "middle leaf", "leaf/1/w": "one"})
    return attach(sidecar, None, runtime=server)


def test_an_ensemble_follows_its_steps_and_lets_go_of_them(predictor, sidecar, bucket, server):
    assert predictor.predict("whole", None) == "whole middle one one"
    assert (len(server.registered), predictor.stats()["loaded"][0]["bytes"]) == (3, 17 + 11 + 3)

    bucket.put({"leaf/2/w": "two"})
    sidecar.client.refresh("leaf")
    until(lambda: predictor.predict("whole", None) == "whole middle two two")

    bucket.put({"leaf/3/w": "broken"})
    with pytest.raises(InvalidModel, match="its step 'leaf' does not load"):
        predictor.refresh("leaf")
    assert "it is broken" in until(lambda: sidecar.status("leaf")["last_error"])["message"]
    assert predictor.predict("whole", None) == "whole middle two two"

    predictor.close()
    assert (server.registered, sidecar.client.evict("middle")) == (set(), [1])


def test_a_lower_version_stands_in_for_a_step_that_does_not_load(predictor, bucket):
    bucket.put({"leaf/2/w": "broken", "leaf/3/w": "broken"})

    assert predictor.predict("whole", None) == "whole middle one one"

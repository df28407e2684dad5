"""Names that the source lacks, and names that the locale cannot spell."""

import sys

import pytest

from support.helpers import read, until, write
from support.sidecar import OFTEN, run


@pytest.mark.parametrize("version", ["latest", 2])
def test_a_deleted_model_is_shown_as_gone(serve, repository, version):
    files = {"m/1/w": "1", "m/2/w": "2", "m/3/w": "3", "m/LATEST": "2"}
    repository.put(files | {"other/w": "w"})
    sidecar = serve("--models", repository.uri, *OFTEN)
    sidecar.path("m", version=version)

    repository.delete(*files)

    until(lambda: not sidecar.status("m")["snapshots"])
    status = sidecar.status("m")
    assert (status["state"], status["versions"], status["held_below"]) == ("absent", [], None)
    assert status["last_error"]["code"] == "not_found"
    shown = run("status", "m", "--sidecar", sidecar.url).stdout
    assert "gone from its source" in shown
    assert "LATEST" not in shown


def test_a_broken_latest_file_holds_nothing_back(sidecar, bucket):
    bucket.put({"m/1/w": "1", "m/2/w": "2", "m/LATEST": "1"})
    sidecar.path("m")

    bucket.put({"m/3/w": "3", "m/LATEST": "nothing"})

    assert sidecar.ask("POST", "/v1/models/m/refresh").refusal == (422, "invalid_model")
    status = sidecar.status("m")
    assert (status["versions"], status["held_below"]) == ([1, 2, 3], None)


class TestAFlood:
    @pytest.fixture
    def flood(self, background):
        def flood(ask, count=600):
            def ask_some(first):
                return {ask(number).status for number in range(first, count, 16)}

            return set().union(*(f.result() for f in [background(ask_some, n) for n in range(16)]))

        return flood

    @pytest.mark.parametrize("kind", ["names", "versions", "statuses", "names in a team's folder"])
    def test_costs_few_listings_and_few_lines(self, serve, bucket, relay, flood, kind):
        team = "team/" if "team" in kind else ""
        bucket.put({f"{team}m/1/w": "w", f"{team}cold/w": "w", f"{team}one.onnx": "o"})
        sidecar = serve("--models", bucket.uri, "--name-depth", 1 + bool(team))
        asks = {
            "versions": lambda number: sidecar.load("m", version=number + 2),
            "statuses": lambda number: sidecar.ask("GET", f"/v1/models/absent-{number}"),
        }

        assert flood(asks.get(kind, lambda n: sidecar.load(f"{team}absent-{n}"))) == {404}

        assert len(relay.listings()) < 300
        assert len(sidecar.log.splitlines()) < 60
        assert "the log leaves such requests out" in sidecar.log
        for name in "cold", "one", "one.onnx", "m":
            assert sidecar.load(team + name).status == 200

    def test_on_a_mistyped_prefix_costs_as_little(self, serve, bucket, relay, flood):
        sidecar = serve("--models", f"{bucket.uri}/typo")

        assert flood(lambda number: sidecar.load(f"m{number}")) == {404}

        assert len(relay.requests) < 400
        assert "is no folder, or an empty one" in sidecar.load("m").message

    def test_does_not_keep_a_refresh_from_a_new_model(self, serve, tmp_path, flood):
        sidecar = serve("--models", models := write(tmp_path / "models", {"m/w": "w"}))
        assert flood(lambda number: sidecar.load(f"absent-{number}"), count=120) == {404}

        write(models, {"new/w": "w"})

        assert sidecar.client.refresh("new")["changed"]
        assert sidecar.load("new").json["hit"]


class TestALocaleOfAsciiAlone:
    @pytest.fixture
    def start(self, serve, bucket, tmp_path):
        bucket.put({"files/größe": "w"})
        local = write(tmp_path / "models", {"größe/w": "w"})
        flags = "--models", local, "--model", f"files={bucket.uri}/files"
        env = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
        return lambda *wrapper: serve(*flags, env=env, wrapper=wrapper)

    def test_does_not_keep_other_names_from_being_served(self, start):
        sidecar = start()

        assert read(sidecar.path("files")) == {"größe": b"w"}
        assert read(sidecar.path("größe")) == {"w": b"w"}

    def test_is_named_where_python_may_not_use_utf8(self, start):
        sidecar = start(sys.executable, "-X", "utf8=0")

        for refused in sidecar.load("files"), sidecar.load("größe"):
            assert refused.refusal == (400, "bad_request")
            assert "whose encoding is ascii: start it with LC_ALL=C.UTF-8" in refused.message
        until(sidecar.is_tidy)

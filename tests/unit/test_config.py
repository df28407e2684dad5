import re
from pathlib import Path

import pytest

from modelshelf import BadRequest
from modelshelf_sidecar.config.settings import load_settings
from modelshelf_sidecar.contract.locations import BucketLocation, LocalLocation
from support.helpers import write
from support.sidecar import run

CLEAN = """\
models: s3://bucket/models
model:
  007: local/bond
  no: s3://bucket/norway
disk_budget: 20GiB
name_depth: 2
preload: [007, no]
"""


@pytest.fixture
def from_file(tmp_path):
    def load(text):
        return load_settings({"config": str(write(tmp_path, {"c.yaml": text}) / "c.yaml")}, {})

    return load


def test_a_file(from_file, tmp_path):
    settings = from_file(CLEAN)

    assert settings.models == BucketLocation("s3", "bucket", "models")
    assert {name: model.location for name, model in settings.model.items()} == {
        "007": LocalLocation(tmp_path / "local/bond"),
        "no": BucketLocation("s3", "bucket", "norway"),
    }
    assert settings.disk_budget.bytes_of(0) == 20 << 30
    assert (settings.name_depth, settings.preload) == (2, ("007", "no"))
    assert str(settings.listen) == "http://127.0.0.1:8077"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "---\n# ours\n\n" + CLEAN + "\ntoken_file:\n",
        CLEAN.replace("disk_budget", "Disk-Budget").replace("20GiB", "'20 gib'"),
        CLEAN.replace("/models", "/models/").replace("[007, no]", "007, no,"),
        re.sub(r"  (\w+): ", r"  - \1=", CLEAN),
    ],
)
def test_a_file_as_people_save_it(from_file, saved):
    assert from_file(saved) == from_file(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            CLEAN + "disk_buget: 1GB",
            "line 8: there is no setting 'disk_buget'; did you mean disk_b",
        ),
        (CLEAN + "disk-budget: 1GB", "line 8: disk_budget is set twice"),
        (CLEAN.replace("no:", "007:"), "'007' is given twice"),
        (CLEAN.replace("20GiB", "lots"), "c.yaml: disk_budget: 'lots' is not a size"),
        (CLEAN.replace("20GiB", "[1]"), "line 5: write one value"),
        (CLEAN.replace("  007", "\t007"), "line 3 is not valid YAML"),
        ("models: {a: b}", "put named models under `model`"),
        ("models=s3://bucket", "lines of `key: value`"),
        ("models: caf\xe9".encode("latin-1"), "save it as UTF-8"),
        ("[" * 5000, "not YAML text of plain settings"),
        ("", "no models to serve"),
    ],
)
def test_a_bad_file_is_told_why(from_file, text, cause):
    with pytest.raises(BadRequest, match=re.escape(cause)):
        from_file(text)


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (90, ["90", "90s", "1.5m", "1m30s", "1 min 30 sec", "90 Seconds", "90000ms"]),
        (3600, ["1h", "1 hour", "60M"]),
        (0.5, [".5", "0.5s"]),
        (0, ["0", "0s", "off", "Never"]),
    ],
)
def test_the_refresh_interval_as_people_write_it(from_file, seconds, spellings):
    for text in spellings:
        assert from_file(f"{CLEAN}refresh_interval: {text}").refresh_interval == seconds


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        ("refresh_interval", ["soon", "-1", "1,5s", "1:30", "5 mo", "1ms", "nan", "1m30", "1.2.3"]),
        ("poll_rate", ["0", "-1", "inf", "5/m", "0,5"]),
    ],
)
def test_what_is_no_interval_or_rate(from_file, setting, values):
    for value in values:
        with pytest.raises(BadRequest, match=f"{setting}: '{value}' is"):
            from_file(f"{CLEAN}{setting}: {value}")


def test_a_flag_beats_a_variable_and_that_beats_the_file(tmp_path):
    write(tmp_path, {"c.yaml": "models: /file\ncache_dir: /cache/file\nready_file: file"})
    environ = {
        "MODELSHELF_CONFIG": str(tmp_path / "c.yaml"),
        "MODELSHELF_MODELS": "/variable",
        "MODELSHELF_CACHE_DIR": "/cache/variable",
        "MODELSHELF_READY_FILE": "",
        "MODELSHELF_MODEL": "a=/a, b=s3://b/day=1",
        "MODELSHELF_PORT": "tcp://as-kubernetes-sets-it",
    }

    settings = load_settings({"models": "/flag", "cache_dir": None}, environ)

    assert (settings.models.path, settings.cache_dir) == (Path("/flag"), Path("/cache/variable"))
    assert settings.ready_file == "file"
    assert {name: model.location for name, model in settings.model.items()} == {
        "a": LocalLocation(Path("/a")),
        "b": BucketLocation("s3", "b", "day=1"),
    }


def test_settings_that_would_be_lost_in_silence(from_file, caplog):
    load_settings({"models": "/m"}, {"MODELSHELF_DISK_BUGDET": "1GB", "MODELSHELF_SIDECAR": "x"})
    from_file("models: /m\ndisk_budget:")

    typo, empty = caplog.messages
    assert "did you mean MODELSHELF_DISK_BUDGET?" in typo
    assert "disk_budget has no value" in empty
    assert "takes one repository" in run("serve", "--models", "a", "--models", "b").stderr


@pytest.mark.parametrize("listen", ["0.0.0.0:1", ":1", "[::]:1", "some-host:1"])
def test_another_address_than_loopback_needs_a_token(listen):
    flags = {"models": "/models", "listen": listen}
    with pytest.raises(BadRequest, match="needs a token"):
        load_settings(flags, {})

    assert load_settings(flags | {"token_file": "/token"}, {}).listen.port == 1


@pytest.mark.parametrize("text", ["", "\n", "two words", "one\ntwo", "x".encode("utf-16")])
def test_a_token_file_without_one_token_is_refused(tmp_path, text):
    write(tmp_path, {"token": text})
    settings = load_settings({"models": "/models", "token_file": str(tmp_path / "token")}, {})

    with pytest.raises(BadRequest, match="token"):
        settings.token()

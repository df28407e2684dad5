"""A Python of the operator's for a model. tests/outside has two versions of scikit-learn."""

import site
import sys
import venv
from pathlib import Path

import pytest

import modelshelf
from modelshelf._workers.pool import environment
from support.helpers import has_ended, until, write

WHICH = "import sys\nload = lambda path: lambda input: sys.prefix\n"


def model_in(name):
    settings = "loader: which:load\n" + (f"environment: {name}" if name else "")
    return {"modelshelf.yaml": settings, "which.py": WHICH}


def make_environment(folder, first=""):
    """It sees the packages of ours, behind those in the folder `first`."""
    venv.create(folder, symlinks=True)
    lines = [str(first), f"import site; site.addsitedir({site.getsitepackages()[0]!r})"]
    write(next(folder.glob("lib/*/site-packages")), {"ours.pth": "\n".join(lines)})
    return folder


@pytest.fixture
def serving(gateway, tmp_path):
    def start(models, *flags):
        for name, its_environment in models.items():
            write(tmp_path / "models" / name, model_in(its_environment))
        return gateway("--models", tmp_path / "models", "--trust-code", *flags)

    return start


def test_each_model_runs_in_the_python_that_it_names(serving, tmp_path):
    other = make_environment(tmp_path / "other env")
    models = {"plain": None, "there": "my-env", "spelled": "My_Env"}
    served = serving(models, "--environment", f"my-env={other}/")

    answers = [served.predict(name, [0]).json["predictions"] for name in models]

    assert answers == [sys.prefix, str(other), str(other)]


def test_a_config_file_names_environments_from_its_own_folder(serving, tmp_path):
    other = make_environment(tmp_path / "other")
    write(tmp_path, {"c.yaml": "\ufeffenvironment:\r\n  old: other/bin/python\r\nworkers: 1\r\n"})
    served = serving({"there": "old"}, "--config", tmp_path / "c.yaml")

    assert served.predict("there", [0]).json == {"predictions": str(other)}


def test_an_environment_that_cannot_serve_says_what_to_do(serving, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    ours = Path(modelshelf.__file__).parent
    files = {f"modelshelf/{f.relative_to(ours)}": f.read_text() for f in ours.rglob("*.py")}
    files["modelshelf/client.py"] += "# another release\n"
    make_environment(tmp_path / "stale", first=write(tmp_path / "release", files))
    flags = [f"--environment={name}={tmp_path / name}" for name in ("bare", "stale")]
    served = serving({"plain": None, **{name: name for name in ("bare", "stale", "typo")}}, *flags)

    errors = {name: served.predict(name, [0]).json["error"] for name in ("bare", "stale", "typo")}

    assert "has no modelshelf" in errors["bare"]
    assert "has another build of modelshelf" in errors["stale"]
    assert "pip install" in errors["bare"]
    assert "add it with --environment" in errors["typo"]
    assert "(bare, stale)" in errors["typo"]
    assert served.predict("plain", [0]).status == served.get("/v2/health/ready").status == 200


def test_without_workers_a_model_with_an_environment_is_refused(serving):
    served = serving({"there": "old"}, "--workers", "0")

    assert "give --workers and --environment" in served.predict("there", [0]).json["error"]


def test_a_python_that_hangs_at_its_start_is_ended(serve, attach, tmp_path, monkeypatch):
    write(tmp_path, {"hang": "#!/bin/sh\nsleep 600 &\necho $! >pid\nwait"})
    (tmp_path / "hang").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    sidecar = serve("--models", write(tmp_path / "models/m", model_in("slow")).parent)
    predictor = attach(sidecar, None, workers=1, trust_code=True, environments={"slow": "./hang"})
    monkeypatch.setattr(environment, "GREETING_SECONDS", 1)

    with pytest.raises(modelshelf.InvalidModel, match=r"'m' version 1: .* no Python that starts"):
        predictor.predict("m", 0)

    until(lambda: has_ended(int((tmp_path / "pid").read_text())))

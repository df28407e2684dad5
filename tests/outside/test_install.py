"""The package as users get it: installed somewhere else, with nothing but its dependencies."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import MiB, allocated

ROOT = Path(__file__).parents[2]

PROGRAM = """
import importlib.resources, sys
from modelshelf import InvalidModel, Predictor

assert importlib.resources.files("modelshelf").joinpath("py.typed").is_file()
with Predictor(models=sys.argv[1], cache_dir="cache", loader=lambda p: (p / "w").read_text) as p:
    print(p.predict("m", "utf-8"))
with Predictor(models=sys.argv[1], cache_dir="cache") as p:
    try:
        p.predict("bert", "text")
    except InvalidModel as error:
        print(error)
"""


@pytest.mark.outside
@pytest.mark.timeout(600)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_outside_the_checkout(way, bucket, tmp_path):
    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    bucket.put({"m/w": "weights", "bert/config.json": "{}", "bert/pytorch_model.bin": "x"})
    package = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        package = next(tmp_path.glob("dist/*.whl"))
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", package)
    (tmp_path / "predictor.py").write_text(PROGRAM)  # a name that many users have taken

    weights, advice = run("venv/bin/python", "predictor.py", bucket.uri).splitlines()

    assert weights == "weights"
    assert "pip install 'modelshelf[transformers]'" in advice
    assert "--disk-budget" in run("venv/bin/modelshelf", "serve", "--help")
    assert allocated(tmp_path / "venv") < 150 * MiB

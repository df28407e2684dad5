import json
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy
import psutil
import pytest

from modelshelf import Client
from modelshelf_sidecar.contract.owner import read_owner
from support.forks import ML_LIBRARIES, popen
from support.helpers import accepts, free_port, read, until, write
from support.models import network, place, save_exported, save_onnx, trained
from support.sidecar import environment, run

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.long
@pytest.mark.heavy
def test_the_demo_ends_with_a_line_to_try_and_a_page_that_has_traffic():
    command = [sys.executable, EXAMPLES / "demo.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        lines = []
        for line in demo.stdout:
            lines.append(line.split())
            if "Watch" in line:
                break
        page, children = lines[-1][-1], psutil.Process(demo.pid).children()
        tried = subprocess.check_output(" ".join(lines[-3]), shell=True)

        def rows():
            with urllib.request.urlopen(f"{page}/v1/overview?sort=requests") as answer:
                return json.load(answer)["table"]["rows"]

        until(lambda: rows()[0]["serves"] == "2" and rows()[1]["error"], seconds=60)
        assert rows()[1]["why_not_newest"].endswith("cannot be loaded; 1 serves")
        demo.terminate()

    assert {line[1] for line in lines[4:12]} == {"scikit-learn", "XGBoost", "torch"}
    assert json.loads(tried)["predictions"] == [pytest.approx(10, abs=2)]
    assert demo.returncode == 0
    assert not any(child.is_running() for child in children)


def upload_customers(bucket, folder):
    """Returns what each one's model says to the scaled features."""
    import joblib
    import torch
    import xgboost
    from sklearn.linear_model import LinearRegression

    scaled, weights = numpy.array([[0.0, 0.5, 1.0, 1.5]]), numpy.arange(8.0).reshape(4, 2)
    regression, _ = trained(LinearRegression())
    trees, _ = trained(xgboost.XGBRegressor(n_estimators=3))
    save_onnx(folder / "acme/1/model.onnx", weights)
    save_exported(network(), folder / "bolt/1/model.pt2")
    joblib.dump(regression, place(folder / "coda/1/model.joblib"))
    trees.save_model(place(folder / "dune/1/model.ubj"))
    answers = {"acme": scaled @ weights, "bolt": network()(torch.tensor(scaled).float())}
    answers |= {"coda": regression.predict(scaled), "dune": trees.predict(scaled)}
    scaling = json.dumps({"mean": [1] * 4, "deviation": [2] * 4})
    bucket.put(read(write(folder, {f"{name}/1/scaling.json": scaling for name in answers})))
    return {name: answer[0].tolist() for name, answer in answers.items()}


@pytest.mark.parametrize("preload", [["--preload"], []])
@pytest.mark.xdist_group("torch")
@pytest.mark.timeout(600)  # As the first of its group, it waits for all the imports.
@pytest.mark.heavy
def test_the_service_under_gunicorn(bucket, relay, tmp_path, background, preload):
    expected, port, cache = upload_customers(bucket, tmp_path / "up"), free_port(), tmp_path / "c"

    def score(customer, features=(1, 2, 3, 4)):
        url = f"http://127.0.0.1:{port}/customers/{customer}/score"
        body, headers = json.dumps(features).encode(), {"Content-Type": "application/json"}
        try:
            with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            return error.code

    command = [sys.executable, "-m", "gunicorn", "service:app", "-b", f"127.0.0.1:{port}"]
    command += ["-k", "uvicorn_worker.UvicornWorker", "-w", "3", "--timeout", "120", *preload]
    # The master imports the libraries. If each worker did, a busy machine would miss the timeout.
    write(tmp_path, {"gunicorn.py": f"import fastapi, {', '.join(ML_LIBRARIES)}"})
    command += ["--config", tmp_path / "gunicorn.py"]
    env = {"MODELS": bucket.uri, "MODELSHELF_CACHE_DIR": cache, "XDG_RUNTIME_DIR": tmp_path}
    gunicorn = popen(command, environment(env), ML_LIBRARIES, cwd=EXAMPLES)
    try:
        owner = until(lambda: accepts(port) and read_owner(cache), seconds=60)
        sidecar, client = psutil.Process(owner["pid"]), Client(owner["address"])
        until(lambda: len(client.stats()["predictors"]) == 3 + len(preload), seconds=60)
        calls = [(name, background(score, name)) for name in list(expected) * 10]

        for name, call in calls:
            assert call.result() == {"score": pytest.approx(expected[name], abs=1e-5), "version": 1}
        assert [score("nobody"), score("acme", [1])] == [404, 422]
        assert len({predictor["pid"] for predictor in client.stats()["predictors"]}) >= 3
        assert client.stats()["fetches"] == 4

        save_onnx(tmp_path / "new/acme/2/model.onnx", numpy.ones((4, 1)))
        scaling = json.dumps({"mean": [0] * 4, "deviation": [1] * 4})
        bucket.put(read(write(tmp_path / "new", {"acme/2/scaling.json": scaling})))
        assert run("refresh", "acme", "--wait", "--sidecar", owner["address"]).returncode == 0
        until(lambda: all(score("acme") == {"score": [10], "version": 2} for _ in range(10)))
    finally:
        gunicorn.terminate()
        gunicorn.wait()
    until(lambda: not sidecar.is_running() or sidecar.status() == psutil.STATUS_ZOMBIE)

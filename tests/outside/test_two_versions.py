"""Two versions of scikit-learn in one gateway, each with a pickle of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import write

pytestmark = pytest.mark.outside

TRAIN = """
import json, sys, joblib, numpy, sklearn
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

rows = numpy.random.default_rng(1).normal(size=(200, 3))
columns = make_column_transformer((StandardScaler(), [0]), remainder="passthrough")
model = make_pipeline(columns, HistGradientBoostingClassifier()).fit(rows, rows.sum(1) > 0)
joblib.dump(model, sys.argv[1])
print(json.dumps([sklearn.__version__, rows[:5].tolist(), model.predict_proba(rows[:5]).tolist()]))
"""


def test_each_pickle_is_served_by_the_version_that_made_it(gateway, tmp_path, pytestconfig):
    old, models = Path(pytestconfig.option.old_sklearn, "bin/python"), tmp_path / "models"

    def train(name, python, settings=""):
        folder = write(models / name, {"modelshelf.yaml": f"method: predict_proba\n{settings}"})
        return json.loads(subprocess.check_output([python, "-c", TRAIN, folder / "model.joblib"]))

    trained = {"new": train("new", sys.executable), "old": train("old", old, "environment: old")}
    train("misplaced", old)
    served = gateway("--models", models, "--trust-code", "--environment", f"old={old}")

    assert trained["old"][0] == "1.5.2" != trained["new"][0]
    for name, (_, rows, answer) in [*trained.items()] * 2:
        assert served.predict(name, rows).json == {"predictions": answer}
    refused = served.predict("misplaced", trained["old"][1])
    assert (refused.status, "`environment`" in refused.json["error"]) == (422, True), refused.json

"""From a request to the first answer of a model that is only in the bucket."""

import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import joblib
import numpy
import transformers
from sklearn.ensemble import RandomForestClassifier

from cold_load import ROUNDS, peers, serving, settle
from far_store import BUCKET, far_store, under_tls
from harness import Results, alternate, seconds
from modelshelf import Predictor
from support.s3 import isolate_environment
from support.texts import published

TEXT = "What a wonderful film that was!"
ROWS = numpy.random.default_rng(0).normal(size=(500, 20))


def save_models(scratch):
    (forest := scratch / "forest").mkdir()
    fitted = RandomForestClassifier(50, random_state=0).fit(ROWS, ROWS.sum(1) > 0)
    joblib.dump(fitted, forest / "model.joblib")
    sentiment = Path(published("distilbert/distilbert-base-uncased-finetuned-sst-2-english"))
    folders = {"forest": forest, "sentiment": sentiment}
    return {
        f"{name}/1/{file.name}": file
        for name, folder in folders.items()
        for file in folder.iterdir()
        if file.is_file()
    }


def with_transformers(folder):
    return transformers.pipeline("text-classification", str(folder))(TEXT)


def with_joblib(folder):
    return joblib.load(folder / "model.joblib").predict(ROWS[:1])


def ours(sidecar, name, given):
    before = sidecar.client.stats()["bytes_fetched"]
    with Predictor(sidecar=sidecar.url, trust_code=True) as predictor:
        settle()
        took = seconds(lambda: predictor.predict(name, given))
    assert sidecar.client.stats()["bytes_fetched"] > before
    sidecar.client.evict(name)
    return took


if __name__ == "__main__":
    results = Results("first_answer")
    transformers.logging.disable_progress_bar()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        objects = save_models(scratch)
        isolate_environment()
        os.environ["AWS_DEFAULT_REGION"] = "us-east-1"
        env = stack.enter_context(under_tls(stack.enter_context(far_store(objects))))
        sidecar = stack.enter_context(serving(BUCKET, scratch, env))
        fetch = stack.enter_context(peers(BUCKET, scratch, env))
        for what, name, given, load in (
            ("DistilBERT", "sentiment", TEXT, with_transformers),
            ("a random forest", "forest", ROWS[:1], with_joblib),
        ):
            ways = {
                "ours": partial(ours, sidecar, name, given),
                "kserve": partial(fetch, "kserve", "", name, load),
            }
            times = alternate(ways, ROUNDS)
            results.compare(f"first answer of {what}", times.pop("ours"), times, at_most=0.5)
    results.exit()

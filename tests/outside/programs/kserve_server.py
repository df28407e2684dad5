"""KServe's ModelServer over a sidecar. It runs in KServe's own environment."""

import os

import kserve
import numpy
import uvicorn

from modelshelf import Predictor
from modelshelf.servers import KServeRepository


class Own(kserve.Model):
    def preprocess(self, payload, headers):
        return payload["words"]

    def predict(self, payload, headers):
        return {"joined": " ".join(payload)}


def load(path):
    if (word := (path / "w").read_text()) == "own":
        return Own(word)
    if word == "fails":
        return lambda _: (path / "no such file").read_text()
    return lambda rows, number=int(word): numpy.asarray(rows) + number


class OnLoopback(uvicorn.Config):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options | {"host": "127.0.0.1"})


uvicorn.Config = OnLoopback  # KServe has no setting for its host.
predictor = Predictor(loader=load, memory_budget=5000, size_of=lambda _: 1000)
repository = KServeRepository(predictor)
kserve.ModelServer(int(os.environ["PORT"]), registered_models=repository, enable_grpc=False).start(
    []
)

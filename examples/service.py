"""A model for each customer, in whichever format it was trained.

MODELS=s3://bucket/models gunicorn service:app -k uvicorn_worker.UvicornWorker -w 4 --preload

Without MODELS it uses a running sidecar.
"""

import json
import os

import numpy
from fastapi import FastAPI, HTTPException

from modelshelf import BadRequest, ModelNotFound, ModelShelfError, Predictor, runtimes


def load(path):
    """Each version's folder holds the model, and the scaling that it was trained with."""
    model = runtimes.load(path)
    scaling = json.loads((path / "scaling.json").read_text())
    mean, deviation = numpy.array(scaling["mean"]), numpy.array(scaling["deviation"])

    def predict(features):
        if len(features) != len(mean):
            raise HTTPException(422, f"this model takes {len(mean)} features")
        return model([((features - mean) / deviation).tolist()])[0].tolist()

    return predict


# Pickles and exported torch programs can run code, so this is for a bucket that only you write to.
predictor = Predictor(models=os.environ.get("MODELS"), loader=load, trust_code=True)
app = FastAPI()


@app.post("/customers/{customer}/score")
async def score(customer: str, features: list[float]):
    try:
        answer = await predictor.ainfer(customer, features, timeout=30)
    except (ModelNotFound, BadRequest):
        raise HTTPException(404, "this customer has no model") from None
    except ModelShelfError as error:
        raise HTTPException(503, error.code) from error
    return {"score": answer.output, "version": answer.version}
